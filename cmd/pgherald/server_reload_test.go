package main

import (
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/pgherald/pgherald/cmd/internal/config"
	"github.com/pgherald/pgherald/internal/poolconfig"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
)

func saveFile(t *testing.T, path, content string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func configFile(t *testing.T, content string) string {
	t.Helper()
	return saveFile(t, filepath.Join(t.TempDir(), "pgherald.toml"), content)
}

func TestSIGHUPAppliesTheFileOrKeepsEverything(t *testing.T) {
	t.Parallel()
	file := configFile(t, "pool_size = 3\n")
	p := serveShared(t, "--config", file)
	client, console := pgtest.Connect(t, p.DSN("postgres")), pgtest.Connect(t, p.DSN("pgherald"))
	mustExec(t, client, "SELECT 1")
	wantRow(t, console, "SHOW POOLS", "database=postgres pool_size=3")

	saveFile(t, file, "\ufeffpool_size = 4\r\nmax_client_channels = 1\r\nso_reuseport = true\r\n")
	p.Signal(syscall.SIGHUP)
	p.AwaitLog("msg=reloaded")
	wantText(t, p.Log(), `only at a restart" keys=[so_reuseport]`)
	wantRow(t, console, "SHOW POOLS", "database=postgres pool_size=4")
	wantRow(t, console, "SHOW CONFIG", "key=pool_size value=4 default=20 changeable=yes")
	wantRow(t, console, "SHOW CONFIG", "key=so_reuseport value=false changeable=no")
	client = pgtest.Connect(t, p.DSN("postgres"))
	mustExec(t, client, "LISTEN a")
	_, err := client.Exec(patiently(t), "LISTEN b")
	wantSQLState(t, err, "54000")

	for i, broken := range []string{"pool_sise = 1", "auth_file = 'missing.txt'", "client_tls_cert_file = 'missing'\nclient_tls_key_file = 'missing'"} {
		saveFile(t, file, "pool_size = 9\n"+broken)
		p.Signal(syscall.SIGHUP)
		p.AwaitLogCount("reload failed; the old settings stay", i+1)
		wantRow(t, console, "SHOW POOLS", "database=postgres pool_size=4")
		wantRow(t, console, "SHOW CONFIG", "key=pool_size value=4")
	}
	wantText(t, p.Log(), `pgherald.toml:2: unknown key \"pool_sise\"; the nearest valid key is \"pool_size\"`)
}

func TestSIGHUPReplacesTheCertificate(t *testing.T) {
	t.Parallel()
	oldAuthority, newAuthority := testcert.NewAuthority(t), testcert.NewAuthority(t)
	inUse, renewed := oldAuthority.Issue(t), newAuthority.Issue(t)
	p := serveShared(t, "--client-tls-cert-file", inUse.CertFile, "--client-tls-key-file", inUse.KeyFile, "--client-tls-sslmode", "require")
	trusting := func(authority *testcert.Authority) string {
		return fmt.Sprintf("postgres://postgres@%s/postgres?sslmode=verify-full&sslrootcert=%s", p.Addr, authority.CertFile)
	}
	connected := pgtest.Connect(t, trusting(oldAuthority))
	wantSQLState(t, selectOnce(patiently(t), p.DSN("postgres")), "28000")

	// Halfway through a renewal the two files do not match.
	saveFile(t, inUse.CertFile, string(renewed.CertPEM))
	p.Signal(syscall.SIGHUP)
	p.AwaitLog("reload failed")
	if err := selectOnce(patiently(t), trusting(oldAuthority)); err != nil {
		t.Fatal(err)
	}
	saveFile(t, inUse.KeyFile, string(renewed.KeyPEM))
	p.Signal(syscall.SIGHUP)
	p.AwaitLog("msg=reloaded")
	if err := selectOnce(patiently(t), trusting(newAuthority)); err != nil {
		t.Fatal(err)
	}
	mustExec(t, connected, "SELECT 1")
}

func TestOverridesApplyByDatabaseAndRole(t *testing.T) {
	t.Parallel()
	postgres := pgtest.Shared(t)
	database := pgtest.Database(t, postgres)
	role := database + "_role"
	pgtest.Exec(t, postgres.DSN("postgres"), "CREATE ROLE "+role+" LOGIN")
	settings := fmt.Sprintf(`
		pool_size = 5
		[databases.%s]
		pool_size = 6
		max_db_connections = 1
		query_wait_timeout = "1m"
		[roles.%s]
		pool_size = 7
		pool_mode = "session"`, database, role)
	file := configFile(t, settings)
	p := serveShared(t, "--config", file)
	asRole := func(database string) string { return strings.Replace(p.DSN(database), "postgres@", role+"@", 1) }
	for _, dsn := range []string{p.DSN("postgres"), asRole("postgres")} {
		mustExec(t, pgtest.Connect(t, dsn), "SELECT 1")
	}
	holder := pgtest.Connect(t, p.DSN(database))
	mustExec(t, holder, "BEGIN; SELECT 1")
	// The wait includes connecting, so it may be short only once the holder has its backend.
	saveFile(t, file, strings.Replace(settings, `"1m"`, `"50ms"`, 1))
	p.Signal(syscall.SIGHUP)
	p.AwaitLog("msg=reloaded")
	wantSQLState(t, selectOnce(patiently(t), asRole(database)), "53300")
	wantRow(t, pgtest.Connect(t, postgres.DSN("postgres")),
		"SELECT count(*) FROM pg_stat_activity WHERE datname = '"+database+"' AND usename = '"+role+"'", "count=0")
	console := pgtest.Connect(t, p.DSN("pgherald"))
	wantRow(t, console, "SHOW POOLS", "database=postgres user=postgres pool_size=5 pool_mode=transaction")
	wantRow(t, console, "SHOW POOLS", "database=postgres user="+role+" pool_size=7 pool_mode=session")
	wantRow(t, console, "SHOW POOLS", "database="+database+" user=postgres pool_size=6")
	wantRow(t, console, "SHOW CONFIG", "key=roles."+role+".pool_size value=7 changeable=yes")
}

// The server is never run, so nothing listens on the address.
func TestAReloadCannotTurnOnRemoteTrust(t *testing.T) {
	file := configFile(t, "auth = 'scram'")
	invoked, err := parse([]string{"serve", "--upstream", pgtest.Shared(t).DSN("postgres"), "--listen", "127.0.0.1:0", "--config", file})
	if err != nil {
		t.Fatal(err)
	}
	s, err := newServer(invoked, slog.New(slog.DiscardHandler), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer s.close()
	s.ports.clientAddrs = []*net.TCPAddr{{}}
	saveFile(t, file, "auth = 'trust'")
	if _, err := s.reload(); err == nil || !strings.Contains(err.Error(), "--allow-remote-trust") {
		t.Fatalf("got %v", err)
	}
}

func TestZeroMeansNoLimit(t *testing.T) {
	invoked, err := parse([]string{"serve", "--upstream", "host=unused", "--server-lifetime", "0", "--max-db-connections", "2",
		"--idle-transaction-timeout", "1m",
		"--config", configFile(t, "[databases.a]\nmax_db_connections = 0\nidle_transaction_timeout = 0\n[databases.b]")})
	if err != nil {
		t.Fatal(err)
	}
	got, err := invoked.serverSettings().proxySettings()
	a, b := got.Databases["a"].Over(got.Pool), got.Databases["b"].Over(got.Pool)
	a, b = a.Over(poolconfig.Defaults()).InForce(), b.Over(poolconfig.Defaults()).InForce()
	if err != nil || b.Lifetime != poolconfig.Forever || a.MaxDatabaseBackends != 0 || a.IdleInTransactionTimeout != 0 ||
		b.MaxDatabaseBackends != 2 || b.IdleInTransactionTimeout != time.Minute || b.Size != 20 {
		t.Fatalf("got %+v and %+v, %v", a, b, err)
	}
	shown := config.Setting{Key: "databases.a.idle_transaction_timeout", Value: "0", Reloadable: true}
	if list := config.Settings(invoked.parsed); !slices.Contains(list, shown) {
		t.Errorf("no %v in %v", shown, list)
	}
}

func TestATableRefusesTheOtherKindsLimit(t *testing.T) {
	for _, content := range []string{"[databases.a]\nmax_user_connections = 1", "[roles.a]\nmax_db_client_connections = 1"} {
		_, err := parse([]string{"serve", "--upstream=", "--config", configFile(t, content)})
		if err == nil || !strings.Contains(err.Error(), "unknown key") {
			t.Errorf("%q: got %v", content, err)
		}
	}
}
