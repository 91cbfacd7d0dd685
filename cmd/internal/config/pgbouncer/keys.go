package pgbouncer

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// copied is a key whose value only changes its notation.
type copied struct {
	ours string
	read func(string) (any, error)
}

var globalKeys = map[string]copied{
	"admin_users":                 {"admin_users", readList},
	"application_name_add_host":   {"application_name_add_host", readSwitch},
	"auth_file":                   {"auth_file", readText},
	"client_login_timeout":        {"client_login_timeout", readSeconds},
	"default_pool_size":           {"pool_size", readPoolSize},
	"idle_transaction_timeout":    {"idle_transaction_timeout", readSeconds},
	"log_connections":             {"log_connections", readSwitch},
	"log_disconnections":          {"log_disconnections", readSwitch},
	"max_client_conn":             {"max_clients", readPositive},
	"max_db_client_connections":   {"max_db_client_connections", readCount},
	"max_db_connections":          {"max_db_connections", readCount},
	"max_prepared_statements":     {"max_prepared_statements", readStatements},
	"max_user_client_connections": {"max_user_client_connections", readCount},
	"max_user_connections":        {"max_user_connections", readCount},
	"min_pool_size":               {"min_pool_size", readCount},
	"pool_mode":                   {"pool_mode", readPoolMode},
	"query_wait_timeout":          {"query_wait_timeout", readSeconds},
	"reserve_pool_size":           {"reserve_pool_size", readCount},
	"reserve_pool_timeout":        {"reserve_pool_timeout", readSeconds},
	"server_idle_timeout":         {"server_idle_timeout", readSeconds},
	"server_lifetime":             {"server_lifetime", readLifetime},
	"so_reuseport":                {"so_reuseport", readReusePort},
	"stats_users":                 {"stats_users", readList},
}

var databaseKeys = map[string]copied{
	"max_db_client_connections": inheritsUpToZero("max_db_client_connections"),
	"max_db_connections":        inheritsUpToZero("max_db_connections"),
	"min_pool_size":             inheritsBelowZero("min_pool_size"),
	"pool_mode":                 globalKeys["pool_mode"],
	"pool_size":                 inheritsBelowZero("default_pool_size"),
	"query_wait_timeout":        inheritsBelowZero("query_wait_timeout"),
	"reserve_pool":              inheritsBelowZero("reserve_pool_size"),
	"reserve_pool_size":         inheritsBelowZero("reserve_pool_size"),
	"server_lifetime":           inheritsUpToZero("server_lifetime"),
}

var userKeys = map[string]copied{
	"idle_transaction_timeout":    inheritsUpToZero("idle_transaction_timeout"),
	"max_user_client_connections": inheritsUpToZero("max_user_client_connections"),
	"max_user_connections":        inheritsUpToZero("max_user_connections"),
	"pool_mode":                   globalKeys["pool_mode"],
	"pool_size":                   inheritsBelowZero("default_pool_size"),
	"query_wait_timeout":          inheritsBelowZero("query_wait_timeout"),
	"reserve_pool_size":           inheritsBelowZero("reserve_pool_size"),
}

func inheritsUpToZero(key string) copied {
	return inherits(globalKeys[key], func(number float64) bool { return number <= 0 })
}

func inheritsBelowZero(key string) copied {
	return inherits(globalKeys[key], func(number float64) bool { return number < 0 })
}

// inherits makes a database's or role's key of a global one. PgBouncer takes some of its numbers for "not set".
func inherits(global copied, isUnset func(float64) bool) copied {
	return copied{global.ours, func(text string) (any, error) {
		number, err := strconv.ParseFloat(text, 64)
		if err == nil && isUnset(number) {
			return nil, remark{text: "left out: to PgBouncer " + text + " means that it is not set here"}
		}
		return global.read(text)
	}}
}

// differingDefaults are PgBouncer's where ours are others, and are therefore written out.
var differingDefaults = section{
	{key: "auth_type", value: "md5"},
	{key: "pool_mode", value: "session"},
	{key: "max_client_conn", value: "100"},
	{key: "client_login_timeout", value: "60"},
	{key: "query_wait_timeout", value: "120"},
	{key: "server_idle_timeout", value: "600"},
	{key: "server_connect_timeout", value: "15"},
	{key: "log_connections", value: "1"},
	{key: "log_disconnections", value: "1"},
	{key: "listen_port", value: "6432"},
	{key: "unix_socket_dir", value: "/tmp"},
}

// sharedDefaults are the same on both sides, for the keys that a database can override.
var sharedDefaults = map[string]any{
	"pool_size": 20, "max_db_connections": 0, "max_db_client_connections": 0, "min_pool_size": 0, "reserve_pool_size": 0, "server_lifetime": "1h",
}

