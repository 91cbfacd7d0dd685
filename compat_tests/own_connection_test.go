package compat_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
)

// ownConnection are start-up parameters that take a client out of the pool.
var ownConnection = []string{"options", "-c log_disconnections=on"}

// beginDrain returns once the drain has closed an idle client that is younger than all others, so their grace is over.
func (s scene) beginDrain() (drained <-chan error) {
	s.T.Helper()
	youngest := s.connect(ownConnection...)
	result := make(chan error, 1)
	ctx, stop := context.WithTimeout(s.T.Context(), rig.Patience)
	go func() {
		defer stop()
		result <- s.Drain(ctx)
	}()
	requireReport(s.T, youngest.Rest(), "FATAL", "57P01", "shutting down")
	return result
}

func TestAnOwnConnectionHasItsBackendsIDAndCanBeCancelled(t *testing.T) {
	t.Parallel()
	s := newSceneIn(t, rig.Layout{Gateway: true}, postgres(t), poolOf(1))
	otherGateway := rig.Layout{HubOf: s.Proxy}.Start(t, dsn(postgres(t), "postgres"), poolOf(1))
	c := s.connect(ownConnection...)
	c.Expect("SELECT pg_backend_pid()", fmt.Sprint(c.ProcessID()))
	if heard := c.Run("LISTEN a; NOTIFY a").Only("A"); len(heard) != 1 || !strings.HasSuffix(heard[0].Text, "from itself") {
		t.Errorf("heard %v", heard)
	}
	s.closeGate("gate")
	for _, addr := range []string{s.Addr, otherGateway.Addr} {
		c.Send(query("TABLE gate"))
		s.awaitAtGate("gate")
		if s.Cancel(t.Context(), append(c.Key[:4:4], c.Key[4]+1, c.Key[5], c.Key[6], c.Key[7])) {
			t.Error("a wrong secret was taken")
		}
		if err := rawclient.Cancel(addr, c.Key, rig.Patience); err != nil {
			t.Fatal(err)
		}
		requireReport(t, c.Replies(), "ERROR", "57014")
	}
}

func TestAnOwnConnectionIsGreetedAsByPostgres(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	s.Direct.Run("ALTER DATABASE " + s.Database + " SET default_text_search_config = 'absent'")
	greet := func(addr string, version uint32) (rig.Client, rawclient.Messages) {
		c := rig.Dial(t, addr)
		return c, c.Start(version, append([]string{"user", "postgres", "database", s.Database, "_pq_.unknown", "on"}, ownConnection...)...)
	}
	compare := func(kinds string) {
		t.Helper()
		_, want := greet(postgres(t), rawclient.Version30)
		_, got := greet(s.Addr, rawclient.Version30)
		if len(want.Only("N")) == 0 || fmt.Sprint(got.Only(kinds)) != fmt.Sprint(want.Only(kinds)) {
			t.Errorf("got  %v\nwant %v", got.Only(kinds), want.Only(kinds))
		}
	}
	compare("vRNEZ")

	c, greeting := greet(s.Addr, rawclient.Version32+1)
	if !strings.Contains(greeting[0].Text, `\x00\x03\x00\x02`) || len(c.Key) != 4+32 || !s.Cancel(t.Context(), c.Key) {
		t.Errorf("protocol 3.3 gave %v and a key of %d bytes", greeting[0], len(c.Key))
	}

	if s.Direct.Value("SELECT current_setting('server_version_num')::int >= 170000") == "t" {
		s.Direct.Run(`ALTER DATABASE ` + s.Database + ` RESET ALL;
			CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN RAISE NOTICE 'hello'; RAISE 'not you'; END $$;
			CREATE EVENT TRIGGER refuse ON login EXECUTE FUNCTION refuse()`)
		compare("vRKNEZ")
	}
}

