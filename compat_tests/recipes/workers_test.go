//go:build recipes

package recipes_test

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

const ordersTable = "CREATE TABLE orders (id serial PRIMARY KEY, confirmed boolean NOT NULL DEFAULT false)"

var prisma = []string{"prisma@7.10.1", "@prisma/client@7.10.1", "@prisma/adapter-pg@7.10.1"}

// exec runs statements as the role app.
func (a *app) exec(sql string) { pgtest.Exec(a, a.postgres.DSN("app"), "SET ROLE app; "+sql) }

func (a *app) logsNothing(worker *cmdtest.Process) {
	a.Helper()
	if log := worker.Log(); log != "" {
		a.Errorf("the worker logged:\n%s", log)
	}
}

func TestTheWorkersOfTheManual(t *testing.T) {
	for program, file := range map[string]string{"node": "worker.mjs", "python3": "worker.py"} {
		t.Run(program, func(t *testing.T) {
			a := newApp(t, "workers.md", "")
			if program == "node" {
				a.installNode(a.build("node"), "pg")
			} else {
				a.installPython()
			}
			a.exec("CREATE TABLE greeted (id int)")
			worker := a.start(program, file)
			a.await(`(SELECT result = '{"sent": true}' FROM pgherald.jobs) AND (SELECT id = 7 FROM greeted)`)
			a.ok(worker.Stop())
		})
	}
}

// followedTheirTransactions checks what testdata's orms programs leave: for each library one order, job and message.
func (a *app) followedTheirTransactions(libraries string) {
	a.Helper()
	a.await("(SELECT count(*) = cardinality('" + libraries + "'::text[]) AND bool_and(confirmed) FROM orders)")
	a.await("(SELECT array_agg(payload ORDER BY pos) = '" + libraries + "' FROM pgherald.history('orders'))")
	a.await(`(SELECT array_agg(kind ORDER BY id) = '` + libraries + `' AND bool_and(status = 'completed' AND attempt = 2 AND result = args)
		AND bool_and(args->>'order' IN (SELECT id::text FROM orders)) FROM pgherald.jobs WHERE queue = 'orms' AND args ? 'order')`)
	a.await(`(SELECT count(*) = cardinality('` + libraries + `'::text[])
		AND bool_and(status = 'failed' AND attempt = 1 AND errors::text LIKE '%cannot be stored%')
		FROM pgherald.jobs WHERE queue = 'orms' AND NOT args ? 'order')`)
}

func TestNodeORMs(t *testing.T) {
	a := newApp(t, "workers.md", "node")
	others := []string{a.build("node"), "pg", "drizzle-orm@0.45.4", "kysely@0.29.10", "knex@3.3.0", "typescript@7.1.2", "@types/node@22"}
	a.installNode(slices.Concat(prisma, others)...)
	a.run("npx", "--no", "prisma", "generate")
	a.run("npx", "--no", "--", "tsc", "--strict", "--skipLibCheck", "--module", "nodenext", "--types", "node", "orms.mts")
	a.exec(ordersTable + "; SELECT pgherald.configure('retry_base', '0')")
	a.run("node", "orms.mjs")
	a.followedTheirTransactions("{prisma,drizzle,kysely,knex}")

	a.exec("TRUNCATE orders")
	worker := a.start("node", "prisma.mjs")
	a.await("(SELECT confirmed FROM orders) AND (SELECT status = 'completed' FROM pgherald.jobs WHERE queue = 'mail')")
	a.logsNothing(worker)
}

func TestPythonORMs(t *testing.T) {
	a := newApp(t, "workers.md", "python")
	a.installPython()
	a.exec(ordersTable + "; SELECT pgherald.configure('retry_base', '0')")
	a.run("python3", "orms.py")
	a.followedTheirTransactions("{session,connection,async_session,async_connection,asyncpg}")
}

