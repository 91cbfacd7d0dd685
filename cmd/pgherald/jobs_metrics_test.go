package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestFinishedJobsAreCountedOnceByKindWithinABound(t *testing.T) {
	t.Parallel()
	database, dsn := databaseWithJobs(t)
	conn := pgtest.Connect(t, dsn)
	p := cmdtest.Serve(t, dsn, "--http-listen", "127.0.0.1:0")
	awaitMetrics := func(lines ...string) (metrics string) {
		t.Helper()
		pgtest.Eventually(t, fmt.Sprint("the metrics have ", lines), func() bool {
			_, metrics = httpGet(t, p, "/metrics")
			return !slices.ContainsFunc(lines, func(line string) bool {
				return !strings.Contains(metrics, strings.ReplaceAll(line, "DB", database)+"\n")
			})
		})
		return metrics
	}
	mustExec(t, conn, `SELECT pgherald.enqueue('mail', 'a') FROM generate_series(1, 3); SELECT pgherald.enqueue('mail', 'b', after => '{3}');
		SELECT pgherald.claim('mail', 3); SELECT pgherald.complete(1, 1), pgherald.give_up(3, 1, 'e')`)
	awaitMetrics(`pgherald_jobs_finished_total{database="DB",kind="a",queue="mail",status="completed"} 1`,
		`pgherald_jobs{database="DB",queue="mail",state="blocked"} 1`, `pgherald_jobs{database="DB",queue="mail",state="waiting"} 0`)

	// A scrape passes while the job's transaction is open.
	mustExec(t, conn, "BEGIN; SELECT pgherald.complete(2, 1)")
	httpGet(t, p, "/metrics")
	mustExec(t, conn, "COMMIT")
	awaitMetrics(`pgherald_jobs_finished_total{database="DB",kind="a",queue="mail",status="completed"} 2`,
		`pgherald_jobs_finished_total{database="DB",kind="a",queue="mail",status="failed"} 1`,
		`pgherald_job_run_seconds_bucket{database="DB",kind="a",queue="mail",le="3600"} 3`,
		`pgherald_job_wait_seconds_count{database="DB",kind="a",queue="mail"} 3`)

	mustExec(t, conn, "SELECT pgherald.cancel(pgherald.enqueue('mail', i::text)) FROM generate_series(1, 300) i")
	metrics := awaitMetrics(`pgherald_jobs_finished_total{database="(other)",kind="(other)",queue="(other)",status="cancelled"} 101`)
	if kinds := strings.Count(metrics, "pgherald_job_run_seconds_count{"); kinds != 201 {
		t.Errorf("%d kinds have series", kinds)
	}
}

func TestOneProxyOfTwoReportsTheJobs(t *testing.T) {
	t.Parallel()
	database, dsn := databaseWithJobs(t)
	worker := pgtest.Connect(t, dsn) // leads, as a worker's scheduler may
	mustExec(t, worker, "SELECT pg_advisory_lock(1885825124, 2), pgherald.enqueue('mail', 'a')")
	proxies := []*cmdtest.Process{cmdtest.Serve(t, dsn, "--http-listen", "127.0.0.1:0"), cmdtest.Serve(t, dsn, "--http-listen", "127.0.0.1:0")}
	awaitOneReport := func(schedulers, leaders int) {
		t.Helper()
		pgtest.Eventually(t, "one proxy reports", func() bool {
			var settled bool
			err := worker.QueryRow(t.Context(), `SELECT count(*) FILTER (WHERE objid = 7) = $1 AND count(*) FILTER (WHERE objid = 2 AND pid <> pg_backend_pid()) = $2
				FROM pg_locks l JOIN pg_database d ON d.oid = l.database WHERE classid = 1885825124 AND datname = current_database()`, schedulers, leaders).Scan(&settled)
			reports := 0
			for _, p := range proxies {
				_, metrics := httpGet(t, p, "/metrics")
				reports += strings.Count(metrics, `pgherald_jobs{database="`+database+`",queue="mail",state="ready"} 1`)
			}
			return err == nil && settled && reports == 1
		})
	}
	awaitOneReport(2, 0)
	mustExec(t, worker, "SELECT pg_advisory_unlock_all()")
	awaitOneReport(2, 1)
}
