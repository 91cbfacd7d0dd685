package channels_test

import (
	"io"
	"net/http"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func (f *fixture) contains(text string, parts ...string) {
	f.Helper()
	for _, part := range parts {
		if !strings.Contains(strings.Join(strings.Fields(text), " "), part) {
			f.Errorf("%q is not in:\n%.4000s", part, text)
		}
	}
}

func TestPlainListenersHearBothOnEveryRoute(t *testing.T) {
	f := newFixture(t)
	hub := cmdtest.Serve(t, f.dsn, "--grpc-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0", "--pool-size", "1")
	f.Await("1", leaders) // only the leader exports the figures
	gateway := cmdtest.Start(t, "gateway", "--upstream", f.dsn, "--hub", hub.GRPCAddr, "--auth", "trust", "--listen", "127.0.0.1:0")
	var listeners []listener
	for _, dsn := range []string{f.dsn, hub.DSN(f.database), gateway.DSN(f.database)} {
		listeners = append(listeners, f.listen(dsn, "a", "b"))
	}
	// With a pool of one, the second sender would wait for a first that was pinned.
	for _, sql := range []string{"SELECT pgherald.notify('a', 'x')", "SELECT pgherald.publish('b', 'y')"} {
		_, err := pgtest.Connect(t, hub.DSN(f.database)).Exec(f.ctx, sql)
		f.OK(err)
	}
	for _, l := range listeners {
		l.hears("a:x", "b:1 y")
	}

	defer http.DefaultClient.CloseIdleConnections()
	label := `{database="` + f.database + `"} `
	var metrics []byte
	pgtest.Eventually(t, "the metrics, which may be a second old, count both", func() bool {
		response, err := http.Get("http://" + hub.HTTPAddr + "/metrics")
		f.OK(err)
		defer func() { _ = response.Body.Close() }()
		metrics, err = io.ReadAll(response.Body)
		f.OK(err)
		return strings.Contains(string(metrics), "pgherald_messages_total"+label+"2\n")
	})
	f.contains(string(metrics), "pgherald_messages_staged"+label+"0", "pgherald_messages_oldest_staged_seconds"+label+"0")
}

func TestTheSubcommandPublishesListsAndTails(t *testing.T) {
	f := newFixture(t)
	run := func(args ...string) string {
		stdout, stderr, err := cmdtest.Run(t, append(args, "--upstream", f.dsn)...)
		if err != nil {
			stderr += " failed"
		}
		return stdout + stderr
	}
	f.contains(run("channels", "list", "--json"), `"channels": [], `, `"staged": 0`)
	run("channels", "publish", "a", "one")
	piped := cmdtest.Command(f.ctx, t, "channels", "publish", "a", "-", "--upstream", f.dsn)
	piped.Stdin = strings.NewReader("two\x1b\nlines")
	f.OK(piped.Run())
	f.contains(run("channels", "list"), "Waiting for the scheduler: 2")
	f.Exec("UPDATE pgherald._staged SET staged_at = now() - interval '1 minute'")
	f.contains(run("doctor"), "warn channels 2 messages wait", "fix: Run pgherald serve")

	f.schedule(f.dsn, nil)
	f.contains(run("channels", "tail", "a", "--after", "0", "--count", "2"), `1 one 2 "two\x1b\nlines"`)
	f.contains(run("channels", "list"), "CHANNEL FIRST LAST PUBLISHED a 1 2 ")
	f.prune()
	f.contains(run("channels", "tail", "a", "--after", "1"), "positions 2 to 2", "--oldest", "failed")
	f.contains(run("channels", "publish", "", "x"), "channel must be 1 to 63 bytes", "failed")

	tail := cmdtest.Launch(t, "channels", "tail", "a", "--oldest", "--json", "--upstream", f.dsn)
	run("channels", "publish", "a", "<3>")
	tail.AwaitLog(`{"cursor":"` + f.cursorAt("a", 3) + `","payload":"<3>","position":3}`)
	f.OK(tail.Stop())

	first := f.cursorAt("a", 3)
	cmdtest.Launch(t, "channels", "tail", "a", "--upstream", f.dsn).AwaitLog("cursor: " + first)
	run("channels", "publish", "a", "four")
	f.contains(run("channels", "tail", "a", "--cursor", first, "--count", "1"), "4 four", "cursor: "+f.cursorAt("a", 4))
	f.contains(run("channels", "tail", "b", "--cursor", first), "cursor must be one that was given for channel 'b'", "failed")
}

type stream struct {
	*fixture
	pgheraldv1.Notifications_SubscribeClient
}

func (f *fixture) dial(addr string) pgheraldv1.NotificationsClient {
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	f.OK(err)
	f.Cleanup(func() { _ = conn.Close() })
	return pgheraldv1.NewNotificationsClient(conn)
}

func (f *fixture) stream(hub pgheraldv1.NotificationsClient, database string, after map[string]int64, names ...string) stream {
	s, err := hub.Subscribe(f.ctx, &pgheraldv1.SubscribeRequest{Database: database, Channels: names, After: after})
	f.OK(err)
	return stream{f, s}
}

func (s stream) begins(channel string, last int64) {
	s.Helper()
	first, err := s.Recv()
	if got, has := first.GetSubscribed().GetLastPositions()[channel]; !has || got != last {
		s.Fatalf("got %v and %v, want %s at %d", first, err, channel, last)
	}
}

func (s stream) gives(channel string, position int64, payload string) {
	s.Helper()
	event, err := s.Recv()
	if n := event.GetNotification(); n.GetChannel() != channel || n.GetPosition() != position || n.GetText() != payload {
		s.Fatalf("got %.200v and %v, want %s %d %.80q", event, err, channel, position, payload)
	}
}

func (s stream) ends(code codes.Code, message string) {
	s.Helper()
	if event, err := s.Recv(); status.Code(err) != code || !strings.Contains(err.Error(), message) {
		s.Errorf("got %v and %v, want %v with %q", event, err, code, message)
	}
}

func TestGRPCSubscribeResumesFromAPosition(t *testing.T) {
	f := newFixture(t)
	serve := cmdtest.Serve(t, f.dsn, "--grpc-listen", "127.0.0.1:0", "--job-databases", "postgres")
	hub := f.dial(serve.GRPCAddr)
	f.Exec(publishSeries, 1, 2)
	f.Await("2", "SELECT pgherald.last_position('a')")
	resumed := f.stream(hub, f.database, map[string]int64{"a": 1}, "a")
	resumed.begins("a", 2)
	resumed.gives("a", 2, "2")
	mixed := f.stream(hub, f.database, map[string]int64{"a": -1}, "a", "plain")
	mixed.begins("a", 2)

	large := strings.Repeat("x", 1<<20)
	f.Exec("SELECT pgherald.publish('a', $1), pgherald.notify('plain', '7 up')", large)
	resumed.gives("a", 3, large)
	mixed.gives("a", 3, large)
	mixed.gives("plain", 0, "7 up")

	f.Exec(`UPDATE pgherald._channels SET last_pos = 4; INSERT INTO pgherald._published VALUES (4, now(), 'a', 'unheard')`)
	f.Exec("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'pgherald%listen%'")
	resumed.gives("a", 4, "unheard")
	mixed.ends(codes.DataLoss, "lost")
	f.Exec(publishSeries, 5, 5)
	resumed.gives("a", 5, "5")

	f.prune()
	pruned := f.stream(hub, f.database, map[string]int64{"a": 4}, "a")
	pruned.begins("a", 5)
	pruned.ends(codes.OutOfRange, "positions 5 to 5")
	f.stream(hub, f.database, map[string]int64{"a": 6}, "a").ends(codes.OutOfRange, "is at 5, not 6")
	f.stream(hub, f.database, map[string]int64{"b": 0}, "a").ends(codes.InvalidArgument, "not in channels")
	f.stream(hub, f.database, map[string]int64{"a": -3}, "a").ends(codes.InvalidArgument, "-2 or more")
	f.stream(hub, "missing", map[string]int64{"a": 0}, "a").ends(codes.NotFound, "missing")
	f.stream(hub, "postgres", map[string]int64{"a": 0}, "a").ends(codes.FailedPrecondition, "pgherald migrate")
	f.stream(hub, pgtest.Database(t, pgtest.Shared(t)), map[string]int64{"a": 0}, "a").ends(codes.PermissionDenied, "job_databases")

	f.OK(serve.Stop())
	resumed.ends(codes.Unavailable, "")
}
