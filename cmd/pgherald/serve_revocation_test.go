package main

import (
	"fmt"
	"net"
	"os/user"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

const rulesWithPasswords = "local all all trust\nhost all postgres,trusted 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"

func dsnAs(p *cmdtest.Process, credentials string) string {
	return strings.Replace(p.DSN("postgres"), "postgres@", credentials+"@", 1)
}

func terminateRole(t *testing.T, direct *pgx.Conn, role string) {
	t.Helper()
	mustExec(t, direct, "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE usename = '"+role+"'")
}

func wantEvicted(t *testing.T, conn *pgx.Conn) {
	t.Helper()
	_, err := conn.WaitForNotification(patiently(t))
	wantSQLState(t, err, "57P01")
}

func TestRevokedRolesAreKeptOut(t *testing.T) {
	t.Parallel()
	postgres := pgtest.Start(t, localpg.Options{HBA: rulesWithPasswords})
	direct := pgtest.Connect(t, postgres.DSN("postgres"))
	p := cmdtest.Serve(t, postgres.DSN("postgres"), "--auth", "scram")
	newClient := func(t *testing.T, role string) *pgx.Conn {
		mustExec(t, direct, "CREATE USER "+role+" PASSWORD 'old'")
		conn := pgtest.Connect(t, dsnAs(p, role+":old"))
		mustExec(t, conn, "SELECT now()")
		return conn
	}

	t.Run("after many quick logins", func(t *testing.T) {
		mustExec(t, direct, "CREATE USER frequent PASSWORD 'old'")
		for range 130 {
			_ = pgtest.Connect(t, dsnAs(p, "frequent:old")).Close(t.Context())
		}
		mustExec(t, direct, "ALTER ROLE frequent NOLOGIN PASSWORD 'new'")
		wantSQLState(t, selectOnce(patiently(t), dsnAs(p, "frequent:old")), "28P01")
	})

	t.Run("idle clients", func(t *testing.T) {
		rotated, terminated := newClient(t, "rotated"), newClient(t, "terminated")
		mustExec(t, direct, "ALTER ROLE rotated PASSWORD 'new'")
		terminateRole(t, direct, "terminated")

		changed, barred, dropped := newClient(t, "changed"), newClient(t, "barred"), newClient(t, "dropped")
		trusted, reversed := newClient(t, "trusted"), newClient(t, "reversed")
		terminateRole(t, direct, "reversed")
		mustExec(t, direct, "ALTER ROLE changed PASSWORD 'new'; ALTER ROLE trusted PASSWORD 'new'; ALTER ROLE barred NOLOGIN")
		mustExec(t, direct, "DROP ROLE dropped; CREATE USER dropped PASSWORD 'old'")
		renewed := pgtest.Connect(t, dsnAs(p, "changed:new"))
		for _, role := range []string{"changed", "trusted", "barred"} {
			terminateRole(t, direct, role)
		}
		for _, conn := range []*pgx.Conn{changed, trusted, barred, dropped} {
			wantEvicted(t, conn)
		}
		mustExec(t, direct, "ALTER ROLE reversed PASSWORD 'new'")
		wantEvicted(t, reversed)
		for _, conn := range []*pgx.Conn{rotated, terminated, renewed} {
			mustExec(t, conn, "SELECT now()")
		}
	})

	t.Run("a reject in pg_hba.conf", func(t *testing.T) {
		connected := newClient(t, "rejected")
		load := func(rules string, admits bool) {
			saveFile(t, filepath.Join(postgres.Dir, "data", "pg_hba.conf"), rules)
			mustExec(t, direct, "SELECT pg_reload_conf()")
			pgtest.Eventually(t, "Postgres has reloaded", func() bool {
				return (selectOnce(patiently(t), "postgres://rejected:old@"+postgres.Addr()+"/postgres") == nil) == admits
			})
		}
		load("host all rejected all reject\n"+rulesWithPasswords, false)
		for range 3 {
			wantSQLState(t, selectOnce(patiently(t), dsnAs(p, "rejected:old")), "28000")
		}
		mustExec(t, connected, "SELECT now()")
		load(rulesWithPasswords, true)
		mustExec(t, pgtest.Connect(t, dsnAs(p, "rejected:old")), "SELECT now()")
	})
}

// startDirectory answers LDAP's simple bind, whatever its password, with success until refusing is set.
func startDirectory(t *testing.T, refusing *atomic.Bool) (port int) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	link.Serve(t, listener, func(conn net.Conn) {
		request, result := make([]byte, 4096), "\x00"
		_, _ = conn.Read(request)
		if refusing.Load() {
			result = "\x31" // invalidCredentials
		}
		_, _ = conn.Write([]byte("\x30\x0c\x02\x01\x01\x61\x07\x0a\x01" + result + "\x04\x00\x04\x00"))
		_, _ = conn.Read(request)
		_ = conn.Close()
	})
	return listener.Addr().(*net.TCPAddr).Port
}

