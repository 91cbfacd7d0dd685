package outbox

import (
	"bytes"
	"cmp"
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/jobqueue"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

const plainTable = `CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregate_id text, event_type text, payload jsonb)`

// fixture is a database with the schema and a table, and the configuration of a relay on it.
type fixture struct {
	t        *testing.T
	dsn      string
	conn     *pgx.Conn
	upstream *pgx.ConnConfig
	config   Config
	pacing   pacing
}

func inBothModes(t *testing.T, test func(*testing.T, string)) {
	t.Parallel()
	for _, mode := range []string{modeWAL, modePoll} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			test(t, mode)
		})
	}
}

func newFixture(t *testing.T, mode, ddl string) *fixture {
	t.Helper()
	return fixtureAt(t, pgtest.Shared(t).DSN(migratedDatabase(t)), mode, ddl)
}

var migratedDatabase = pgtest.Template(jobqueue.MigrationSQL())

func fixtureOn(t *testing.T, server *localpg.Server, mode, ddl string) *fixture {
	t.Helper()
	return fixtureAt(t, server.DSN(pgtest.Database(t, server)), mode, ddl)
}

func fixtureAt(t *testing.T, dsn, mode, ddl string) *fixture {
	t.Helper()
	f := &fixture{
		t: t, dsn: dsn, conn: pgtest.Connect(t, dsn), config: Config{Table: "outbox", Mode: mode, To: "jobs:events"},
		// No timed poll, so that each test shows that the notification is enough.
		pacing: pacing{
			standby: 20 * time.Millisecond, heartbeat: 100 * time.Millisecond, silence: pgtest.Patience,
			idleStore: 100 * time.Millisecond, poll: time.Hour, watch: 50 * time.Millisecond, maxBackoff: 100 * time.Millisecond,
		},
	}
	f.upstream = f.conn.Config()
	if _, _, err := jobqueue.Migrate(t.Context(), f.conn); err != nil {
		t.Fatal(err)
	}
	f.exec(ddl)
	t.Cleanup(func() {
		// Dropping the database frees its slots, which are few, but only if they are idle.
		ctx := context.Background()
		_ = whenFree(ctx, func() error {
			_, err := f.conn.Exec(ctx, "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()")
			return err
		})
	})
	return f
}

func (f *fixture) exec(sql string, args ...any) {
	f.t.Helper()
	if _, err := f.conn.Exec(f.t.Context(), sql, args...); err != nil {
		f.t.Fatalf("%s: %v", sql, err)
	}
}

// insert adds events without a payload, one transaction each.
func (f *fixture) insert(types ...string) {
	f.t.Helper()
	for _, eventType := range types {
		f.exec("INSERT INTO outbox (aggregate_id, event_type) VALUES ('a', $1)", eventType)
	}
}

// insertNumbered adds events with the payloads from to to, in one transaction.
func (f *fixture) insertNumbered(from, to int) {
	f.t.Helper()
	f.exec("INSERT INTO outbox (aggregate_id, event_type, payload) SELECT n % 7, 'numbered', to_jsonb(n) FROM generate_series($1::int, $2) n", from, to)
}

// begin runs sql in a transaction that stays open, on a connection of its own.
func (f *fixture) begin(sql string) (commit func()) {
	f.t.Helper()
	conn := pgtest.Connect(f.t, f.dsn)
	if _, err := conn.Exec(f.t.Context(), "BEGIN; "+sql); err != nil {
		f.t.Fatal(err)
	}
	return func() {
		f.t.Helper()
		if _, err := conn.Exec(f.t.Context(), "COMMIT"); err != nil {
			f.t.Fatal(err)
		}
	}
}

func (f *fixture) column(sql string) []string {
	f.t.Helper()
	rows, _ := f.conn.Query(f.t.Context(), "SELECT coalesce(v::text, 'NULL') FROM ("+sql+") q (v)")
	values, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		f.t.Fatalf("%s: %v", sql, err)
	}
	return values
}

