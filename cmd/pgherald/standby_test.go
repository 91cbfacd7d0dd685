package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

const readingDatabases = `
[databases.fresh]
dbname = "postgres"
target = "standby"

[databases.stale]
dbname = "postgres"
target = "standby"
max_staleness = "10m"
`

func serveReaders(t *testing.T, servers []*localpg.Server, args ...string) *cmdtest.Process {
	var hosts []string
	for _, server := range servers {
		hosts = append(hosts, server.Addr())
	}
	return cmdtest.Serve(t, upstreamAt(hosts...), append(args, "--config", configFile(t, readingDatabases))...)
}

// awaitServer reads until a transaction lands on that server.
func awaitServer(t *testing.T, conn *pgx.Conn, server *localpg.Server) {
	t.Helper()
	pgtest.Eventually(t, "reads reach "+server.Addr(), func() bool {
		return queryValue[int](t, conn, "SELECT inet_server_port()") == server.Port
	})
}

// beginOn opens a transaction on that server.
func beginOn(t *testing.T, conn *pgx.Conn, server *localpg.Server) {
	t.Helper()
	pgtest.Eventually(t, "a transaction begins on "+server.Addr(), func() bool {
		mustExec(t, conn, "BEGIN")
		there := queryValue[int](t, conn, "SELECT inet_server_port()") == server.Port
		if !there {
			mustExec(t, conn, "ROLLBACK")
		}
		return there
	})
}

func pauseReplay(t *testing.T, standby *localpg.Server) (resume func()) {
	direct := pgtest.Connect(t, standby.DSN("postgres"))
	mustExec(t, direct, "SELECT pg_wal_replay_pause()")
	pgtest.Eventually(t, "replay pauses", func() bool {
		return queryValue[string](t, direct, "SELECT pg_get_wal_replay_pause_state()") == "paused"
	})
	return func() { mustExec(t, direct, "SELECT pg_wal_replay_resume()") }
}

func wantNotification(t *testing.T, conn *pgx.Conn, payload string) {
	t.Helper()
	if got, err := conn.WaitForNotification(patiently(t)); err != nil || got.Payload != payload {
		t.Fatalf("got %+v, %v; want the payload %q", got, err, payload)
	}
}

func TestAReaderCannotTellWhereItLands(t *testing.T) {
	t.Parallel()
	primary, standby := primaryAndStandby(t)
	writer := pgtest.Connect(t, primary.DSN("postgres"))
	mustExec(t, writer, "CREATE FUNCTION guarded() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_xact_lock(1)'")
	p := serveReaders(t, []*localpg.Server{primary, standby}, "--pool-size", "1")
	reader := pgtest.Connect(t, p.DSN("fresh")+"&default_transaction_read_only=off")
	other := pgtest.Connect(t, p.DSN("fresh"))
	mustExec(t, reader, "SET app.tenant = 'a'; PREPARE twice(int) AS SELECT 2 * $1")

	check := func(server *localpg.Server) {
		for sql, code := range map[string]string{
			"INSERT INTO t VALUES (0)":                              "25006",
			"CREATE TEMP TABLE x ()":                                "25006",
			"NOTIFY a":                                              "25006",
			"SELECT pg_notify('a', '')":                             "25006",
			"SELECT pg_advisory_lock(1)":                            "25006",
			"SELECT pg_try_advisory_xact_lock(1)":                   "25006",
			"SELECT guarded()":                                      "25006",
			"SET default_transaction_read_only = off":               "25006",
			"SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE": "25006",
			"COMMIT; BEGIN READ WRITE; INSERT INTO t VALUES (0)":    "0A000",
			"COMMIT; SET transaction_read_only = 'no'":              "0A000",
		} {
			beginOn(t, reader, server)
			_, err := reader.Exec(patiently(t), sql)
			wantSQLState(t, err, code)
			mustExec(t, reader, "ROLLBACK")
		}
		beginOn(t, other, server)
		if got := queryValue[string](t, other, "SELECT coalesce(current_setting('app.tenant', true), '')"); got != "" {
			t.Errorf("another client has the tenant %q", got)
		}
		mustExec(t, other, "COMMIT")

		// LISTEN in the middle of a transaction, by both protocols.
		beginOn(t, reader, server)
		if got := queryValue[string](t, reader, "SHOW app.tenant") + strconv.Itoa(queryValue[int](t, reader, "EXECUTE twice(4)")); got != "a8" {
			t.Errorf("the session has %q", got)
		}
		simple, err := reader.Exec(patiently(t), "LISTEN a")
		extended := reader.PgConn().ExecParams(patiently(t), "LISTEN b", nil, nil, nil, nil).Read()
		if err != nil || extended.Err != nil || simple.String()+extended.CommandTag.String() != "LISTENLISTEN" {
			t.Fatal(simple, err, extended)
		}
		mustExec(t, reader, "SAVEPOINT s; LISTEN c; ROLLBACK TO s; COMMIT")
		mustExec(t, reader, "DO $$BEGIN LISTEN d; END$$")
		if got := queryValue[string](t, reader, "SELECT string_agg(c, '' ORDER BY c) FROM pg_listening_channels() c"); got != "abd" {
			t.Errorf("it listens on %q", got)
		}
		mustExec(t, writer, "NOTIFY a, '1'; NOTIFY c, '0'; NOTIFY b, '2'; NOTIFY d, '3'")
		for _, payload := range []string{"1", "2", "3"} {
			wantNotification(t, reader, payload)
		}
		mustExec(t, reader, "UNLISTEN *")
		if got := reader.PgConn().ParameterStatus("in_hot_standby"); got != "on" {
			t.Errorf("in_hot_standby is %q", got)
		}
	}
	check(standby)
	pauseReplay(t, standby)
	mustExec(t, writer, "INSERT INTO t VALUES (1)")
	check(primary)

	// A function cannot make the next transaction writable either.
	_, _ = reader.Exec(patiently(t), "SELECT set_config('default_transaction_read_only', 'off', false)")
	_, _ = reader.Exec(patiently(t), "INSERT INTO t VALUES (0)")
	if rows := queryValue[int](t, writer, "SELECT count(*) FROM t"); rows != 1 {
		t.Errorf("a reader has written: there are %d rows", rows)
	}
}

