package main

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// upstreamAt has a timeout so long that a drill fails if anything waits for it.
func upstreamAt(hosts ...string) string {
	return "postgres://postgres@" + strings.Join(hosts, ",") + "/postgres?sslmode=disable&connect_timeout=600"
}

func primaryAndStandby(t *testing.T) (primary, standby *localpg.Server) {
	primary = pgtest.Start(t, localpg.Options{})
	pgtest.Exec(t, primary.DSN("postgres"), "CREATE TABLE t (n int)")
	return primary, pgtest.Start(t, localpg.Options{StandbyOf: primary})
}

func restart(t *testing.T, server *localpg.Server) {
	t.Helper()
	if err := server.Restart(t.Context()); err != nil {
		t.Fatal(err)
	}
}

func inBackground(t *testing.T, conn *pgx.Conn, sql string) <-chan error {
	done, ctx := make(chan error, 1), patiently(t)
	go func() { done <- conn.PgConn().Exec(ctx, sql).Close() }()
	return done
}

func mustSucceed(t *testing.T, outcomes ...<-chan error) {
	t.Helper()
	for _, outcome := range outcomes {
		if err := <-outcome; err != nil {
			t.Fatal(err)
		}
	}
}

// awaitWrites is an application that connects again after each failure.
func awaitWrites(t *testing.T, p *cmdtest.Process, to *localpg.Server) {
	t.Helper()
	began := time.Now()
	pgtest.Eventually(t, "writes reach the new primary", func() bool {
		conn, err := pgx.Connect(patiently(t), p.DSN("postgres"))
		if err != nil {
			return false
		}
		defer func() { _ = conn.Close(t.Context()) }()
		var port int
		return conn.QueryRow(patiently(t), "INSERT INTO t VALUES (1) RETURNING inet_server_port()").Scan(&port) == nil && port == to.Port
	})
	t.Logf("writes work after %v", time.Since(began).Round(time.Millisecond))
}

func TestAPrimaryThatHangsIsLeftAndCutOff(t *testing.T) {
	t.Parallel()
	first, second := primaryAndStandby(t)
	direct, switched := link.New(t, first.Addr()), link.New(t, first.Addr())
	servers := []*cmdtest.Process{
		cmdtest.Serve(t, upstreamAt(direct.Addr, second.Addr()), "--pool-size", "2", "--http-listen", "127.0.0.1:0"),
		cmdtest.Serve(t, upstreamAt(switched.Addr), "--pool-size", "2", "--http-listen", "127.0.0.1:0"),
	}
	var pinned, busy, waiting []*pgx.Conn
	for _, p := range servers {
		awaitReadiness(t, p, http.StatusOK, "ok")
		dsn := p.DSN("postgres")
		pinned, busy, waiting = append(pinned, pgtest.Connect(t, dsn)), append(busy, pgtest.Connect(t, dsn)), append(waiting, pgtest.Connect(t, dsn))
		mustExec(t, pinned[len(pinned)-1], "CREATE TEMP TABLE pin ()")
		mustExec(t, busy[len(busy)-1], "BEGIN; INSERT INTO t VALUES (1)")
	}

	direct.Hang()
	switched.Hang()
	var commits, writes []<-chan error
	for i := range servers {
		commits, writes = append(commits, inBackground(t, busy[i], "COMMIT")), append(writes, inBackground(t, waiting[i], "INSERT INTO t VALUES (2)"))
	}
	pgtest.Exec(t, second.DSN("postgres"), "SELECT pg_promote()")
	switched.Redirect(second.Addr())
	promoted := time.Now()
	mustSucceed(t, writes...)
	t.Logf("waiting clients are served %v after the promotion", time.Since(promoted).Round(time.Millisecond))

	direct.Heal()
	switched.Heal()
	for i, p := range servers {
		_, told := pinned[i].WaitForNotification(patiently(t))
		for _, err := range []error{<-commits[i], told} {
			wantSQLState(t, err, "08006")
			wantText(t, err.Error(), "the primary has moved")
		}
		awaitWrites(t, p, second)
	}
	direct.AwaitNoneTo(t, first.Addr())
	switched.AwaitNoneTo(t, first.Addr())
	if count := queryValue[int](t, pgtest.Connect(t, second.DSN("postgres")), "SELECT count(*) FROM t WHERE n = 2"); count != 2 {
		t.Errorf("the new primary has %d of the 2 writes that were acknowledged", count)
	}
}

