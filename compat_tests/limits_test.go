package compat_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/proxy"
)

// The limit on a start-up packet is in TestBadStartupPackets.

func TestClientLimit(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{MaxClients: 2})
	first, second := s.connect(), s.connect()
	requireReport(t, rig.Dial(t, s.Addr).Login(s.Database), "FATAL", "53300", "clients")

	// A cancel request is a connection too, and is needed most when the proxy is full.
	open := s.closeGate("gate")
	first.Send(query("TABLE gate"))
	s.awaitAtGate("gate")
	if err := rawclient.Cancel(s.Addr, first.Key, rig.Patience); err != nil {
		t.Fatal(err)
	}
	requireReport(t, first.Replies(), "ERROR", "57014")
	open()

	second.Close()
	pgtest.Eventually(t, "the freed place can be taken", func() bool { return rig.Dial(t, s.Addr).Login(s.Database).Err() == nil })
}

func TestLoginTimeLimit(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{})
	established := s.connect()
	if err := s.Reload(proxy.Settings{LoginTimeout: 200 * time.Millisecond}); err != nil {
		t.Fatal(err)
	}
	packet := rawclient.StartupPacket(rawclient.Version30, "user", "postgres")
	for _, sent := range [][]byte{nil, packet[:2], packet[:len(packet)-1]} {
		c := rig.Dial(t, s.Addr)
		c.QueueBytes(sent)
		requireReport(t, c.Rest(), "FATAL", "57014", "time")
	}
	established.Expect("SELECT 1", "1")
}

func TestChannelLimit(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{MaxChannels: 2})
	for _, way := range []string{"LISTEN z", "SELECT 1; LISTEN z", "BEGIN; LISTEN z; COMMIT", "DO $$BEGIN LISTEN z; END$$"} {
		t.Run(way, func(t *testing.T) {
			c := s.in(t).connect()
			c.Run("LISTEN x; LISTEN y")
			c.Run("LISTEN x")
			reply := c.Query(way)
			if reply[len(reply)-1].Last() {
				requireReport(t, reply, "FATAL", "54000", "channels")
				return
			}
			requireReport(t, reply, "ERROR", "54000", "channels")
			c.Run("ROLLBACK")
			s.in(t).Direct.Run("NOTIFY z, 'refused'; NOTIFY x, 'kept'")
			c.Hears("kept")
			c.Run("UNLISTEN y")
			c.Run(way)
		})
	}
}

func TestTheValuesOfSettingsHaveABound(t *testing.T) {
	t.Parallel()
	c := newScene(t, proxy.Settings{}).connect()
	// Sixteen of these fit, and the seventeenth does not.
	set := func(i int) string { return fmt.Sprintf("SELECT set_config('app.v%d', repeat('x', 1000000), false)", i) }
	for i := range 16 {
		c.Run(set(i))
	}
	requireReport(t, c.Query(set(16)), "FATAL", "54000", "16 MiB")
}

func TestStatementLimit(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{MaxStatements: 2})
	c := s.connect()
	parse := func(name string) rawclient.Messages {
		return c.Replies(&pgproto3.Parse{Name: name, Query: "SELECT 1"}, &pgproto3.Sync{})
	}
	c.Run("PREPARE one AS SELECT 1")
	for _, name := range []string{"two", ""} {
		if err := parse(name).Err(); err != nil {
			t.Fatal(err)
		}
	}
	requireReport(t, parse("three"), "ERROR", "54000", "statements")
	requireReport(t, c.Query("PREPARE three AS SELECT 1"), "ERROR", "54000", "statements")
	requireReport(t, c.Query("EXECUTE three"), "ERROR", "26000")
	c.Expect("EXECUTE one; EXECUTE two", "1,1")
	c.Run("DEALLOCATE one")
	if err := parse("three").Err(); err != nil {
		t.Fatal(err)
	}
}

