package auth

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/upstream"
)

func testCatalog(t *testing.T, postgres *localpg.Server) {
	exec := func(sql string) { pgtest.Exec(t, postgres.DSN("postgres"), sql) }
	d := openDoor(t, Config{Upstream: serviceRole(postgres, "herald")}, nil)

	t.Run("a change counts at the next login", func(t *testing.T) {
		for _, step := range []struct{ sql, password, want string }{
			{"CREATE USER bob PASSWORD 'old'; GRANT CONNECT ON DATABASE private TO bob", "old", "ok"},
			{"ALTER ROLE bob PASSWORD 'new'", "old", "28P01"},
			{"", "new", "ok"},
			{"REVOKE CONNECT ON DATABASE private FROM bob", "new", "42501"},
			{"GRANT grouped TO bob", "new", "ok"},
			{"REVOKE grouped FROM bob", "new", "42501"},
			{"ALTER ROLE bob NOLOGIN", "new", "28000"},
			{"ALTER ROLE bob VALID UNTIL 'yesterday'", "new", "28P01"},
			{"DROP ROLE bob", "new", "28P01"},
		} {
			exec(step.sql)
			d.expect(t, "bob", step.password, "private", step.want)
		}
	})

	t.Run("Defaults", func(t *testing.T) {
		exec("CREATE USER carol PASSWORD 'pw'")
		exec("CREATE DATABASE shop")
		var before string
		for _, step := range []struct {
			sql     string
			changes bool
		}{
			{"", true},
			{"ALTER ROLE carol PASSWORD 'pw'; ALTER ROLE alice SET work_mem = '1MB'; ALTER ROLE carol IN DATABASE private SET work_mem = '1MB'", false},
			{"ALTER ROLE carol SET work_mem = '2MB'", true},
			{"ALTER ROLE carol SET work_mem = '3MB'", true},
			{"ALTER DATABASE shop SET work_mem = '4MB'", true},
			{"ALTER ROLE carol IN DATABASE shop SET work_mem = '5MB'", true},
			{"ALTER ROLE ALL SET work_mem = '6MB'", true},
			{"DROP ROLE carol; CREATE USER carol PASSWORD 'pw'", true},
			{"DROP ROLE carol; CREATE USER carol PASSWORD 'pw'", true},
			{"ALTER DATABASE shop RESET ALL", true},
			{"ALTER DATABASE shop RENAME TO old; ALTER DATABASE crowded RENAME TO shop; ALTER DATABASE shop CONNECTION LIMIT -1", true},
		} {
			exec(step.sql)
			d.expect(t, "carol", "pw", "shop", "ok")
			identity, _ := d.last()
			if (identity.Defaults != before) != step.changes {
				t.Errorf("%s: want a change: %v", step.sql, step.changes)
			}
			before = identity.Defaults
		}
	})

	t.Run("a query of the operator's", func(t *testing.T) {
		own := openDoor(t, Config{Upstream: serviceRole(postgres, "blind")}, nil)
		if got := told(own.Check(t.Context())); !strings.Contains(got, "permission denied") || !strings.Contains(got, "SELECT (rolname, rolpassword)") {
			t.Errorf("without the privilege: %s", got)
		}
		exec(`CREATE FUNCTION find(name, OUT a name, OUT b text) SECURITY DEFINER LANGUAGE sql AS 'SELECT usename, passwd FROM pg_shadow WHERE usename = $1'`)
		for query, want := range map[string]string{
			"SELECT * FROM find($1);\n":                    "ok",
			"SELECT a, b, '%s' FROM find($1) -- a comment": "ok",
			"SELECT * FROM find($1) WHERE false":           "28P01",
			"SELECT * FROM find($1), (VALUES (1), (2)) v":  "08004",
			"SELECT a FROM find($1)":                       "08004",
			"SELECT a, b::int FROM find($1)":               "08004 pgherald's look-up query failed with SQLSTATE 22P02; see",
		} {
			if err := own.Reload(Config{Query: query}); err != nil {
				t.Fatal(err)
			}
			own.expect(t, "alice", "pw", "postgres", want)
		}
	})

	t.Run("the service role's refusal is not the client's", func(t *testing.T) {
		openDoor(t, Config{Upstream: serviceRole(postgres, "alice")}, nil).expect(t, "member", "pw", "postgres", "08004 pgherald's service role")
	})

	t.Run("a flood uses two connections, which close when idle", func(t *testing.T) {
		server := must(upstream.New(postgres.DSN("postgres") + "&application_name=flood"))
		c := must(newCatalog(server, 200*time.Millisecond))
		defer c.close()
		var flood sync.WaitGroup
		for i := range 500 {
			flood.Go(func() {
				user, want := "alice", "open"
				if i%2 == 0 {
					user, want = fmt.Sprint("absent", i), roleMissing
				}
				found, err := c.lookUp(t.Context(), question{user: user, database: "postgres", query: defaultQuery})
				if open := c.pool.Stat().TotalResources(); err != nil || found.role != want || open > 2 {
					t.Errorf("%s is %q, %v, on %d connections", user, found.role, err, open)
				}
			})
		}
		flood.Wait()
		pgtest.Eventually(t, "the connections are closed", func() bool {
			return scalar(t, postgres, "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'flood'") == "0"
		})
	})

	t.Run("a connection that has gone silent is replaced", func(t *testing.T) {
		stalled := openDoor(t, Config{Upstream: must(upstream.New(postgres.DSN("postgres") + "&application_name=stalled"))}, nil)
		stalled.expect(t, "alice", "pw", "postgres", "ok")
		pid := must(strconv.Atoi(scalar(t, postgres, "SELECT pid FROM pg_stat_activity WHERE application_name = 'stalled'")))
		if err := syscall.Kill(pid, syscall.SIGSTOP); err != nil {
			t.Fatal(err)
		}
		defer func() { _ = syscall.Kill(pid, syscall.SIGCONT) }()
		stalled.expect(t, "alice", "pw", "postgres", "ok")
	})

	t.Run("lost connections", func(t *testing.T) {
		d.expect(t, "alice", "pw", "postgres", "ok")
		exec("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE usename = 'herald'")
		d.expect(t, "alice", "pw", "postgres", "ok")
		postgres.Stop()
		d.expect(t, "alice", "pw", "postgres", "08006 could not connect to Postgres at "+postgres.Addr())
		if err := postgres.Restart(t.Context()); err != nil {
			t.Fatal(err)
		}
		d.expect(t, "alice", "pw", "postgres", "ok")
	})
}