func TestEveryTransactionOfAReaderIsFresh(t *testing.T) {
	t.Parallel()
	primary, standby := primaryAndStandby(t)
	p := serveReaders(t, []*localpg.Server{primary, standby}, "--query-wait-timeout", "4s")
	writer := pgtest.Connect(t, primary.DSN("postgres"))
	rows := 0
	write := func() {
		mustExec(t, writer, "INSERT INTO t VALUES (1)")
		rows++
	}
	wantRows := func(t *testing.T, conn *pgx.Conn, want int) {
		t.Helper()
		if got := queryValue[int](t, conn, "SELECT count(*) FROM t"); got != want {
			t.Errorf("it sees %d rows of %d", got, want)
		}
	}

	t.Run("at the start of a WAL segment, and beside an open transaction", func(t *testing.T) {
		reader := pgtest.Connect(t, p.DSN("fresh"))
		write()
		mustExec(t, writer, "SELECT pg_switch_wal()")
		awaitServer(t, reader, standby)
		mustExec(t, writer, "BEGIN; INSERT INTO t VALUES (1)")
		beginOn(t, reader, standby)
		wantRows(t, reader, rows)
		mustExec(t, writer, "ROLLBACK")
	})
	t.Run("staleness ends at a notification", func(t *testing.T) {
		reader := pgtest.Connect(t, p.DSN("stale"))
		mustExec(t, reader, "LISTEN a")
		awaitServer(t, reader, standby)
		defer pauseReplay(t, standby)()
		write()
		pgtest.Eventually(t, "the standby serves without the row", func() bool {
			return queryValue[int](t, reader, "SELECT count(*) FROM t") == rows-1
		})
		mustExec(t, writer, "NOTIFY a, 'reload'")
		wantNotification(t, reader, "reload")
		wantRows(t, reader, rows)
	})
	for name, stay := range map[string]string{
		"a held cursor keeps it on the standby": "DECLARE c CURSOR WITH HOLD FOR SELECT 1; COMMIT",
		"a chained transaction":                 "COMMIT AND CHAIN",
	} {
		t.Run(name, func(t *testing.T) {
			reader := pgtest.Connect(t, p.DSN("fresh"))
			beginOn(t, reader, standby)
			resume := pauseReplay(t, standby)
			if !strings.Contains(stay, "CHAIN") {
				mustExec(t, reader, stay)
				stay = "SELECT 1"
			}
			write()
			_, err := reader.Exec(patiently(t), stay)
			if err == nil {
				_, err = reader.Exec(patiently(t), "SELECT count(*) FROM t")
			}
			wantSQLState(t, err, "53300")
			resume()
			pgtest.Eventually(t, "it goes on", func() bool {
				_, err := reader.Exec(patiently(t), "ROLLBACK; SELECT 1")
				return err == nil
			})
			wantRows(t, reader, rows)
		})
	}
	t.Run("a pipeline", func(t *testing.T) {
		reader, gate := pgtest.Connect(t, p.DSN("fresh")), pgtest.Connect(t, standby.DSN("postgres"))
		mustExec(t, writer, "CREATE FUNCTION await_gate() RETURNS int LANGUAGE plpgsql AS "+
			"$$BEGIN IF pg_is_in_recovery() THEN EXECUTE 'SELECT pg_advisory' || '_xact_lock(1)'; END IF; RETURN 1; END$$")
		mustExec(t, gate, "SELECT pg_advisory_lock(1)")
		beginOn(t, reader, standby)
		pipeline := reader.PgConn().StartPipeline(patiently(t))
		send := func(queries ...string) {
			for _, sql := range queries {
				pipeline.SendQueryParams(sql, nil, nil, nil, nil)
			}
			if err := pipeline.Sync(); err != nil {
				t.Fatal(err)
			}
		}
		defer pauseReplay(t, standby)()
		send("SELECT await_gate()", "COMMIT")
		write()
		send(fmt.Sprintf("SELECT 1 / (count(*) = %d)::int FROM t", rows))
		mustExec(t, gate, "SELECT pg_advisory_unlock(1)")
		if err := pipeline.Close(); err != nil {
			t.Fatal(err)
		}
	})
	t.Run("without the primary", func(t *testing.T) {
		fresh, stale := pgtest.Connect(t, p.DSN("fresh")), pgtest.Connect(t, p.DSN("stale"))
		awaitServer(t, fresh, standby)
		primary.Stop()
		_, err := fresh.Exec(patiently(t), "SELECT 1")
		wantSQLState(t, err, "08006")
		wantText(t, err.Error(), "primary")
		wantRows(t, stale, rows)
	})
}