func TestStatementCacheIsBounded(t *testing.T) {
	t.Parallel()
	settings := poolOf(1)
	settings.StatementCache = 5
	s := newScene(t, settings)
	// The proxy does not look out for the function behind pg_prepared_statements, so this reads the backend's own list.
	s.Direct.Run("CREATE VIEW cached AS SELECT count(*) FROM pg_prepared_statement()")
	c := s.connect()
	const count = 40
	for i := range count {
		c.Queue(&pgproto3.Parse{Name: fmt.Sprint(i), Query: fmt.Sprint("SELECT ", i)})
	}
	var want []string
	for i := range 2 * count {
		c.Queue(&pgproto3.Bind{PreparedStatement: fmt.Sprint(i % count)}, &pgproto3.Execute{})
		if want = append(want, fmt.Sprint(i%count)); i%16 == 0 {
			c.Queue(&pgproto3.Sync{})
		}
	}
	if reply := c.Replies(&pgproto3.Sync{}); reply.Err() != nil || fmt.Sprint(reply.Column()) != fmt.Sprint(want) {
		t.Fatalf("got %v and %v", reply.Column(), reply.Err())
	}
	c.Expect("SELECT greatest(count, 5) FROM cached", "5")
	c.Expect(`EXECUTE "0"`, "0")
}

func TestWaitLimit(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	holder, simple, extended := s.connect(), s.connect(), s.connect()
	holder.Run("BEGIN; SELECT 1")
	if err := s.Reload(proxy.Settings{Pool: proxy.PoolSettings{Size: 1, WaitTimeout: 200 * time.Millisecond}}); err != nil {
		t.Fatal(err)
	}
	requireReport(t, simple.Query("CREATE TABLE never()"), "ERROR", "53", "wait")
	reply := extended.Replies(&pgproto3.Parse{Name: "s", Query: "SELECT 1"}, &pgproto3.Bind{PreparedStatement: "s"}, &pgproto3.Execute{}, &pgproto3.Sync{})
	requireReport(t, reply, "ERROR", "53", "wait")

	if err := s.Reload(poolOf(1)); err != nil {
		t.Fatal(err)
	}
	holder.Run("COMMIT")
	simple.Expect("SELECT to_regclass('never')", "<null>")
	extended.Run("PREPARE s AS SELECT 2")
}

func TestIdleInTransactionLimit(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{Pool: proxy.PoolSettings{Size: 2, IdleInTransactionTimeout: 300 * time.Millisecond}})
	s.Direct.Run("CREATE TABLE t(i int)")
	idle, pinned := s.connect(), s.connect()
	idle.Run("LISTEN ch")
	pinned.Run("SELECT pg_advisory_lock(1)")
	for _, sql := range []string{"BEGIN; INSERT INTO t VALUES (1)", "BEGIN; SELECT 1/0"} {
		c := s.connect()
		c.Query(sql)
		requireReport(t, c.Rest(), "FATAL", "25P03", "idle-in-transaction")
	}
	idle.Expect("BEGIN; LOCK t; SELECT count(*), pg_sleep(0.7) FROM t; COMMIT", "0")
	pinned.Expect("SELECT pg_advisory_unlock(1)", "t")
}

func TestRunningOutOfDescriptors(t *testing.T) {
	t.Parallel()
	const limit = 64
	database := pgtest.Database(t, pgtest.Shared(t))
	cmd := cmdtest.Command(context.Background(), t, "serve", "--upstream", dsn(postgres(t), "postgres"), "--listen", "127.0.0.1:0", "--auth", "trust")
	cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-c", fmt.Sprintf(`ulimit -n %d && exec "$@"`, limit), "sh"}, cmd.Args...)
	server := cmdtest.LaunchCommand(t, cmd)
	server.AwaitReady()
	established := rig.Connect(t, server.Addr, database)
	established.Run("LISTEN ch; SELECT 1")

	var crowd []rig.Client
	for range limit + 10 {
		crowd = append(crowd, rig.Dial(t, server.Addr))
	}
	server.AwaitLog("new connections wait for a descriptor")
	if heard := established.Run("NOTIFY ch").Only("A"); len(heard) != 1 {
		t.Errorf("without descriptors, an established listener got %v", heard)
	}
	for _, c := range crowd {
		c.Close()
	}
	pgtest.Eventually(t, "a new client is served", func() bool {
		c := rig.Dial(t, server.Addr)
		defer c.Close()
		return c.Login(database).Err() == nil && c.Query("SELECT 1").Err() == nil
	})
}
