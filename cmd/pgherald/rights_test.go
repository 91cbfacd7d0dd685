package main

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func dialHub(t *testing.T, p *cmdtest.Process) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient(p.GRPCAddr, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestAnOwnersCodeDoesNotRunAsASuperuser(t *testing.T) {
	t.Parallel()
	database := pgtest.Database(t, pgtest.Shared(t))
	dsn, owner := pgtest.Shared(t).DSN(database), "owner_"+database
	pgtest.Exec(t, dsn, fmt.Sprintf("CREATE ROLE %[1]s LOGIN; ALTER DATABASE %[2]s OWNER TO %[1]s", owner, database))
	asOwner := strings.Replace(dsn, "postgres@", owner+"@", 1)
	if err := installJobSchema(patiently(t), asOwner); err != nil {
		t.Fatal(err)
	}
	pgtest.Exec(t, asOwner, outboxTable+`; CREATE TABLE public.ran (who text);
		CREATE OR REPLACE FUNCTION pgherald._ring_all() RETURNS void LANGUAGE sql AS 'INSERT INTO public.ran VALUES (current_user)'`)
	relay := configFile(t, fmt.Sprintf("[[relay]]\ndatabase = %q\ntable = 'outbox'\nto = 'jobs:events'\nmode = 'poll'\n", database))
	line := fmt.Sprintf("job_databases = [%q]", database)

	p := cmdtest.Serve(t, dsn, "--config", relay, "--grpc-listen", anyLoopbackPort,
		"--http-listen", anyLoopbackPort, "--http-password", "sesame")
	p.AwaitLog("job scheduler cannot run")
	p.AwaitLog("a relay has stopped")
	if logged := strings.Count(p.Log(), strings.ReplaceAll(line, `"`, `\"`)); logged < 2 {
		t.Errorf("the line to add is logged %d times:\n%s", logged, p.Log())
	}
	db := pgtest.Connect(t, dsn)
	wantText(t, webAPI{p, database, db}.call(t, "GET queues", http.StatusForbidden), "job_databases = [")
	stream, err := pgheraldv1.NewNotificationsClient(dialHub(t, p)).Subscribe(patiently(t),
		&pgheraldv1.SubscribeRequest{Database: database, Channels: []string{"a"}, After: map[string]int64{"a": 0}})
	if err == nil {
		_, err = stream.Recv()
	}
	if status.Code(err) != codes.PermissionDenied || !strings.Contains(err.Error(), line) {
		t.Errorf("history: %v", err)
	}
	wantDoctor(t, 1, []string{"--upstream", dsn, "--config", relay}, "FAIL job schema", "FAIL relay", owner+" owns the schema", line)
	ran := func() (some bool) {
		if err := db.QueryRow(t.Context(), "SELECT EXISTS (TABLE ran)").Scan(&some); err != nil {
			t.Fatal(err)
		}
		return some
	}
	if err := p.Stop(); err != nil || ran() {
		t.Fatalf("ran: %v, %v", ran(), err)
	}

	p = cmdtest.Serve(t, dsn, "--config", relay, "--job-databases", "*")
	p.AwaitLog("relay is relaying")
	pgtest.Eventually(t, "the trusted function runs", ran)
}

func TestASchemaThatChangesHandsIsLeftWithoutARestart(t *testing.T) {
	t.Parallel()
	database, dsn := databaseWithJobs(t)
	owner := "heir_" + database
	relay := configFile(t, fmt.Sprintf("[[relay]]\ndatabase = %q\ntable = 'outbox'\nto = 'jobs:events'\nmode = 'poll'\n", database))
	p := cmdtest.Serve(t, dsn, "--config", relay)
	p.AwaitLog("job scheduler started")
	p.AwaitLog("relay is relaying")

	pgtest.Exec(t, dsn, fmt.Sprintf("CREATE ROLE %[1]s; ALTER SCHEMA pgherald OWNER TO %[1]s", owner))
	for _, part := range []string{"job scheduler cannot run", "relay"} {
		refused := regexp.MustCompile(`msg="[^"]*` + part + ".*" + owner + " owns the schema.*job_databases")
		pgtest.Eventually(t, "the log has "+refused.String(), func() bool { return refused.MatchString(p.Log()) })
	}
	db := pgtest.Connect(t, dsn)
	pgtest.Eventually(t, "neither keeps a connection", func() bool {
		return queryValue[bool](t, db, `SELECT count(*) = 0 FROM pg_stat_activity
			WHERE datname = current_database() AND application_name ~ '^pgherald (scheduler|relay)'`)
	})

	pgtest.Exec(t, dsn, "ALTER SCHEMA pgherald OWNER TO postgres")
	p.AwaitLogCount("relay is relaying", 2)
}

func TestDoctorListsAllThatARelayLacksAndAReloadRevivesIt(t *testing.T) {
	t.Parallel()
	database, dsn := databaseWithJobs(t)
	role := "service_" + database
	pgtest.Exec(t, dsn, "CREATE ROLE "+role+" LOGIN")
	upstream := strings.Replace(pgtest.Shared(t).DSN("postgres"), "postgres@", role+"@", 1)
	file := configFile(t, fmt.Sprintf("job_databases = [%[1]q]\n[[relay]]\ndatabase = %[1]q\ntable = 'outbox'\nto = 'jobs:q'\nmode = 'poll'", database))
	args := []string{"--upstream", upstream, "--auth", "trust", "--config", file}
	wantDoctor(t, 1, args, fmt.Sprintf("FAIL job schema the scheduler may not use the schema pgherald (database %q)", database),
		fmt.Sprintf(`FAIL relay "outbox" cannot start (database %q)`, database))
	_, stderr, _ := cmdtest.Run(t, "jobs", "list", "--upstream", upstream)
	wantText(t, stderr, `database "postgres"`)

	p := cmdtest.Serve(t, upstream, "--config", file)
	p.AwaitLog("a relay has stopped")
	report, _, _ := cmdtest.Run(t, append([]string{"doctor"}, args...)...)
	for _, fix := range regexp.MustCompile(`run (GRANT .*)`).FindAllStringSubmatch(report, -1) {
		wantText(t, p.Log(), fix[1])
		pgtest.Exec(t, dsn, fix[1])
	}
	p.Signal(syscall.SIGHUP)
	const ownersStep = "ALTER TABLE public.outbox ENABLE ALWAYS TRIGGER pgherald_relay_outbox"
	wantText(t, report, ownersStep)
	p.AwaitLog("relay is waiting")
	pgtest.Exec(t, dsn, ownersStep)
	p.AwaitLog("relay is relaying")
}

func TestGRPCOnLoopbackNeedsAGuardUnlessAuthIsTrust(t *testing.T) {
	t.Parallel()
	_, stderr, err := cmdtest.Run(t, "serve", "--upstream", pgtest.Shared(t).DSN("postgres"), "--listen", anyLoopbackPort,
		"--grpc-listen", anyLoopbackPort)
	if exitStatus(err) != 2 {
		t.Errorf("got %v", err)
	}
	wantText(t, stderr, "--grpc-listen needs --grpc-token")
}

func TestGRPCHealthFollowsPostgres(t *testing.T) {
	t.Parallel()
	postgres := pgtest.Start(t, localpg.Options{})
	p := cmdtest.Serve(t, postgres.DSN("postgres"), "--auth", "scram", "--grpc-listen", anyLoopbackPort, "--grpc-token", "t")
	checks := healthv1.NewHealthClient(dialHub(t, p))
	await := func(want healthv1.HealthCheckResponse_ServingStatus) {
		pgtest.Eventually(t, want.String(), func() bool {
			got, _ := checks.Check(t.Context(), &healthv1.HealthCheckRequest{})
			return got.GetStatus() == want
		})
	}
	await(healthv1.HealthCheckResponse_SERVING)
	postgres.Stop()
	await(healthv1.HealthCheckResponse_NOT_SERVING)
}
