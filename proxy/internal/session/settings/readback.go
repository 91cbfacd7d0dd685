package settings

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

// shows reports whether SHOW can tell the result of a change. For a setting that does not exist it would fail.
func (c *Client) shows(ch change) bool {
	return !c.mustScan && (ch.certainty == wasSet || ch.certainty == maybeSet && c.current.Has(ch.name))
}

// Show returns the statements, if any, whose rows Shown takes. They take no lock and no snapshot.
func (c *Client) Show() (statements []string) {
	for _, ch := range c.changes {
		if c.shows(ch) {
			statements = append(statements, "SHOW "+pgtext.Name(ch.name))
		}
	}
	return statements
}

// Shown takes the rows of Show, which are none if it failed. A value is usable if the client's encoding has left it unchanged.
// It returns the value for each key of DidSet.
func (c *Client) Shown(rows [][]string, usable func(value string) bool) (learned []Pair) {
	for i, ch := range c.changes {
		if !c.shows(ch) {
			continue
		}
		if len(rows) == 0 || !usable(rows[0][0]) {
			c.mustScan = true
			return nil
		}
		// A longer name is cut short with a notice.
		if value := rows[0][0]; ch.key != "" && (ch.name != "application_name" || len(value) < pgtext.MaxName) {
			learned = append(learned, Pair{ch.key, value})
		}
		c.changes[i], rows = change{name: ch.name, value: rows[0][0], certainty: hasValue}, rows[1:]
	}
	return learned
}

// NeedsReadBack reports whether something is left to ask after Show.
func (c *Client) NeedsReadBack() bool {
	return c.mustScan || c.glance != nil || slices.ContainsFunc(c.changes, func(ch change) bool { return ch.certainty > hasValue })
}

// MajorVersion returns that of the server which has reported these parameters.
func MajorVersion(parameters Set) int {
	version := parameters.Get("server_version")
	major, _ := strconv.Atoi(version[:len(version)-len(strings.TrimLeft(version, "0123456789"))]) // 0 if it is not known yet
	return major
}

// timeouts returns those of the server's version that could cut a query short.
func timeouts(parameters Set) []string {
	if MajorVersion(parameters) >= 17 {
		return []string{"statement_timeout", "lock_timeout", "transaction_timeout"}
	}
	return []string{"statement_timeout", "lock_timeout"}
}

// Unhindered returns the start of a transaction of the proxy's, for which the client's timeouts and isolation level must not hold.
func Unhindered(parameters Set) (statements []string) {
	for _, name := range timeouts(parameters) {
		statements = append(statements, "SET LOCAL "+name+" TO 0")
	}
	return append(statements, "SET LOCAL transaction_isolation TO 'read committed'")
}

// ReadBack returns the start of a read-back, behind which other statements run unhindered and as the role that logged in.
// The first value of each row that follows the timeouts is a letter for its kind.
func (c *Client) ReadBack() (statements []string) {
	for _, name := range timeouts(c.settled) {
		statements = append(statements, "SHOW "+name)
	}
	statements = append(statements, Unhindered(c.settled)...)
	const superuser = "pg_catalog.current_setting('is_superuser')"
	if c.mustScan {
		statements = append(statements, "SELECT 'r',"+pgtext.Hex("pg_catalog.current_setting('role')")+","+pgtext.Hex("session_user::pg_catalog.text")+","+superuser)
	}
	statements = append(statements, c.glanceAtPrivileges()...)
	statements = append(statements, "SET LOCAL SESSION AUTHORIZATION DEFAULT", "SET LOCAL ROLE NONE")
	statements = append(statements, c.glanceAtOthers()...)
	custom := c.customNames()
	if len(custom) > 0 {
		statements = append(statements, "SELECT 'c',"+pgtext.Hex("n")+","+pgtext.Hex("v")+" FROM pg_catalog.unnest("+pgtext.Array(custom)+
			") n, pg_catalog.current_setting(n,true) v WHERE v IS NOT NULL")
	}
	if c.mustScan {
		// A default path that makes new tables temporary counts as the client's own, so that Traits knows of it.
		const ofSession = "(source" + pgtext.Equals + "'session' OR name" + pgtext.Equals + "'search_path' AND pg_catalog.starts_with(setting,'pg_temp'))"
		forbidden := "context" + pgtext.Equals + "'superuser' AND " + superuser + pgtext.Equals + "'off'"
		if MajorVersion(c.settled) >= 15 {
			forbidden += " AND NOT pg_catalog.has_parameter_privilege(name,'SET')"
		}
		statements = append(statements, "SELECT 'u',"+superuser,
			"SELECT CASE WHEN "+ofSession+" THEN 's' ELSE 'd' END,"+pgtext.Hex("name")+","+pgtext.Hex("pg_catalog.current_setting(name)")+
				",reset_val,"+forbidden+" FROM pg_catalog.pg_show_all_settings() WHERE "+ofSession+" OR name"+pgtext.Equals+"ANY("+pgtext.Array(custom)+")")
	}
	return statements
}

