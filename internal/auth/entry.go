package auth

import (
	"fmt"
	"strings"
	"time"

	"github.com/pgherald/pgherald/wire"
)

const defaultQuery = "SELECT rolname, rolpassword FROM pg_catalog.pg_authid WHERE rolname = $1"

// defaultsSQL is Identity.Defaults and LoginTrigger, for the role r and the database d. It is a
// hash, since settings can be long, and can be secrets. The second exists from Postgres 17 on.
const defaultsSQL = `pg_catalog.hashtextextended(pg_catalog.concat(r.oid, ' ', d.oid, ' ', r.rolsuper, ' ', ARRAY(
           SELECT pg_catalog.concat(s.setdatabase, ' ', s.setrole, ' ', s.setconfig)
           FROM pg_catalog.pg_db_role_setting s
           WHERE s.setdatabase = ANY (ARRAY[0::pg_catalog.oid, d.oid]) AND s.setrole = ANY (ARRAY[0::pg_catalog.oid, r.oid])
           ORDER BY s.setdatabase, s.setrole)), 0),
       pg_catalog.to_jsonb(d) -> 'dathasloginevt'`

// SessionDefaultsSQL returns Identity.Defaults and LoginTrigger for the session that runs it.
const SessionDefaultsSQL = `SET LOCAL transaction_isolation = 'read committed'; SET LOCAL search_path = pg_catalog; SELECT ` + defaultsSQL + `
FROM pg_roles r, pg_database d WHERE r.rolname = session_user AND d.datname = current_database()`

// lookupSQL returns no row for an unknown role. Apart from the password, which
// is filled in, it reads only what every role may read. Database limit -2 marks
// an interrupted DROP DATABASE.
const lookupSQL = `
SELECT CASE WHEN NOT r.rolcanlogin THEN 'nologin'
            WHEN r.rolconnlimit = 0 AND NOT r.rolsuper THEN 'full'
            ELSE 'open' END,
       CASE WHEN d.oid IS NULL THEN 'missing'
            WHEN d.datconnlimit = -2 THEN 'invalid'
            WHEN NOT d.datallowconn THEN 'closed'
            WHEN pg_catalog.has_database_privilege(r.oid, d.oid, 'CONNECT') IS NOT TRUE THEN 'denied'
            WHEN d.datconnlimit = 0 AND NOT r.rolsuper THEN 'full'
            ELSE 'open' END,
       r.rolvaliduntil < pg_catalog.now(),
       ` + defaultsSQL + `,
       %s,
       r.oid, pg_catalog.pg_conf_load_time()
FROM pg_catalog.pg_roles r LEFT JOIN pg_catalog.pg_database d ON d.datname = $2
WHERE r.rolname = $1`

const roleMissing = ""

// entry is what the catalog says of a role and a database. The zero value is an unknown role.
type entry struct {
	role, database string // the verdicts of lookupSQL
	expired        bool
	defaults       string
	loginTrigger   bool
	password       string
	oid            string
	configStamp    string
	seen           time.Time // when it was asked for
}

// statementFor embeds the operator's query, so that a login takes one round trip.
func statementFor(query string) string {
	if query == "" {
		return fmt.Sprintf(lookupSQL, "NULL")
	}
	// The line break ends a trailing comment.
	return fmt.Sprintf(lookupSQL, "(SELECT found.password::pg_catalog.text FROM ("+strings.TrimRight(query, "; \t\r\n")+"\n) found (name, password))")
}

// admit gives Postgres's reason, if it has one, to refuse a session to a client that has authenticated.
func (e entry) admit(user, database string) error {
	switch e.role {
	case roleMissing:
		return wire.Errorf("28000", `role "%s" does not exist`, user)
	case "nologin":
		return wire.Errorf("28000", `role "%s" is not permitted to log in`, user)
	case "full":
		return wire.Errorf("53300", `too many connections for role "%s"`, user)
	}
	switch e.database {
	case "open":
		return nil
	case "missing":
		if database == consoleDatabase || database == "" {
			return nil
		}
		return wire.Errorf("3D000", `database "%s" does not exist`, database)
	case "invalid":
		refusal := wire.Errorf("55000", `cannot connect to invalid database "%s"`, database)
		refusal.Hint = "Use DROP DATABASE to drop invalid databases."
		return refusal
	case "closed":
		return wire.Errorf("55000", `database "%s" is not currently accepting connections`, database)
	case "full":
		return wire.Errorf("53300", `too many connections for database "%s"`, database)
	}
	refusal := wire.Errorf("42501", `permission denied for database "%s"`, database)
	refusal.Detail = "User does not have CONNECT privilege."
	return refusal
}
