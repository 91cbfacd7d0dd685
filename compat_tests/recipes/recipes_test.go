//go:build recipes

// Package recipes_test runs the files that docs/recipes.md and docs/workers.md show, behind the proxy.
package recipes_test

import (
	"context"
	"encoding/json"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/websocket"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// app is a directory with the manual's files, and a database behind a proxy.
type app struct {
	*testing.T
	dir      string
	postgres *localpg.Server
	proxy    *cmdtest.Process
}

// namedBlock is a block of code whose first line is a comment that names its file.
var namedBlock = regexp.MustCompile("(?s)```\\w+\n(?:#|//|--) ([\\w/]+\\.\\w+)\n(.*?)```")

func newApp(t *testing.T, page, scaffold string) *app {
	t.Parallel()
	a := &app{T: t, dir: t.TempDir(), postgres: pgtest.Start(t, localpg.Options{})}
	pgtest.Exec(t, a.postgres.DSN("postgres"), "CREATE ROLE app LOGIN")
	pgtest.Exec(t, a.postgres.DSN("postgres"), "CREATE DATABASE app OWNER app")
	a.run(cmdtest.Binary(t), "migrate", "--upstream", strings.Replace(a.postgres.DSN("app"), "postgres@", "app@", 1))
	a.proxy = cmdtest.Serve(t, a.postgres.DSN("app"), "--pool-size", "4", "--job-databases", "app")
	if scaffold != "" {
		a.ok(os.CopyFS(a.dir, os.DirFS("testdata/"+scaffold)))
	}
	text, err := os.ReadFile("../../docs/" + page)
	a.ok(err)
	_, port, err := net.SplitHostPort(a.proxy.Addr)
	a.ok(err)
	for _, block := range namedBlock.FindAllStringSubmatch(string(text), -1) {
		path := filepath.Join(a.dir, block[1])
		a.ok(os.MkdirAll(filepath.Dir(path), 0o755))
		a.ok(os.WriteFile(path, []byte(strings.ReplaceAll(block[2], "6432", port)), 0o644))
	}
	return a
}

func (a *app) ok(err error) {
	a.Helper()
	if err != nil {
		a.Fatal(err)
	}
}

func (a *app) command(words []string) *exec.Cmd {
	cmd := exec.CommandContext(context.Background(), words[0], words[1:]...)
	cmd.Dir, cmd.Env = a.dir, append(os.Environ(), "RAILS_ENV=production", "DJANGO_SETTINGS_MODULE=shop.settings")
	if a.proxy != nil {
		cmd.Env = append(cmd.Env, "DATABASE_URL=postgres://app@"+a.proxy.Addr+"/app")
	}
	// Prisma would look for updates, and download an engine that only its migrations need.
	cmd.Env = append(cmd.Env, "CHECKPOINT_DISABLE=1", "PRISMA_SCHEMA_ENGINE_BINARY="+os.DevNull)
	return cmd
}

func (a *app) run(words ...string) {
	a.Helper()
	if output, err := a.command(words).CombinedOutput(); err != nil {
		a.Fatalf("%s: %v\n%s", words, err, output)
	}
}

func (a *app) start(words ...string) *cmdtest.Process {
	return cmdtest.LaunchCommand(a, a.command(words))
}

func (a *app) await(condition string) {
	a.Helper()
	conn := pgtest.Connect(a, a.postgres.DSN("app"))
	pgtest.Eventually(a, condition, func() (holds bool) {
		return conn.QueryRow(a.Context(), "SELECT "+condition).Scan(&holds) == nil && holds
	})
}

// build makes a worker's package as `make dist` does, and returns its path.
func (a *app) build(language string) string {
	dist := a.TempDir()
	a.run(a.abs("../../packaging/workers"), language, "1.2.3-rc.1", dist)
	built, err := filepath.Glob(dist + "/pgherald-1.2.3*")
	if err != nil || len(built) != 1 {
		a.Fatalf("built %q: %v", built, err)
	}
	return built[0]
}

func (a *app) abs(path string) string {
	path, err := filepath.Abs(path)
	a.ok(err)
	return path
}

func (a *app) installPython() {
	a.run("python3", "-m", "pip", "install", "--no-index", "--no-deps", "--target", ".", a.build("python"))
}

func (a *app) installNode(packages ...string) {
	a.ok(os.WriteFile(filepath.Join(a.dir, "package.json"), []byte("{}"), 0o644))
	a.run(append([]string{"npm", "install", "--ignore-scripts", "--prefer-offline", "--no-audit", "--no-fund"}, packages...)...)
}

const listenerIsUp = "EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'pgherald listener')"

func TestRailsWithActionCable(t *testing.T) {
	a := newApp(t, "recipes.md", "rails")
	puma := a.start("puma", "--bind", "tcp://127.0.0.1:0")
	puma.AwaitLog("Use Ctrl-C")
	addr := regexp.MustCompile(`Listening on http://(\S+)`).FindStringSubmatch(puma.Log())[1]
	socket, err := websocket.Dial("ws://"+addr+"/cable", "", "http://"+addr)
	a.ok(err)
	defer func() { _ = socket.Close() }()
	a.ok(socket.SetDeadline(time.Now().Add(pgtest.Patience)))
	send := func(command, data string) {
		a.ok(websocket.JSON.Send(socket, map[string]string{"command": command, "identifier": `{"channel":"OrdersChannel"}`, "data": data}))
	}
	receive := func(want string) {
		t.Helper()
		for {
			var frame struct {
				Type    string
				Message json.RawMessage
			}
			a.ok(websocket.JSON.Receive(socket, &frame))
			if got := frame.Type + string(frame.Message); got == want {
				return
			} else if frame.Type != "ping" {
				t.Fatalf("got %s, want %s", got, want)
			}
		}
	}
	receive("welcome")
	send("subscribe", "")
	receive("confirm_subscription")
	send("message", `{"action": "place"}`)
	receive(`{"id":1}`)
	send("message", `{"action": "count"}`)
	receive(`{"count":1}`)

	a.postgres.Stop()
	a.ok(a.postgres.Restart(t.Context()))
	puma.AwaitLog("gap_ended")
	send("message", `{"action": "place"}`)
	receive(`{"id":2}`)
}

func TestDjango(t *testing.T) {
	a := newApp(t, "recipes.md", "django")
	a.installPython()
	a.run("python3", "-m", "django", "migrate", "--run-syncdb")
	worker := a.start("python3", "-m", "django", "work")
	a.run("python3", "-m", "django", "shell", "-c", "import shop.exercise")
	a.await("(SELECT count(*) = 20 AND bool_and(confirmed) FROM shop_order)")
	a.await("(SELECT count(*) = 20 AND bool_and(status = 'completed' AND attempt = 1) FROM pgherald.jobs)")
	a.await("(SELECT array_agg(payload) = '{100%}' FROM pgherald.history('orders'))")
	a.ok(worker.Stop())
	a.logsNothing(worker)
}

func TestGraphileWorker(t *testing.T) {
	a := newApp(t, "recipes.md", "")
	a.installNode("graphile-worker@0.18.0")
	worker := a.start("node", "graphile.mjs")
	hello, err := os.ReadFile(filepath.Join(a.dir, "hello.sql"))
	a.ok(err)
	// Its poll is far off, so only a notification can start a job.
	for round := 1; round <= 2; round++ {
		worker.AwaitLogCount("Worker connected and looking for jobs", round)
		a.await(listenerIsUp)
		pgtest.Exec(t, strings.Replace(a.proxy.DSN("app"), "postgres@", "app@", 1), string(hello))
		worker.AwaitLogCount("Hello, Ada", round)
		a.await("NOT EXISTS (TABLE graphile_worker.jobs)")
		pgtest.Exec(t, a.postgres.DSN("app"), "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE application_name = 'pgherald listener'")
	}
}