func TestStandbysThatMustNotServeArePassedOver(t *testing.T) {
	t.Parallel()
	primary, first := primaryAndStandby(t)
	second := pgtest.Start(t, localpg.Options{StandbyOf: primary})
	foreignPrimary, foreign := primaryAndStandby(t)
	pgtest.Exec(t, foreignPrimary.DSN("postgres"), "INSERT INTO t VALUES (1); SELECT pg_switch_wal(); INSERT INTO t VALUES (1); SELECT pg_switch_wal()")
	p := serveReaders(t, []*localpg.Server{primary, foreign, first, second})
	reader := pgtest.Connect(t, p.DSN("fresh"))
	never := func(servers ...*localpg.Server) {
		t.Helper()
		for range 50 {
			port := queryValue[int](t, reader, "SELECT inet_server_port()")
			for _, server := range servers {
				if port == server.Port {
					t.Fatalf("a read has gone to %s", server.Addr())
				}
			}
		}
	}
	awaitServer(t, reader, first)
	awaitServer(t, reader, second)
	never(foreign)

	// The promoted one is soon far ahead, on a timeline of its own.
	pgtest.Exec(t, first.DSN("postgres"), "SELECT pg_promote()")
	pgtest.Exec(t, first.DSN("postgres"), "INSERT INTO t VALUES (1); SELECT pg_switch_wal()")
	pgtest.Exec(t, primary.DSN("postgres"), "INSERT INTO t VALUES (1)")
	never(foreign, first)

	direct := pgtest.Connect(t, second.DSN("postgres"))
	watcher := queryValue[int](t, direct, "SELECT pid FROM pg_stat_activity WHERE application_name = 'pgherald'")
	signalProcess(t, watcher, syscall.SIGSTOP)
	t.Cleanup(func() { _ = syscall.Kill(watcher, syscall.SIGCONT) })
	pgtest.Exec(t, primary.DSN("postgres"), "INSERT INTO t VALUES (1)")
	never(foreign, first, second)
	signalProcess(t, watcher, syscall.SIGCONT)
	awaitServer(t, reader, second)
}

func TestAnIdlePoolAsksThePrimaryNothing(t *testing.T) {
	t.Parallel()
	primary, standby := primaryAndStandby(t)
	p := serveReaders(t, []*localpg.Server{primary, standby})
	awaitServer(t, pgtest.Connect(t, p.DSN("fresh")), standby)
	direct := pgtest.Connect(t, primary.DSN("postgres"))
	lastAsked := func(function string) string {
		return queryValue[string](t, direct, "SELECT coalesce(max(query_start)::text, '') FROM pg_stat_activity "+
			"WHERE application_name = 'pgherald' AND strpos(query, '"+function+"') > 0")
	}
	// The check of the primary, which every server makes each second, serves as the clock.
	awaitCheck := func() {
		before := lastAsked("pg_is_in_recovery")
		pgtest.Eventually(t, "the primary is checked", func() bool { return lastAsked("pg_is_in_recovery") > before })
	}
	awaitCheck()
	before := lastAsked("pg_current_wal_lsn()), pg_catalog.pg_current_snapshot")
	mustExec(t, direct, "INSERT INTO t VALUES (1)")
	for range 4 {
		awaitCheck()
	}
	if after := lastAsked("pg_current_wal_lsn()), pg_catalog.pg_current_snapshot"); after != before || before == "" {
		t.Errorf("the primary was asked for its position at %s and again at %s", before, after)
	}
}

func signalProcess(t *testing.T, id int, signal os.Signal) {
	t.Helper()
	process, err := os.FindProcess(id)
	if err == nil {
		err = process.Signal(signal)
	}
	if err != nil {
		t.Fatal(err)
	}
}
