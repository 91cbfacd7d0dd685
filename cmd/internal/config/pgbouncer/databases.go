package pgbouncer

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"net"
	"regexp"
	"slices"
	"strings"
)

// fallback is the entry of [databases] for every name that has none.
const fallback = "*"

// newServiceRole is the role to create where PgBouncer has none of its own.
const newServiceRole = "pgherald"

// database is a line of [databases].
type database struct {
	setting
	host, port string
	pairs      section // what no step has taken yet
}

func (d database) realName() string { return cmp.Or(d.pairs.value("dbname"), d.key) }

func (d database) server() string { return serverName(d.host, d.port) }

// serverName is the same for the ways to spell one server.
func serverName(host, port string) string {
	if strings.EqualFold(host, "localhost") {
		host = "127.0.0.1"
	} else if !strings.HasPrefix(host, "/") {
		host = strings.ToLower(host)
	}
	return net.JoinHostPort(host, port)
}

func (c *conversion) chooseDatabases(path string, lines section) error {
	names := map[string][]string{} // by server
	if host, port, err := net.SplitHostPort(c.Server); err == nil {
		c.Server = serverName(host, port)
	}
	for _, line := range lines {
		d := database{setting: line}
		var err error
		if d.pairs, err = line.pairs(); err != nil {
			return err
		}
		d.host = cmp.Or(take(&d.pairs, "host").value, c.global.value("unix_socket_dir"), "/tmp")
		d.port = fmt.Sprint(cmp.Or(c.read(take(&d.pairs, "port").of(d.key), readPositive), 5432))
		names[d.server()] = append(names[d.server()], d.key)
		if c.Server == "" || c.Server == d.server() {
			c.databases = append(c.databases, d)
		} else {
			c.note(line, remark{text: "left out: it is on " + d.server()})
		}
	}
	var choices string
	for _, server := range slices.Sorted(maps.Keys(names)) {
		choices += fmt.Sprintf("\n  --server %s   for %s", server, strings.Join(names[server], ", "))
	}
	switch {
	case len(names) == 0:
		return fmt.Errorf("%s names no server: its section [databases] is empty", path)
	case len(c.databases) == 0:
		return fmt.Errorf("%s has no database on %s; choose from:%s", path, c.Server, choices)
	case len(names) > 1 && c.Server == "":
		return fmt.Errorf("%s names %d servers, and one pgherald serves one. Run one for each, on a port of its own, and convert with:%s", path, len(names), choices)
	}
	return nil
}

// shared is a key that can be global and of each database, of which we have room for one value.
type shared struct {
	setting
	lacking []string // the databases for which PgBouncer has no value
}

func (c *conversion) takeShared(key string) shared {
	global := c.take(key)
	chosen := shared{setting: global}
	for i := range c.databases {
		d := &c.databases[i]
		own := take(&d.pairs, key)
		switch {
		case own.value == "" && global.value == "":
			chosen.lacking = append(chosen.lacking, d.key)
		case chosen.value == "":
			chosen.setting = own
		case own.value != "" && own.value != chosen.value:
			c.note(own.of(d.key), remark{"left out: all databases share one " + key, true})
		}
	}
	return chosen
}

// takeForAll warns if the value of one database now holds for others.
func (c *conversion) takeForAll(key string) setting {
	chosen := c.takeShared(key)
	if chosen.value != "" && len(chosen.lacking) > 0 {
		c.note(chosen.setting, remark{"now also holds for " + strings.Join(chosen.lacking, ", "), true})
	}
	return chosen.setting
}

// keywords is a DSN in the making.
type keywords []string

var plainValue = regexp.MustCompile(`^[^\s'\\]+$`)

