package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func serveShared(t *testing.T, args ...string) *cmdtest.Process {
	t.Helper()
	return cmdtest.Serve(t, pgtest.Shared(t).DSN("postgres"), args...)
}

func patiently(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), pgtest.Patience)
	t.Cleanup(cancel)
	return ctx
}

func mustExec(t *testing.T, conn *pgx.Conn, sql string) {
	t.Helper()
	if _, err := conn.Exec(patiently(t), sql); err != nil {
		t.Fatalf("%s: %v", sql, err)
	}
}

func queryValue[T any](t *testing.T, conn *pgx.Conn, sql string) (value T) {
	t.Helper()
	if err := conn.QueryRow(patiently(t), sql).Scan(&value); err != nil {
		t.Fatalf("%s: %v", sql, err)
	}
	return value
}

func wantSQLState(t *testing.T, err error, code string) {
	t.Helper()
	if refusal, refused := errors.AsType[*pgconn.PgError](err); !refused || refusal.Code != code {
		t.Fatalf("got %v, want SQLSTATE %s", err, code)
	}
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

func exitStatus(err error) int {
	if exit, exited := errors.AsType[*exec.ExitError](err); exited {
		return exit.ExitCode()
	}
	return 0
}

// selectOnce is a whole short-lived client.
func selectOnce(ctx context.Context, dsn string) error { return runOnce(ctx, dsn, "SELECT 1") }

func runOnce(ctx context.Context, dsn, sql string) error {
	conn, err := pgconn.Connect(ctx, dsn)
	if err != nil {
		return err
	}
	return errors.Join(conn.Exec(ctx, sql).Close(), conn.Close(ctx))
}

// httpGet returns the status and the body. Each of adjust may change the request.
func httpGet(t *testing.T, p *cmdtest.Process, path string, adjust ...func(*http.Request)) (int, string) {
	t.Helper()
	request, err := http.NewRequestWithContext(patiently(t), http.MethodGet, "http://"+p.HTTPAddr+path, nil)
	if err != nil {
		t.Fatal(err)
	}
	request.Close = true
	for _, change := range adjust {
		change(request)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	body, err := io.ReadAll(response.Body)
	if err = errors.Join(err, response.Body.Close()); err != nil {
		t.Fatal(err)
	}
	return response.StatusCode, string(body)
}

func awaitReadiness(t *testing.T, p *cmdtest.Process, status int, text string) {
	t.Helper()
	pgtest.Eventually(t, "/readyz says "+text, func() bool {
		got, body := httpGet(t, p, "/readyz")
		return got == status && strings.Contains(body, text)
	})
}

// socketDir is short enough for a socket's path.
func socketDir(t *testing.T) string {
	dir, err := os.MkdirTemp("", "s")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func socketDSN(dir string, p *cmdtest.Process) string {
	_, port, _ := net.SplitHostPort(p.Addr)
	return fmt.Sprintf("host=%s port=%s user=postgres dbname=postgres", dir, port)
}

func TestSIGTERMLetsTransactionsFinishAndTellsListeners(t *testing.T) {
	t.Parallel()
	p := serveShared(t, "--http-listen", "127.0.0.1:0")
	database := pgtest.Database(t, pgtest.Shared(t))
	listener, writer := pgtest.Connect(t, p.DSN(database)), pgtest.Connect(t, p.DSN(database))
	mustExec(t, listener, "LISTEN a")
	mustExec(t, writer, "BEGIN; CREATE TABLE t AS SELECT 1")
	awaitReadiness(t, p, http.StatusOK, "ok")

	p.Signal(syscall.SIGTERM)
	_, err := listener.WaitForNotification(patiently(t))
	wantSQLState(t, err, "57P01")
	awaitReadiness(t, p, http.StatusServiceUnavailable, "draining")
	mustExec(t, writer, "INSERT INTO t VALUES (2); COMMIT")
	if err := p.Wait(); err != nil {
		t.Fatal(err)
	}
	if sum := queryValue[int](t, pgtest.Connect(t, pgtest.Shared(t).DSN(database)), "SELECT sum(x)::int FROM t AS t (x)"); sum != 3 {
		t.Fatalf("the transaction left %d", sum)
	}
}

func TestADrainEndsAtItsTimeoutOrASecondSignal(t *testing.T) {
	t.Parallel()
	for timeout, signalAgain := range map[string]bool{"50ms": false, "0": true} {
		p := serveShared(t, "--drain-timeout", timeout)
		mustExec(t, pgtest.Connect(t, p.DSN("postgres")), "BEGIN; SELECT 1")
		p.Signal(syscall.SIGTERM)
		if p.AwaitLog("draining"); signalAgain {
			p.Signal(os.Interrupt)
		}
		if err := p.Wait(); err != nil {
			t.Fatal(err)
		}
		wantText(t, p.Log(), "closing the clients that have not finished")
	}
}

func TestASuccessorTakesOverWithoutRefusingAConnection(t *testing.T) {
	dir := socketDir(t)
	shared := []string{"--so-reuseport", "--unix-socket-dir", dir}
	old := serveShared(t, append(shared, "--http-listen", "127.0.0.1:0")...)

	var served atomic.Int64
	var done atomic.Bool
	var clients sync.WaitGroup
	defer clients.Wait()
	defer done.Store(true)
	for _, dsn := range []string{old.DSN("postgres"), old.DSN("postgres"), old.DSN("postgres"), socketDSN(dir, old)} {
		clients.Go(func() {
			for ; !done.Load(); served.Add(1) {
				if err := selectOnce(patiently(t), dsn); err != nil {
					t.Error(err)
					done.Store(true)
				}
			}
		})
	}
	awaitClients := func() {
		target := served.Load() + 50
		pgtest.Eventually(t, "clients are served", func() bool { return served.Load() > target || done.Load() })
	}
	awaitClients()
	next := serveShared(t, append(shared, "--listen", old.Addr, "--http-listen", old.HTTPAddr)...)
	awaitClients()
	if err := old.Stop(); err != nil {
		t.Fatal(err)
	}
	awaitClients()
	awaitReadiness(t, next, http.StatusOK, "ok")
}

func TestTheUnixSocketAloneServesAndIsRemoved(t *testing.T) {
	t.Parallel()
	dir := socketDir(t)
	p := serveShared(t, "--listen=", "--unix-socket-dir", dir)
	if err := selectOnce(patiently(t), "port=6432 user=postgres host="+dir); err != nil {
		t.Fatal(err)
	}
	wantText(t, p.Log(), `listen="" unix=`+filepath.Join(dir, ".s.PGSQL.6432"))
	if err := p.Stop(); err != nil {
		t.Fatal(err)
	}
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Fatalf("left behind: %v, %v", left, err)
	}
}

func TestBadSettingsAreRefusedBeforeAnyPortOpens(t *testing.T) {
	t.Parallel()
	for args, want := range map[string]string{
		"--auth trust --listen 0.0.0.0:0":          "--allow-remote-trust",
		"--auth trust --listen 127.0.0.1:0,*:0":    "--allow-remote-trust",
		"--listen 6432":                            `--listen: "6432" is not an address such as`,
		"--listen=":                                "give --listen or --unix-socket-dir",
		"--client-tls-sslmode require":             "needs both --client-tls-cert-file and --client-tls-key-file",
		"--auth-file missing.txt":                  "missing.txt",
		"--pool-size 0":                            "--pool-size: must be at least 1",
		"--pool-sise 1":                            `did you mean "--pool-size"`,
		"--upstream postgres://u:hunter2@h:port/d": "invalid upstream DSN",
	} {
		_, stderr, err := cmdtest.Run(t, append([]string{"serve", "--upstream", pgtest.Shared(t).DSN("postgres")}, strings.Fields(args)...)...)
		if exitStatus(err) != 2 || !strings.Contains(stderr, want) || strings.Contains(stderr, "hunter2") {
			t.Errorf("%s: got %v, %s", args, err, stderr)
		}
	}
}

func TestRemoteTrustCanBeAskedFor(t *testing.T) {
	everywhere := []*net.TCPAddr{{}}
	for _, c := range []serveCommand{{Auth: "trust", AllowRemoteTrust: true}, {Auth: "scram"}} {
		if err := c.checkTrust(everywhere); err != nil {
			t.Error(err)
		}
	}
}

func TestATakenPortIsNamed(t *testing.T) {
	t.Parallel()
	p := serveShared(t)
	_, stderr, err := cmdtest.Run(t, "serve", "--upstream", p.DSN("postgres"), "--listen", p.Addr)
	if wantText(t, stderr, p.Addr, "address already in use"); exitStatus(err) != 1 {
		t.Fatalf("got %v", err)
	}
}

func TestTheDescriptorLimitIsRaisedAndSystemdIsTold(t *testing.T) {
	t.Parallel()
	systemd, err := net.ListenPacket("unixgram", filepath.Join(socketDir(t), "notify"))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = systemd.Close() }()
	cmd := cmdtest.Command(t.Context(), t, "serve", "--upstream", pgtest.Shared(t).DSN("postgres"), "--auth", "trust", "--listen", "127.0.0.1:0")
	cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-c", `ulimit -Sn 32 && ulimit -Hn 512 && exec "$@"`, "sh"}, cmd.Args...)
	cmd.Env = append(cmd.Env, "NOTIFY_SOCKET="+systemd.LocalAddr().String())
	p := cmdtest.LaunchCommand(t, cmd)
	p.AwaitReady()
	for range 64 {
		pgtest.Connect(t, p.DSN("postgres"))
	}
	p.AwaitLog("the limit on open files is below max_clients")

	state := make([]byte, 64)
	if err := systemd.SetReadDeadline(time.Now().Add(pgtest.Patience)); err != nil {
		t.Fatal(err)
	}
	if n, _, err := systemd.ReadFrom(state); string(state[:n]) != "READY=1" {
		t.Fatalf("got %q, %v", state[:n], err)
	}
}

func TestServeOutlastsPostgres(t *testing.T) {
	t.Parallel()
	postgres := pgtest.Start(t, localpg.Options{})
	postgres.Stop()
	p := cmdtest.Serve(t, postgres.DSN("postgres"), "--http-listen", "127.0.0.1:0")
	p.AwaitLog("clients cannot log in at present")
	awaitReadiness(t, p, http.StatusServiceUnavailable, "Postgres does not answer")
	if status, _ := httpGet(t, p, "/healthz"); status != http.StatusOK {
		t.Fatalf("/healthz: %d", status)
	}
	_, metrics := httpGet(t, p, "/metrics")
	wantText(t, metrics, "\npgherald_postgres_up 0\n")

	if err := postgres.Restart(t.Context()); err != nil {
		t.Fatal(err)
	}
	awaitReadiness(t, p, http.StatusOK, "ok")
	if err := selectOnce(patiently(t), p.DSN("postgres")); err != nil {
		t.Fatal(err)
	}
	postgres.Stop()
	awaitReadiness(t, p, http.StatusServiceUnavailable, "Postgres does not answer")
	if err := p.Stop(); err != nil {
		t.Fatal(err)
	}
}

func TestWritesAndListenFollowTheNewPrimary(t *testing.T) {
	t.Parallel()
	first := pgtest.Start(t, localpg.Options{})
	second := pgtest.Start(t, localpg.Options{StandbyOf: first})
	p := cmdtest.Serve(t, fmt.Sprintf("postgres://postgres@%s,%s/postgres?sslmode=disable", second.Addr(), first.Addr()))
	listener, writer := pgtest.Connect(t, p.DSN("postgres")), pgtest.Connect(t, p.DSN("postgres"))
	mustExec(t, listener, "LISTEN a")
	if port := queryValue[int](t, writer, "SELECT inet_server_port()"); port != first.Port {
		t.Fatalf("went to port %d", port)
	}

	first.Stop()
	pgtest.Exec(t, second.DSN("postgres"), "SELECT pg_promote()")
	p.AwaitLog("the primary has moved")
	if _, err := listener.WaitForNotification(patiently(t)); !errors.As(err, new(*pgconn.PgError)) {
		t.Fatalf("the listener was not told of the gap: %v", err)
	}
	listener = pgtest.Connect(t, p.DSN("postgres"))
	mustExec(t, listener, "LISTEN a")
	mustExec(t, writer, "CREATE TABLE t (); NOTIFY a, 'moved'")
	if got, err := listener.WaitForNotification(patiently(t)); err != nil || got.Payload != "moved" {
		t.Fatalf("got %v, %v", got, err)
	}
}
