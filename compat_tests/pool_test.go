package compat_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/conversation"
	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/proxy"
)

func TestIdlePoolsShrinkAndVanish(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{Pool: proxy.PoolSettings{Size: 4, IdleTimeout: 300 * time.Millisecond}})
	clients := []rig.Client{s.connect(), s.connect(), s.connect(), s.connect()}
	for _, c := range clients {
		c.Run("BEGIN; SET app.tenant = 'kept'")
	}
	s.Direct.Expect("SELECT count(*)"+proxyBackends, "4")
	for _, c := range clients {
		c.Run("COMMIT")
	}
	pgtest.Eventually(t, "one busy client keeps one backend", func() bool {
		clients[0].Run("SELECT 1")
		return s.Direct.Value("SELECT count(*)"+proxyBackends) == "1"
	})
	s.Direct.Until("SELECT count(*)"+proxyBackends, "0")
	clients[1].Expect("SHOW app.tenant", "kept")

	for _, c := range clients {
		c.Close()
	}
	pgtest.Eventually(t, "the pool has vanished", func() bool { return len(s.Report().Pools) == 0 })
	s.connect().Expect("SELECT 1", "1")
}

func TestOldBackendsAreReplaced(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{Pool: proxy.PoolSettings{Size: 1, Lifetime: 200 * time.Millisecond}})
	c := s.connect()
	c.Run("SET app.tenant = 'kept'; CREATE TEMP TABLE pin()")
	first := s.Direct.Value("SELECT pid" + proxyBackends)
	c.Run("SELECT pg_sleep(0.4)")
	c.Run("DROP TABLE pin")
	pgtest.Eventually(t, "the backend is replaced", func() bool {
		c.Expect("SHOW app.tenant", "kept")
		return s.Direct.Value("SELECT count(*)"+proxyBackends+" AND pid = "+first) == "0"
	})
}

func TestListenersShareOneConnection(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{Pool: proxy.PoolSettings{Size: 4, IdleTimeout: 100 * time.Millisecond}})
	listeners := make([]rig.Client, 300)
	for i := range listeners {
		listeners[i] = s.connect()
		listeners[i].Run(fmt.Sprintf("LISTEN everyone; LISTEN only_%d", i))
	}
	s.Direct.Until("SELECT count(*)"+proxyBackends, "1")
	s.Direct.Run("NOTIFY only_7, 'one'; NOTIFY everyone, 'all'")
	listeners[7].Hears("one")
	for i, listener := range listeners {
		listener.Hears("all")
		if i%2 == 0 {
			listener.Close()
		} else {
			listener.Run("UNLISTEN *")
		}
	}
	s.Direct.Until("SELECT count(*)"+proxyBackends, "0")
}

func TestHiddenListenIsLogged(t *testing.T) {
	t.Parallel()
	s := newSceneIn(t, rig.Layout{Blind: true}, postgres(t), poolOf(1))
	s.connect().Run("LISTEN hidden; NOTIFY hidden, 'private'")
	pgtest.Eventually(t, "the LISTEN is logged", func() bool { return strings.Contains(s.Log(), "LISTEN") })
	if heard := s.connect().Run("NOTIFY hidden, 'private'").Only("A"); len(heard) > 0 {
		t.Fatalf("a client that never listened got %v", heard)
	}
	if strings.Contains(s.Log(), "private") {
		t.Errorf("a payload is in the log:\n%s", s.Log())
	}
}

func TestWaitingClientsTakeTurns(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	s.Direct.Run("CREATE SEQUENCE turn")
	holder, waiters := s.connect(), make([]rig.Client, 6)
	for i := range waiters {
		waiters[i] = s.connect()
	}
	holder.Run("BEGIN; SELECT 1")
	for i, waiter := range waiters {
		waiter.Send(query("SELECT nextval('turn')"))
		s.awaitWaitingClients(i + 1)
	}

	if err := rawclient.Cancel(s.Addr, waiters[0].Key, rig.Patience); err != nil {
		t.Fatal(err)
	}
	requireReport(t, waiters[0].Replies(), "ERROR", "57014")
	s.awaitWaitingClients(5)
	waiters[5].Close()

	holder.Run("COMMIT")
	for i := 1; i < 5; i++ {
		if reply := waiters[i].Replies(); fmt.Sprint(reply.Column()) != fmt.Sprintf("[%d]", i) {
			t.Errorf("waiter %d got %v", i, reply)
		}
	}
	// As on Postgres, a query runs although its sender has left.
	holder.Expect("SELECT last_value FROM turn", "5")
}