func TestAPlannedSwitchover(t *testing.T) {
	t.Parallel()
	first, second := primaryAndStandby(t)
	address := link.New(t, first.Addr())
	serve := func(dsn string) *cmdtest.Process { return cmdtest.Serve(t, dsn, "--http-listen", "127.0.0.1:0") }
	listed, plain := serve(upstreamAt(first.Addr(), second.Addr())), serve(upstreamAt(address.Addr))
	choosy, reading := serve(upstreamAt(address.Addr)+"&target_session_attrs=read-write"), serve(upstreamAt(first.Addr(), second.Addr())+"&target_session_attrs=standby")
	onStandby := serve(upstreamAt(second.Addr()))
	for _, p := range []*cmdtest.Process{listed, plain, choosy, reading, onStandby} {
		awaitReadiness(t, p, http.StatusOK, "ok")
	}
	reader, patient, listener := pgtest.Connect(t, onStandby.DSN("postgres")), pgtest.Connect(t, choosy.DSN("postgres")), pgtest.Connect(t, listed.DSN("postgres"))
	for _, conn := range []*pgx.Conn{reader, pgtest.Connect(t, reading.DSN("postgres"))} {
		if !queryValue[bool](t, conn, "SELECT pg_is_in_recovery()") {
			t.Error("a proxy that is meant for a standby is on the primary")
		}
	}
	mustExec(t, reader, "SELECT pg_advisory_lock(1)")
	mustExec(t, listener, "LISTEN a")

	first.Stop()
	_, err := listener.WaitForNotification(patiently(t))
	wantSQLState(t, err, "08006")
	pgtest.Exec(t, second.DSN("postgres"), "SELECT pg_promote()")
	listener = pgtest.Connect(t, listed.DSN("postgres"))
	mustExec(t, listener, "LISTEN a")
	if err := os.WriteFile(filepath.Join(first.Dir, "data", "standby.signal"), nil, 0o666); err != nil {
		t.Fatal(err)
	}
	restart(t, first)

	// The address still leads to the old primary, which is now a standby.
	plain.AwaitLog("Postgres has restarted")
	stuck := pgtest.Connect(t, plain.DSN("postgres"))
	_, err = stuck.Exec(patiently(t), "INSERT INTO t VALUES (1)")
	wantSQLState(t, err, "25006")
	written := inBackground(t, patient, "INSERT INTO t VALUES (1)")
	wantRow(t, pgtest.Connect(t, choosy.DSN("pgherald")), "SHOW POOLS", "cl_waiting=1")
	address.Redirect(second.Addr())
	awaitWrites(t, plain, second)
	mustSucceed(t, written)
	address.AwaitNoneTo(t, first.Addr())

	listed.AwaitLog("the primary has moved")
	mustExec(t, pgtest.Connect(t, listed.DSN("postgres")), "NOTIFY a, 'closed only once'")
	if _, err := listener.WaitForNotification(patiently(t)); err != nil {
		t.Errorf("the listener was closed again: %v", err)
	}
	onStandby.AwaitLog("the standby has been promoted")
	if !queryValue[bool](t, reader, "SELECT pg_advisory_unlock(1)") {
		t.Error("a client of the promoted standby lost its lock")
	}
	if port := queryValue[int](t, pgtest.Connect(t, reading.DSN("postgres")), "SELECT inet_server_port()"); port != first.Port {
		t.Errorf("target_session_attrs=standby leads to port %d", port)
	}
}

// promoteAndSwitch points the address at the standby, and leaves the old primary running.
func promoteAndSwitch(t *testing.T, p *cmdtest.Process, address *link.Link, standby *localpg.Server) {
	t.Helper()
	wantRow(t, pgtest.Connect(t, p.DSN("pgherald")), "SHOW LISTS", "list=max_servers items=268") // the first check has been made
	pgtest.Exec(t, standby.DSN("postgres"), "SELECT pg_promote()")
	address.Redirect(standby.Addr())
}

func TestASwitchedAddressIsFollowedThoughTheOldPrimaryAnswers(t *testing.T) {
	t.Parallel()
	first, second := primaryAndStandby(t)
	address := link.New(t, first.Addr())
	p := cmdtest.Serve(t, upstreamAt(address.Addr))
	listener, busy := pgtest.Connect(t, p.DSN("postgres")), pgtest.Connect(t, p.DSN("postgres"))
	mustExec(t, listener, "LISTEN a")
	mustExec(t, busy, "BEGIN; INSERT INTO t VALUES (1)")
	promoteAndSwitch(t, p, address, second)

	// This needs a new backend, whose NOTIFY the listener cannot hear.
	awaitWrites(t, p, second)
	for _, conn := range []*pgx.Conn{listener, busy} {
		_, err := conn.WaitForNotification(patiently(t))
		wantSQLState(t, err, "08006")
	}
	address.AwaitNoneTo(t, first.Addr())
}

