package security_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

var port = regexp.MustCompile(`port \d+`)

// expectRefusals checks that each login fails as it does on Postgres, and before LISTEN could be sent.
func expectRefusals(t *testing.T, postgres *localpg.Server, proxy *cmdtest.Process) {
	t.Helper()
	for settings, code := range map[string]string{
		"password=not-" + secret:          "28P01",
		"user=absent":                     "28P01",
		"user=expired":                    "28P01",
		"user=nologin":                    "28000",
		"user=outsider":                   "42501",
		"dbname=absent":                   "3D000",
		"dbname=template0":                "55000",
		"options=-x":                      "42601",
		"options='-c nonsense=1'":         "42704",
		"options='-c work_mem=much'":      "22023",
		"options='-c log_statement=none'": "42501",
		"options='-c role=postgres'":      "42501",
	} {
		through, direct := dsn(proxy.Addr, "alice", settings), dsn(postgres.Addr(), "alice", settings)
		if got, want := ask(t, through, "session_user"), ask(t, direct, "session_user"); got != want || !strings.HasPrefix(got, "refused: "+code) {
			t.Errorf("pgx with %s\n got %s\nwant %s", settings, got, want)
		}
		complaint := func(dsn string) string { return port.ReplaceAllString(psql(t, postgres, dsn, "LISTEN news"), "") }
		if got, want := complaint(through), complaint(direct); got != want || !strings.Contains(got, "FATAL") {
			t.Errorf("psql with %s\n got %s\nwant %s", settings, got, want)
		}
	}
}

