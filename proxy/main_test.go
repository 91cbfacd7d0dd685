package proxy_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"go.uber.org/goleak"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/proxy"
)

var postgres *localpg.Server

// TestMain starts Postgres itself, since the example has no testing.T to ask for one.
func TestMain(m *testing.M) {
	var err error
	if postgres, err = localpg.Start(context.Background(), localpg.Options{Settings: map[string]string{"fsync": "off"}}); err != nil {
		log.Fatal(err)
	}
	err = os.Setenv("DATABASE_URL", postgres.DSN("postgres"))
	code := m.Run()
	if err = errors.Join(err, postgres.Close(), goleak.Find()); err != nil {
		log.Fatal(err)
	}
	os.Exit(code)
}

type running struct {
	*proxy.Server
	t    *testing.T
	addr string

	mu  sync.Mutex
	log strings.Builder
}

func start(t *testing.T, settings proxy.Settings) *running {
	t.Helper()
	r := &running{t: t}
	var err error
	if r.Server, err = proxy.Open(proxy.Config{Upstream: postgres.DSN("postgres"), Auth: "trust", Log: slog.New(slog.NewTextHandler(r, nil))}, settings); err != nil {
		t.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	r.addr = listener.Addr().String()
	stopped := make(chan error)
	go func() { stopped <- r.Run(t.Context(), listener) }()
	t.Cleanup(func() {
		if err := <-stopped; err != nil {
			t.Error(err)
		}
	})
	return r
}

func (r *running) Write(line []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.Write(line)
}

func (r *running) logged(text string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return strings.Contains(r.log.String(), text)
}

func (r *running) dsn(user, database string) string {
	return fmt.Sprintf("postgres://%s@%s/%s?sslmode=disable", user, r.addr, database)
}

func (r *running) connect() *pgx.Conn {
	r.t.Helper()
	return pgtest.Connect(r.t, r.dsn("postgres", "postgres"))
}

// value runs statements that must succeed, and returns the first column of the last row.
func value(t *testing.T, conn *pgx.Conn, sql string) (last string) {
	t.Helper()
	results, err := conn.PgConn().Exec(t.Context(), sql).ReadAll()
	if err != nil {
		t.Fatalf("%s: %v", sql, err)
	}
	for _, result := range results {
		for _, row := range result.Rows {
			last = string(row[0])
		}
	}
	return last
}

func refusal(t *testing.T, err error, code string) *pgconn.PgError {
	t.Helper()
	report, refused := errors.AsType[*pgconn.PgError](err)
	if !refused || report.Code != code {
		t.Fatalf("got %v, want %s", err, code)
	}
	return report
}