func TestAnOwnConnectionFinishesItsWorkInADrain(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	s.Direct.Run("CREATE TABLE t(v text)")
	openGate := s.closeGate("gate")
	type messages = []pgproto3.FrontendMessage
	extended := func(sql string) messages {
		return messages{&pgproto3.Parse{Query: sql}, &pgproto3.Bind{}, &pgproto3.Execute{}}
	}
	const insert, copyIn = "INSERT INTO t VALUES ('x')", "COPY t FROM STDIN"
	sync, row, done := &pgproto3.Sync{}, &pgproto3.CopyData{Data: []byte("x\n")}, &pgproto3.CopyDone{}
	// Each adds one row. The first replies are awaited before the drain.
	cases := map[string]struct {
		before  messages
		replies int
		after   messages
	}{
		"transaction":        {messages{query("BEGIN")}, 2, messages{query(insert), query("COMMIT")}},
		"failed transaction": {messages{query("BEGIN; SELECT 1/0")}, 3, messages{query("ROLLBACK; " + insert)}},
		"running query":      {messages{query("SET work_mem = '1MB'"), query("TABLE gate; " + insert)}, 2, nil},
		"pipelined BEGIN":    {messages{query(""), query("TABLE gate"), query("BEGIN")}, 2, messages{query(insert + "; COMMIT")}},
		"batch without Sync": {append(extended(insert), &pgproto3.Flush{}), 3, messages{sync}},
		"COPY":               {messages{query(copyIn), row}, 1, messages{done}},
		"extended COPY":      {append(extended(copyIn), sync, row, sync), 3, messages{done, sync}},
		"COPY without Sync":  {append(extended(copyIn), sync, row, done, &pgproto3.Flush{}), 4, messages{sync}},
	}
	clients := map[string]rig.Client{}
	for name, steps := range cases {
		clients[name] = s.connect(ownConnection...)
		clients[name].Send(steps.before...)
		clients[name].Next(steps.replies)
	}
	drained := s.beginDrain()
	openGate()
	for name, steps := range cases {
		clients[name].Send(steps.after...)
		seen := clients[name].Rest()
		t.Log(name, seen)
		requireReport(t, seen, "FATAL", "57P01", "shutting down")
		if len(seen) < 3 || seen[len(seen)-3].Text != "ReadyForQuery I" {
			t.Errorf("%s was not closed when idle", name)
		}
	}
	s.Direct.Expect("SELECT count(*) FROM t", fmt.Sprint(len(cases)))
	if err := <-drained; err != nil {
		t.Error(err)
	}
}

func TestAReplicationClientStaysUntilTheDrainIsOver(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	s.Direct.Run("CREATE TABLE t(v text); CREATE PUBLICATION p FOR TABLE t")
	c := s.connect("replication", "database")
	c.Run("CREATE_REPLICATION_SLOT " + s.Database + " TEMPORARY LOGICAL pgoutput")
	drained := s.beginDrain()
	c.Send(query("START_REPLICATION SLOT " + s.Database + " LOGICAL 0/0 (proto_version '1', publication_names 'p')"))
	s.Direct.Run("INSERT INTO t VALUES ('replicated')")
	for m := c.Receive(); !strings.Contains(m.Text, "replicated"); m = c.Receive() {
		if m.Kind != 'd' && m.Kind != 'W' {
			t.Fatal(m)
		}
	}
	s.Stop()
	requireReport(t, c.Rest(), "FATAL", "57P01", "shutting down")
	<-drained
}

func TestAnOwnConnectionIsEndedWithItsQuery(t *testing.T) {
	t.Parallel()
	for words, end := range map[string]func(scene){
		"administrator command": func(s scene) { s.Kill("") },
		"shutting down":         func(s scene) { s.Stop() },
	} {
		s := newScene(t, poolOf(1))
		idle, inRow, inValue := s.connect(ownConnection...), s.connect(ownConnection...), s.connect(ownConnection...)
		// Postgres sends whole blocks of 8 KiB, so each sleeps with a row half sent.
		inRow.Send(query("SELECT repeat('x', 3000), pg_sleep(n / 4 * 600) FROM generate_series(1, 4) n"))
		inValue.Send(query("SELECT repeat('x', 100000) FROM generate_series(1, 100000)"))
		s.Direct.Until("SELECT count(*)"+proxyBackends+" AND wait_event IN ('PgSleep', 'ClientWrite')", "2")
		end(s)
		requireReport(t, idle.Rest(), "FATAL", "57P01", words)
		requireReport(t, inRow.Rest(), "FATAL", "57P01", words)
		seen := inValue.Rest()
		for _, value := range seen.Column() {
			if value != strings.Repeat("x", 100000) {
				t.Fatal("a value was spoilt")
			}
		}
		if last := seen[len(seen)-1]; last.Kind != rawclient.Closed {
			t.Errorf("a client that did not read got %v", last)
		}
		s.Direct.Until("SELECT count(*)"+proxyBackends, "0")
	}
}

func TestLargeValuesPassThroughAnOwnConnection(t *testing.T) {
	t.Parallel()
	c := newScene(t, poolOf(1)).connect(ownConnection...)
	for _, size := range []int{32<<10 - 12, 32<<10 - 11, 32<<10 - 10, 8 << 20} {
		value := strings.Repeat("Z", size)
		if c.Value("SELECT '"+value+"'") != value {
			t.Errorf("a value of %d bytes was changed", size)
		}
	}
}