func TestFastAPI(t *testing.T) {
	a := newApp(t, "workers.md", "python")
	a.installPython()
	a.exec(ordersTable)
	server := a.start("python3", "-m", "uvicorn", "api:app", "--port", "0", "--no-access-log")
	server.AwaitLog("Press CTRL+C")
	address := regexp.MustCompile(`http://\S+`).FindString(server.Log())
	for range 50 {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, address+"/orders", nil)
		a.ok(err)
		request.Close = true
		response, err := http.DefaultClient.Do(request)
		a.ok(err)
		a.ok(response.Body.Close())
	}
	a.await("(SELECT count(*) = 50 AND bool_and(confirmed) FROM orders)")
	a.await("(SELECT count(*) = 50 AND bool_and(status = 'completed' AND attempt = 1) FROM pgherald.jobs)")
	server.Signal(os.Interrupt)
	server.AwaitLog("Application shutdown complete")
	for line := range strings.Lines(server.Log()) {
		if !strings.HasPrefix(line, "INFO:") {
			t.Errorf("the server logged: %s", line)
		}
	}
}

func TestRowSecurityByTenant(t *testing.T) {
	a := newApp(t, "workers.md", "")
	a.installPython()
	a.exec("CREATE TABLE invoices AS SELECT unnest('{acme,other}'::text[]) AS tenant, false AS reminded")
	policy, err := os.ReadFile(filepath.Join(a.dir, "tenants.sql"))
	a.ok(err)
	pgtest.Exec(t, a.postgres.DSN("app"), string(policy))
	a.exec("SELECT pgherald.enqueue('billing', 'remind', tenant => 'acme')")
	worker := a.start("python3", "tenants.py")
	a.await("(SELECT status = 'completed' AND attempt = 1 FROM pgherald.jobs)")
	a.await("(SELECT tenant = 'acme' FROM invoices WHERE reminded)")
	a.ok(worker.Stop())
}

// span is what the programs of testdata/tracing print. Ids are the trace's, then the span's.
type span struct {
	Name, ID, Parent string
	Links            []string
	Failed           bool
}

func spansOf(process *cmdtest.Process, count int) (spans []span, err error) {
	process.AwaitLogCount("span {", count)
	for _, match := range regexp.MustCompile(`(?m)^span (.*)`).FindAllStringSubmatch(process.Log(), -1) {
		var s span
		if err := json.Unmarshal([]byte(match[1]), &s); err != nil {
			return nil, err
		}
		spans = append(spans, s)
	}
	return spans, nil
}

func TestOneTraceAcrossLanguages(t *testing.T) {
	for name, programs := range map[string]struct{ enqueuer, worker []string }{
		"from Node to Python": {[]string{"node", "--import", "./sdk.mjs", "traced.mjs"}, []string{"python3", "-c", "import sdk, traced"}},
		"from Python to Node": {[]string{"python3", "-c", "import sdk, enqueuer"}, []string{"node", "--import", "./sdk.mjs", "handler.mjs"}},
	} {
		t.Run(name, func(t *testing.T) {
			a := newApp(t, "workers.md", "tracing")
			a.installPython()
			a.installNode(a.build("node"), "pg", "@opentelemetry/api@1.9", "@opentelemetry/sdk-trace-node@2.12.2")
			enqueued, err := spansOf(a.start(programs.enqueuer...), 1)
			a.ok(err)
			// The handler has a span of its own, and fails once.
			handled, err := spansOf(a.start(programs.worker...), 4)
			a.ok(err)
			sent, inside, first, second := enqueued[0], handled[0], handled[1], handled[3]
			trace := sent.ID[:32]
			if sent.Name != "send reports" || first.Name != "process reports" || inside.Parent != first.ID {
				t.Errorf("got %+v and %+v", enqueued, handled)
			}
			if first.Parent != sent.ID || !strings.HasPrefix(first.ID, trace) || len(first.Links) > 0 || !first.Failed {
				t.Errorf("the first attempt is %+v, after %+v", first, sent)
			}
			if second.Parent != "" || strings.HasPrefix(second.ID, trace) || !slices.Equal(second.Links, []string{sent.ID}) || second.Failed {
				t.Errorf("the second attempt is %+v, after %+v", second, sent)
			}
		})
	}
}

func TestSubscribersKeepNoNotificationsOnAnOldPsycopg(t *testing.T) {
	a := newApp(t, "workers.md", "python")
	a.installPython()
	a.run(filepath.Join(os.Getenv("PGHERALD_OLD_PSYCOPG"), "python3"), "backlog.py")
}