func (k *keywords) add(keyword string, value any) {
	text := fmt.Sprint(value)
	if value == nil || text == "" {
		return
	}
	if !plainValue.MatchString(text) {
		text = "'" + strings.NewReplacer(`\`, `\\`, `'`, `\'`).Replace(text) + "'"
	}
	*k = append(*k, keyword+"="+text)
}

func (c *conversion) convertUpstream() (authUser shared) {
	first := c.databases[0]
	var dsn keywords
	dsn.add("host", first.host)
	dsn.add("port", first.port)
	if strings.Contains(first.host, ",") {
		c.note(first.setting, remark{"PgBouncer takes these hosts in turn, and pgherald uses the one that is the primary", true})
	}
	authUser = c.takeShared("auth_user")
	role, password := c.serviceRole(authUser.value)
	dsn.add("user", role)
	dsn.add("password", password)
	if len(splitList(c.global.value("admin_users"))) == 0 {
		// A role that PgBouncer knew may be the application's, which must not gain SHUTDOWN unnoticed.
		c.note(setting{key: "admin_users"}, remark{fmt.Sprintf("is empty, which here lets %s, the role of upstream, steer the console", role), role != newServiceRole})
	}
	lookUpIn := c.takeForAll("auth_dbname").value
	database := c.serviceDatabase(lookUpIn)
	dsn.add("dbname", database)
	if query := c.takeForAll("auth_query"); query.value != "" {
		c.global = append(c.global, query)
		if authUser.value != "" && lookUpIn == "" && (len(c.databases) > 1 || first.key == fallback) {
			c.note(query, remark{fmt.Sprintf("PgBouncer runs it in each client's database, and pgherald in that of upstream, %s; what it reads must exist there", database), true})
		}
	}
	dsn.add("connect_timeout", c.read(c.take("server_connect_timeout"), func(text string) (any, error) {
		seconds, err := parseSeconds(text)
		return int(math.Ceil(seconds)), err
	}))
	for _, names := range [][2]string{
		{"tcp_keepalive", "keepalives"}, {"tcp_keepidle", "keepalives_idle"}, {"tcp_keepintvl", "keepalives_interval"},
		{"tcp_keepcnt", "keepalives_count"}, {"tcp_user_timeout", "tcp_user_timeout"},
	} {
		if given := c.take(names[0]); given.at != "" {
			dsn.add(names[1], c.read(given, readCount))
			c.note(given, remark{text: "applies to the connections to Postgres only; those of clients always have keepalives"})
		}
	}
	c.convertServerTLS(&dsn)
	c.top.set("upstream", strings.Join(dsn, " "))
	return authUser
}

// serviceRole prefers a role as which PgBouncer itself logs in.
func (c *conversion) serviceRole(authUser string) (role, password string) {
	role = authUser
	for i := range c.databases {
		d := &c.databases[i]
		forced, secret := take(&d.pairs, "user"), take(&d.pairs, "password")
		if role = cmp.Or(role, forced.value); forced.value == role {
			password = cmp.Or(password, secret.value)
		}
		if forced.value != "" {
			c.note(forced.of(d.key), remark{fmt.Sprintf("left out: %s, so clients that are to be %s must log in as that", forcedUser, forced.value), true})
		}
		if secret.value != "" && secret.value != password {
			c.note(secret.of(d.key), remark{text: "left out: " + forcedUser})
		}
	}
	if users, _ := c.global.find("auth_file"); users.value != "" {
		listed, err := c.Password(users.value, role)
		if password = cmp.Or(password, listed); err != nil {
			c.note(users, remark{willNotStart + err.Error(), true})
		}
	}
	upstream := setting{key: "upstream"}
	if role == "" {
		c.note(upstream, remark{"pgherald needs a role of its own: run CREATE ROLE pgherald LOGIN PASSWORD '...' in Postgres, and add password=... here", true})
		return newServiceRole, ""
	}
	if password == "" || hashed.MatchString(password) {
		c.note(upstream, remark{fmt.Sprintf("if Postgres asks %s for a password, add password=... here, in plain text", role), true})
		return role, ""
	}
	c.note(upstream, remark{"holds a password, so let only pgherald read this file", true})
	return role, password
}

var hashed = regexp.MustCompile(`^(md5[0-9a-f]{32}$|SCRAM-SHA-256\$)`)

// serviceDatabase is one in which PgBouncer runs auth_query.
func (c *conversion) serviceDatabase(wanted string) string {
	for _, d := range c.databases {
		if d.key == wanted || wanted == "" && d.realName() != fallback {
			return d.realName()
		}
	}
	return cmp.Or(wanted, "postgres")
}

func (c *conversion) convertServerTLS(dsn *keywords) {
	given := c.take("server_tls_sslmode")
	mode := strings.ToLower(given.value)
	if mode != "" && !slices.Contains(sslModes, mode) {
		c.fail(given, fmt.Errorf("%q is not one of %s", given.value, strings.Join(sslModes, ", ")))
	}
	dsn.add("sslmode", mode)
	if authority := c.take("server_tls_ca_file"); strings.HasPrefix(mode, "verify-") {
		dsn.add("sslrootcert", authority.value)
	} else {
		c.unused(authority, "unless server_tls_sslmode verifies")
	}
	dsn.add("sslcert", c.take("server_tls_cert_file").value)
	dsn.add("sslkey", c.take("server_tls_key_file").value)
	protocols := c.take("server_tls_protocols")
	switch strings.Join(splitList(strings.ToLower(protocols.value)), ",") {
	case "", "secure", "tlsv1.2,tlsv1.3", "tlsv1.3,tlsv1.2":
	case "tlsv1.3":
		dsn.add("ssl_min_protocol_version", "TLSv1.3")
	case "tlsv1.2":
		dsn.add("ssl_max_protocol_version", "TLSv1.2")
	default:
		c.note(protocols, remark{"left out: TLS 1.2 and 1.3 are used; for an older one, put ssl_min_protocol_version in upstream", true})
	}
}

func (c *conversion) convertDatabases() {
	// The fallback's settings become global, so the databases that are listed must keep the values from before.
	var ofFallback, ofListed table
	if i := slices.IndexFunc(c.databases, func(d database) bool { return d.key == fallback }); i < 0 {
		c.note(setting{key: "[databases]"}, remark{`PgBouncer serves only those listed, and pgherald all of the server's; keep clients out of others with REVOKE CONNECT, or auth = "hba"`, true})
	} else {
		d := c.databases[i]
		if name := take(&d.pairs, "dbname"); name.value != "" {
			c.note(name.of(fallback), remark{"left out: each alias needs a table [databases.NAME] of its own", true})
		}
		c.copyKeys(&ofFallback, fallback, d.pairs, databaseKeys)
		c.databases = slices.Delete(c.databases, i, i+1)
	}
	for _, e := range ofFallback.entries {
		if before := cmp.Or(c.top.get(e.key), sharedDefaults[e.key]); before != e.value {
			ofListed.set(e.key, before)
		}
		c.top.set(e.key, e.value)
	}
	for _, d := range c.databases {
		into := c.table("databases", d.key)
		if name := d.realName(); name != d.key {
			into.set("dbname", name)
		}
		take(&d.pairs, "dbname")
		into.entries = append(into.entries, ofListed.entries...)
		c.copyKeys(into, d.key, d.pairs, databaseKeys)
	}
}