func TestClientsWaitWhilePostgresIsAway(t *testing.T) {
	t.Parallel()
	postgres := pgtest.Start(t, localpg.Options{})
	p := cmdtest.Serve(t, postgres.DSN("postgres"), "--http-listen", "127.0.0.1:0")
	console, client := pgtest.Connect(t, p.DSN("pgherald")), pgtest.Connect(t, p.DSN("postgres"))
	for _, paused := range []bool{true, false} {
		if mustExec(t, client, "SELECT 1"); paused {
			mustExec(t, console, "PAUSE")
		}
		postgres.Stop()
		wantText(t, wantMetrics(t, p, "pgherald_postgres_up 0"), "\npgherald_jobs_up 0")
		wantRow(t, console, "SHOW LISTS", "list=used_servers items=0")
		if status, _ := httpGet(t, p, "/readyz"); (status == http.StatusOK) != paused {
			t.Errorf("/readyz is %d; paused: %v", status, paused)
		}
		login := make(chan error, 1)
		go func() { login <- selectOnce(patiently(t), p.DSN("postgres")) }()
		answer := inBackground(t, client, "SELECT now()")
		wantRow(t, console, "SHOW POOLS", "cl_waiting=1")
		wantRow(t, console, "SHOW LISTS", "list=login_clients items=1")

		restart(t, postgres)
		mustExec(t, console, "RESUME")
		mustSucceed(t, login, answer)
		wantMetrics(t, p, "pgherald_postgres_up 1")
	}
}

func TestPasswordsChangeUnderARunningServer(t *testing.T) {
	t.Parallel()
	postgres := pgtest.Start(t, localpg.Options{HBA: "local all all trust\nhost all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"})
	direct := pgtest.Connect(t, postgres.DSN("postgres"))
	mustExec(t, direct, "CREATE ROLE service SUPERUSER LOGIN PASSWORD 'one'; CREATE ROLE app LOGIN PASSWORD 'secret'")
	passfile := filepath.Join(t.TempDir(), "pgpass")
	saveFile(t, passfile, "*:*:*:service:one\n")
	address := link.New(t, postgres.Addr())
	settings := func(addr, more string) string {
		return fmt.Sprintf("upstream = 'postgres://service@%s/postgres?sslmode=disable&passfile=%s'\n%s", addr, passfile, more)
	}
	file := configFile(t, settings(address.Addr, ""))
	p := cmdtest.Start(t, "serve", "--config", file, "--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")
	reloads := 0
	reload := func(content string) {
		saveFile(t, file, content)
		p.Signal(syscall.SIGHUP)
		reloads++
		p.AwaitLogCount("msg=reloaded", reloads)
	}
	app := strings.Replace(p.DSN("postgres"), "postgres@", "app:secret@", 1)

	t.Run("a client's", func(t *testing.T) {
		holder, other := pgtest.Connect(t, app), pgtest.Connect(t, app)
		mustExec(t, holder, "SELECT 1")
		mustExec(t, pgtest.Connect(t, strings.Replace(p.DSN("pgherald"), "postgres@", "service:one@", 1)), "RECONNECT")
		pgtest.Eventually(t, "the idle clients have a backend again", func() bool {
			return queryValue[bool](t, direct, "SELECT count(*) = 1 AND bool_and(state = 'idle' AND query LIKE '%hashtextextended%') FROM pg_stat_activity WHERE usename = 'app'")
		})
		mustExec(t, direct, "ALTER ROLE app PASSWORD 'secret'") // the salt is new
		reload(settings(address.Addr, "server_lifetime = '1ms'\nserver_idle_timeout = '1ms'"))
		mustExec(t, holder, "BEGIN; SELECT 1")
		answer := inBackground(t, other, "SELECT now()")
		p.AwaitLog("cannot open a backend")
		mustExec(t, holder, "COMMIT")
		mustSucceed(t, answer)
		mustExec(t, holder, "BEGIN; SELECT 1") // on the backend that was kept
		answer = inBackground(t, other, "SELECT now()")
		mustExec(t, pgtest.Connect(t, app), "SELECT now()")
		mustSucceed(t, answer)
	})

	t.Run("the service role's, and the host", func(t *testing.T) {
		awaitReadiness(t, p, http.StatusOK, "ok")
		mustExec(t, direct, "ALTER ROLE service PASSWORD 'two'")
		awaitReadiness(t, p, http.StatusServiceUnavailable, "clients cannot log in")
		saveFile(t, passfile, "*:*:*:service:two\n")
		reload(settings(address.Addr, ""))
		awaitReadiness(t, p, http.StatusOK, "ok")

		client := pgtest.Connect(t, app)
		mustExec(t, client, "SELECT pg_advisory_lock(1)")
		reload(settings(postgres.Addr(), ""))
		p.AwaitLog("Postgres has a new address")
		mustExec(t, client, "SELECT pg_advisory_unlock(1)")
		mustExec(t, pgtest.Connect(t, app), "SELECT now()")
		address.AwaitNoneTo(t, postgres.Addr())

		reload(settings(postgres.Addr(), "auth_query = 'SELECT * FROM absent($1)'"))
		awaitReadiness(t, p, http.StatusServiceUnavailable, "clients cannot log in")
	})
}
