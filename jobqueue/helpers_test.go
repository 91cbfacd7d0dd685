package jobqueue

import (
	"context"
	"log"
	"log/slog"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/sqltest"
)

func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		log.Fatal(playRole(role, os.Getenv(dsnVariable)))
	}
	pgtest.Main(m)
}

// fixture is a database of its own with the schema installed.
type fixture struct {
	sqltest.Session
	dsn  string
	pool *pgxpool.Pool
}

func emptyFixture(t *testing.T) *fixture {
	t.Helper()
	server := pgtest.Shared(t)
	return fixtureAt(t, server.DSN(pgtest.Database(t, server)))
}

func fixtureAt(t *testing.T, dsn string) *fixture {
	t.Helper()
	pool, err := pgxpool.New(context.Background(), dsn+"&pool_max_conns=16")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(pool.Close)
	return &fixture{Session: sqltest.Session{T: t, DB: pool}, dsn: dsn, pool: pool}
}

func newFixture(t *testing.T) *fixture {
	t.Helper()
	t.Parallel()
	return aloneFixture(t)
}

var migratedDatabase = pgtest.Template(MigrationSQL())

// aloneFixture is for a test that runs beside no other, whose transactions would keep dead rows in its way.
func aloneFixture(t *testing.T) *fixture {
	t.Helper()
	return fixtureAt(t, pgtest.Shared(t).DSN(migratedDatabase(t)))
}

func (f *fixture) migrated() *fixture {
	f.Helper()
	_, _, err := Migrate(f.Context(), f.pool)
	f.OK(err)
	return f
}

// begin starts a transaction on a connection of its own.
func (f *fixture) begin(level pgx.TxIsoLevel) pgx.Tx {
	f.Helper()
	tx, err := pgtest.Connect(f, f.dsn).BeginTx(f.Context(), pgx.TxOptions{IsoLevel: level})
	f.OK(err)
	return tx
}

// add enqueues in the queue "q", with the kind "k", unless the job says otherwise.
func (f *fixture) add(job Spec) int64 {
	f.Helper()
	if job.Queue == "" {
		job.Queue = "q"
	}
	if job.Kind == "" {
		job.Kind = "k"
	}
	id, err := Enqueue(f.Context(), f.pool, job)
	f.OK(err)
	return id
}

// claims checks which jobs a claim of ten returns.
func (f *fixture) claims(want ...int64) {
	f.Helper()
	if got := f.claim(10, "1 hour"); !slices.Equal(got, want) {
		f.Fatalf("claimed %v, want %v", got, want)
	}
}

func (f *fixture) claim(n int, lease string) []int64 {
	f.Helper()
	rows, _ := f.pool.Query(f.Context(), "SELECT id FROM pgherald.claim('q', $1, $2::text::interval)", n, lease)
	ids, err := pgx.CollectRows(rows, pgx.RowTo[int64])
	f.OK(err)
	return ids
}

func (f *fixture) complete(id int64) {
	f.Helper()
	f.Exec("SELECT pgherald.complete(id, attempt) FROM pgherald.jobs WHERE id = $1", id)
}

const statusSQL = "SELECT status FROM pgherald.jobs WHERE id = $1"

// background runs until the returned function is called, or the test ends.
func (f *fixture) background(run func(context.Context) error) (stop func() error) {
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- run(ctx) }()
	stop = sync.OnceValue(func() error {
		cancel()
		return <-ended
	})
	f.Cleanup(func() { _ = stop() })
	return stop
}

// never is a period of reminders that keeps them from hiding a lost wake-up.
const never = time.Hour

func newScheduler(dsn string) *scheduler.Scheduler {
	return &scheduler.Scheduler{Remind: never, Connect: func(ctx context.Context, notified pgconn.NotificationHandler) (*pgx.Conn, error) {
		config, err := pgx.ParseConfig(dsn)
		if err != nil {
			return nil, err
		}
		config.OnNotification = notified
		return pgx.ConnectConfig(ctx, config)
	}}
}

// schedule returns once a scheduler leads.
func (f *fixture) schedule() (stop func() error) {
	s := newScheduler(f.dsn)
	stop = f.background(s.Run)
	pgtest.Eventually(f, "the scheduler leads", s.Active)
	return stop
}

// worker is for the queue "q" with ten slots, unless config says otherwise.
func (f *fixture) worker(config WorkerConfig) *Worker {
	f.Helper()
	if config.Queues == nil {
		config.Queues = map[string]int{"q": 10}
	}
	config.Logger = slog.New(slog.NewTextHandler(f.Output(), nil))
	w, err := NewWorker(f.pool, config)
	f.OK(err)
	w.remind = never
	return w
}

// bell listens to the queue "q".
type bell struct {
	*fixture
	conn *pgx.Conn
}

func (f *fixture) listen() bell {
	conn := pgtest.Connect(f, f.dsn)
	_, err := conn.Exec(f.Context(), "LISTEN pgherald_jobs_q")
	f.OK(err)
	return bell{f, conn}
}

func (b bell) next() (payload string) {
	b.Helper()
	ctx, cancel := context.WithTimeout(b.Context(), pgtest.Patience)
	defer cancel()
	ring, err := b.conn.WaitForNotification(ctx)
	b.OK(err)
	return ring.Payload
}

// count returns how often it has rung since it was last asked.
func (b bell) count() (rings int) {
	b.Helper()
	b.Exec("NOTIFY pgherald_jobs_q, 'marker'")
	for b.next() != "marker" {
		rings++
	}
	return rings
}

// leadsTo claims after each ring, and only then, until it gets the job.
func (b bell) leadsTo(id int64) {
	b.Helper()
	for b.next(); !slices.Contains(b.claim(10, "1 hour"), id); {
		b.next()
	}
}

func receive[T any](t testing.TB, events <-chan T) (event T) {
	t.Helper()
	select {
	case event = <-events:
	case <-time.After(pgtest.Patience):
		t.Fatal("timed out waiting for an event")
	}
	return event
}
