package listener

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/notification"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// rig is a running Listener on a database of its own, and the Handler that records its stream.
type rig struct {
	*Listener
	t      *testing.T
	admin  *pgx.Conn
	events chan string
	target atomic.Pointer[string]     // the DSN of the next connection
	mute   atomic.Pointer[muteSocket] // the latest connection
	pause  sync.RWMutex               // blocks Notification while held
}

// muteSocket can be made to discard what is written, so that Postgres falls silent.
type muteSocket struct {
	net.Conn
	muted atomic.Bool
}

func (s *muteSocket) Write(data []byte) (int, error) {
	if s.muted.Load() {
		return len(data), nil
	}
	return s.Conn.Write(data)
}

func newRig(t *testing.T) *rig {
	t.Helper()
	server := pgtest.Shared(t)
	return newRigOn(t, server.DSN(pgtest.Database(t, server)))
}

func newRigOn(t *testing.T, dsn string) *rig {
	t.Helper()
	r := &rig{t: t, admin: pgtest.Connect(t, dsn), events: make(chan string, 1000)}
	r.target.Store(&dsn)
	r.Listener = New(Postgres(r.connect, ""), r)
	ctx, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { r.Run(ctx) })
	t.Cleanup(func() { stop(); running.Wait() })
	return r
}

func (r *rig) connect(ctx context.Context, _ string) (*pgconn.PgConn, error) {
	config, err := pgconn.ParseConfig(*r.target.Load())
	if err != nil {
		return nil, err
	}
	config.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		socket := &muteSocket{Conn: conn}
		r.mute.Store(socket)
		return socket, err
	}
	return pgconn.ConnectConfig(ctx, config)
}

func (r *rig) Notification(frame []byte) {
	r.pause.RLock()
	defer r.pause.RUnlock()
	fields, _ := notification.Parse(frame)
	r.events <- fmt.Sprintf("%s=%s", fields.Channel, fields.Payload)
}

func (r *rig) Flush()    {}
func (r *rig) Gap(error) { r.events <- "gap" }
func (r *rig) Restored() { r.events <- "restored" }

// listen puts its outcome into the stream: "ok", or a SQLSTATE.
func (r *rig) listen(channels ...string) {
	r.Listen(channels, func(err error) {
		if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
			r.events <- refusal.Code
		} else if err == nil {
			r.events <- "ok"
		}
	})
}

func (r *rig) exec(sql string, args ...any) {
	r.t.Helper()
	if _, err := r.admin.Exec(r.t.Context(), sql, args...); err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) expect(events ...string) {
	r.t.Helper()
	for _, want := range events {
		select {
		case got := <-r.events:
			if got != want {
				r.t.Fatalf("got %q in the place of %q", got, want)
			}
		case <-time.After(pgtest.Patience):
			r.t.Fatalf("%q never came", want)
		}
	}
}

const ownBackends = `FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'pgherald listener'`

func (r *rig) backends() (pids []int32) {
	r.t.Helper()
	if err := r.admin.QueryRow(r.t.Context(), "SELECT array_agg(pid) "+ownBackends).Scan(&pids); err != nil {
		r.t.Fatal(err)
	}
	return pids
}

func TestOneConnectionLastsFromTheFirstReferenceToTheLast(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	if pids := r.backends(); len(pids) != 0 {
		t.Fatalf("connected before any call: %v", pids)
	}
	r.listen("a")
	r.expect("ok")
	first := r.backends()
	r.listen("a", "b")
	r.expect("ok")
	r.Unlisten([]string{"a", "b"})
	r.listen()
	r.expect("ok")
	r.exec("NOTIFY b, 'released'; NOTIFY a, 'still held'")
	r.expect("a=still held")
	if now := r.backends(); len(now) != 1 || !slices.Equal(now, first) {
		t.Fatalf("backends were %v and are %v", first, now)
	}
	r.Unlisten([]string{"a"})
	pgtest.Eventually(t, "the connection is closed", func() bool { return len(r.backends()) == 0 })
	r.listen("a")
	r.expect("ok")
	r.exec("NOTIFY a, 'again'")
	r.expect("a=again")
}

func TestABarrierFollowsWhatWasCommittedBeforeIt(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.listen("a")
	r.expect("ok")
	for i := range 500 {
		r.Listen(nil, func(error) {}) // A round under way must not be shared.
		r.exec(fmt.Sprintf("NOTIFY a, '%d'", i))
		r.listen()
		r.expect(fmt.Sprintf("a=%d", i), "ok")
	}
}

func TestNamesStayNames(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	for _, name := range []string{`MixedCase`, `a"; NOTIFY "a`, `*`, `back\slash'`, "line\nbreak", "é日本", strings.Repeat("n", 63)} {
		r.listen(name)
		r.expect("ok")
		r.exec("SELECT pg_notify($1, 'x')", name)
		r.expect(name + "=x")
	}
	r.Unlisten([]string{"*"})
	r.listen()
	r.expect("ok")
	for _, name := range []string{"", "zero\x00byte", strings.Repeat("n", 64)} {
		r.listen(name)
		r.expect("42601")
	}
	r.exec(`NOTIFY "*"; NOTIFY "MixedCase"`)
	r.expect("MixedCase=")
}

