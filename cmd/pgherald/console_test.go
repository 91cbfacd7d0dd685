package main

import (
	"fmt"
	"net/http"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// showRows returns each row as a list of column=value.
func showRows(t *testing.T, console *pgx.Conn, command string, mode pgx.QueryExecMode) [][]string {
	t.Helper()
	rows, _ := console.Query(patiently(t), command, mode) // CollectRows has the error
	all, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (cells []string, _ error) {
		values, err := row.Values()
		for i, value := range values {
			cells = append(cells, fmt.Sprintf("%s=%v", row.FieldDescriptions()[i].Name, value))
		}
		return cells, err
	})
	if err != nil {
		t.Fatalf("%s: %v", command, err)
	}
	return all
}

// wantRow waits for a row that has all the cells, in the simple protocol and in the extended one with binary numbers.
func wantRow(t *testing.T, console *pgx.Conn, command, cells string) {
	t.Helper()
	var rows [][]string
	failedBefore := t.Failed()
	defer func() {
		if t.Failed() && !failedBefore {
			t.Logf("%s gave %v", command, rows)
		}
	}()
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeSimpleProtocol, pgx.QueryExecModeCacheStatement} {
		pgtest.Eventually(t, command+" has "+cells, func() bool {
			rows = showRows(t, console, command, mode)
			return slices.ContainsFunc(rows, func(row []string) bool {
				return !slices.ContainsFunc(strings.Fields(cells), func(cell string) bool { return !slices.Contains(row, cell) })
			})
		})
	}
}

func psql(t *testing.T, dsn string, commands ...string) string {
	t.Helper()
	args := []string{"-XA", dsn}
	for _, command := range commands {
		args = append(args, "-c", command)
	}
	output, _ := exec.CommandContext(patiently(t), filepath.Join(pgtest.Shared(t).Bin, "psql"), args...).CombinedOutput() // errors are in the output
	return string(output)
}

// databaseWithJobs is a new database with the job schema and a table named outbox.
func databaseWithJobs(t *testing.T) (name, dsn string) {
	t.Helper()
	name = pgtest.Database(t, pgtest.Shared(t))
	dsn = pgtest.Shared(t).DSN(name)
	if err := installJobSchema(patiently(t), dsn); err != nil {
		t.Fatal(err)
	}
	pgtest.Exec(t, dsn, "CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregate_id text, event_type text, payload jsonb)")
	return name, dsn
}

func TestTheConsoleShowsWhatTheServerDoes(t *testing.T) {
	t.Parallel()
	database, dsn := databaseWithJobs(t)
	p := cmdtest.Serve(t, dsn)
	console := pgtest.Connect(t, p.DSN("pgherald"))
	listener, pinned := pgtest.Connect(t, p.DSN(database)+"&application_name=ear"), pgtest.Connect(t, p.DSN(database))
	mustExec(t, listener, `LISTEN "Größe"`)
	mustExec(t, pinned, `SELECT pg_advisory_lock(77); NOTIFY "Größe"; SELECT pgherald.enqueue('mail', 'a') FROM generate_series(1, 3)`)
	backend := queryValue[int](t, pinned, "SELECT pid FROM pg_locks JOIN pg_database AS d ON d.oid = database WHERE datname = current_database() AND locktype = 'advisory' AND objid = 77")

	wantRow(t, console, "SHOW POOLS", "database="+database+" user=postgres cl_active=2 cl_waiting=0 sv_active=1 maxwait=0 pool_mode=transaction")
	wantRow(t, console, "SHOW CLIENTS", fmt.Sprintf("type=C application_name=ear state=idle addr=127.0.0.1 pid=%d channels=1 pinned=<nil>", listener.PgConn().PID()))
	wantRow(t, console, "SHOW CLIENTS", fmt.Sprintf("pid=%d server_pid=%d", pinned.PgConn().PID(), backend))
	wantRow(t, console, "SHOW SERVERS", fmt.Sprintf("type=S state=active port=%d remote_pid=%d client_pid=%d", pgtest.Shared(t).Port, backend, pinned.PgConn().PID()))
	wantRow(t, console, "show channels;", "channel=Größe listeners=1 notifications=1")
	wantRow(t, console, "SHOW QUEUES", "database="+database+" queue=mail pending=3 ready=3 in_progress=0")
	wantRow(t, console, "SHOW STATS", "database="+database)
	wantText(t, psql(t, p.DSN("pgherald"), "SHOW CLIENTS"), "advisory")

	for _, row := range showRows(t, console, "SHOW HELP", pgx.QueryExecModeExec) {
		if command := strings.TrimPrefix(row[0], "command="); strings.HasPrefix(command, "SHOW") {
			showRows(t, console, command, pgx.QueryExecModeDescribeExec)
		}
	}
}