func terminateBackends(t *testing.T, postgres *localpg.Server) {
	t.Helper()
	run(t, postgres, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename IN ('alice', 'pgherald')")
	pgtest.Eventually(t, "the backends are gone", func() bool {
		return ask(t, postgres.DSN("postgres"), "SELECT count(*) FROM pg_stat_activity WHERE usename = 'alice'") == "0"
	})
}

func TestLoginsWithAPassword(t *testing.T) {
	postgres := startPostgres(t, localpg.Options{})
	for _, mode := range []string{"password", "scram"} {
		t.Run(mode, func(t *testing.T) {
			args := []string{"--auth", mode}
			if mode == "scram" { // the default, and the only one that needs to see verifiers
				args = nil
				run(t, postgres, manualSQL(t, 1))
			}
			run(t, postgres, "ALTER ROLE alice PASSWORD '"+password+"'")
			proxy := serve(t, serviceDSN(postgres), args...)
			alice := dsn(proxy.Addr, "alice")

			t.Run("refusals", func(t *testing.T) {
				expectLogin(t, alice, "alice") // a warm pool must not let anyone by
				expectRefusals(t, postgres, proxy)
				if got := psql(t, postgres, dsn(proxy.Addr, "alice", "password=''"), "SELECT 1"); !strings.Contains(got, "no password supplied") {
					t.Error(got)
				}
			})

			t.Run("the backend is the client's role", func(t *testing.T) {
				if got := ask(t, alice+" options='-c session_authorization=postgres'", "session_user"); got != "alice" && !strings.HasPrefix(got, "refused: 42501") {
					t.Errorf("asking for another role at start-up: %s", got)
				}
				got := psql(t, postgres, alice, "RESET SESSION AUTHORIZATION", "RESET ROLE", "SELECT session_user", "SET ROLE pgherald", "SELECT '"+secret+"'::int")
				if !strings.Contains(got, "alice") || !strings.Contains(got, `permission denied to set role "pgherald"`) {
					t.Error(got)
				}
			})

			t.Run("every backend is terminated", func(t *testing.T) {
				client, listener := pgtest.Connect(t, alice), listen(t, alice)
				value(t, client, "1")
				terminateBackends(t, postgres)
				expectTold(t, listener)
				if got := value(t, client, "session_user"); got != "alice" {
					t.Errorf("a client that was idle: %s", got)
				}
				expectDelivery(t, alice, alice)
			})

			t.Run("a revoked CONNECT", func(t *testing.T) {
				run(t, postgres, "REVOKE CONNECT ON DATABASE app FROM alice")
				expectLogin(t, alice, "refused: 42501")
				run(t, postgres, "GRANT CONNECT ON DATABASE app TO alice")
				expectLogin(t, alice, "alice")
			})

			t.Run("the password changes, then every backend is terminated", func(t *testing.T) {
				earlier, listener := pgtest.Connect(t, alice), listen(t, alice)
				run(t, postgres, "ALTER ROLE alice PASSWORD 'new-"+secret+"'")
				expectLogin(t, alice, "refused: 28P01")
				terminateBackends(t, postgres)
				expectTold(t, listener)
				renewed := alice + " password=new-" + secret
				expectDelivery(t, renewed, renewed)
				expectLogin(t, alice, "refused: 28P01")
				expectTold(t, earlier) // on Postgres its backend would have been terminated
			})
		})
	}
}

func TestSourcesOfVerifiers(t *testing.T) {
	postgres := startPostgres(t, localpg.Options{})

	t.Run("none, and the hint says what to grant", func(t *testing.T) {
		got := ask(t, dsn(serve(t, serviceDSN(postgres)).Addr, "alice"), "1")
		if !strings.HasPrefix(got, "refused: 08004") || !strings.Contains(got, "pg_authid") {
			t.Error(got)
		}
	})

	t.Run("a function that leaves superusers out", func(t *testing.T) {
		run(t, postgres, manualSQL(t, 2), "CREATE USER boss SUPERUSER PASSWORD '"+password+"'")
		proxy := serve(t, serviceDSN(postgres), "--auth-query", "SELECT * FROM pgherald_auth.verifier($1)")
		expectLogin(t, dsn(proxy.Addr, "alice"), "alice")
		expectLogin(t, dsn(proxy.Addr, "boss"), "refused: 28P01")
		expectRefusals(t, postgres, proxy)
	})

	t.Run("a user file from Windows", func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "userlist.txt")
		export := func() {
			lines := psql(t, postgres, postgres.DSN("postgres"), `SELECT format('"%s" "%s"', rolname, rolpassword) FROM pg_authid WHERE rolpassword IS NOT NULL`)
			check(t, os.WriteFile(path, []byte("\ufeff"+strings.ReplaceAll(lines+"\n", "\n", "\r\n")), 0o600))
		}
		export()
		proxy := serve(t, serviceDSN(postgres), "--auth-file", path)
		alice := dsn(proxy.Addr, "alice")
		expectDelivery(t, alice, alice)
		expectRefusals(t, postgres, proxy)

		run(t, postgres, "ALTER ROLE alice PASSWORD 'new-"+secret+"'")
		export()
		terminateBackends(t, postgres)
		expectLogin(t, alice, "refused: 28P01")
		expectLogin(t, alice+" password=new-"+secret, "alice")

		check(t, os.WriteFile(path, []byte("\n\"alice\" "+secret), 0o600))
		expectLogin(t, alice+" password=new-"+secret, "alice")
		proxy.AwaitLog("line 2")
	})
}

func TestTrustStillKeepsRolesOut(t *testing.T) {
	postgres := startPostgres(t, localpg.Options{HBA: "local all all trust\nhost all all 127.0.0.1/32 trust\n"})
	proxy := serve(t, serviceDSN(postgres), "--auth", "trust")
	for _, user := range []string{"alice", "expired", "absent", "nologin", "outsider"} {
		if got, want := ask(t, dsn(proxy.Addr, user), "session_user"), ask(t, dsn(postgres.Addr(), user), "session_user"); got != want {
			t.Errorf("%s\n got %s\nwant %s", user, got, want)
		}
	}
}