func (f *fixture) want(sql string, want ...string) {
	f.t.Helper()
	if got := f.column(sql); !slices.Equal(got, want) {
		f.t.Fatalf("%s:\n got %q\nwant %q", sql, got, want)
	}
}

func (f *fixture) wantKinds(kinds ...string) {
	f.t.Helper()
	f.want("SELECT kind FROM pgherald.jobs ORDER BY id", kinds...)
}

// wantNumbered checks that the numbered jobs are 1 to n, once each and in order.
func (f *fixture) wantNumbered(n string) {
	f.t.Helper()
	f.want(`SELECT count(*) || ' jobs, ' || count(*) FILTER (WHERE args::int <> place) || ' out of place'
		FROM (SELECT args, row_number() OVER (ORDER BY id) AS place FROM pgherald.jobs WHERE kind = 'numbered') j`, n+" jobs, 0 out of place")
}

func (f *fixture) await(condition string) {
	f.t.Helper()
	pgtest.Eventually(f.t, condition, func() bool { return slices.Equal(f.column("SELECT "+condition), []string{"true"}) })
}

func (f *fixture) awaitKind(kind string) {
	f.t.Helper()
	f.await("EXISTS (SELECT FROM pgherald.jobs WHERE kind = " + quoteLiteral(kind) + ")")
}

const ourSlot = "pg_replication_slots WHERE database = current_database()"

// running is a relay in a goroutine, which ends with its test.
type running struct {
	*Relay
	t      *testing.T
	cancel context.CancelFunc
	done   chan struct{}
	err    error

	mu     sync.Mutex
	output bytes.Buffer
}

func (r *running) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.output.Write(p)
}

func (r *running) logged() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.output.String()
}

func (f *fixture) launch() *running {
	f.t.Helper()
	r := &running{t: f.t, done: make(chan struct{})}
	var err error
	if r.Relay, err = New(f.upstream, f.config, slog.New(slog.NewTextHandler(r, nil))); err != nil {
		f.t.Fatal(err)
	}
	r.pacing = f.pacing
	var ctx context.Context
	ctx, r.cancel = context.WithCancel(context.Background())
	go func() {
		defer close(r.done)
		r.err = r.Run(ctx)
	}()
	f.t.Cleanup(func() {
		r.cancel()
		<-r.done
		if log := r.logged(); f.t.Failed() {
			f.t.Logf("the relay returned %v and logged:\n%s", r.err, log[max(0, len(log)-3000):])
		}
	})
	return r
}

func (f *fixture) start() *running {
	f.t.Helper()
	r := f.launch()
	r.awaitState(stateRelaying)
	return r
}

func (r *running) awaitStats(what string, holds func(Stats) bool) {
	r.t.Helper()
	pgtest.Eventually(r.t, what, func() bool {
		stats := r.Stats()
		if stats.State == stateStopped {
			r.t.Fatalf("the relay stopped before %s: %s", what, stats.Error)
		}
		return holds(stats)
	})
}

func (r *running) awaitState(state string) {
	r.t.Helper()
	r.awaitStats("the state is "+state, func(s Stats) bool { return s.State == state })
}

func (r *running) awaitRelayed(n int64) {
	r.t.Helper()
	r.awaitStats("the events are relayed", func(s Stats) bool { return s.Relayed >= n })
}

func (r *running) stop() {
	r.t.Helper()
	r.cancel()
	if <-r.done; r.err != nil {
		r.t.Fatal(r.err)
	}
}

// wantFailure waits for Run to return an error that has all the texts.
func (r *running) wantFailure(texts ...string) {
	r.t.Helper()
	select {
	case <-r.done:
	case <-time.After(pgtest.Patience):
		r.t.Fatal("the relay did not stop")
	}
	wantError(r.t, r.err, texts...)
}

func wantError(t *testing.T, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Fatalf("got the error %v, want one with %q", cmp.Or[any](err, "nil"), text)
		}
	}
}