func TestTheConsoleAdmitsOnlyAdminsAndShowsNoSecret(t *testing.T) {
	t.Parallel()
	postgres := pgtest.Shared(t)
	role := pgtest.Database(t, postgres) + "_role"
	pgtest.Exec(t, postgres.DSN("postgres"), "CREATE ROLE "+role+" LOGIN")
	file := configFile(t, "http_password = 'hunter2'\n[[relay]]\ntable = 'missing'\nto = 'nats://u:hunter2@127.0.0.1:0'")
	p := cmdtest.Serve(t, postgres.DSN("postgres")+"&password=hunter2", "--config", file)
	asRole := strings.Replace(p.DSN("pgherald"), "postgres@", role+"@", 1)
	_, err := pgx.Connect(patiently(t), asRole)
	wantSQLState(t, err, "42501")

	shown := psql(t, p.DSN("pgherald"), "SHOW CONFIG")
	wantText(t, shown, "key|value|default|changeable\n", "\nhttp_password|********||yes\n", "\nupstream|postgres://postgres@"+postgres.Addr()+"/postgres||yes\n")
	if strings.Contains(shown+p.Log(), "hunter2") {
		t.Errorf("a password shows:\n%s", shown)
	}

	former := pgtest.Connect(t, p.DSN("pgherald"))
	saveFile(t, file, "pool_sise = 1")
	wantText(t, psql(t, p.DSN("pgherald"), "RELOAD"), `pgherald.toml:1: unknown key "pool_sise"`, "The old settings stay in force.")
	saveFile(t, file, fmt.Sprintf("admin_users = [%q]\nlog_format = 'json'", role))
	wantText(t, psql(t, p.DSN("pgherald"), "RELOAD"), "WARNING:  these changes take effect only at a restart: log_format")
	wantText(t, psql(t, asRole, "SHOW VERSION"), "pgherald ")
	_, err = former.Exec(patiently(t), "PAUSE")
	wantSQLState(t, err, "42501")
}

func TestPauseResumeAndReconnect(t *testing.T) {
	t.Parallel()
	p := serveShared(t)
	console, watcher := pgtest.Connect(t, p.DSN("pgherald")), pgtest.Connect(t, p.DSN("pgherald"))
	busy, late := pgtest.Connect(t, p.DSN("postgres")), pgtest.Connect(t, p.DSN("postgres"))
	mustExec(t, busy, "BEGIN; SELECT 1")

	paused := inBackground(t, console, "PAUSE postgres")
	wantRow(t, watcher, "SHOW POOLS", "database=postgres paused=1 sv_active=1")
	if err := console.PgConn().CancelRequest(patiently(t)); err != nil {
		t.Fatal(err)
	}
	wantSQLState(t, <-paused, "57014")
	paused = inBackground(t, console, "PAUSE postgres")
	answered := inBackground(t, late, "SELECT 1")
	wantRow(t, watcher, "SHOW POOLS", "database=postgres paused=1 cl_waiting=1")
	mustExec(t, busy, "COMMIT")
	if err := <-paused; err != nil {
		t.Fatal(err)
	}
	wantRow(t, watcher, "SHOW POOLS", "database=postgres paused=1 cl_waiting=1 sv_active=0")
	mustExec(t, console, "RESUME postgres")
	if err := <-answered; err != nil {
		t.Fatal(err)
	}

	before := queryValue[string](t, late, "SELECT clock_timestamp()::text")
	mustExec(t, console, "RECONNECT")
	if !queryValue[bool](t, late, "SELECT backend_start > '"+before+"' FROM pg_stat_activity WHERE query LIKE '%"+before+"%'") {
		t.Error("the backend outlived RECONNECT")
	}
	wantText(t, psql(t, p.DSN("pgherald"), "RECONNECT Postgres", "DROP TABLE t", `PAUSE ""`),
		`database "Postgres" has no pool`, `does not know the command "DROP TABLE t"`, `does not know the command "PAUSE "`, "SHOW HELP")
}

