package jobqueue

// Costs are counted in index entries read, which does not depend on the machine.

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// entriesRead returns the median of a few runs, each in a transaction of its own.
func (f *fixture) entriesRead(sql string) int {
	f.Helper()
	counts := make([]int, 7)
	for i := range counts {
		counts[i] = f.entriesReadOnce(sql)
	}
	slices.Sort(counts)
	return counts[len(counts)/2]
}

func (f *fixture) entriesReadOnce(sql string) int {
	f.Helper()
	const readSQL = `SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relnamespace = 'pgherald'::regnamespace`
	var before, after int
	f.OK(pgx.BeginFunc(f.Context(), f.pool, func(tx pgx.Tx) error {
		f.OK(tx.QueryRow(f.Context(), readSQL).Scan(&before))
		f.execIn(tx, sql)
		return tx.QueryRow(f.Context(), readSQL).Scan(&after)
	}))
	return after - before
}

const (
	claimHundred = "SELECT pgherald.complete(id, attempt) FROM pgherald.claim('q', 100)"
	enqueuePlain = `SELECT count(*) FROM pgherald.enqueue_many((SELECT jsonb_agg(jsonb_build_object('queue', 'q', 'kind', 'k', 'priority', i % $2)) FROM generate_series(1, $1) i))`
)

func TestTheCostOfAClaimDoesNotFollowExtendedLeases(t *testing.T) {
	f := aloneFixture(t)
	f.Exec(enqueuePlain, 6400, 1)
	before := f.entriesRead(claimHundred)
	f.Exec("SELECT pgherald._extend_many(array_agg(id), array_agg(attempt), '1 hour') FROM pgherald.claim('q', 5000, '1 ms')")
	if after := f.entriesRead(claimHundred); after > 2*before {
		t.Errorf("read %d entries beside 5,000 extended leases, and %d without", after, before)
	}

	// An extended lease still ends.
	id := f.add(Spec{})
	f.Exec("SELECT pgherald.extend(id, attempt, '50 ms') FROM pgherald.claim('q', 1, '1 ms')")
	f.Await("true", "SELECT id = $1 AND attempt = 2 FROM pgherald.claim('q', 1)", id)
}

func TestTheCostOfAClaimDoesNotFollowAnOldTransaction(t *testing.T) {
	f := aloneFixture(t)
	f.Exec(enqueuePlain, 8000, 2)
	before := f.entriesRead(claimHundred)
	f.execIn(f.begin(pgx.RepeatableRead), "SELECT pg_current_xact_id()")
	for range 6 {
		f.Exec("SELECT pgherald._exchange('q', array_agg(id), array_agg(attempt), 0, '1s', false) FROM pgherald.claim('q', 1000, '1 ms')")
	}
	if after := f.entriesRead(claimHundred); after > 2*before {
		t.Errorf("read %d entries after 6,000 jobs, and %d before", after, before)
	}
	for _, sql := range []string{claimHundred, "SELECT pgherald._tick(), pgherald._ring_ready()"} {
		if idle := f.entriesRead("SELECT pgherald.complete(id, attempt) FROM pgherald.claim('q', 1000);" + sql); idle > before {
			t.Errorf("%s read %d entries of an empty queue", sql, idle)
		}
	}
}

func TestTheCostOfKeysDoesNotFollowAnOldTransaction(t *testing.T) {
	f := aloneFixture(t)
	const (
		enqueue  = `SELECT pgherald.enqueue('q', 'k', key => i::text) FROM generate_series(1, 100) i;`
		exchange = `SELECT pgherald._exchange('q', array_agg(id), array_agg(attempt), 100, '1 hour', false) FROM running;`
	)
	f.Exec(enqueue + enqueue + "CREATE TABLE running AS SELECT id, attempt FROM pgherald.claim('q', 100, '1 hour')")
	const round = enqueue + exchange + "UPDATE running SET id = id + 100"
	before := f.entriesRead(round)
	f.execIn(f.begin(pgx.RepeatableRead), "SELECT pg_current_xact_id()")
	for range 40 {
		f.Exec(round)
	}
	if after := f.entriesRead(round); after > 2*before {
		t.Errorf("read %d entries after 40 jobs of each key, and %d before", after, before)
	}
	f.Expect("5400", "SELECT count(*) FROM pgherald.jobs WHERE status = 'completed'")
}

// The search for a key's next job starts at the last one, which must not hide a job that has committed late.
func TestALateCommitKeepsItsPlaceInItsKey(t *testing.T) {
	f := newFixture(t)
	const exchange = "SELECT id = $2 FROM pgherald._exchange('q', ARRAY[$1::bigint], '{1}', 9, '1h', false)"
	for _, noticedBy := range []string{"SELECT 'nobody'", "SELECT pgherald._tick()"} {
		tx := f.begin("")
		late, err := Enqueue(t.Context(), tx, Spec{Queue: "q", Kind: "k", Key: "a"})
		f.OK(err)
		first, running := f.add(Spec{Key: "a"}), f.add(Spec{Key: "a"}) // so that the key has a stride
		f.claims(first)
		f.Expect("true", exchange, first, running)
		f.OK(tx.Commit(t.Context()))
		last := f.add(Spec{Key: "a"})
		f.Exec(noticedBy)
		for _, next := range []int64{late, last} {
			f.Expect("true", exchange, running, next)
			running = next
		}
		f.complete(last)
	}
}

