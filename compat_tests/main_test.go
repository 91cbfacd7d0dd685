// Package compat_test holds the proxy to what Postgres does: see README.md.
package compat_test

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/proxy"
)

var patience = flag.Duration("patience", pgtest.Patience, "how long to wait for a reply that is due")

func TestMain(m *testing.M) {
	// Many tests wait for a timeout of the proxy and need no core meanwhile. The command line overrides this.
	_ = flag.Set("test.parallel", "12")
	pgtest.Main(m)
}

var createFixtures sync.Once

// postgres returns the shared server's address, with the roles and databases that cases name.
func postgres(t *testing.T) string {
	t.Helper()
	server := pgtest.Shared(t)
	createFixtures.Do(func() {
		for _, sql := range []string{
			"CREATE ROLE team; CREATE ROLE other LOGIN IN ROLE team",
			"CREATE DATABASE latin1 TEMPLATE template0 ENCODING LATIN1",
			"CREATE DATABASE sql_ascii TEMPLATE template0 ENCODING SQL_ASCII",
		} {
			pgtest.Exec(t, server.DSN("postgres"), sql)
		}
	})
	return server.Addr()
}

func dsn(addr, database string) string {
	return fmt.Sprintf("postgres://postgres@%s/%s?sslmode=disable", addr, database)
}

// client is a raw client whose surprises fail the test.
type client struct {
	*rawclient.Client
	t *testing.T
}

func dial(t *testing.T, addr string) client {
	t.Helper()
	c, err := rawclient.Dial(addr, *patience)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return client{c, t}
}

func connect(t *testing.T, addr, database string, parameters ...string) client {
	t.Helper()
	c := dial(t, addr)
	if err := c.login(database, parameters...).Err(); err != nil {
		t.Fatalf("connect: %v", err)
	}
	return c
}

func (c client) login(database string, parameters ...string) rawclient.Messages {
	return c.Start(rawclient.Version30, append([]string{"user", "postgres", "database", database}, parameters...)...)
}

// run sends a query that must succeed.
func (c client) run(sql string) rawclient.Messages {
	c.t.Helper()
	reply := c.Query(sql)
	if err := reply.Err(); err != nil {
		c.t.Fatalf("%.200s: %v", sql, err)
	}
	return reply
}

// value returns the first column of a query's rows, joined by commas.
func (c client) value(sql string) string {
	c.t.Helper()
	return strings.Join(c.run(sql).Column(), ",")
}

func (c client) expect(sql, want string) {
	c.t.Helper()
	if got := c.value(sql); got != want {
		c.t.Fatalf("%s gave %q, want %q", sql, got, want)
	}
}

func (c client) until(sql, want string) {
	c.t.Helper()
	pgtest.Eventually(c.t, sql+" gives "+want, func() bool { return c.value(sql) == want })
}

// hears requires that the next message is a notification with this payload.
func (c client) hears(payload string) {
	c.t.Helper()
	if m := c.Receive(); m.Kind != 'A' || m.Payload != payload {
		c.t.Fatalf("got %.300s, want the notification %q", m, payload)
	}
}

// requireReport requires exactly one error or warning, of this severity and
// SQLSTATE (or class), whose text holds the given words. A FATAL must end the connection.
func requireReport(t *testing.T, seen rawclient.Messages, severity, code string, words ...string) {
	t.Helper()
	reports := seen.Only("EN")
	if len(reports) != 1 || reports[0].Severity != severity || len(reports[0].Code) != 5 || !strings.HasPrefix(reports[0].Code, code) ||
		slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(reports[0].Text, word) }) {
		t.Fatalf("got %.300s, want one %s %s with %q", seen.Without("AS"), severity, code, words)
	}
	if last := seen[len(seen)-1]; (severity == "FATAL") != (last.Kind == rawclient.Closed) || last.Kind == rawclient.Silent {
		t.Fatalf("after %v came %v", reports[0], last)
	}
}

// lossDeadline is the time within which a listener is promised to learn of a loss.
const lossDeadline = 15 * time.Second

// scene is a new database, a proxy, and a client that bypasses the proxy.
type scene struct {
	*rig.Proxy
	t        *testing.T
	database string
	direct   client
}

func newScene(t *testing.T, settings proxy.Settings) scene {
	t.Helper()
	return newSceneVia(t, postgres(t), settings)
}

// newSceneVia has the proxy reach the shared server by way of addr.
func newSceneVia(t *testing.T, addr string, settings proxy.Settings) scene {
	t.Helper()
	return newSceneIn(t, rig.Layout{}, addr, settings)
}

func newSceneIn(t *testing.T, layout rig.Layout, addr string, settings proxy.Settings) scene {
	t.Helper()
	database := pgtest.Database(t, pgtest.Shared(t))
	return scene{layout.Start(t, dsn(addr, "postgres"), settings), t, database, connect(t, postgres(t), database)}
}

func (s scene) connect(parameters ...string) client {
	s.t.Helper()
	return connect(s.t, s.Addr, s.database, parameters...)
}

// in is for subtests that share a scene.
func (s scene) in(t *testing.T) scene {
	s.t, s.direct.t = t, t
	return s
}

// proxyBackends is a FROM clause for the direct client of a scene.
const proxyBackends = ` FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'
	AND application_name <> 'pgherald catalog'`

// closeGate makes the query "TABLE name" wait until the returned function is called.
func (s scene) closeGate(name string) (open func()) {
	s.t.Helper()
	keeper := connect(s.t, postgres(s.t), s.database)
	keeper.run("CREATE TABLE IF NOT EXISTS " + name + "(); COMMIT; BEGIN; LOCK " + name)
	return func() { keeper.run("COMMIT"); keeper.Close() }
}

func (s scene) awaitAtGate(name string) {
	s.t.Helper()
	s.direct.until(waitersAt(name), "1")
}

func waitersAt(gate string) string {
	return `SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database
		WHERE NOT granted AND datname = current_database() AND relation = '` + gate + `'::regclass`
}

func (s scene) awaitWaitingClients(count int) {
	s.t.Helper()
	pgtest.Eventually(s.t, "clients wait for a backend", func() bool {
		waiting := 0
		for _, pool := range s.Report().Pools {
			waiting += pool.ClientsWaiting
		}
		return waiting == count
	})
}

func poolOf(size int) proxy.Settings { return proxy.Settings{Pool: proxy.PoolSettings{Size: size}} }

func query(sql string) *pgproto3.Query { return &pgproto3.Query{String: sql} }
