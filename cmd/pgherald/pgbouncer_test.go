package main

import (
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestPgBouncersSettingsKeepTheirMeaning(t *testing.T) {
	t.Parallel()
	database := pgtest.Database(t, pgtest.Shared(t))
	role := database + "_reader"
	pgtest.Exec(t, pgtest.Shared(t).DSN("postgres"), "CREATE ROLE "+role+" LOGIN")
	p := serveShared(t, "--config", configFile(t, fmt.Sprintf(`
		console_alias = "pgbouncer"
		stats_users = [%[2]q]
		log_connections = true
		log_disconnections = true
		application_name_add_host = true
		min_pool_size = 2
		reserve_pool_timeout = "50ms"
		[databases.old]
		dbname = %[1]q
		pool_size = 1
		min_pool_size = 0
		reserve_pool_size = 1
		[roles.%[2]s]
		max_user_connections = 1`, database, role)))
	as := func(dsn string) string { return strings.Replace(dsn, "postgres@", role+"@", 1) }
	console := pgtest.Connect(t, as(p.DSN("pgbouncer")))
	for _, command := range []string{"PAUSE", "KILL old", "KILL_CLIENT 1", "DISABLE old", "RELOAD", "SHUTDOWN"} {
		_, err := console.Exec(patiently(t), command)
		wantSQLState(t, err, "42501")
	}

	aliased, plain := pgtest.Connect(t, p.DSN("old")+"&application_name=web"), pgtest.Connect(t, p.DSN(database))
	address := aliased.PgConn().Conn().LocalAddr().String()
	if got := queryValue[string](t, aliased, "SELECT current_database() || ', ' || current_setting('application_name')"); got != database+", web - "+address {
		t.Errorf("got %q", got)
	}
	mustExec(t, aliased, "LISTEN a")
	mustExec(t, plain, "NOTIFY a")
	if _, err := aliased.WaitForNotification(patiently(t)); err != nil {
		t.Fatal(err)
	}
	wantRow(t, console, "SHOW POOLS", "database="+database+" sv_idle=2")

	mustExec(t, aliased, "BEGIN; SELECT 1")
	mustExec(t, pgtest.Connect(t, p.DSN("old")), "BEGIN; SELECT 'from the reserve'")
	wantRow(t, console, "SHOW DATABASES", "name=old database="+database+" pool_size=1 min_pool_size=0 reserve_pool=1 current_connections=2 current_client_connections=2 paused=0")

	first, second := pgtest.Connect(t, as(p.DSN(database))), pgtest.Connect(t, as(p.DSN("postgres")))
	mustExec(t, first, "BEGIN; SELECT 1")
	answer := inBackground(t, second, "SELECT now()")
	wantRow(t, console, "SHOW POOLS", "database=postgres cl_waiting=1 user="+role)
	wantRow(t, console, "SHOW USERS", "name="+role+" max_user_connections=1 current_connections=1 current_client_connections=2")
	mustExec(t, first, "COMMIT")
	mustSucceed(t, answer)

	_ = aliased.Close(t.Context())
	p.AwaitLog(`level=INFO msg="client connected" database=old user=postgres address=` + address)
	p.AwaitLog(`level=INFO msg="client disconnected" reason=client_left database=old user=postgres address=` + address)

	// What monitoring agents for PgBouncer ask for.
	wantRow(t, console, "SHOW LISTS;", "list=pools items=4")
	wantRow(t, console, "SHOW CONFIG;", "key=max_user_connections value=0")
	wantRow(t, console, "SHOW CONFIG;", "key=max_client_conn value=20000")
	wantRow(t, console, "SHOW POOLS;", "database=old sv_used=0 sv_tested=0")
	wantText(t, psql(t, p.DSN("pgbouncer"), "SHOW STATS_AVERAGES", "SHOW TOTALS"), "|xact_count|query_count|bytes_received|bytes_sent|", "\ntotal_client_bytes|", "\navg_server_bytes|")
	wantText(t, psql(t, p.DSN("pgbouncer"), "SET extra_float_digits = 3", "SET default_pool_size=3", "set Pool_Mode to 'session'"),
		"SET\n", "Change pool_size in the configuration file", "cannot change pool_mode")
	var queries int64
	for _, row := range showRows(t, console, "SHOW stats_totals;", pgx.QueryExecModeSimpleProtocol) {
		wantText(t, strings.Join(row, " "), "database=", " xact_count=", " bytes_received=", " bytes_sent=", " wait_time=")
		var count int64
		_, _ = fmt.Sscanf(row[3], "query_count=%d", &count)
		queries += count
	}
	if wantRow(t, console, "SHOW TOTALS", fmt.Sprint("name=total_query_count value=", queries)); queries == 0 {
		t.Error("no query was counted")
	}
}

func TestKillDisableAndEnable(t *testing.T) {
	t.Parallel()
	database := pgtest.Database(t, pgtest.Shared(t))
	p := serveShared(t)
	console, bystander := pgtest.Connect(t, p.DSN("pgherald")), pgtest.Connect(t, p.DSN("postgres"))
	chosen, busy := pgtest.Connect(t, p.DSN(database)), pgtest.Connect(t, p.DSN(database))
	mustExec(t, chosen, "SELECT 1")
	mustExec(t, chosen, "NOTIFY a")
	wantRow(t, console, "SHOW CLIENTS", fmt.Sprintf("id=%d query_count=2 notify_count=1", chosen.PgConn().PID()))
	mustExec(t, console, fmt.Sprint("KILL_CLIENT ", chosen.PgConn().PID()))
	_, err := chosen.WaitForNotification(patiently(t))
	wantSQLState(t, err, "57P01")
	_, err = console.Exec(patiently(t), "KILL_CLIENT 7")
	wantSQLState(t, err, "42704")

	mustExec(t, console, "DISABLE "+database)
	wantSQLState(t, selectOnce(patiently(t), p.DSN(database)), "55000")
	wantRow(t, console, "SHOW DATABASES", "name="+database+" disabled=1")
	answer := inBackground(t, busy, "SELECT pg_sleep(600)")
	mustExec(t, console, "ENABLE "+database)
	sleepers := func(want int) {
		pgtest.Eventually(t, "the query runs, or has ended", func() bool {
			return queryValue[int](t, bystander, "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = '"+database+"'") == want
		})
	}
	sleepers(1)
	mustExec(t, console, "KILL "+database)
	wantSQLState(t, <-answer, "57P01")
	sleepers(0)

	late := make(chan error, 1)
	go func() { late <- runOnce(patiently(t), p.DSN(database), "SELECT now()") }()
	wantRow(t, console, "SHOW POOLS", "database="+database+" paused=1 cl_waiting=1")
	mustExec(t, console, "RESUME "+database)
	mustSucceed(t, late)
}

func TestShutdownFromTheConsole(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"", "WAIT_FOR_SERVERS", "wait_for_clients"} {
		p := serveShared(t, "--http-listen", "127.0.0.1:0")
		client := pgtest.Connect(t, p.DSN("postgres"))
		mustExec(t, client, "BEGIN; SELECT 1")
		mustExec(t, pgtest.Connect(t, p.DSN("pgherald")), "SHUTDOWN "+how)
		if how != "" {
			awaitReadiness(t, p, http.StatusServiceUnavailable, "draining")
			pgtest.Eventually(t, "new clients are refused", func() bool { return selectOnce(patiently(t), p.DSN("postgres")) != nil })
			mustExec(t, client, "COMMIT")
		}
		if how == "wait_for_clients" {
			mustExec(t, client, "SELECT pg_sleep(1.1)")
			mustExec(t, client, "SELECT 1")
			_ = client.Close(t.Context())
		}
		if err := p.Wait(); err != nil || strings.Contains(p.Log(), "have not finished") && how != "" {
			t.Fatalf("%q: %v", how, err)
		}
	}
}

