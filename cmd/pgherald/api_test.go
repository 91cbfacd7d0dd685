package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// webAPI calls the routes of one database.
type webAPI struct {
	*cmdtest.Process
	database string
	db       *pgx.Conn
}

// call takes a request such as "GET jobs/1", which may end in a space and a form, and returns the body.
func (a webAPI) call(t *testing.T, request string, want int, headers ...string) string {
	t.Helper()
	method, path, _ := strings.Cut(request, " ")
	path, form, _ := strings.Cut(path, " ")
	if !strings.HasPrefix(path, "/") {
		path = "/api/databases/" + a.database + "/" + path
	}
	status, body := httpGet(t, a.Process, path, func(r *http.Request) {
		if r.Method = method; form != "" {
			r.Body = io.NopCloser(strings.NewReader(form))
		}
		r.SetBasicAuth("ops", "sesame")
		for pair := range slices.Chunk(headers, 2) {
			r.Header.Set(pair[0], pair[1])
		}
	})
	if status != want {
		t.Fatalf("%s: got %d, want %d: %s", request, status, want, body)
	}
	return body
}

func decoded[T any](t *testing.T, body string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(body), &value); err != nil {
		t.Fatalf("%v: %s", err, body)
	}
	return value
}

func TestTheWebAPI(t *testing.T) {
	t.Parallel()
	database, dsn := databaseWithJobs(t)
	file := configFile(t, "http_admin = true")
	a := webAPI{
		cmdtest.Serve(t, dsn, "--http-listen", anyLoopbackPort, "--http-password", "sesame", "--job-databases", "absent,postgres", "--config", file),
		database, pgtest.Connect(t, dsn),
	}
	mustExec(t, a.db, `SELECT pgherald.enqueue('q' || i % 2, 'k' || i % 3, '{"card": "confidential"}', CASE WHEN i % 5 < 2 THEN 'key' || i % 5 END, max_attempts => 1)
		FROM generate_series(1, 90) i`)
	mustExec(t, a.db, `SELECT CASE id % 4 WHEN 0 THEN pgherald.fail(id, attempt, 'confidential')::text WHEN 1 THEN pgherald.complete(id, attempt)::text
		WHEN 2 THEN pgherald.cancel(id)::text END FROM (SELECT * FROM pgherald.claim('q0', 20, '1h') UNION ALL SELECT * FROM pgherald.claim('q1', 20, '1h')) claimed`)

	t.Run("every filter pages through what the view has", a.testFilters)
	t.Run("bad requests are explained", a.testBadRequests)
	t.Run("a change to many jobs", a.testBulkChanges)

	t.Run("a change from another site is refused", func(t *testing.T) {
		a.call(t, "POST queues/q0/pause", http.StatusForbidden, "Sec-Fetch-Site", "cross-site")
		a.call(t, "POST queues/q0/pause", http.StatusForbidden, "Origin", "http://example.test")
		a.call(t, "POST queues/q0/pause", http.StatusUnauthorized, "Authorization", "")
		a.call(t, "GET queues/q0/pause", http.StatusNotFound)
		if strings.Contains(a.call(t, "GET queues", http.StatusOK), `"paused":true`) {
			t.Error("the queue was paused")
		}
		a.call(t, "POST queues/q0/pause", http.StatusOK, "Sec-Fetch-Site", "same-origin")
		wantText(t, a.call(t, "GET queues", http.StatusOK), `"queue":"q0","paused":true`)
		a.AwaitLog("action=pause database=" + database + " user=ops")
	})

	t.Run("without http_admin nothing of a job shows or changes", func(t *testing.T) {
		saveFile(t, file, "")
		a.Signal(syscall.SIGHUP)
		a.AwaitLog("reloaded")
		for _, request := range []string{
			"GET jobs", "GET jobs/1", "GET jobs/count", "GET schedules", "GET set-aside",
			"POST jobs/1/delete", "POST jobs/delete?queue=q0", "POST queues/q0/resume",
			"GET jobs/plan?action=retry", "GET queues/q0/tenants", "POST /api/clients/1/close",
		} {
			wantText(t, a.call(t, request, http.StatusForbidden), "http_admin")
		}
		for _, path := range []string{"queues", "/api/overview", "/api/clients", "/api/channels", "/api/databases", "/api/listeners", "/api/losses"} {
			if strings.Contains(a.call(t, "GET "+path, http.StatusOK)+a.Log(), "confidential") {
				t.Errorf("%s or the log shows a job's contents", path)
			}
		}
	})
}

func (a webAPI) testFilters(t *testing.T) {
	type page struct {
		Jobs []struct{ ID int64 }
		Next int64 `json:"next_before"`
	}
	for _, status := range []string{"", "pending", "in_progress", "completed", "failed", "cancelled"} {
		for _, f := range [][3]string{{}, {"q0", "k1", ""}, {"", "", "key1"}} {
			filter := fmt.Sprintf("?status=%s&queue=%s&kind=%s&key=%s", status, f[0], f[1], f[2])
			want := queryValue[[]int64](t, a.db, fmt.Sprintf(`SELECT ARRAY(SELECT id FROM pgherald.jobs
				WHERE '%s' IN ('', status) AND '%s' IN ('', queue) AND '%s' IN ('', kind) AND '%s' IN ('', key) ORDER BY id DESC)`, status, f[0], f[1], f[2]))
			var got []int64
			for before := ""; before != "0"; {
				found := decoded[page](t, a.call(t, "GET jobs"+filter+"&limit=30&before="+before, http.StatusOK))
				for _, job := range found.Jobs {
					got = append(got, job.ID)
				}
				before = fmt.Sprint(found.Next)
			}
			count := decoded[struct{ Count int }](t, a.call(t, "GET jobs/count"+filter, http.StatusOK)).Count
			if !slices.Equal(got, want) || count != len(want) || f == [3]string{} && count == 0 {
				t.Errorf("%s: got %v and the count %d, want %v", filter, got, count, want)
			}
		}
	}
}