// The search has two parts. These distances put the next job in the first, just before its end, at its end and far beyond.
func TestAKeyKeepsItsOrderHoweverFarApartItsIDsAre(t *testing.T) {
	f := newFixture(t)
	var ids []int64
	for _, distance := range []int64{1, 2, 2, 7, 16, 1, 1_000_000, 1 << 62, 1, 1} {
		f.Exec("SELECT setval('pgherald._job_ids', nextval('pgherald._job_ids') + $1 - 1, false)", distance)
		ids = append(ids, f.add(Spec{Key: "a"}))
	}
	f.claims(ids[0])
	const exchange = "SELECT array_agg(id)::text FROM pgherald._exchange('q', ARRAY[$1::bigint], '{1}', 9, '1h', false)"
	for i, next := range ids[1:] {
		f.Expect(fmt.Sprintf("{%d}", next), exchange, ids[i])
	}
}

func TestTheCostOfMaxRunningDoesNotFollowAnOldTransaction(t *testing.T) {
	f := aloneFixture(t)
	f.OK(LimitQueue(t.Context(), f.pool, "q", Limits{MaxRunning: 1000}))
	f.Exec(enqueuePlain, 8000, 1)
	before := f.entriesRead(claimHundred)
	f.execIn(f.begin(pgx.RepeatableRead), "SELECT pg_current_xact_id()")
	for range 6 {
		f.Exec("SELECT pgherald._exchange('q', array_agg(id), array_agg(attempt), 0, '1s', false) FROM pgherald.claim('q', 1000)")
	}
	if after := f.entriesRead(claimHundred); after > 2*before {
		t.Errorf("read %d entries after 6,000 jobs, and %d before", after, before)
	}

	// A lease that ends before all others still counts.
	f.OK(LimitQueue(t.Context(), f.pool, "q", Limits{MaxRunning: 3}))
	for _, lease := range []string{"3 hours", "2 hours", "20 s"} {
		f.Expect("1", "SELECT count(*) FROM pgherald.claim('q', 1, $1::text::interval)", lease)
	}
	f.claims()
}

// Whatever lands behind a mark is found by the very next claim, and in its turn.
func TestMarksHideNoJob(t *testing.T) {
	f := newFixture(t)
	random := rand.New(rand.NewPCG(1, 2))
	open := make([]pgx.Tx, 3)
	for i := range open {
		open[i] = f.begin("")
	}
	for range 250 {
		switch i := random.IntN(len(open)); random.IntN(5) {
		case 0:
			f.execIn(open[i], "COMMIT; BEGIN")
		case 1, 2:
			f.execIn(open[i], `SELECT pgherald.enqueue('q', 'k', key => nullif($1, 0)::text, priority => $2, run_at => clock_timestamp() + $3 * interval '1 ms')`,
				random.IntN(2)*random.IntN(100), random.IntN(3), random.IntN(2))
		default:
			f.Exec("SELECT pgherald._move_mark('q', '{0,1,2}', 'infinity')")
			f.Exec("SELECT pgherald._fire_timers('q', now()), pgherald._move_mark('q', '{}', 'infinity'), pgherald._drain('q', 1000, 'infinity', NULL)")
			want := f.Text("SELECT id FROM pgherald._heads WHERE state = 'ready' ORDER BY priority, due, id LIMIT 1")
			f.Expect(want, "SELECT id FROM pgherald._exchange('q', '{}', '{}', 1, '1 hour', false), pgherald.complete(id, attempt)")
		}
	}
	for _, tx := range open {
		f.OK(tx.Commit(t.Context()))
	}
	pgtest.Eventually(t, "all jobs have run", func() bool {
		f.Exec(claimHundred)
		return f.Text(unfinishedSQL) == "0"
	})
}

func TestTheSchedulerTakesFewLocksHoweverManyQueuesThereAre(t *testing.T) {
	f := newFixture(t)
	f.Exec(`SELECT count(*) FROM pgherald.enqueue_many((SELECT jsonb_agg(jsonb_build_object('queue', 'q' || i, 'kind', 'k', 'key', 'a')) FROM generate_series(1, 500) i))`)
	tx := f.begin("")
	var locks int
	f.execIn(tx, "SELECT pgherald._tick()")
	f.OK(tx.QueryRow(t.Context(), "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory'").Scan(&locks))
	f.OK(tx.Commit(t.Context()))
	if locks > 210 {
		t.Errorf("a tick took %d locks", locks)
	}
	f.schedule()
	f.Await("500", "SELECT count(*) FROM pgherald._heads")
}
