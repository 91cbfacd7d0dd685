package compat_test

import (
	"testing"
	"time"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/conversation"
	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/proxy"
)

func TestBlackHoledListenerConnectionIsNoticed(t *testing.T) {
	t.Parallel()
	path := link.New(t, postgres(t))
	s := newSceneVia(t, path.Addr, poolOf(4))
	idle, busy, warned := s.connect(), s.connect(), s.connect("pgherald.on_loss", "warn")
	for _, listener := range []rig.Client{idle, busy, warned} {
		listener.Run("LISTEN ch")
	}
	busy.Run("BEGIN")

	path.BlackHole()
	start := time.Now()
	s.Direct.Run("NOTIFY ch, 'lost'")
	requireReport(t, idle.Rest(), "FATAL", "08", "notifications")
	requireReport(t, busy.Rest(), "FATAL", "08", "notifications")
	requireReport(t, warned.Next(1), "WARNING", "", "notifications")
	if took := time.Since(start); took > rig.LossDeadline {
		t.Errorf("listeners were told after %v", took)
	}

	path.Heal()
	s.awaitRecovery(warned)
}

func TestDelayedListenMissesNothing(t *testing.T) {
	t.Parallel()
	path := link.New(t, postgres(t))
	s := newSceneVia(t, path.Addr, poolOf(4))
	path.DelayRequests(50 * time.Millisecond)
	extended := func(sql string) []pgproto3.FrontendMessage {
		return []pgproto3.FrontendMessage{&pgproto3.Parse{Query: sql}, &pgproto3.Bind{}, &pgproto3.Execute{}, &pgproto3.Sync{}}
	}
	for _, way := range []struct {
		channel  string
		messages []pgproto3.FrontendMessage
	}{
		{"opening", []pgproto3.FrontendMessage{query("LISTEN opening")}},
		{"plain", []pgproto3.FrontendMessage{query("LISTEN plain")}},
		{"extended", extended("LISTEN extended")},
		{"committed", []pgproto3.FrontendMessage{query("BEGIN"), query("LISTEN committed"), query("COMMIT")}},
		{"implicit", []pgproto3.FrontendMessage{query("SELECT 1; LISTEN implicit")}},
		{"opaque", []pgproto3.FrontendMessage{query("DO $$BEGIN LISTEN opaque; END$$")}},
	} {
		// The second listener finds the channel already there.
		for range 2 {
			listener := s.connect()
			s.Direct.Run("NOTIFY " + way.channel + ", 'before'")
			if reply := listener.Replies(way.messages...); reply.Err() != nil || len(reply.Only("A")) > 0 {
				t.Fatalf("%s: %v", way.channel, reply)
			}
			s.Direct.Run("NOTIFY " + way.channel + ", 'after'")
			listener.Hears("after")
		}
	}
}

func TestDelayedNotificationsKeepTheirPlace(t *testing.T) {
	t.Parallel()
	path := link.New(t, postgres(t))
	s := newSceneVia(t, path.Addr, poolOf(4))
	old, late := s.connect(), s.connect()
	old.Run("LISTEN ch")
	path.DelayReplies(100 * time.Millisecond)

	s.Direct.Run("NOTIFY ch, 'before'")
	if heard := late.Run("LISTEN ch").Only("A"); len(heard) > 0 {
		t.Fatalf("a notification from before LISTEN arrived: %v", heard)
	}
	s.Direct.Run("NOTIFY ch, 'after'")
	if heard := late.Run("UNLISTEN ch").Only("A"); len(heard) != 1 || heard[0].Payload != "after" {
		t.Fatalf("between LISTEN and UNLISTEN came %v", heard)
	}
	old.Hears("before")
	old.Hears("after")
}

func TestStandbyRefusesListen(t *testing.T) {
	t.Parallel()
	standby := pgtest.Start(t, localpg.Options{Files: map[string][]byte{"standby.signal": nil}})
	cases, err := conversation.Load("testdata/standby/*.cases")
	if err != nil {
		t.Fatal(err)
	}
	server := rig.Start(t, standby.DSN("postgres"), poolOfFour())
	requireReport(t, rig.Connect(t, server.Addr, "postgres").Query("LISTEN ch"), "ERROR", "25006")
	stage := conversation.Stage{Postgres: standby.Addr(), Database: "postgres", Patience: rig.Patience}
	for _, c := range cases {
		if err := playBoth(stage, c, server.Addr); err != nil {
			t.Errorf("%s: %v", c.Title, err)
		}
	}
}

