package channels_test

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func (f *fixture) streamFrom(hub pgheraldv1.NotificationsClient, cursor string, names ...string) stream {
	s, err := hub.Subscribe(f.ctx, &pgheraldv1.SubscribeRequest{Database: f.database, Channels: names, Cursor: cursor})
	f.OK(err)
	return stream{f, s}
}

func (s stream) nextCursor() string {
	s.Helper()
	event, err := s.Recv()
	s.OK(err)
	return event.GetSubscribed().GetCursor() + event.GetNotification().GetCursor()
}

func TestGRPCSubscribeYieldsAndChecksCursors(t *testing.T) {
	f := newFixture(t)
	hub := f.dial(cmdtest.Serve(t, f.dsn, "--grpc-listen", "127.0.0.1:0").GRPCAddr)
	f.Exec(publishSeries, 1, 1)
	f.cursorAt("a", 1)
	live := f.stream(hub, f.database, map[string]int64{"a": -1, "b": -1}, "a", "b")
	first := live.nextCursor()
	f.same(first, f.Text("SELECT pgherald.cursor('{a,b}')"))
	f.Exec("NOTIFY a, '2 items left'")
	f.Exec(publishSeries, 2, 3)
	live.gives("a", 2, "2")
	last := live.nextCursor()
	f.same(last, f.Text("SELECT pgherald.cursor('{a,b}')"))

	resumed := f.streamFrom(hub, first, "a", "plain")
	resumed.begins("a", 3)
	resumed.gives("a", 2, "2")
	resumed.gives("a", 3, "3")
	f.Exec("NOTIFY plain, 'é'")
	resumed.gives("plain", 0, "é")

	// As a restore does.
	f.Exec(`SELECT pg_advisory_xact_lock(1885825124, 6); UPDATE pgherald._epochs SET epoch = epoch;
		DELETE FROM pgherald._published WHERE pos = 3; UPDATE pgherald._channels SET last_pos = 2;
		SELECT pgherald.publish('a', 'other') FROM generate_series(1, 2)`)
	live.ends(codes.OutOfRange, "another history")
	f.streamFrom(hub, last, "a").ends(codes.OutOfRange, "another history")
	f.streamFrom(hub, last, "c").ends(codes.InvalidArgument, "none of the channels")
	f.streamFrom(hub, "7", "a").ends(codes.InvalidArgument, "not one that pgherald has given")

	// Rows that were deleted by hand.
	f.Exec("DELETE FROM pgherald._published WHERE pos = 3")
	holed := f.streamFrom(hub, first, "a")
	holed.begins("a", 4)
	holed.gives("a", 2, "2")
	holed.ends(codes.OutOfRange, "positions 3 to 3")
}

func TestOtherEncodingsReachGRPCAndBrowsersInUTF8(t *testing.T) {
	t.Parallel()
	server := pgtest.Shared(t)
	database := pgtest.Database(t, server) + "_western"
	pgtest.Exec(t, server.DSN("postgres"), "CREATE DATABASE "+database+" ENCODING WIN1252 TEMPLATE template0")
	f := fixtureAt(t, database, server.DSN(database)+"&client_encoding=UTF8")
	s := f.serveEvents("--grpc-listen", "127.0.0.1:0")
	hub := f.dial(s.GRPCAddr)
	long := strings.Repeat("é", 63)
	f.Exec("SELECT pgherald.publish('café', 'crème')")
	f.cursorAt("café", 1)

	plain := f.stream(hub, database, nil, "café", long)
	plain.nextCursor()
	kept := f.stream(hub, database, map[string]int64{"café": 0}, "café")
	kept.begins("café", 1)
	kept.gives("café", 1, "crème")
	browser := s.open("channel=caf%C3%A9&after=" + f.cursorAt("café", 1))
	browser.ready()

	// The bytes of "Ã©" would pass for UTF-8, and 0x81 stands for nothing.
	f.Exec("SELECT pgherald.publish('café', 'Ã©'), pgherald.notify($1, '€'), pgherald.notify($1, chr(129))", long)
	kept.gives("café", 2, "Ã©")
	browser.message("café", 2, "Ã©")
	plain.gives("café", 0, "2 Ã©")
	plain.gives(long, 0, "€")
	if event, err := plain.Recv(); string(event.GetNotification().GetBinary()) != "\x81" {
		t.Errorf("got %v and %v", event, err)
	}
	f.stream(hub, database, nil, "日本").ends(codes.InvalidArgument, "no equivalent")
	s.refuses(400, "no equivalent", "channel=%E6%97%A5&token="+f.token(nil))
}

