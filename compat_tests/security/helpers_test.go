// Package security_test checks, on the pgherald binary, who gets in and who stays out.
package security_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// Every password and payload contains secret, which no log may.
const (
	secret   = "hunter2"
	password = secret + "-of-users"
)

// startPostgres asks every role but postgres for its password by SCRAM. The
// service role is made by the first SQL block of the manual.
func startPostgres(t *testing.T, options localpg.Options) *localpg.Server {
	t.Helper()
	if options.HBA == "" {
		options.HBA = "local all postgres trust\nlocal replication postgres trust\nhost all postgres 127.0.0.1/32 trust\n" +
			"local all all scram-sha-256\nhost all all 127.0.0.1/32 scram-sha-256\n"
	}
	postgres := pgtest.Start(t, options)
	run(t, postgres, "CREATE DATABASE app", "REVOKE CONNECT ON DATABASE app FROM PUBLIC", manualSQL(t, 0),
		"ALTER ROLE pgherald PASSWORD '"+secret+"-of-service'",
		strings.ReplaceAll(`CREATE USER alice $; CREATE ROLE nologin $; CREATE USER expired $ VALID UNTIL '2001-01-01'; CREATE USER outsider $;
			GRANT CONNECT ON DATABASE app TO alice, nologin, expired`, "$", "PASSWORD '"+password+"'"))
	return postgres
}

// manualSQL returns the nth SQL block of docs/security.md.
func manualSQL(t *testing.T, n int) string {
	t.Helper()
	manual, err := os.ReadFile("../../docs/security.md")
	check(t, err)
	return string(regexp.MustCompile("(?s)```sql\n(.*?)```").FindAllSubmatch(manual, -1)[n][1])
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, postgres *localpg.Server, statements ...string) {
	t.Helper()
	for _, sql := range statements {
		pgtest.Exec(t, postgres.DSN("postgres"), sql)
	}
}

// dsn is in key=value form, where a later key replaces an earlier one.
func dsn(addr, user string, more ...string) string {
	host, port, _ := net.SplitHostPort(addr)
	return fmt.Sprintf("host=%s port=%s user=%s password=%s dbname=app sslmode=disable %s", host, port, user, password, strings.Join(more, " "))
}

func serviceDSN(postgres *localpg.Server, more ...string) string {
	return dsn(postgres.Addr(), "pgherald", append([]string{"dbname=postgres password=" + secret + "-of-service"}, more...)...)
}

// serve starts the proxy at its most talkative, and fails the test if it logs a secret.
func serve(t *testing.T, upstream string, args ...string) *cmdtest.Process {
	t.Helper()
	proxy := cmdtest.Start(t, append([]string{"serve", "--upstream", upstream, "--listen", "127.0.0.1:0", "--log-level", "debug"}, args...)...)
	t.Cleanup(func() {
		if leak := regexp.MustCompile(`.*(` + secret + `|SCRAM-SHA-256\$|PRIVATE KEY).*`).FindString(proxy.Log()); leak != "" {
			t.Errorf("a secret in the log: %s", leak)
		}
	})
	return proxy
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), pgtest.Patience)
	t.Cleanup(cancel)
	return ctx
}

func describe(err error) string {
	if refusal, found := errors.AsType[*pgconn.PgError](err); found {
		return fmt.Sprintf("%s %s %s|%s|%s", refusal.Code, refusal.Severity, refusal.Message, refusal.Detail, refusal.Hint)
	}
	return err.Error()
}

// ask logs in and returns the value of an expression, or the error.
func ask(t *testing.T, dsn, expression string) string {
	t.Helper()
	conn, err := pgx.Connect(patient(t), dsn)
	if err != nil {
		return "refused: " + describe(err)
	}
	defer func() { _ = conn.Close(t.Context()) }()
	return value(t, conn, expression)
}

func value(t *testing.T, conn *pgx.Conn, expression string) (text string) {
	if err := conn.QueryRow(patient(t), "SELECT ("+expression+")::text").Scan(&text); err != nil {
		return "failed: " + describe(err)
	}
	return text
}

// expectLogin checks what session_user, or the refusal, begins with.
func expectLogin(t *testing.T, dsn, want string) {
	t.Helper()
	if got := ask(t, dsn, "session_user"); !strings.HasPrefix(got, want) {
		t.Errorf("%s\n got %s\nwant %s", dsn, got, want)
	}
}

// expectDelivery listens through one DSN and notifies through the other.
func expectDelivery(t *testing.T, listenerDSN, senderDSN string) {
	t.Helper()
	listener := listen(t, listenerDSN)
	defer func() { _ = listener.Close(t.Context()) }()
	pgtest.Exec(t, senderDSN, "NOTIFY news, '"+secret+"'")
	got, err := listener.WaitForNotification(patient(t))
	if check(t, err); got.Payload != secret {
		t.Fatalf("got %+v", got)
	}
}

func listen(t *testing.T, dsn string) *pgx.Conn {
	t.Helper()
	listener := pgtest.Connect(t, dsn)
	_, err := listener.Exec(patient(t), "LISTEN news")
	check(t, err)
	return listener
}

// expectTold waits for a listener to be closed with FATAL.
func expectTold(t *testing.T, listener *pgx.Conn) {
	t.Helper()
	_, err := listener.WaitForNotification(patient(t))
	if refusal, told := errors.AsType[*pgconn.PgError](err); !told || refusal.Severity != "FATAL" {
		t.Fatalf("the listener got %v", err)
	}
}

// psql runs the psql of the Postgres under test, and returns all its output.
func psql(t *testing.T, postgres *localpg.Server, dsn string, commands ...string) string {
	t.Helper()
	args := []string{"--no-psqlrc", "--no-password", "-At", dsn}
	for _, command := range commands {
		args = append(args, "-c", command)
	}
	cmd := exec.CommandContext(patient(t), filepath.Join(postgres.Bin, "psql"), args...)
	cmd.Env = []string{"LC_ALL=C", "HOME=" + t.TempDir(), "PATH=" + os.Getenv("PATH")}
	output, err := cmd.CombinedOutput()
	if _, ran := errors.AsType[*exec.ExitError](err); !ran {
		check(t, err)
	}
	return strings.TrimSpace(string(output))
}