func (a webAPI) testBadRequests(t *testing.T) {
	running := queryValue[string](t, a.db, "SELECT min(id)::text FROM pgherald.jobs WHERE status = 'in_progress'")
	for request, want := range map[string]struct {
		status int
		text   string
	}{
		"GET jobs?status=lost":                     {400, "status must be one of"},
		"GET jobs?limit=0":                         {400, "limit must be"},
		"GET jobs?kind=%ff":                        {400, "not valid text"},
		"GET jobs?kind=%27%3B--":                   {200, `"jobs":[]`},
		"GET jobs/one":                             {400, "not the id"},
		"GET jobs/999999":                          {404, "does not exist"},
		"POST jobs/999999/retry":                   {404, "does not exist"},
		"POST jobs/1/frobnicate":                   {404, "no route"},
		"POST jobs/" + running + "/delete":         {409, "cancel it first"},
		"POST jobs/delete?queue=q0&stauts=done":    {400, "unknown parameter"},
		"POST jobs/delete?queue=q0&queue=q1":       {400, "more than once"},
		"POST jobs/delete":                         {400, "needs a filter"},
		"POST jobs/delete?queue=&status=failed":    {400, "queue is empty"},
		"POST jobs/delete?status=failed queue=q0":  {400, "go in the URL"},
		"POST queues/q0/limit max_running=10":      {400, "go in the URL"},
		"POST jobs/delete?seen=1.f.1":              {400, "no value of seen"},
		"POST jobs/delete?seen=1.f.1.0.0&queue=q0": {400, "unknown parameter"},
		"POST jobs/1/delete?seen=2.f.1.0.0":        {400, "not that of job 1"},
		"GET jobs/plan?action=purge":               {400, "action must be"},
		"GET jobs/plan?action=retry&status=lost":   {400, "status must be one of"},
		"POST /api/clients/1/close":                {404, "not connected"},
		"POST /api/nothing":                        {404, "no route"},
		"GET /api/databases/a%00b/queues":          {400, "not valid text"},
		"POST queues/Q!/pause":                     {400, "queue must be"},
		"POST queues/q0/limit?per_seconds=often":   {400, "often"},
		"GET /api/clients?only=all":                {400, "only must be"},
		"GET /api/databases/absent/jobs":           {404, "does not exist"},
		"GET /api/databases/postgres/jobs":         {404, "pgherald migrate"},
		"GET /api/databases/template1/jobs":        {404, "job_databases"},
	} {
		wantText(t, a.call(t, request, want.status), want.text)
	}
}

func (a webAPI) testBulkChanges(t *testing.T) {
	type progress struct {
		Changed, Skipped int
		Next             string
	}
	changeAll := func(action, query string) (total progress, requests int) {
		for ; query != ""; requests++ {
			step := decoded[progress](t, a.call(t, "POST jobs/"+action+"?"+query, http.StatusOK))
			total.Changed, total.Skipped, query = total.Changed+step.Changed, total.Skipped+step.Skipped, step.Next
		}
		return total, requests
	}
	mustExec(t, a.db, "SELECT pgherald.enqueue('bulk', 'k') FROM generate_series(1, 250)")
	before := decoded[struct{ Before int64 }](t, a.call(t, "GET jobs/count?queue=bulk", http.StatusOK)).Before
	mustExec(t, a.db, "SELECT pgherald.enqueue('bulk', 'came after the count')")

	mustExec(t, a.db, fmt.Sprintf("BEGIN; SELECT pgherald.cancel(%d)", before-70))
	if got, requests := changeAll("cancel", fmt.Sprint("queue=bulk&limit=100&before=", before)); got != (progress{Changed: 249, Skipped: 1}) || requests < 3 {
		t.Errorf("cancelling around a locked job: %+v in %d requests", got, requests)
	}
	mustExec(t, a.db, "ROLLBACK")
	oldest := queryValue[int64](t, a.db, "SELECT min(id) FROM pgherald.jobs WHERE queue = 'bulk'")
	next := decoded[progress](t, a.call(t, "POST jobs/retry?queue=bulk&status=cancelled&limit=1", http.StatusOK)).Next
	wantText(t, a.call(t, fmt.Sprint("GET jobs/", oldest), http.StatusOK), `"status":"pending"`)
	if got, _ := changeAll("retry", strings.Replace(next, "limit=1", "limit=100", 1)); got != (progress{Changed: 248}) {
		t.Errorf("retrying: %+v", got)
	}
	if got, _ := changeAll("delete", "queue=bulk&kind=k"); got != (progress{Changed: 250}) {
		t.Errorf("deleting: %+v", got)
	}
	wantText(t, a.call(t, "GET jobs/count?queue=bulk", http.StatusOK), `"count":1,`)
	a.AwaitLog(`filter="queue=bulk&kind=k" changed=250 skipped=0`)
}

func TestHTTPAdminNeedsAPassword(t *testing.T) {
	t.Parallel()
	_, stderr, err := cmdtest.Run(t, "serve", "--upstream=", "--listen", anyLoopbackPort, "--http-listen", anyLoopbackPort, "--http-admin")
	if wantText(t, stderr, "--http-admin needs --http-password"); exitStatus(err) != 2 {
		t.Errorf("got %v", err)
	}
	file := configFile(t, "http_admin = true\nhttp_password = 'sesame'")
	p := serveShared(t, "--http-listen", anyLoopbackPort, "--config", file)
	saveFile(t, file, "http_admin = true")
	p.Signal(syscall.SIGHUP)
	p.AwaitLog("reload failed")
}
