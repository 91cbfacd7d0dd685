// Package pgtest gives tests a real Postgres. A test that cannot get one fails.
package pgtest

import (
	"context"
	"fmt"
	"maps"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"go.uber.org/goleak"

	"github.com/pgherald/pgherald/internal/localpg"
)

// Patience bounds every wait for an event that is due. It is long because
// tests run under the race detector on busy machines.
const Patience = 60 * time.Second

var (
	shared      *localpg.Server
	startShared = sync.OnceValue(func() (err error) {
		shared, err = localpg.Start(context.Background(), quick(localpg.Options{}))
		return err
	})
	databases, templates atomic.Int64
)

// Main is the body of a TestMain: it runs the tests, stops the shared server
// and fails on leaked goroutines.
func Main(m *testing.M) {
	code := m.Run()
	var err error
	if shared != nil {
		err = shared.Close()
	}
	if err == nil && code == 0 {
		err = goleak.Find()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

// Shared returns the package's common server, which tests must not stop.
func Shared(t testing.TB) *localpg.Server {
	t.Helper()
	if err := startShared(); err != nil {
		t.Fatal(err)
	}
	return shared
}

// Start returns a server for this test alone.
func Start(t testing.TB, options localpg.Options) *localpg.Server {
	t.Helper()
	server, err := localpg.Start(t.Context(), quick(options))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := server.Close(); err != nil {
			t.Error(err)
		}
	})
	return server
}

// FreeAddr returns an address for a server that will be stopped and started again.
func FreeAddr(t testing.TB) string {
	t.Helper()
	port, err := localpg.FreePort()
	if err != nil {
		t.Fatal(err)
	}
	return fmt.Sprintf("127.0.0.1:%d", port)
}

// Database creates an empty database that lasts as long as the test, and returns its name.
func Database(t testing.TB, server *localpg.Server) string {
	t.Helper()
	return copyDatabase(t, server, "template1")
}

// Template returns a function like Database for the shared server, whose
// databases begin as the script leaves one. The script runs only once.
func Template(script string) func(testing.TB) string {
	name := fmt.Sprintf("template_%d", templates.Add(1))
	prepare := sync.OnceValue(func() error {
		if err := run(shared.DSN("postgres"), "CREATE DATABASE "+name); err != nil {
			return err
		}
		return run(shared.DSN(name), script)
	})
	return func(t testing.TB) string {
		t.Helper()
		server := Shared(t)
		if err := prepare(); err != nil {
			t.Fatal(err)
		}
		return copyDatabase(t, server, name)
	}
}

func copyDatabase(t testing.TB, server *localpg.Server, template string) string {
	t.Helper()
	name := fmt.Sprintf("test_%d", databases.Add(1))
	Exec(t, server.DSN("postgres"), "CREATE DATABASE "+name+" TEMPLATE "+template)
	t.Cleanup(func() {
		// The test may have stopped the server or left a slot; the files go with the server anyway.
		_ = run(server.DSN("postgres"), "DROP DATABASE "+name+" WITH (FORCE)")
	})
	return name
}

// Connect opens a connection that lasts as long as the test.
func Connect(t testing.TB, dsn string) *pgx.Conn {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	conn, err := pgx.Connect(ctx, dsn)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return conn
}

// Exec runs sql on a connection of its own.
func Exec(t testing.TB, dsn, sql string) {
	t.Helper()
	if err := run(dsn, sql); err != nil {
		t.Fatalf("%s: %v", sql, err)
	}
}

// Eventually waits for a condition that no event announces, such as a row in pg_stat_activity.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	tick := time.NewTicker(10 * time.Millisecond)
	defer tick.Stop()
	deadline := time.After(Patience)
	for !holds() {
		select {
		case <-tick.C:
		case <-deadline:
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func run(dsn, sql string) error {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	conn, err := pgx.Connect(ctx, dsn)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close(ctx) }()
	_, err = conn.Exec(ctx, sql)
	return err
}

func quick(options localpg.Options) localpg.Options {
	settings := map[string]string{"fsync": "off", "max_connections": "300", "shared_buffers": "64MB"}
	maps.Copy(settings, options.Settings)
	options.Settings = settings
	return options
}