func TestDelayedCancelSparesTheNextClient(t *testing.T) {
	t.Parallel()
	caught, released, delivered := make(chan struct{}, 8), make(chan struct{}), make(chan struct{}, 8)
	trap := link.Options{AroundCancel: func(deliver func()) {
		caught <- struct{}{}
		select {
		case <-released:
		case <-t.Context().Done():
		}
		deliver()
		delivered <- struct{}{}
	}}.New(t, postgres(t))
	s := newSceneVia(t, trap.Addr, poolOf(1))
	a, b := s.connect(), s.connect()
	openFirst, openSecond := s.closeGate("first"), s.closeGate("second")

	a.Send(query("TABLE first"))
	s.awaitAtGate("first")
	b.Send(query("TABLE second"))
	cancelled := make(chan error, 1)
	go func() { cancelled <- rawclient.Cancel(s.Addr, a.Key, rig.Patience) }()
	<-caught
	openFirst()

	// A correct proxy may keep b waiting, which no event shows. A wrong one gets this long to start b's query.
	for end := time.Now().Add(time.Second); time.Now().Before(end) && s.Direct.Value(waitersAt("second")) == "0"; {
		s.Direct.Run("SELECT pg_sleep(0.01)")
	}
	close(released)
	<-delivered
	if err := <-cancelled; err != nil {
		t.Fatal(err)
	}
	openSecond()
	for _, c := range []rig.Client{a, b} {
		if err := c.Replies().Err(); err != nil {
			t.Error(err)
		}
	}
}

// Postgres itself would finish the query first: it notices a vanished client only when it writes.
func TestLockOfAClientKilledInMidQueryIsFreed(t *testing.T) {
	t.Parallel()
	for _, steps := range [][2]string{
		{"SELECT pg_advisory_lock(1)", "SELECT pg_sleep(600)"},
		{"BEGIN; SELECT pg_advisory_xact_lock(1)", "SELECT pg_sleep(600)"},
		{"SELECT 1", "SELECT pg_advisory_lock(1), pg_sleep(600)"},
		{"LISTEN ch; SELECT pg_advisory_lock(1)", "SELECT pg_sleep(600); SELECT pg_sleep(600)"},
	} {
		t.Run(steps[0]+" then "+steps[1], func(t *testing.T) {
			t.Parallel()
			s := newScene(t, poolOf(1))
			holder := s.connect()
			holder.Run(steps[0])
			holder.Send(query(steps[1]))
			s.Direct.Until("SELECT count(*)"+proxyBackends+" AND wait_event = 'PgSleep'", "1")
			s.Direct.Expect("SELECT pg_try_advisory_xact_lock(1)", "f")
			holder.Close()
			s.Direct.Until("SELECT pg_try_advisory_xact_lock(1)", "t")
			s.connect().Expect("SELECT 1", "1")
		})
	}
}

func TestTerminatedIdleBackendsGoUnnoticed(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(4))
	c := s.connect()
	c.Run("SET app.tenant = 'kept'; PREPARE q AS SELECT current_setting('app.tenant')")
	s.Direct.Until("SELECT count(pg_terminate_backend(pid))"+proxyBackends, "0")
	pgtest.Eventually(t, "the proxy has dropped its backends", func() bool { return len(s.Servers()) == 0 })
	c.Expect("EXECUTE q", "kept")
}

func TestPostgresGoesAwayAndComesBack(t *testing.T) {
	t.Parallel()
	pg := pgtest.Start(t, localpg.Options{})
	server := rig.Start(t, pg.DSN("postgres"), poolOf(4))
	reload := func(settings proxy.Settings) {
		if err := server.Reload(settings); err != nil {
			t.Fatal(err)
		}
	}
	for _, goAway := range []func(){pg.Stop, pg.Crash} {
		idle, unlucky, busy, listener := rig.Connect(t, server.Addr, "postgres"), rig.Connect(t, server.Addr, "postgres"),
			rig.Connect(t, server.Addr, "postgres"), rig.Connect(t, server.Addr, "postgres")
		idle.Run("SET app.tenant = 'kept'")
		busy.Run("BEGIN; SELECT 1")
		listener.Run("LISTEN ch")

		goAway()
		reload(proxy.Settings{LoginTimeout: 2 * time.Second, Pool: proxy.PoolSettings{Size: 4, WaitTimeout: 500 * time.Millisecond}})
		requireReport(t, busy.Rest().Without("N"), "FATAL", "")
		requireReport(t, listener.Rest(), "FATAL", "", "notifications")
		requireReport(t, rig.Dial(t, server.Addr).Login("postgres"), "FATAL", "08", "refused")
		pgtest.Eventually(t, "the proxy has dropped its backends", func() bool { return len(server.Servers()) == 0 })
		for _, sql := range []string{"LISTEN ch", "SELECT 1"} {
			reply := unlucky.Query(sql)
			if reports := reply.Only("E"); len(reports) != 1 || reports[0].Code[:2] != "08" {
				t.Errorf("%s without Postgres: %v", sql, reply)
			}
		}

		if err := pg.Restart(t.Context()); err != nil {
			t.Fatal(err)
		}
		reload(poolOf(4))
		idle.Expect("SHOW app.tenant", "kept")
		fresh := rig.Connect(t, server.Addr, "postgres")
		fresh.Run("LISTEN ch")
		idle.Run("NOTIFY ch, 'back'")
		fresh.Hears("back")
	}
}