func TestCallersShareOnlyACallThatHasNotBegun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		proceed := make(chan struct{})
		b := newBatcher(1, func(context.Context, string) (int32, error) {
			number := calls.Add(1)
			<-proceed
			return number, nil
		})
		for _, want := range []int32{1, 2, 2, 2} {
			go func() {
				if got, err := b.do(t.Context(), "key"); got != want {
					t.Errorf("got call %d, %v; want %d", got, err, want)
				}
			}()
			synctest.Wait()
		}
		// One who leaves neither ends the others' call nor leaves one of its own behind.
		gone, cancel := context.WithCancel(t.Context())
		cancel()
		for _, key := range []string{"key", "other"} {
			if _, err := b.do(gone, key); !errors.Is(err, context.Canceled) {
				t.Error(err)
			}
		}
		close(proceed)
		synctest.Wait()
		b.close()
		if _, err := b.do(t.Context(), "key"); err == nil || calls.Load() != 2 || len(b.waiting) != 0 {
			t.Errorf("%d calls, %d waiting; after close: %v", calls.Load(), len(b.waiting), err)
		}
	})
}

// BenchmarkLookUp sets a login's look-up beside the cheapest round trip to the same server.
func BenchmarkLookUp(b *testing.B) {
	server := must(upstream.New(pgtest.Shared(b).DSN("postgres")))
	b.Run("SELECT 1", func(b *testing.B) {
		conn := pgtest.Connect(b, pgtest.Shared(b).DSN("postgres"))
		for b.Loop() {
			must(conn.Exec(b.Context(), "SELECT 1"))
		}
	})
	c := must(newCatalog(server, idleTimeout))
	defer c.close()
	asked := question{user: "postgres", database: "postgres", query: defaultQuery}
	b.Run("one at a time", func(b *testing.B) {
		for b.Loop() {
			must(c.lookUp(b.Context(), asked))
		}
	})
	b.Run("flood", func(b *testing.B) {
		b.SetParallelism(32)
		b.RunParallel(func(pb *testing.PB) {
			for pb.Next() {
				must(c.lookUp(b.Context(), asked))
			}
		})
	})
}
