package pgbouncer

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
)

// newServiceRole is the role to create where PgBouncer has none of its own.
const newServiceRole = "pgherald"

// shared is a key that can be global and of each database, of which we have room for one value in a cluster.
type shared struct {
	setting
	lacking []string // the databases for which PgBouncer has no value
}

func (c *conversion) takeShared(cl *cluster, key string) shared {
	global := c.take(key)
	chosen := shared{setting: global}
	for _, d := range cl.databases {
		own := take(&d.pairs, key)
		switch {
		case own.value == "" && global.value == "":
			chosen.lacking = append(chosen.lacking, d.key)
		case chosen.value == "":
			chosen.setting = own
		case own.value != "" && own.value != chosen.value:
			c.note(own.of(d.key), remark{"left out: all databases of a server share one " + key, true})
		}
	}
	return chosen
}

// takeForAll warns if the value of one database now holds for others.
func (c *conversion) takeForAll(cl *cluster, key string) setting {
	chosen := c.takeShared(cl, key)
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

func (c *conversion) convertUpstream(cl *cluster) {
	first := cl.databases[0]
	var dsn keywords
	dsn.add("host", first.host)
	dsn.add("port", first.port)
	if strings.Contains(first.host, ",") {
		c.note(first.setting, remark{"PgBouncer takes these hosts in turn, and pgherald uses the one that is the primary", true})
	}
	cl.authUser = c.takeShared(cl, "auth_user")
	role, password := c.serviceRole(cl)
	dsn.add("user", role)
	dsn.add("password", password)
	if cl.name == "" && len(splitList(c.global.value("admin_users"))) == 0 {
		// A role that PgBouncer knew may be the application's, which must not gain SHUTDOWN unnoticed.
		c.note(setting{key: "admin_users"}, remark{fmt.Sprintf("is empty, which here lets %s, the role of upstream, steer the console", role), role != newServiceRole})
	}
	dsn.add("dbname", c.placeLookUp(cl))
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
	cl.into.set("upstream", strings.Join(dsn, " "))
}

// placeLookUp takes the cluster's auth_query, and returns the database in which that is to run.
func (c *conversion) placeLookUp(cl *cluster) (database string) {
	lookUpIn := c.takeForAll(cl, "auth_dbname")
	database = cl.serviceDatabase(lookUpIn.value)
	if home := c.clusterOf(lookUpIn.value); lookUpIn.value != "" && home != nil && home != cl {
		database = cl.serviceDatabase("")
		c.note(lookUpIn, remark{fmt.Sprintf("is on another server than %s, whose roles are now looked up on its own, in %s",
			cl.databases[0].key, database), true})
	}
	cl.authQuery = c.takeForAll(cl, "auth_query")
	hasSeveral := len(cl.databases) > 1 || cl.databases[0].isFallback()
	if cl.authQuery.value != "" && cl.authUser.value != "" && lookUpIn.value == "" && hasSeveral {
		c.note(cl.authQuery, remark{fmt.Sprintf("PgBouncer runs it in each client's database, and pgherald in that of upstream, %s; "+
			"what it reads must exist there", database), true})
	}
	return database
}

// serviceRole prefers a role as which PgBouncer itself logs in.
func (c *conversion) serviceRole(cl *cluster) (role, password string) {
	role = cl.authUser.value
	for _, d := range cl.databases {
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
	upstream := setting{key: "upstream"}.of(cl.name)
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
func (cl *cluster) serviceDatabase(wanted string) string {
	for _, d := range cl.databases {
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
