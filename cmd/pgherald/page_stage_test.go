//go:build drivers

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// stage lets a test in the browser act behind the page's back, on a Postgres and a pgherald of its own.
type stage struct {
	url      string
	postgres *localpg.Server
	pgherald *cmdtest.Process
	clients  sync.Map // of *pgconn.PgConn, by application_name; each runs one request at a time
}

type stageRequest struct {
	SQL        string
	Client     string // empty for a direct connection that lasts one request
	Parameters string // more of its connection string
}

func newStage(t *testing.T, flags ...string) *stage {
	t.Helper()
	s := &stage{postgres: pgtest.Start(t, localpg.Options{})}
	dsn := s.postgres.DSN("postgres")
	if err := installJobSchema(patiently(t), dsn); err != nil {
		t.Fatal(err)
	}
	s.pgherald = cmdtest.Serve(t, dsn, append(flags, "--http-listen", anyLoopbackPort, "--http-password", "sesame", "--http-admin")...)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		answer, err := s.act(t.Context(), r)
		if err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
			return
		}
		_, _ = io.WriteString(w, answer)
	}))
	t.Cleanup(func() {
		server.Close()
		s.hangUp()
	})
	s.url = server.URL
	return s
}

func (s *stage) act(ctx context.Context, r *http.Request) (string, error) {
	var request stageRequest
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
		return "", err
	}
	switch r.URL.Path {
	case "/sql":
		return s.query(ctx, request)
	case "/log":
		return s.pgherald.Log(), nil
	case "/hang-up":
		s.hangUp()
	case "/stop-postgres":
		s.postgres.Stop()
	case "/freeze":
		return "", syscall.Kill(s.pgherald.PID, syscall.SIGSTOP)
	case "/thaw":
		return "", syscall.Kill(s.pgherald.PID, syscall.SIGCONT)
	case "/kill":
		s.pgherald.Kill()
	default:
		return "", fmt.Errorf("cannot %s", r.URL.Path)
	}
	return "", nil
}

func (s *stage) query(ctx context.Context, request stageRequest) (string, error) {
	conn, err := s.connect(ctx, request)
	if err != nil {
		return "", err
	}
	if request.Client == "" {
		defer func() { _ = conn.Close(ctx) }()
	}
	results, err := conn.Exec(ctx, request.SQL).ReadAll()
	if err != nil {
		return "", err
	}
	var values []string
	for _, row := range results[len(results)-1].Rows {
		values = append(values, string(row[0]))
	}
	return strings.Join(values, ", "), nil
}

func (s *stage) connect(ctx context.Context, request stageRequest) (*pgconn.PgConn, error) {
	if request.Client == "" {
		return pgconn.Connect(ctx, s.postgres.DSN("postgres"))
	}
	if known, isKnown := s.clients.Load(request.Client); isKnown {
		return known.(*pgconn.PgConn), nil
	}
	conn, err := pgconn.Connect(ctx, s.pgherald.DSN("postgres")+"&application_name="+url.PathEscape(request.Client)+request.Parameters)
	if err == nil {
		s.clients.Store(request.Client, conn)
	}
	return conn, err
}

func (s *stage) hangUp() {
	for _, conn := range s.clients.Range {
		_ = conn.(*pgconn.PgConn).Conn().Close()
	}
	s.clients.Clear()
}
