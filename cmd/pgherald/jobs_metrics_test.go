package main

import (
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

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
