//go:build drivers

package main

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// runInChromium runs a file of cmd/internal/web/browser. PGHERALD_SCREENSHOTS names a directory for a picture of each view.
func runInChromium(t *testing.T, file string, p *cmdtest.Process, settings map[string]any) {
	t.Helper()
	browser, err := exec.LookPath("chromium")
	if err != nil {
		t.Fatal(err)
	}
	settings["admin"] = "http://ops:sesame@" + p.HTTPAddr + "/"
	settings["executablePath"] = browser
	settings["screenshots"] = os.Getenv("PGHERALD_SCREENSHOTS")
	encoded, _ := json.Marshal(settings)
	ctx, cancel := context.WithTimeout(t.Context(), 5*pgtest.Patience)
	defer cancel()
	node := exec.CommandContext(ctx, "node", "--test-reporter=spec", "../internal/web/browser/"+file)
	node.Env = append(os.Environ(), "CONSOLE_TEST="+string(encoded))
	output, err := node.CombinedOutput()
	if t.Log(string(output)); err != nil {
		t.Fatal(err)
	}
}

func TestTheWebConsoleChangesWhatWasConfirmed(t *testing.T) {
	t.Parallel()
	s := newStage(t)
	runInChromium(t, "changes.test.js", s.pgherald, map[string]any{"database": "postgres", "stage": s.url})
}

func TestTheWebConsoleShowsWhatIsTrue(t *testing.T) {
	t.Parallel()
	const secret = "--events-jwt-secret=a secret of more than thirty-two bytes"
	s := newStage(t, "--pool-size", "3", "--events-listen", anyLoopbackPort, secret)
	token, _, err := cmdtest.Run(t, "channels", "token", secret, "--database", "postgres", "news")
	if err != nil {
		t.Fatal(err)
	}
	stream := "http://" + s.pgherald.EventsAddr + "/events?channel=news&token=" + strings.TrimSpace(token)
	runInChromium(t, "truth.test.js", s.pgherald, map[string]any{"database": "postgres", "stage": s.url, "stream": stream})
}

func TestTheWebConsoleInChromium(t *testing.T) {
	t.Parallel()
	const markup = `<img src=x onerror="alert(1)">`
	database, dsn := databaseWithJobs(t)
	p := cmdtest.Serve(t, dsn, "--http-listen", anyLoopbackPort, "--http-password", "sesame", "--http-admin",
		"--config", configFile(t, "[[relay]]\ntable = 'outbox'\nto = 'jobs:events'\nmode = 'poll'"))
	readOnly := cmdtest.Serve(t, dsn, "--http-listen", anyLoopbackPort)
	wantRow(t, pgtest.Connect(t, p.DSN("pgherald")), "SHOW RELAYS", "name=outbox state=relaying")

	db, quoted := pgtest.Connect(t, dsn), "$$"+markup+"$$"
	ids := map[string]int64{}
	enqueue := func(name, arguments string) {
		ids[name] = queryValue[int64](t, db, "SELECT pgherald.enqueue("+arguments+")")
	}
	enqueue("failed", `'mail', 'welcome', jsonb_build_object('user', 9007199254740993, 'name', `+quoted+`), max_attempts => 1`)
	mustExec(t, db, `SELECT pgherald.enqueue('mail', CASE WHEN i <= 20 THEN 'receipt' ELSE 'digest' END, jsonb_build_object('order', i), 'customer-' || i, max_attempts => 1)
		FROM generate_series(1, 59) i`)
	mustExec(t, db, `SELECT pgherald.fail(id, attempt, E'550 the mailbox is full\n\tat send (mail.js:41) ' || `+quoted+`) FROM pgherald.claim('mail', 60, '1 hour')`)
	enqueue("completed", `'reports', 'render'`)
	mustExec(t, db, `SELECT pgherald.complete(id, attempt, '{"pages": 12}') FROM pgherald.claim('reports', 1, '1 hour')`)
	enqueue("running", `'reports', 'export', key => 'shop-7'`)
	mustExec(t, db, `SELECT pgherald.progress(id, attempt, '{"percent": 40}') FROM pgherald.claim('reports', 1, '1 hour', 'worker-1')`)
	enqueue("waiting", `'reports', 'upload', key => 'shop-7', after => ARRAY[currval('pgherald._job_ids')]`)
	mustExec(t, db, `SELECT pgherald.limit_queue('reports', 2), pgherald.schedule(`+quoted+`, '0 3 1 1 *', 'yearly', 'rebuild');
		INSERT INTO outbox (aggregate_id, payload) VALUES ('a', '{}')`)
	pgtest.Eventually(t, "the row is set aside", func() bool { return queryValue[bool](t, db, "SELECT EXISTS (TABLE pgherald.relay_set_aside)") })
	mustExec(t, db, "UPDATE pgherald.relay_set_aside SET event_id = "+quoted)

	listener := pgtest.Connect(t, p.DSN(database))
	mustExec(t, listener, "SET application_name = "+quoted+"; LISTEN orders; LISTEN ticks; LISTEN "+pgx.Identifier{markup}.Sanitize())
	mustExec(t, listener, "BEGIN; SELECT 1")
	mustExec(t, pgtest.Connect(t, p.DSN(database)+"&application_name=migrator"), "SELECT pg_advisory_lock(1), pg_notify('orders', repeat('x', 5000))")

	ctx, cancel := context.WithCancel(t.Context())
	var ticker sync.WaitGroup
	defer ticker.Wait()
	defer cancel()
	notifier := pgtest.Connect(t, dsn)
	ticker.Go(func() {
		for ctx.Err() == nil && !notifier.IsClosed() {
			_, _ = notifier.Exec(ctx, "NOTIFY ticks; SELECT pg_sleep(0.2)") // if this fails, the page shows no rate
		}
	})
	runInChromium(t, "console.test.js", p, map[string]any{
		"readOnly": "http://" + readOnly.HTTPAddr + "/", "database": database, "markup": markup, "ids": ids,
	})

	const summary = "SELECT string_agg(line, ', ' ORDER BY line) FROM (SELECT concat_ws(' ', kind, status, count(*)) FROM pgherald.jobs GROUP BY kind, status) s(line)"
	if got, want := queryValue[string](t, db, summary), "digest failed 39, export in_progress 1, receipt cancelled 20"; got != want {
		t.Errorf("the jobs are now %s, want %s", got, want)
	}
}

func TestTheWebConsoleLinksItsClusters(t *testing.T) {
	t.Parallel()
	first, second := startTwin(t, "default", "app"), startTwin(t, "second", "other")
	p := cmdtest.Serve(t, first.DSN("postgres"), "--config", configFile(t, secondCluster(second.DSN("postgres"))),
		"--http-listen", anyLoopbackPort, "--http-password", "sesame", "--http-admin")
	mustExec(t, pgtest.Connect(t, p.DSN("app")), "SELECT pgherald.enqueue('mail', 'a')")
	mustExec(t, pgtest.Connect(t, p.DSN("other")), "SELECT pgherald.enqueue('mail', 'a'), pgherald.pause('mail')")
	wantRow(t, pgtest.Connect(t, p.DSN("pgherald")), "SHOW QUEUES", "queue=mail paused=1 cluster=second")
	runInChromium(t, "clusters.test.js", p, map[string]any{"database": "app"})
}