func (s site) queuedBytes() int {
	metrics := s.text(s.get("http://" + s.HTTPAddr + "/metrics"))
	value := regexp.MustCompile(`\npgherald_notification_queued_bytes (\S+)`).FindStringSubmatch(metrics)
	bytes, err := strconv.ParseFloat(value[1], 64)
	s.OK(err)
	return int(bytes)
}

// stalledCall has a connection of its own, whose window stays small.
func (f *fixture) stalledCall(addr string, after int64) stream {
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStaticStreamWindowSize(1<<16))
	f.OK(err)
	f.Cleanup(func() { _ = conn.Close() })
	s := f.stream(pgheraldv1.NewNotificationsClient(conn), f.database, map[string]int64{"a": after}, "a")
	s.nextCursor()
	return s
}

func TestSlowSubscribersHoldBoundedHistoryAndHarmNobody(t *testing.T) {
	const subscribers, bound, oneQuery = 10, 256 << 10, 6 << 20
	for name, history := range map[string]struct{ count, size int }{"small": {2000, 4000}, "large": {10, 1 << 20}} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			s := f.serveEvents("--grpc-listen", "127.0.0.1:0", "--max-total-lag", "1MiB")
			payload := func(position int) string { return strings.Repeat(" ", history.size-4) + fmt.Sprintf("%4d", position) }
			start := f.cursorAt("a", 0)
			f.Exec("SELECT pgherald.publish('a', lpad(n::text, $2)) FROM generate_series(1, $1::int) n", history.count, history.size)
			f.cursorAt("a", history.count)

			stalledBrowser := s.open("channel=a&after=" + start)
			var stalled []stream
			for i := range subscribers {
				stalled = append(stalled, f.stalledCall(s.GRPCAddr, int64(i*history.count/subscribers)))
			}
			healthy := s.open("channel=a&after=" + start)
			healthy.ready()
			for position := 1; position <= history.count; position++ {
				healthy.message("a", position, payload(position))
				if position%(history.count/10) == 0 && s.queuedBytes() > bound+oneQuery {
					t.Fatalf("%d bytes are held", s.queuedBytes())
				}
			}

			if history.size > 1e6 {
				stalled[0].ends(codes.Unavailable, "") // Only that frees the message that it was being sent.
				return
			}
			stalledBrowser.ready()
			for position := 1; position <= history.count; position++ {
				stalled[0].gives("a", int64(position), payload(position))
				stalledBrowser.message("a", position, payload(position))
			}
		})
	}
}

func TestSlowSubscribersShareHistory(t *testing.T) {
	f := newFixture(t)
	s := f.serveEvents("--grpc-listen", "127.0.0.1:0")
	large := strings.Repeat("x", 1<<20)
	f.Exec("SELECT pgherald.publish('a', $1)", large)
	f.cursorAt("a", 1)
	var stalled []stream
	for range 20 {
		stalled = append(stalled, f.stalledCall(s.GRPCAddr, 0))
	}
	pgtest.Eventually(t, "the message is counted", func() bool { return s.queuedBytes() > 0 })
	for _, call := range stalled {
		if held := s.queuedBytes(); held > 2<<20 {
			t.Fatalf("%d bytes are held", held)
		}
		call.gives("a", 1, large)
	}
	s.awaitMetric("notification_queued_bytes 0")
}

func TestStreamsThatKeepUpAskPostgresNothing(t *testing.T) {
	f := newFixture(t)
	s := f.serveEvents()
	f.Await("1", "SELECT count(sequencer) FROM pgherald._epochs")
	e := s.open("channel=a")
	e.ready()
	f.Exec("DROP FUNCTION pgherald._read_pages") // so that any read would end the stream
	f.Exec(publishSeries, 1, 20)
	for position := 1; position <= 20; position++ {
		e.message("a", position, strconv.Itoa(position))
	}
}