func TestPayloadsKeepTheDatabasesEncoding(t *testing.T) {
	t.Parallel()
	server := pgtest.Shared(t)
	name := pgtest.Database(t, server) + "_latin1"
	pgtest.Exec(t, server.DSN("postgres"), "CREATE DATABASE "+name+" ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
	pgtest.Exec(t, server.DSN("postgres"), "ALTER DATABASE "+name+" SET client_encoding = 'UTF8'")
	r := newRigOn(t, server.DSN(name))
	r.listen("\xe9")
	r.expect("ok")
	r.exec("SELECT pg_notify(chr(233), chr(252))")
	r.expect("\xe9=\xfc")
}

func TestARefusalFailsOnlyItsOwnCall(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.listen("kept", "released")
	r.expect("ok")
	// Calls made from inside done leave together.
	r.Listen(nil, func(error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		for _, channels := range [][]string{{"a"}, {"b", "shared", "\xff"}, {"shared"}} {
			r.ledger.queue = append(r.ledger.queue, request{channels: channels, done: func(err error) { r.events <- fmt.Sprint(err == nil) }})
		}
		r.ledger.release([]string{"released"})
		r.signal()
	})
	r.expect("true", "false", "true")
	r.listen()
	r.expect("ok")
	r.exec("NOTIFY a; NOTIFY b; NOTIFY released; NOTIFY shared; NOTIFY kept")
	r.expect("a=", "shared=", "kept=")
}

func TestAGapIsToldAtBothEnds(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.listen("a", "b")
	r.expect("ok")
	r.Unlisten([]string{"b"})
	r.exec("SELECT pg_terminate_backend(pid) " + ownBackends)
	r.expect("gap", "restored")
	r.exec("NOTIFY b; NOTIFY a")
	r.expect("a=")
}

func TestACallBehindReconnectNeverUsesTheOldLink(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	for range 20 {
		r.listen("a")
		r.expect("ok")
		r.Unlisten([]string{"a"})
		old := r.mute.Load()
		r.Reconnect()
		r.listen("b")
		r.expect("ok")
		if r.mute.Load() == old {
			t.Fatal("the old link has answered")
		}
		r.Unlisten([]string{"b"})
	}
}

func TestCallsFailWhilePostgresIsDownOrAStandby(t *testing.T) {
	t.Parallel()
	primary := pgtest.Start(t, localpg.Options{})
	standby := pgtest.Start(t, localpg.Options{StandbyOf: primary})
	r := newRigOn(t, standby.DSN("postgres"))
	r.listen("a")
	r.expect("25006")

	r.target.Store(new(primary.DSN("postgres")))
	r.Reconnect()
	r.listen("a")
	r.expect("ok")
	r.target.Store(new(standby.DSN("postgres")))
	r.Reconnect()
	r.expect("gap")
	r.listen()
	r.expect("25006")

	standby.Stop()
	pgtest.Eventually(t, "a call fails to connect", func() bool { r.listen("b"); return <-r.events == "08006" })
	r.target.Store(new(primary.DSN("postgres")))
	r.expect("restored")
	pgtest.Exec(t, primary.DSN("postgres"), "NOTIFY b; NOTIFY a")
	r.expect("a=")
}

func TestSilenceEndsAConnectionButAPauseDoesNot(t *testing.T) {
	t.Parallel()
	paused, silent := newRig(t), newRig(t)
	for _, r := range []*rig{paused, silent} {
		r.listen("a")
		r.expect("ok")
	}
	paused.pause.Lock()
	resume := sync.OnceFunc(paused.pause.Unlock)
	defer resume()
	paused.exec("NOTIFY a, 'held up'")
	pgtest.Eventually(t, "the pause has begun", func() bool {
		paused.mu.Lock()
		defer paused.mu.Unlock()
		return paused.ledger.sent != nil
	})
	paused.listen()

	silent.mute.Load().muted.Store(true)
	silent.listen("b")
	silent.expect("gap", "08006", "restored")

	resume()
	paused.expect("a=held up", "ok")
	paused.exec("NOTIFY a")
	paused.expect("a=")
}

// quietLink answers each round, and brings nothing.
type quietLink struct{ sent, closed chan struct{} }

func (q quietLink) Send(_, _ []string) error { q.sent <- struct{}{}; return nil }
func (q quietLink) Close()                   { close(q.closed) }

func (q quietLink) Receive(Sink) (refusal, err error) {
	select {
	case <-q.sent:
		return nil, nil
	case <-q.closed:
		return nil, net.ErrClosed
	}
}

func TestBarriersDoNotWaitForASourceThatIsKnownToHang(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var hangs atomic.Bool
		r := &rig{t: t, events: make(chan string, 10)}
		r.Listener = New(func(ctx context.Context) (Link, error) {
			if hangs.Load() {
				<-ctx.Done()
				return nil, ctx.Err()
			}
			return quietLink{make(chan struct{}, 1), make(chan struct{})}, nil
		}, r)
		go r.Run(t.Context())
		r.listen("a")
		r.expect("ok")
		hangs.Store(true)
		r.Reconnect()
		r.expect("gap")
		began := time.Now()
		r.listen()
		r.expect("08006")
		if took := time.Since(began); took > 15*time.Second {
			t.Errorf("the first barrier took %v", took)
		}
		began = time.Now()
		r.listen()
		r.expect("08006")
		if took := time.Since(began); took != 0 {
			t.Errorf("the second barrier took %v", took)
		}
		hangs.Store(false)
		r.expect("restored")
		r.listen()
		r.expect("ok")
	})
}

func TestCallsAfterTheEndFail(t *testing.T) {
	t.Parallel()
	r := &rig{t: t, events: make(chan string, 2)}
	r.Listener = New(nil, r)
	r.listen("before")
	ctx, stop := context.WithCancel(t.Context())
	stop()
	r.Run(ctx)
	r.listen("after")
	r.expect("57P01", "57P01")
}