func TestClientsOutlastAPasswordOfTheDirectoryUntilTheirBackendsAreTerminated(t *testing.T) {
	t.Parallel()
	var refusing atomic.Bool
	rule := fmt.Sprintf("host all listed all ldap ldapserver=127.0.0.1 ldapport=%d ldapprefix=\"cn=\"\n", startDirectory(t, &refusing))
	postgres := pgtest.Start(t, localpg.Options{HBA: rule + rulesWithPasswords})
	direct := pgtest.Connect(t, postgres.DSN("postgres"))
	mustExec(t, direct, "CREATE USER listed")
	p := cmdtest.Serve(t, postgres.DSN("postgres"), "--auth", "password")
	holder, other := pgtest.Connect(t, dsnAs(p, "listed:old")), pgtest.Connect(t, dsnAs(p, "listed:old"))
	mustExec(t, holder, "BEGIN; SELECT now()")
	refusing.Store(true)
	answer := inBackground(t, other, "SELECT now()")
	p.AwaitLog("cannot open a backend")
	mustExec(t, holder, "COMMIT")
	mustSucceed(t, answer)

	terminateRole(t, direct, "listed")
	wantEvicted(t, holder)
	wantEvicted(t, other)
}

func TestPeerRulesAndTheOwnAccountAtTheConsole(t *testing.T) {
	t.Parallel()
	account, err := user.Current()
	if err != nil {
		t.Fatal(err)
	}
	postgres := pgtest.Start(t, localpg.Options{})
	pgtest.Exec(t, postgres.DSN("postgres"), "CREATE USER stranger")
	if account.Username != "postgres" {
		pgtest.Exec(t, postgres.DSN("postgres"), "CREATE USER "+pgx.Identifier{account.Username}.Sanitize())
	}
	rules, sockets := configFile(t, "local all all peer\nhost all all all scram-sha-256\n"), t.TempDir()
	p := cmdtest.Serve(t, postgres.DSN("postgres"), "--auth", "hba", "--auth-hba-file", rules, "--unix-socket-dir", sockets,
		"--console-alias", "pgbouncer")
	_, port, _ := strings.Cut(p.Addr, ":")
	local := func(role, database string) string {
		return fmt.Sprintf("host=%s port=%s user=%s dbname=%s", sockets, port, role, database)
	}
	mustExec(t, pgtest.Connect(t, local(account.Username, "postgres")), "SELECT now()")
	wantText(t, fmt.Sprint(selectOnce(patiently(t), local("stranger", "postgres"))), "Peer authentication failed")

	mustExec(t, pgtest.Connect(t, local("pgbouncer", "pgbouncer")), "RECONNECT")
	wantSQLState(t, selectOnce(patiently(t), local("pgbouncer", "postgres")), "28000")
	wantSQLState(t, selectOnce(patiently(t), "postgres://pgbouncer:guess@"+p.Addr+"/pgbouncer"), "28P01")

	saveFile(t, rules, "local all all reject\n")
	p.Signal(syscall.SIGHUP)
	p.AwaitLog("msg=reloaded")
	wantSQLState(t, selectOnce(patiently(t), local("pgbouncer", "pgbouncer")), "28000")
}

func TestTheServiceRoleFollowsItsPasswordCommand(t *testing.T) {
	t.Parallel()
	postgres := pgtest.Start(t, localpg.Options{HBA: rulesWithPasswords})
	direct := pgtest.Connect(t, postgres.DSN("postgres"))
	mustExec(t, direct, "CREATE USER service PASSWORD 'token-one'")
	token := filepath.Join(t.TempDir(), "token")
	saveFile(t, token, "token-one\r\n")
	p := cmdtest.Serve(t, "postgres://service@"+postgres.Addr()+"/postgres", "--upstream-password-command", "cat "+token)
	client := pgtest.Connect(t, dsnAs(p, "service"))
	mustExec(t, client, "SELECT now()")

	saveFile(t, token, "token-two\n")
	mustExec(t, direct, "ALTER ROLE service PASSWORD 'token-two'")
	terminateRole(t, direct, "service")
	pgtest.Eventually(t, "the new token is used", func() bool { return selectOnce(patiently(t), dsnAs(p, "service")) == nil })
	mustExec(t, client, "LISTEN news; SELECT now()")
	if strings.Contains(p.Log(), "token-") {
		t.Error("the log has a token")
	}
}

func TestASwitchedAddressIsNoticedBeforeTheNewBackendIsUsed(t *testing.T) {
	t.Parallel()
	first, second := primaryAndStandby(t)
	address := link.New(t, first.Addr())
	p := cmdtest.Serve(t, upstreamAt(address.Addr))
	busy, other := pgtest.Connect(t, p.DSN("postgres")), pgtest.Connect(t, p.DSN("postgres"))
	mustExec(t, busy, "BEGIN; INSERT INTO t VALUES (1)")
	promoteAndSwitch(t, p, address, second)

	if port := queryValue[int](t, other, "SELECT inet_server_port()"); port != second.Port {
		t.Fatalf("the new backend is on port %d", port)
	}
	mustExec(t, other, "BEGIN; INSERT INTO t VALUES (2)")
	if _, err := busy.Exec(patiently(t), "COMMIT"); err == nil {
		t.Error("the old server has taken a write after the new one")
	}
	address.AwaitNoneTo(t, first.Addr())
	mustExec(t, other, "COMMIT")
}