func (c *Client) customNames() (names []string) {
	for _, ch := range c.changes {
		if isCustom(ch.name) && (c.mustScan || ch.certainty > hasValue) {
			names = append(names, ch.name)
		}
	}
	for name := range c.current.All() {
		if (c.mustScan || c.glance != nil) && isCustom(name) && c.find(name) < 0 {
			names = append(names, name)
		}
	}
	return names
}

// Reading is the result of a read-back.
type Reading struct {
	// Backend is what the backend has. It lacks any setting of the start-up packet that a hidden RESET has dropped.
	Backend Set
	// Borrowed is set if the client's own role may be unable to read or replay what it has: it acts as a superuser
	// and is none, or another role or a SECURITY DEFINER function has set something for it.
	Borrowed bool
	// Others are the rows of statements behind ReadBack's.
	Others [][]string
}

// Adopt takes the rows of a read-back, and ends the transaction unless a glance calls for a scan.
func (c *Client) Adopt(rows [][]string) (r Reading) {
	values, shown := map[string]string{}, map[string]string{}
	if !c.mustScan {
		values = c.outcome().Values()
	}
	for _, name := range timeouts(c.settled) {
		if len(rows) > 0 {
			shown[name], rows = rows[0][0], rows[1:]
		}
	}
	surprised := false
	for _, row := range rows {
		switch name, value := pgtext.Fold(pgtext.FromHex(row[1])), pgtext.FromHex(row[2]); row[0] {
		case "r":
			if role := pgtext.FromHex(row[1]); role != "none" || c.startup.Has(Role) {
				values[Role] = role
			}
			if value != c.user {
				values[Authorization] = value
			}
			r.Borrowed = row[3] == "on"
		case "u":
			r.Borrowed = r.Borrowed && row[1] == "off"
		case "c":
			values[name] = value
		case "g":
			surprised = c.adoptGlance(values, name, value) || surprised
		case "d":
			delete(values, name)
		case "s":
			c.adoptRow(values, name, value, shown, row[3])
			r.Borrowed = r.Borrowed || row[4] == "t"
		default:
			r.Others = append(r.Others, row)
		}
	}
	wanted := c.startup.Values()
	maps.Copy(wanted, values)
	r.Backend, c.current, c.transaction = Of(values), Of(wanted), transaction{mustScan: surprised}
	return r
}

func (c *Client) adoptRow(values map[string]string, name, value string, shownTimeouts map[string]string, initial string) {
	shown, isTimeout := shownTimeouts[name]
	switch {
	case name == "transaction_isolation", name == "transaction_read_only", name == "transaction_deferrable":
	case !isTimeout:
		values[name] = value
	case duration(shown) != duration(initial) || c.startup.Has(name):
		// The read-back has overridden it, so what counts is whether it differs from the default.
		values[name] = shown
	}
}
