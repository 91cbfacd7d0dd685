package main

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// everyCopiedKey has each key that convert carries over by its value.
const everyCopiedKey = `[databases]
* = host=127.0.0.1 port=%[1]d
shop = host=127.0.0.1 port=%[1]d dbname=postgres pool_size=3 min_pool_size=1 reserve_pool=1 pool_mode=transaction max_db_connections=9 server_lifetime=60 query_wait_timeout=9
template1 = host=127.0.0.1 port=%[1]d max_db_client_connections=5
[users]
legacy = max_user_client_connections=5 pool_size=2 reserve_pool_size=1 pool_mode=session max_user_connections=4 idle_transaction_timeout=60 query_wait_timeout=9
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = 0
unix_socket_dir =
auth_type = hba
auth_hba_file = %[2]s
auth_file = %[3]s
auth_user = lookup
admin_users = postgres
stats_users = exporter
application_name_add_host = 1
client_login_timeout = 20.5
default_pool_size = 0
idle_transaction_timeout = 0
log_connections = 1
log_disconnections = 0
max_client_conn = 50
max_db_client_connections = 30
max_db_connections = 20
max_prepared_statements = 100
max_user_client_connections = 30
max_user_connections = 20
min_pool_size = 0
query_wait_timeout = 0
query_timeout = 5
reserve_pool_size = 2
reserve_pool_timeout = 0.5
server_idle_timeout = 30
server_lifetime = 0
so_reuseport = 0
tcp_keepidle = 30
verbose = 0
`

func TestAConvertedInstallationServesItsClients(t *testing.T) {
	t.Parallel()
	postgres := pgtest.Start(t, localpg.Options{HBA: "local all all trust\nhost all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\n"})
	pgtest.Exec(t, postgres.DSN("postgres"), `CREATE USER lookup PASSWORD 'it''s secret'; GRANT SELECT ON pg_authid TO lookup; CREATE USER web PASSWORD 'pw';
		SET password_encryption = md5; CREATE USER legacy PASSWORD 'pw'`)
	dir := t.TempDir()
	rules := saveFile(t, filepath.Join(dir, "hba.conf"), "host shop,pgbouncer all 127.0.0.1/32 md5\n")
	users := saveFile(t, filepath.Join(dir, "userlist.txt"), `"lookup" "it's secret"`+"\n"+`"exporter" "pw"`)
	converted, warnings, err := cmdtest.Run(t, "convert", saveFile(t, filepath.Join(dir, "pgbouncer.ini"), fmt.Sprintf(everyCopiedKey, postgres.Port, rules, users)))
	if err != nil {
		t.Fatal(err, warnings)
	}
	wantText(t, warnings, "query_timeout: left out", "server_lifetime: ")

	p := cmdtest.Start(t, "serve", "--config", configFile(t, converted))
	as := func(user, database string) string {
		return fmt.Sprintf("postgres://%s:pw@%s/%s", user, p.Addr, database)
	}
	for _, user := range []string{"web", "legacy"} {
		if got := queryValue[string](t, pgtest.Connect(t, as(user, "shop")), "SELECT user || ' ' || current_database()"); got != user+" postgres" {
			t.Errorf("%s is %s", user, got)
		}
	}
	wantSQLState(t, selectOnce(patiently(t), as("web", "postgres")), "28000")
	console := pgtest.Connect(t, as("exporter", "pgbouncer"))
	shown, err := console.PgConn().Exec(patiently(t), "SHOW DATABASES").ReadAll()
	if err != nil {
		t.Fatal(err)
	}
	for _, column := range shown[0].FieldDescriptions {
		if column.Name == "reserve_pool_size" {
			t.Error("the Prometheus exporter would make one series of reserve_pool and reserve_pool_size")
		}
	}
	wantRow(t, console, "SHOW POOLS", "database=shop user=web pool_mode=transaction pool_size=3")
	wantRow(t, console, "SHOW POOLS", "database=shop user=legacy pool_mode=session pool_size=2")
}

func TestAKeyOfPgBouncersGetsItsTranslation(t *testing.T) {
	for content, want := range map[string]string{
		"default_pool_size = 5":                 "write pool_size",
		"max_client_conn = 5":                   "write max_clients",
		"listen_port = 6432":                    `write listen = ["HOST:PORT"]`,
		"auth_type = 'md5'":                     "write auth =",
		"server_tls_sslmode = 'require'":        "put sslmode in upstream",
		"server_reset_query = ''":               "remove it",
		"[users.a]\npool_mode = 'session'":      "[roles.NAME]",
		"[databases.a]\nreserve_pool = 1":       "write reserve_pool_size",
		"[databases.a]\nhost = 'b'":             "upstream names",
		"[databases.a]\nmax_client_conn = 1":    "write max_clients, above the first table",
		"[pgbouncer]\nauth_file = /etc/users\n": "pgherald convert",
		"pool_sise = 5":                         `the nearest valid key is "pool_size"`,
	} {
		if _, err := parse([]string{"serve", "--upstream=", "--config", configFile(t, content)}); err == nil {
			t.Errorf("%s was taken", content)
		} else {
			wantText(t, err.Error(), want)
		}
	}
}

func TestAConvertedFileReachesEachOfItsServers(t *testing.T) {
	t.Parallel()
	options := localpg.Options{HBA: "local all all trust\nhost all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"}
	servers := map[string]*localpg.Server{"shop": pgtest.Start(t, options), "reports": pgtest.Start(t, options)}
	ini := "[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = 0\nunix_socket_dir =\nauth_user = postgres\n[databases]\n"
	for _, name := range []string{"shop", "reports"} {
		pgtest.Exec(t, servers[name].DSN("postgres"), "CREATE USER web PASSWORD '"+name+"'")
		ini += fmt.Sprintf("%s = host=127.0.0.1 port=%d dbname=postgres\n", name, servers[name].Port)
	}
	converted, warnings, err := cmdtest.Run(t, "convert", saveFile(t, filepath.Join(t.TempDir(), "pgbouncer.ini"), ini))
	if err != nil {
		t.Fatal(err, warnings)
	}
	p := cmdtest.Start(t, "serve", "--config", configFile(t, converted))
	for name, server := range servers {
		conn := pgtest.Connect(t, fmt.Sprintf("postgres://web:%s@%s/%[1]s", name, p.Addr))
		if port := queryValue[int](t, conn, "SELECT inet_server_port()"); port != server.Port {
			t.Errorf("%s is at port %d, not %d", name, port, server.Port)
		}
	}
}
