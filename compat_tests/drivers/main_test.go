// Package drivers_test has real clients do their ordinary work through a pool of four.
package drivers_test

import (
	"context"
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/proxy"
)

var direct = flag.Bool("direct", false, "leave the proxy out, to show that a test expects only what Postgres does")

func TestMain(m *testing.M) { pgtest.Main(m) }

// pool is a new database behind a pool of four.
type pool struct {
	t              *testing.T
	addr, database string
}

func newPool(t *testing.T) pool {
	t.Parallel()
	server := pgtest.Shared(t)
	p := pool{t: t, addr: server.Addr(), database: pgtest.Database(t, server)}
	if !*direct {
		p.addr = rig.Start(t, server.DSN("postgres"), proxy.Settings{Pool: proxy.PoolSettings{Size: 4}}).Addr
	}
	p.stir()
	return p
}

// stir keeps taking the most recently used backend, with settings that would
// break any driver that inherited them. A lone client would never change backends.
func (p pool) stir() {
	c, err := rawclient.Connect(p.addr, p.database, pgtest.Patience,
		"search_path", "nowhere", "DateStyle", "German", "client_encoding", "LATIN1", "default_transaction_read_only", "on")
	if err != nil {
		p.t.Fatal(err)
	}
	var stirrer sync.WaitGroup
	stirrer.Go(func() {
		defer c.Close()
		for p.t.Context().Err() == nil {
			if reply := c.Query("SELECT current_setting('search_path'), pg_sleep(0.005)"); !slices.Equal(reply.Column(), []string{"nowhere"}) {
				p.t.Errorf("another client of the pool got %v", reply)
				return
			}
		}
	})
	p.t.Cleanup(stirrer.Wait)
}

func (p pool) dsn() string {
	return fmt.Sprintf("postgres://postgres@%s/%s?sslmode=disable", p.addr, p.database)
}

func (p pool) context() context.Context {
	ctx, cancel := context.WithTimeout(p.t.Context(), pgtest.Patience)
	p.t.Cleanup(cancel)
	return ctx
}

// run starts a program, which finds the pool in libpq's variables, and returns its output.
func (p pool) run(program string, args ...string) string {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), 4*time.Minute) // it may have to be compiled first
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	host, port, _ := net.SplitHostPort(p.addr)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool { return strings.HasPrefix(variable, "PG") })
	cmd.Env = append(cmd.Env, "PGHOST="+host, "PGPORT="+port, "PGUSER=postgres", "PGDATABASE="+p.database, "LC_ALL=C")
	cmd.WaitDelay = time.Second
	output, err := cmd.CombinedOutput()
	if err != nil {
		p.t.Fatalf("%s %q: %v\n%s", program, args, err, output)
	}
	return string(output)
}

// runPostgres runs one of the server's own client programs.
func (p pool) runPostgres(program string, args ...string) string {
	p.t.Helper()
	return p.run(filepath.Join(pgtest.Shared(p.t).Bin, program), args...)
}

// bypass returns the same database without the proxy.
func (p pool) bypass() pool {
	p.addr = pgtest.Shared(p.t).Addr()
	return p
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}