func TestADrainWaitsForAPinnedClient(t *testing.T) {
	t.Parallel()
	database := pgtest.Database(t, pgtest.Shared(t))
	p := serveShared(t, "--drain-timeout", "0")
	migrator, idle := pgtest.Connect(t, p.DSN(database)), pgtest.Connect(t, p.DSN(database))
	mustExec(t, migrator, "SELECT pg_advisory_lock(1)")
	p.Signal(syscall.SIGTERM)
	_, err := idle.WaitForNotification(patiently(t))
	wantSQLState(t, err, "57P01")
	mustExec(t, migrator, "CREATE TABLE step_one ()")
	if queryValue[bool](t, pgtest.Connect(t, pgtest.Shared(t).DSN(database)), "SELECT pg_try_advisory_lock(1)") {
		t.Error("a second migrator got the lock")
	}
	mustExec(t, migrator, "SELECT pg_advisory_unlock(1)")
	if err := p.Wait(); err != nil {
		t.Fatal(err)
	}
}

func TestAReplacedProcessServesItsClientsAndTheirCancels(t *testing.T) {
	t.Parallel()
	database := pgtest.Database(t, pgtest.Shared(t))
	old := serveShared(t, "--so-reuseport", "--drain-timeout", "0")
	listener, busy := pgtest.Connect(t, old.DSN(database)), pgtest.Connect(t, old.DSN(database))
	mustExec(t, listener, "LISTEN a")
	next := cmdtest.Serve(t, pgtest.Shared(t).DSN("postgres"), "--so-reuseport", "--listen", old.Addr)
	old.Signal(syscall.SIGTERM)
	old.AwaitLog("draining")
	mustExec(t, busy, "SELECT pg_sleep(1.5)") // beyond the old process's first look at its clients

	client := pgtest.Connect(t, next.DSN(database))
	answer := inBackground(t, busy, "SELECT pg_sleep(600)")
	pgtest.Eventually(t, "the query runs", func() bool {
		return queryValue[bool](t, client, "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database())")
	})
	if err := busy.PgConn().CancelRequest(patiently(t)); err != nil {
		t.Fatal(err)
	}
	wantSQLState(t, <-answer, "57014")
	mustExec(t, client, "NOTIFY a")
	if _, err := listener.WaitForNotification(patiently(t)); err != nil {
		t.Fatal(err)
	}
	_, _ = listener.Close(t.Context()), busy.Close(t.Context())
	if err := old.Wait(); err != nil {
		t.Fatal(err)
	}
}

func TestRulesSeeADatabaseAsTheClientNamesIt(t *testing.T) {
	t.Parallel()
	rules := configFile(t, "host postgres,allowed all all trust\n")
	aliases := configFile(t, "[databases.allowed]\ndbname = 'template1'\n[databases.refused]\ndbname = 'postgres'\n")
	p := cmdtest.Serve(t, pgtest.Start(t, localpg.Options{}).DSN("postgres"), "--auth", "hba", "--auth-hba-file", rules, "--config", aliases)
	for _, database := range []string{"postgres", "allowed"} {
		mustExec(t, pgtest.Connect(t, p.DSN(database)), "SELECT 1")
	}
	for _, database := range []string{"template1", "refused"} {
		wantSQLState(t, selectOnce(patiently(t), p.DSN(database)), "28000")
	}
}