func TestAHubShowsItsGateways(t *testing.T) {
	t.Parallel()
	hub := serveShared(t, "--grpc-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")
	file := configFile(t, fmt.Sprintf("hub = %q\ngateway_name = 'east'", hub.GRPCAddr))
	gateway := cmdtest.Start(t, "gateway", "--config", file, "--upstream", pgtest.Shared(t).DSN("postgres"), "--auth", "trust",
		"--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")
	mustExec(t, pgtest.Connect(t, gateway.DSN("postgres")), "LISTEN far")
	wantRow(t, pgtest.Connect(t, hub.DSN("pgherald")), "SHOW GATEWAYS", "name=east database=postgres state=connected addr=127.0.0.1 channels=1")
	wantMetrics(t, hub, `pgherald_gateway_sessions{state="connected"} 1`)
	wantMetrics(t, gateway, "pgherald_hub_up 1")

	saveFile(t, file, fmt.Sprintf("hub = %q\ngateway_name = 'west'\npool_size = 2", hub.GRPCAddr))
	wantText(t, psql(t, gateway.DSN("pgherald"), "RELOAD", "SHOW CONFIG"), "only at a restart: gateway_name\n", "\ngateway_name|east|", "\npool_size|2|")
	hub.Kill()
	wantMetrics(t, gateway, "pgherald_hub_up 0")
	awaitReadiness(t, gateway, http.StatusOK, "ok")
}

func TestARelayRunsInsideServeAndItsFailureStopsNothing(t *testing.T) {
	t.Parallel()
	database, dsn := databaseWithJobs(t)
	relay := fmt.Sprintf("[[relay]]\ndatabase = %q\ntable = 'outbox'\nto = 'jobs:events'\nmode = 'poll'\n", database)
	p := serveShared(t, "--http-listen", "127.0.0.1:0", "--config", configFile(t, relay+strings.Replace(relay, "outbox", "missing", 1)))
	console := pgtest.Connect(t, p.DSN("pgherald"))
	wantRow(t, console, "SHOW RELAYS", "name=missing state=stopped")
	wantRow(t, console, "SHOW RELAYS", "name=outbox state=relaying")
	mustExec(t, pgtest.Connect(t, p.DSN(database)), "INSERT INTO outbox VALUES (DEFAULT, 'a', 'created', '{}')")
	wantRow(t, console, "SHOW QUEUES", "database="+database+" queue=events pending=1")
	wantMetrics(t, p, `pgherald_relay_events_total{database="`+database+`",relay="outbox"} 1`)

	_, stderr, _ := cmdtest.Run(t, "serve", "--upstream", dsn, "--listen", "127.0.0.1:0", "--config", configFile(t, relay+relay))
	wantText(t, stderr, `[[relay]] number 2: database "`+database+`" already has a relay named "outbox"`)
}

func TestOnlyTheNamedDatabasesGetAScheduler(t *testing.T) {
	t.Parallel()
	trusted, _ := databaseWithJobs(t)
	other, _ := databaseWithJobs(t)
	p := serveShared(t, "--job-databases", trusted)
	pgtest.Connect(t, p.DSN(other))
	pgtest.Connect(t, p.DSN(trusted))
	p.AwaitLog(`msg="job scheduler started" database=` + trusted)
	if err := p.Stop(); err != nil || strings.Contains(p.Log(), "database="+other) {
		t.Fatalf("%v\n%s", err, p.Log())
	}
}