func TestBackendsOfADatabaseAreCapped(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{Pool: proxy.PoolSettings{Size: 4, MaxDatabaseBackends: 2}})
	first, second, other := s.connect(), s.connect(), s.connect("user", "other")
	first.Run("BEGIN; SELECT 1")
	second.Run("BEGIN; SELECT 1")
	other.Send(query("SELECT current_user"))
	s.awaitWaitingClients(1)
	// The backend that this frees belongs to another role, and must make room.
	first.Run("COMMIT")
	if reply := other.Replies(); fmt.Sprint(reply.Column()) != "[other]" {
		t.Fatal(reply)
	}
	s.Direct.Until("SELECT count(*)"+proxyBackends, "2")
}

// Under the standard isolation, clients with equal settings pay no statement of the proxy's own.
func TestEqualSettingsCostNoExtraStatement(t *testing.T) {
	t.Parallel()
	s := newScene(t, standard(poolOf(1)))
	clients := []rig.Client{s.connect("application_name", "same"), s.connect("application_name", "same")}
	for _, c := range clients {
		c.Run("SET log_statement = 'all'; SET work_mem = '5MB'")
	}
	prefix := "[" + s.Direct.Value("SELECT pid"+proxyBackends) + "] LOG:"
	logged := func() int { return strings.Count(pgtest.Shared(t).Log(), prefix) }
	before := logged()
	for i := range 4 {
		clients[i%2].Run("SELECT 1")
	}
	if count := logged() - before; count != 4 {
		t.Errorf("four queries made the backend log %d statements", count)
	}
}

func TestBusyClientsSeeOnlyTheirOwnState(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(4))
	var clients sync.WaitGroup
	for id := range 16 {
		c := s.connect("application_name", fmt.Sprint("client", id%3))
		c.Run(fmt.Sprintf("LISTEN everyone; SET app.id = %d", id))
		c.Queue(&pgproto3.Parse{Name: "s", Query: fmt.Sprintf(
			"SELECT concat_ws(' ', %d, current_setting('app.id'), current_setting('application_name')), pg_notify('everyone', '%[1]d')", id)})
		clients.Go(func() {
			for range 40 {
				reply := c.Replies(&pgproto3.Bind{PreparedStatement: "s"}, &pgproto3.Execute{}, &pgproto3.Sync{})
				own := 0
				for _, m := range reply.Only("A") {
					if mine := m.Payload == fmt.Sprint(id); mine != strings.HasSuffix(m.Text, "itself") {
						t.Errorf("client %d got %v", id, m)
					} else if mine {
						own++
					}
				}
				if own != 1 || fmt.Sprint(reply.Column()) != fmt.Sprintf("[%d %[1]d client%d]", id, id%3) {
					t.Errorf("client %d got %v", id, reply)
					return
				}
			}
		})
	}
	clients.Wait()
}

func TestCasesInSessionMode(t *testing.T) {
	t.Parallel()
	playCases(t, func(t *testing.T, stage *conversation.Stage) string {
		return rig.Start(t, dsn(stage.Postgres, "postgres"), proxy.Settings{Pool: proxy.PoolSettings{Mode: "session"}}).Addr
	}, "testdata/listen.cases", "testdata/session.cases", "testdata/residue.cases", "testdata/session_mode/*.cases")
}

func TestSessionModeKeepsTheBackendUntilTheClientLeaves(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	s.Direct.Run(`CREATE FUNCTION hide() RETURNS void LANGUAGE sql AS $$SELECT set_config('app.hidden', 'left', false), pg_advisory_lock(1)$$`)
	session := proxy.PoolSettings{Mode: "session"}
	for name, settings := range map[string]proxy.Settings{
		"everywhere":  {Pool: proxy.PoolSettings{Mode: "session", Size: 1}},
		"by database": {Pool: proxy.PoolSettings{Size: 1}, Databases: map[string]proxy.PoolSettings{s.Database: session}},
		"by role":     {Pool: proxy.PoolSettings{Size: 1}, Roles: map[string]proxy.PoolSettings{"postgres": session}},
	} {
		t.Run(name, func(t *testing.T) {
			s := s.in(t)
			s.Proxy = rig.Start(t, dsn(postgres(t), "postgres"), settings)
			first, second := s.connect(), rig.Dial(t, s.Addr)
			first.Run("SELECT hide()")
			// The second client may be kept waiting at its login or at its first query.
			second.QueueBytes(rawclient.StartupPacket(rawclient.Version30, "user", "postgres", "database", s.Database))
			second.Queue(query("SELECT current_setting('app.hidden', true) IS DISTINCT FROM 'left' AND NOT pg_advisory_unlock(1)"))
			second.Send()
			s.awaitWaitingClients(1)
			first.Expect("SHOW app.hidden", "left")
			first.Close()
			seen := second.Replies()
			if seen = append(seen, second.Next(3)...); fmt.Sprint(seen.Column()) != "[t]" {
				t.Fatal(seen)
			}
		})
	}
}
