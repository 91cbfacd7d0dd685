package fanout

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/notification"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/listener"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	pgtest.Main(m)
}

// tester is what tests, benchmarks and rapid have in common.
type tester interface {
	Helper()
	Cleanup(func())
	Fatalf(string, ...any)
}

// background calls run until the test ends or stop is called.
func background(t tester, run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; err != nil {
			t.Fatalf("%v", err)
		}
	})
	t.Cleanup(stop)
	return stop
}

func startRouter(t tester, source Source, options Options) *Router {
	r := New(source, options)
	background(t, r.Run)
	return r
}

// postgres is a database of a test's own, with a Router on it.
type postgres struct {
	*Router
	t        *testing.T
	database string
	admin    *pgx.Conn
}

func startPostgres(t *testing.T, options Options) *postgres {
	t.Helper()
	server := pgtest.Shared(t)
	database := pgtest.Database(t, server)
	source := Postgres(func(ctx context.Context, database string) (*pgconn.PgConn, error) {
		return pgconn.Connect(ctx, server.DSN(database))
	})
	return &postgres{startRouter(t, source, options), t, database, pgtest.Connect(t, server.DSN(database))}
}

func (p *postgres) exec(sql string, args ...any) {
	p.t.Helper()
	if _, err := p.admin.Exec(p.t.Context(), sql, args...); err != nil {
		p.t.Fatal(err)
	}
}

func (p *postgres) killListener() {
	p.exec(`SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgherald listener'`)
}

// feed is a source that a test drives: each step runs on the source's goroutine.
type feed chan func(listener.Sink) error

type feedLink struct {
	steps           feed
	replies, closed chan struct{}
}

func (f feed) source(string) listener.Dialer {
	return func(context.Context) (listener.Link, error) {
		return &feedLink{f, make(chan struct{}, 1), make(chan struct{})}, nil
	}
}

func (l *feedLink) Send(_, _ []string) error { l.replies <- struct{}{}; return nil }
func (l *feedLink) Close()                   { close(l.closed) }

func (l *feedLink) Receive(sink listener.Sink) (refusal, err error) {
	for err == nil {
		sink.Flush()
		select {
		case step := <-l.steps:
			err = step(sink)
		case <-l.replies:
			return nil, nil
		case <-l.closed:
			err = errors.New("closed")
		}
	}
	return nil, err
}

// publish returns once the Router has taken count copies of frame.
func (f feed) publish(frame []byte, count int) {
	taken := make(chan struct{})
	f <- func(sink listener.Sink) error {
		defer close(taken)
		for range count {
			sink.Notification(frame)
		}
		return nil
	}
	<-taken
}

func frameOf(sender uint32, channel, payload string) []byte {
	return notification.Append(nil, notification.Fields{Sender: sender, Channel: []byte(channel), Payload: []byte(payload)})
}

// client is a Subscriber that a test reads.
type client struct {
	*Subscriber
	t     tester
	woken chan struct{}
}

func subscribe(t tester, r *Router, database string, channels ...string) *client {
	t.Helper()
	c := &client{t: t, woken: make(chan struct{}, 1)}
	c.Subscriber = r.Subscribe(database, func() { signal(c.woken) })
	t.Cleanup(c.Close)
	if len(channels) > 0 {
		c.mustListen(channels...)
	}
	return c
}

func (c *client) listen(channels ...string) error {
	c.t.Helper()
	done := make(chan error, 1)
	c.Listen(channels, func(err error) { done <- err })
	return receive(c.t, done)
}

func (c *client) mustListen(channels ...string) {
	c.t.Helper()
	if err := c.listen(channels...); err != nil {
		c.t.Fatalf("listen on %q: %v", channels, err)
	}
}

// drain returns what is queued, as channel=payload or a loss's reason.
func (c *client) drain() (events []string) {
	for {
		frames, loss := c.Read(nil, batchSize)
		for frame := range notification.Frames(frames) {
			fields, _ := notification.Parse(frame)
			events = append(events, fmt.Sprintf("%s=%s", fields.Channel, fields.Payload))
		}
		if loss != nil {
			events = append(events, loss.Reason)
		} else if len(frames) == 0 {
			return events
		}
	}
}

// expect reads, only when woken, until it has as many events as want.
func (c *client) expect(want ...string) {
	c.t.Helper()
	var got []string
	for len(got) < len(want) {
		receive(c.t, c.woken)
		got = append(got, c.drain()...)
	}
	if !slices.Equal(got, want) {
		c.t.Fatalf("got %d events %.500s, want %d: %.500s", len(got), fmt.Sprint(got), len(want), fmt.Sprint(want))
	}
}

func receive[T any](t tester, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(pgtest.Patience):
		t.Fatalf("timed out")
	}
	return value
}

func sqlstate(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.Code
	}
	return fmt.Sprint(err)
}