func TestPgHBAJudgesTheProxysConnection(t *testing.T) {
	postgres := startPostgres(t, localpg.Options{})
	run(t, postgres, manualSQL(t, 1))
	proxy := serve(t, serviceDSN(postgres))
	alice := dsn(proxy.Addr, "alice")
	listen(t, alice) // keeps the pool, and what it knows, alive

	path := filepath.Join(postgres.Dir, "data", "pg_hba.conf")
	rules, err := os.ReadFile(path)
	check(t, err)
	check(t, os.WriteFile(path, append([]byte("host all alice 127.0.0.1/32 reject\n"), rules...), 0o600))
	run(t, postgres, "SELECT pg_reload_conf()")
	const rejected = "refused: 28000 FATAL pg_hba.conf rejects"
	pgtest.Eventually(t, "Postgres has reloaded", func() bool { return strings.HasPrefix(ask(t, dsn(postgres.Addr(), "alice"), "1"), rejected) })

	expectLogin(t, dsn(serve(t, serviceDSN(postgres)).Addr, "alice"), rejected)
	expectLogin(t, alice, rejected)
}

func TestOnlyAdminsReachTheConsole(t *testing.T) {
	postgres := startPostgres(t, localpg.Options{})
	run(t, postgres, manualSQL(t, 1))
	for _, mode := range []string{"scram", "password"} {
		proxy := serve(t, serviceDSN(postgres), "--auth", mode, "--admin-users", "alice,nologin,expired,absent")
		for settings, want := range map[string]string{
			"user=alice": "upstream", "password=wrong": "FATAL", "user=outsider": "FATAL", "user=nologin": "FATAL", "user=expired": "FATAL", "user=absent": "FATAL",
		} {
			if got := psql(t, postgres, dsn(proxy.Addr, "alice", "dbname=pgherald", settings), "SHOW CONFIG"); !strings.Contains(got, want) || strings.Contains(got, secret) {
				t.Errorf("%s, %s: %s", mode, settings, got)
			}
		}
	}
}

func TestUnixSocketsOnBothSides(t *testing.T) {
	postgres := startPostgres(t, localpg.Options{})
	run(t, postgres, manualSQL(t, 1))
	for _, mode := range []string{"scram", "password"} {
		dir := socketDir(t)
		proxy := serve(t, serviceDSN(postgres, "host="+postgres.Dir), "--auth", mode, "--unix-socket-dir", dir)
		alice := dsn(proxy.Addr, "alice", "host="+dir)
		expectDelivery(t, alice, alice)
		expectLogin(t, alice+" password=wrong", "refused: 28P01")
		if got := psql(t, postgres, alice, "SELECT session_user, inet_client_addr() IS NULL"); got != "alice|t" {
			t.Errorf("%s: %s", mode, got)
		}
	}
}

// socketDir is short, as the path of a socket must be.
func socketDir(t *testing.T) string {
	dir, err := os.MkdirTemp("", "socket")
	check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func TestWritesAndListenFollowAFailover(t *testing.T) {
	primary := startPostgres(t, localpg.Options{})
	run(t, primary, manualSQL(t, 1))
	pgtest.Exec(t, primary.DSN("app"), "CREATE TABLE written (port int DEFAULT inet_server_port()); GRANT ALL ON written TO alice")
	standby := pgtest.Start(t, localpg.Options{StandbyOf: primary})
	proxy := serve(t, serviceDSN(primary, fmt.Sprintf("host=127.0.0.1,127.0.0.1 port=%d,%d", standby.Port, primary.Port)))
	alice := dsn(proxy.Addr, "alice")
	client := pgtest.Connect(t, alice)
	expectWriteOn := func(server *localpg.Server) {
		t.Helper()
		var port int
		if check(t, client.QueryRow(patient(t), "INSERT INTO written DEFAULT VALUES RETURNING port").Scan(&port)); port != server.Port {
			t.Fatalf("written on port %d, want %d", port, server.Port)
		}
	}
	expectWriteOn(primary)
	listener := listen(t, alice)

	primary.Stop()
	expectTold(t, listener)
	expectLogin(t, alice, "refused: 08006 FATAL could not find the Postgres primary")

	// The old primary is back, as a standby, before the other is promoted.
	check(t, os.WriteFile(filepath.Join(primary.Dir, "data", "standby.signal"), nil, 0o644))
	check(t, primary.Restart(t.Context()))
	run(t, standby, "SELECT pg_promote()")
	expectWriteOn(standby)
	expectDelivery(t, alice, standby.DSN("app"))
	expectDelivery(t, standby.DSN("app"), alice)
}
