package main

import (
	"net/http"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// wantMetrics waits for a line that begins with prefix, and returns all the metrics.
func wantMetrics(t *testing.T, p *cmdtest.Process, prefix string) (metrics string) {
	t.Helper()
	pgtest.Eventually(t, "the metrics have "+prefix, func() bool {
		_, metrics = httpGet(t, p, "/metrics")
		return strings.Contains(metrics, "\n"+prefix)
	})
	return metrics
}

func TestMetricsFollowTheTraffic(t *testing.T) {
	t.Parallel()
	database, dsn := databaseWithJobs(t)
	p := cmdtest.Serve(t, dsn, "--http-listen", "127.0.0.1:0")
	first, second := pgtest.Connect(t, p.DSN(database)), pgtest.Connect(t, p.DSN(database))
	mustExec(t, first, "LISTEN a")
	mustExec(t, second, "LISTEN a")
	mustExec(t, second, "NOTIFY a, 'confidential'; SELECT pgherald.enqueue('mail', 'a')")
	awaitReadiness(t, p, http.StatusOK, "ok")

	var metrics string
	for _, line := range []string{
		`pgherald_server_connections{kind="service"} `, "pgherald_server_connections_limit 268",
		"pgherald_clients 2", "pgherald_postgres_up 1", "pgherald_postgres_notification_queue_usage_ratio ",
		`pgherald_pool_clients{database="DB",state="active",user="postgres"} 2`, `pgherald_pool_size{database="DB",user="postgres"} 20`,
		`pgherald_transactions_total{database="DB"} `, `pgherald_listeners{database="DB"} 2`, `pgherald_channels{database="DB"} 1`,
		"pgherald_notifications_received_total 1", "pgherald_notifications_delivered_total 2", "pgherald_notification_losses_total{reason=",
		`pgherald_jobs{database="DB",queue="mail",state="ready"} 1`, "go_goroutines ",
		`pgherald_backend_wait_seconds_bucket{database="DB",le="30"} `, `pgherald_transaction_duration_seconds_count{database="DB"} `,
	} {
		metrics = wantMetrics(t, p, strings.ReplaceAll(line, "DB", database))
	}
	if _, page := httpGet(t, p, "/page.json"); strings.Contains(metrics+page+p.Log(), "confidential") {
		t.Error("a payload shows")
	}
}

func TestThePageAndTheMetricsAreGuarded(t *testing.T) {
	t.Parallel()
	open, locked := serveShared(t, "--http-listen", "127.0.0.1:0"), serveShared(t, "--http-listen", "127.0.0.1:0", "--http-password", "sesame")
	foreignHost := func(r *http.Request) { r.Host = "example.test" }
	password := func(text string) func(*http.Request) { return func(r *http.Request) { r.SetBasicAuth("any", text) } }
	want := func(path string, want int) func(int, string) {
		return func(status int, _ string) {
			t.Helper()
			if status != want {
				t.Errorf("%s: got %d, want %d", path, status, want)
			}
		}
	}
	for _, path := range []string{"/", "/page.js", "/page.json", "/metrics"} {
		want(path, http.StatusOK)(httpGet(t, open, path))
		want(path, http.StatusForbidden)(httpGet(t, open, path, foreignHost))
		want(path, http.StatusMethodNotAllowed)(httpGet(t, open, path, func(r *http.Request) { r.Method = http.MethodPost }))
		want(path, http.StatusUnauthorized)(httpGet(t, locked, path))
		want(path, http.StatusUnauthorized)(httpGet(t, locked, path, password("wrong")))
		want(path, http.StatusOK)(httpGet(t, locked, path, password("sesame"), foreignHost))
	}
	want("/healthz", http.StatusOK)(httpGet(t, open, "/healthz", foreignHost))
	awaitReadiness(t, locked, http.StatusOK, "ok")
}

func TestWithoutAPasswordOnlyHealthIsServedUnlessAuthIsTrust(t *testing.T) {
	t.Parallel()
	file := configFile(t, "auth = 'scram'\n"+secondCluster(pgtest.Shared(t).DSN("postgres")))
	p := cmdtest.Start(t, "serve", "--upstream", pgtest.Shared(t).DSN("postgres"), "--config", file,
		"--listen", anyLoopbackPort, "--http-listen", anyLoopbackPort)
	for _, path := range []string{
		"/", "/page.json", "/metrics", "/api/overview", "/api/status", "/api/clients", "/api/channels", "/api/listeners",
		"/api/losses", "/api/databases", "/api/databases/postgres/queues", "/clusters/second/api/clients",
	} {
		if status, body := httpGet(t, p, path); status != http.StatusForbidden || !strings.Contains(body, "http_password") {
			t.Errorf("%s: %d %.40q", path, status, body)
		}
	}
	awaitReadiness(t, p, http.StatusOK, "ok")
	wantText(t, p.Log(), "need http_password")
}
