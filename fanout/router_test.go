package fanout

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/notification"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/listener"
)

func TestListenTakesEffectAtItsPlaceInTheStream(t *testing.T) {
	t.Parallel()
	p := startPostgres(t, Options{})
	subscribe(t, p.Router, p.database, "shared").SetStalled(InTransaction)
	for i := range 100 {
		p.exec("NOTIFY shared, 'before'; NOTIFY own, 'before'")
		c := subscribe(t, p.Router, p.database, "shared", "own")
		p.exec(fmt.Sprintf("NOTIFY own, '%d'; NOTIFY other; NOTIFY shared, '%d'", i, i))
		c.mustListen()
		if got, want := c.drain(), []string{fmt.Sprint("own=", i), fmt.Sprint("shared=", i)}; !slices.Equal(got, want) {
			t.Fatalf("got %q, want %q", got, want)
		}
		c.Close()
	}
}

func TestDatabasesAreApartAndVanish(t *testing.T) {
	t.Parallel()
	p := startPostgres(t, Options{})
	here, elsewhere := subscribe(t, p.Router, p.database, "apart"), subscribe(t, p.Router, "postgres", "apart")
	p.exec("NOTIFY apart")
	here.mustListen()
	want := []ChannelStats{{"postgres", "apart", 1, 0, 0}, {p.database, "apart", 1, 1, 16}}
	if got := p.Channels(); !slices.Equal(got, want) {
		t.Errorf("channels are %v, want %v", got, want)
	}
	here.expect("apart=")
	elsewhere.mustListen()
	if stats := p.Stats(); stats.Received != 1 || stats.Delivered != 1 || stats.QueuedBytes != 0 || elsewhere.Lag() != 0 {
		t.Errorf("%+v", stats)
	}
	here.Close()
	elsewhere.Close()
	pgtest.Eventually(t, "nothing is left", func() bool { return len(p.Stats().Databases) == 0 })
	subscribe(t, p.Router, p.database, "apart")
}

func TestARefusedListenAddsNothing(t *testing.T) {
	t.Parallel()
	p := startPostgres(t, Options{})
	c := subscribe(t, p.Router, p.database, "kept")
	for name, want := range map[string]string{"\xff": "22021", "": "22023", "a\x00": "22023", strings.Repeat("n", 64): "22023"} {
		if got := sqlstate(c.listen("kept", "new", name)); got != want {
			t.Errorf("%q: got %s, want %s", name, got, want)
		}
	}
	p.exec("NOTIFY new; NOTIFY kept")
	c.expect("kept=")
	if got := p.Channels(); len(got) != 1 {
		t.Errorf("channels are %v", got)
	}
	if got := sqlstate(subscribe(t, p.Router, "missing").listen("a")); got != "3D000" {
		t.Errorf("got %s", got)
	}
}

func TestUnlistenCancelsAListenUnderWay(t *testing.T) {
	t.Parallel()
	p := startPostgres(t, Options{})
	c := subscribe(t, p.Router, p.database)
	c.Listen([]string{"cancelled", "twice", "twice", "again"}, func(error) {})
	c.Unlisten([]string{"cancelled", "again"})
	c.mustListen("again", "twice")
	p.exec("NOTIFY cancelled; NOTIFY twice; NOTIFY again")
	c.expect("twice=", "again=")
	c.Unlisten([]string{"twice", "again"})
	pgtest.Eventually(t, "no reference is left", func() bool { return !p.Stats().Databases[0].Connected })
}

func TestAGapStandsBehindWhatWasQueuedAndItsEndIsTold(t *testing.T) {
	t.Parallel()
	p := startPostgres(t, Options{})
	c, deaf := subscribe(t, p.Router, p.database, "a", "b"), subscribe(t, p.Router, p.database)
	for _, lose := range []func(){p.killListener, p.Reconnect} {
		p.exec("NOTIFY a, 'before'")
		c.mustListen()
		lose()
		pgtest.Eventually(t, "the gap is told", func() bool { return c.Loss() != nil })
		if err := c.Loss().Err(); err.Code != "08006" || !strings.Contains(err.Message, reasonListenerLost) {
			t.Errorf("told %v", err)
		}
		c.mustListen()
		p.exec("NOTIFY b, 'after'")
		c.expect("a=before", reasonListenerLost, reasonRestored, "b=after")
	}
	if losses := p.Stats().Losses; losses[reasonListenerLost] != 2 || deaf.Loss() != nil {
		t.Errorf("losses are %v, and a subscriber without channels has %v", losses, deaf.Loss())
	}
}

func TestOwnNotificationsAreRewrittenForTheirSenderAlone(t *testing.T) {
	t.Parallel()
	p := startPostgres(t, Options{})
	sender, other := subscribe(t, p.Router, p.database, "a"), subscribe(t, p.Router, p.database, "a")
	backend := p.admin.PgConn().PID()
	sender.SetOwn(backend, 1<<30)
	p.exec("NOTIFY a")
	sender.mustListen()
	sender.SetOwn(0, 0)
	for c, want := range map[*client]uint32{sender: 1 << 30, other: backend} {
		if frame, _ := c.Read(nil, 1); notification.Sender(frame) != want {
			t.Errorf("the sender is %d, want %d", notification.Sender(frame), want)
		}
	}
}

func TestASmallChannelIsWokenAheadOfTheSweepOfALargeOne(t *testing.T) {
	t.Parallel()
	for caughtUp := range inlineWakes + 2 {
		source := make(feed)
		r := startRouter(t, source.source, Options{})
		quiet := subscribe(t, r, "db", "quiet")
		busy := make([]*client, 2*inlineWakes)
		for i := range busy {
			busy[i] = subscribe(t, r, "db", "busy")
		}
		source.publish(frameOf(1, "busy", ""), 1)
		for _, c := range busy[:caughtUp] {
			c.expect("busy=")
		}
		woken := make(chan bool)
		source <- func(sink listener.Sink) error {
			sink.Notification(frameOf(1, "busy", ""))
			sink.Notification(frameOf(1, "quiet", ""))
			sink.Flush()
			woken <- len(quiet.woken) > 0
			return nil
		}
		if !receive(t, woken) {
			t.Errorf("with %d of the large channel's listeners caught up, the small one was left to the sweepers", caughtUp)
		}
	}
}

func TestAnIdleSubscriberIsSmall(t *testing.T) {
	const count = 20000
	source := make(feed)
	r := startRouter(t, source.source, Options{})
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	last := subscribe(t, r, "db")
	before := heap()
	all := make([]*Subscriber, count)
	for i := range all {
		all[i] = r.Subscribe("db", func() {})
		all[i].Listen([]string{"a"}, func(error) {})
	}
	last.mustListen()
	source.publish(frameOf(1, "a", strings.Repeat("x", 1000)), 2)
	for _, s := range all {
		s.Read(nil, batchSize)
	}
	if each := (heap() - before) / count; each > 500 {
		t.Errorf("a subscriber takes %d bytes", each)
	} else {
		t.Logf("a subscriber takes %d bytes", each)
	}
	runtime.KeepAlive(all)
}
