package channels_test

import (
	"context"
	"errors"
	"iter"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/sqltest"
	"github.com/pgherald/pgherald/jobqueue"
	"github.com/pgherald/pgherald/jobqueue/channels"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// fixture is a database of its own with the schema installed.
type fixture struct {
	sqltest.Session
	ctx           context.Context // ends when patience does
	database, dsn string
	pool          *pgxpool.Pool
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	server := pgtest.Shared(t)
	database := pgtest.Database(t, server)
	return fixtureAt(t, database, server.DSN(database))
}

func fixtureAt(t *testing.T, database, dsn string) *fixture {
	ctx, cancel := context.WithTimeout(t.Context(), 2*pgtest.Patience)
	t.Cleanup(cancel)
	f := &fixture{Session: sqltest.Session{T: t}, ctx: ctx, database: database, dsn: dsn}
	f.pool = f.openPool(dsn)
	f.DB = f.pool
	_, _, err := jobqueue.Migrate(ctx, f.pool)
	f.OK(err)
	return f
}

func (f *fixture) openPool(dsn string) *pgxpool.Pool {
	pool, err := pgxpool.New(context.Background(), dsn)
	f.OK(err)
	f.Cleanup(pool.Close)
	return pool
}

func (f *fixture) client(dsn string) *channels.Client {
	client := channels.New(f.openPool(dsn))
	client.Logger = slog.New(slog.DiscardHandler)
	return client
}

func sqlState(err error) string {
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused {
		return refusal.Code
	}
	return ""
}

func (f *fixture) begin() pgx.Tx {
	tx, err := pgtest.Connect(f, f.dsn).Begin(f.ctx)
	f.OK(err)
	return tx
}

// sequence does the scheduler's part until nothing is staged.
func (f *fixture) sequence() {
	for more := "true"; more == "true"; {
		more = f.Text("SELECT more FROM pgherald._sequence()")
	}
}

func (f *fixture) prune() {
	f.Exec("SELECT pgherald.configure('keep_published', '0')")
	f.Await("false", "SELECT pgherald._prune()")
	f.Exec("SELECT pgherald.configure('keep_published', NULL)")
}

const leaders = `SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database
	WHERE datname = current_database() AND (classid, objid) = (1885825124, 2) AND granted`

// schedule returns once a scheduler leads. The tracer may be nil.
func (f *fixture) schedule(dsn string, tracer pgx.QueryTracer) {
	s := &scheduler.Scheduler{Remind: time.Hour, Connect: func(ctx context.Context, notified pgconn.NotificationHandler) (*pgx.Conn, error) {
		config, err := pgx.ParseConfig(dsn)
		if err != nil {
			return nil, err
		}
		config.OnNotification, config.Tracer = notified, tracer
		return pgx.ConnectConfig(ctx, config)
	}}
	var running sync.WaitGroup
	running.Go(func() {
		if err := s.Run(f.ctx); f.ctx.Err() == nil {
			f.Errorf("the scheduler stopped: %v", err)
		}
	})
	f.Cleanup(running.Wait)
	pgtest.Eventually(f, "the scheduler leads", s.Active)
}

// role makes a role with the given rights, and returns its DSN.
func (f *fixture) role(grants string) string {
	name := f.database + "_role"
	f.Exec(strings.ReplaceAll("CREATE ROLE app LOGIN; GRANT USAGE ON SCHEMA pgherald TO app; "+grants, " app", " "+name))
	return strings.Replace(f.dsn, "postgres@", name+"@", 1)
}

// listener is a plain LISTEN.
type listener struct {
	*fixture
	conn *pgx.Conn
}

func (f *fixture) listen(dsn string, names ...string) listener {
	conn := pgtest.Connect(f, dsn)
	for _, name := range names {
		_, err := conn.Exec(f.ctx, "LISTEN "+pgx.Identifier{name}.Sanitize())
		f.OK(err)
	}
	return listener{f, conn}
}

// hears takes notifications as "CHANNEL:PAYLOAD".
func (l listener) hears(all ...string) {
	l.Helper()
	for _, want := range all {
		n, err := l.conn.WaitForNotification(l.ctx)
		l.OK(err)
		if got := n.Channel + ":" + n.Payload; got != want {
			l.Fatalf("heard %.80q, want %.80q", got, want)
		}
	}
}

// subscription is a loop over Subscribe that runs only while a test waits for it.
type subscription struct {
	*fixture
	next func() (channels.Message, error, bool)
}

func (f *fixture) subscribe(client *channels.Client, channel string, after int64) subscription {
	next, stop := iter.Pull2(client.Subscribe(f.ctx, channel, after))
	f.Cleanup(stop)
	return subscription{f, next}
}

func (s subscription) yields(position int64, payload string) {
	s.Helper()
	got, err, _ := s.next()
	if err != nil || got.Position != position || got.Payload != payload {
		s.Fatalf("got %d %.80q and %v, want %d %.80q", got.Position, got.Payload, err, position, payload)
	}
}

func (s subscription) failure() error {
	s.Helper()
	got, err, _ := s.next()
	if _, _, more := s.next(); err == nil || more {
		s.Fatalf("got %+v and %v, want an error and then the end", got, err)
	}
	return err
}

// queryLog is a tracer that keeps the text of every query.
type queryLog struct {
	mu      sync.Mutex
	queries []string
}

func (l *queryLog) add(sql string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.queries = append(l.queries, sql)
}

func (l *queryLog) count(part string) (n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, sql := range l.queries {
		if strings.Contains(sql, part) {
			n++
		}
	}
	return n
}

func (l *queryLog) TraceQueryStart(ctx context.Context, _ *pgx.Conn, query pgx.TraceQueryStartData) context.Context {
	l.add(query.SQL)
	return ctx
}

func (l *queryLog) TraceBatchQuery(_ context.Context, _ *pgx.Conn, query pgx.TraceBatchQueryData) {
	l.add(query.SQL)
}

func (*queryLog) TraceBatchStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceBatchStartData) context.Context {
	return ctx
}
func (*queryLog) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}
func (*queryLog) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData) {}
