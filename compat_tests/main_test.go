// Package compat_test holds the proxy to what Postgres does: see README.md.
package compat_test

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/proxy"
)

func TestMain(m *testing.M) {
	flag.DurationVar(&rig.Patience, "patience", rig.Patience, "how long to wait for a reply that is due")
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

// scene adds a proxy in the test's process.
type scene struct {
	rig.Scene
	*rig.Proxy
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
	return scene{rig.NewScene(t), layout.Start(t, dsn(addr, "postgres"), settings)}
}

func (s scene) connect(parameters ...string) rig.Client {
	s.T.Helper()
	return s.ConnectTo(s.Addr, parameters...)
}

// in is for subtests that share a scene.
func (s scene) in(t *testing.T) scene {
	s.T, s.Direct = t, s.Direct.In(t)
	return s
}

// proxyBackends is a FROM clause for the direct client of a scene.
const proxyBackends = ` FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'
	AND application_name <> 'pgherald catalog'`

// closeGate makes the query "TABLE name" wait until the returned function is called.
func (s scene) closeGate(name string) (open func()) {
	s.T.Helper()
	keeper := s.ConnectTo(postgres(s.T))
	keeper.Run("CREATE TABLE IF NOT EXISTS " + name + "(); COMMIT; BEGIN; LOCK " + name)
	return func() { keeper.Run("COMMIT"); keeper.Close() }
}

func (s scene) awaitAtGate(name string) {
	s.T.Helper()
	s.Direct.Until(waitersAt(name), "1")
}

func waitersAt(gate string) string {
	return `SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database
		WHERE NOT granted AND datname = current_database() AND relation = '` + gate + `'::regclass`
}

func (s scene) awaitWaitingClients(count int) {
	s.T.Helper()
	pgtest.Eventually(s.T, "clients wait for a backend", func() bool {
		waiting := 0
		for _, pool := range s.Report().Pools {
			waiting += pool.ClientsWaiting
		}
		return waiting == count
	})
}

func poolOf(size int) proxy.Settings { return proxy.Settings{Pool: proxy.PoolSettings{Size: size}} }

func query(sql string) *pgproto3.Query { return &pgproto3.Query{String: sql} }