// rewritten are the keys that Convert joins or changes, with what to write for each by hand.
var rewritten = map[string]string{
	"auth_dbname":            "name that database in upstream",
	"auth_type":              `write auth = "scram", "md5", "password", "cert", "trust" or "hba"`,
	"auth_user":              "name that role in upstream",
	"listen_addr":            `write listen = ["HOST:PORT"]`,
	"listen_port":            `write listen = ["HOST:PORT"]`,
	"server_connect_timeout": "put connect_timeout in upstream",
	"server_tls_ca_file":     "put sslrootcert in upstream",
	"server_tls_cert_file":   "put sslcert in upstream",
	"server_tls_key_file":    "put sslkey in upstream",
	"server_tls_protocols":   "put ssl_min_protocol_version in upstream",
	"server_tls_sslmode":     "put sslmode in upstream",
	"tcp_keepalive":          "put keepalives in upstream",
	"tcp_keepcnt":            "put keepalives_count in upstream",
	"tcp_keepidle":           "put keepalives_idle in upstream",
	"tcp_keepintvl":          "put keepalives_interval in upstream",
	"tcp_user_timeout":       "put tcp_user_timeout in upstream",
	"verbose":                `write log_level = "debug"`,

	"pgbouncer": "its keys stand at the top of the file, under no heading",
	"users":     "write a table [roles.NAME] for each",
}

// omission says why keys have no counterpart.
type omission struct {
	keys, reason string
	// inert lists the values that change nothing in PgBouncer either. If it is
	// not nil, any other value is one that clients or operators will miss.
	inert []string
}

var off = []string{"", "0", "0.0"}

var omissions = []omission{
	{"logfile syslog", "the log goes to standard error, where the service manager collects it", off},
	{"syslog_facility syslog_ident", "the log goes to standard error", nil},
	{"user", "pgherald stays in the account that starts it", off},
	{"pidfile job_name service_name conffile", "the service manager sees to that", nil},
	{"log_pooler_errors", "errors are always logged", nil},
	{"log_stats stats_period", "the figures are in /metrics and SHOW STATS", nil},
	{"server_reset_query", "a client's session state never reaches another client", []string{"", "discard all", "discard all;"}},
	{"server_reset_query_always", "a client's session state never reaches another client", nil},
	{"ignore_startup_parameters", "what a client sets at login takes effect, and Postgres refuses a name that it does not know", off},
	{"track_extra_parameters", "every setting follows its client", nil},
	{"server_check_query server_check_delay server_fast_close", "a backend that closes is noticed at once", nil},
	{"server_login_retry", "connections to Postgres are tried again while a client waits", nil},
	{"server_round_robin", "a client is given the backend that suits it best", off},
	{"load_balance_hosts", "of several hosts, the primary is used", nil},
	{"autodb_idle_timeout pool_idle_timeout", "unused pools go away by themselves", nil},
	{"dns_max_ttl dns_nxdomain_ttl dns_zone_check_period", "the system resolves the name for each new connection", nil},
	{"resolv_conf", "names are resolved as the system is set up to", off},
	{"max_packet_size", "messages may be as large as Postgres allows", []string{"2147483647"}},
	{"pkt_buf sbuf_loopcnt listen_backlog tcp_defer_accept tcp_socket_buffer", "buffers and sockets need no tuning", nil},
	{"cancel_wait_timeout suspend_timeout", "there is no such wait", nil},
	{"query_wait_notify login_notify_message", "clients are sent no such notice", off},
	{"peer_id peers", "one process uses all cores; between several, cancel requests need a hub and gateways", off},
	{"scram_iterations", "passwords in plain text get 4096 iterations; a verifier has its own count", []string{"4096"}},
	{"client_tls_protocols", "clients are offered TLS 1.2 and 1.3", []string{"secure"}},
	{"client_tls_ciphers client_tls13_ciphers client_tls_dheparams client_tls_ecdhcurve server_tls_ciphers server_tls13_ciphers",
		"Go's TLS library chooses the ciphers", []string{"", "auto", "default", "fast", "secure"}},
	{"auth_ident_file", "a certificate's common name must be the role's name", off},
	{"auth_ldap_options", `with auth = "password", Postgres can ask LDAP`, off},
	{"unix_socket_mode unix_socket_group", "the socket is open to all; restrict its directory", []string{"", "0777", "777"}},
	{"disable_pqexec", "simple queries are always allowed", off},
	{"client_idle_timeout", "listeners are idle by design, and TCP keepalives find dead clients", off},
	{"query_timeout", "set statement_timeout in Postgres", off},
	{"transaction_timeout", "set transaction_timeout in Postgres", off},
	{"connect_query client_encoding datestyle timezone application_name", "use ALTER DATABASE ... SET in Postgres", off},
}

func omissionOf(key string) (omission, bool) {
	for _, o := range omissions {
		if slices.Contains(strings.Fields(o.keys), key) {
			return o, true
		}
	}
	return omission{}, false
}

// Translate says what to write for a key of PgBouncer's that stands in our own file, in a table
// whose valid keys are known. It returns "" for a key that is not PgBouncer's.
func Translate(key string, inTable bool, known []string) string {
	key = strings.ToLower(key)
	keys := maps.Clone(globalKeys)
	maps.Copy(keys, databaseKeys)
	o, omitted := omissionOf(key)
	switch ours := keys[key].ours; {
	case ours != "" && ours != key && slices.Contains(known, ours):
		return "write " + ours
	case inTable && slices.Contains([]string{"host", "port"}, key):
		return `upstream names the server; for another one, add [clusters.NAME] and write cluster = "NAME" here`
	case inTable && slices.Contains([]string{"user", "password"}, key):
		return forcedUser
	case rewritten[key] != "" && !slices.Contains(known, key):
		return rewritten[key]
	case omitted:
		return "remove it: " + o.reason
	case ours != "" && ours != key:
		return fmt.Sprintf("write %s, above the first table", ours)
	}
	return ""
}

const forcedUser = "each client's backends log in as the client's own role"
