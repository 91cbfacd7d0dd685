package jobqueue

// The faults of the usual design, one table with FOR UPDATE SKIP LOCKED. That two
// jobs of a key never run at once under concurrent claims is also in the stress test.

import (
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestADeepKeyDoesNotFillTheWindow(t *testing.T) {
	f := newFixture(t)
	f.Exec("SELECT pgherald.enqueue('q', 'k', key => 'deep') FROM generate_series(1, 5000)")
	f.Exec("SELECT pgherald.enqueue('q', 'k', key => i::text) FROM generate_series(1, 1000) i")
	for _, want := range []string{"deep", "1", "2"} { // even a claim of one
		f.Expect(want, "SELECT key FROM pgherald.claim('q', 1), pgherald.complete(id, attempt)")
	}
	for round := range 10 {
		ids := f.claim(101, "1 hour")
		if len(ids) != 101 && round < 9 {
			t.Fatalf("round %d claimed %d jobs", round, len(ids))
		}
		f.Exec("SELECT pgherald.complete(id, 1) FROM unnest($1::bigint[]) id", ids)
	}
	f.Expect("0", "SELECT count(*) FROM pgherald.jobs WHERE key <> 'deep' AND status <> 'completed'")
}

func TestTwoPrioritiesInOneKeyDoNotBlockEachOther(t *testing.T) {
	f := newFixture(t)
	first, urgent := f.add(Spec{Key: "a", Priority: 5}), f.add(Spec{Key: "a", Priority: -5})
	f.claims(first)
	f.complete(first)
	f.claims(urgent)
}

func TestTwoJobsOfAKeyNeverRunAtOnce(t *testing.T) {
	f := newFixture(t)
	const enqueuers, each, claimers, keys = 8, 60, 4, 3
	var running [keys]atomic.Int32
	var done atomic.Int32
	var all sync.WaitGroup
	for range enqueuers {
		all.Go(func() {
			for i := range each {
				// The pause between id and commit makes lower ids commit later.
				if _, err := f.pool.Exec(t.Context(), "SELECT pgherald.enqueue('q', 'k', key => $1), pg_sleep(random() / 200)", strconv.Itoa(i%keys)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	deadline := time.Now().Add(pgtest.Patience)
	for range claimers {
		all.Go(func() {
			for done.Load() < enqueuers*each && !t.Failed() && time.Now().Before(deadline) {
				var id, key int64
				err := f.pool.QueryRow(t.Context(), "SELECT id, key::int FROM pgherald.claim('q', 1, '1 hour')").Scan(&id, &key)
				if err == nil {
					if running[key].Add(1) > 1 {
						t.Errorf("job %d overlaps another of key %d", id, key)
					}
					err = f.pool.Ping(t.Context()) // stands for the work
					running[key].Add(-1)
					_, notCompleted := f.pool.Exec(t.Context(), "SELECT pgherald.complete($1, 1)", id)
					err = errors.Join(err, notCompleted)
					done.Add(1)
				}
				if err != nil && !errors.Is(err, pgx.ErrNoRows) {
					t.Error(err)
				}
			}
		})
	}
	all.Wait()
	f.Expect(strconv.Itoa(enqueuers*each), "SELECT count(*) FROM pgherald.jobs WHERE status = 'completed'")
}

func TestOneTransactionsJobsRunInTheOrderGiven(t *testing.T) {
	f := newFixture(t)
	tx := f.begin(pgx.ReadCommitted)
	var batch []Spec
	for i := range 20 {
		job := Spec{Queue: "q", Kind: strconv.Itoa(i), Key: "a", Priority: -i}
		if i >= 10 {
			batch = append(batch, job)
			continue
		}
		_, err := Enqueue(t.Context(), tx, job)
		f.OK(err)
	}
	_, err := EnqueueMany(t.Context(), tx, batch)
	f.OK(err)
	f.OK(tx.Commit(t.Context()))
	for i := range 20 {
		f.Expect(strconv.Itoa(i), "SELECT string_agg(kind, ',') FROM pgherald.claim('q', 10), pgherald.complete(id, attempt)")
	}
}

func TestAStaleWorkerCannotReleaseTheKey(t *testing.T) {
	f := newFixture(t)
	first, second := f.add(Spec{Key: "a"}), f.add(Spec{Key: "a"})
	f.claim(1, "1 ms")
	f.Await("2", "SELECT attempt FROM pgherald.claim('q', 10, '1 hour')")
	for _, call := range []string{"complete($1, 1)", "fail($1, 1, 'e')", "extend($1, 1, '1s')", "give_up($1, 1, 'e')", "release($1, 1)", "complete($1, NULL)"} {
		f.Refuses("PH001", "does not hold job", "SELECT pgherald."+call, first)
	}
	f.Expect("(1,1)", "SELECT (id, attempt) FROM pgherald._exchange('q', ARRAY[$1::bigint], '{1}', 10, '1s', true) WHERE kind IS NULL", first)
	f.claims()
	f.Expect("true", "SELECT errors->0->>'error' LIKE 'the lease expired%' FROM pgherald.jobs WHERE id = $1", first)
	f.complete(first)
	f.Refuses("PH001", "does not hold job", "SELECT pgherald.complete($1, 2)", first)
	f.claims(second)
}

// The cost is counted in rows read, which does not depend on the machine.
func TestTheCostOfAClaimDoesNotFollowTheBacklog(t *testing.T) {
	f := aloneFixture(t)
	f.Exec("VACUUM ANALYZE") // so that the plans are made for empty tables
	conn := pgtest.Connect(t, f.dsn)
	const tick = "SELECT pgherald._tick(), pgherald._ring_ready(), pgherald._prune()"
	cost := func(then string) (rows int) {
		f.Exec("SELECT pgherald.enqueue('q', 'k', key => nullif(i % 40, 0)::text, priority => -1) FROM generate_series(1, 39 * 3) i")
		tx, err := conn.Begin(t.Context())
		f.OK(err)
		const readSQL = `SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relnamespace = 'pgherald'::regnamespace`
		var before int
		f.OK(tx.QueryRow(t.Context(), readSQL).Scan(&before))
		_, err = tx.Exec(t.Context(), `
			SELECT setseed(0); -- a claim leaves a mark at random
			SELECT pgherald.complete(id, attempt) FROM pgherald.claim('q', 10);
			SELECT pgherald.extend(id, attempt, '1s'), pgherald.fail(id, attempt, '') FROM pgherald.claim('q', 10);
			SELECT pgherald._exchange('q', ids, attempts, 10, '1h', true)
			FROM (SELECT array_agg(id) ids, array_agg(attempt) attempts FROM pgherald.claim('q', 10)) claimed;
			`+then)
		f.OK(err)
		f.OK(tx.QueryRow(t.Context(), readSQL).Scan(&rows))
		f.OK(tx.Commit(t.Context()))
		// Or the retries of the jobs that have failed would count towards a later claim, if the machine is slow enough.
		f.Exec("UPDATE pgherald._heads SET due = due + interval '1 hour' WHERE state = 'delayed' AND attempt > 0")
		return rows - before
	}
	short := cost(tick)

	f.Exec(`SELECT count(*) FROM pgherald.enqueue_many((SELECT jsonb_agg(jsonb_build_object('queue', 'q', 'kind', 'k',
		'key', CASE i % 4 WHEN 0 THEN 'deep' WHEN 1 THEN NULL ELSE 'key ' || i END,
		'run_at', CASE i % 4 WHEN 2 THEN now() + '1 hour' END)) FROM generate_series(1, 20000) i))`)
	f.Exec("VACUUM")
	if fresh := cost("SELECT 'no tick'"); fresh > 2*short {
		t.Errorf("read %d rows with 20,000 jobs just enqueued and %d with none", fresh, short)
	}
	f.Await("false", "SELECT EXISTS (SELECT FROM pgherald._hints) FROM pgherald._tick()")
	f.claim(2000, "1 hour")
	for _, statistics := range []string{"SELECT 'stale'", "ANALYZE"} {
		f.Exec("VACUUM")
		f.Exec(statistics)
		if long := cost(tick); short == 0 || long > 2*short {
			t.Errorf("after %s, read %d rows with 20,000 jobs waiting and %d with none", statistics, long, short)
		}
	}
}
