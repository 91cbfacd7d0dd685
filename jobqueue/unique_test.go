package jobqueue

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// keyPairs are the ordering keys that two twins may have.
var keyPairs = [][2]string{{"", ""}, {"a", "a"}, {"a", "b"}, {"", "a"}, {"a", ""}}

func TestATwinRunsAfterItsElderEvenIfTheOneBetweenIsDeleted(t *testing.T) {
	f := newFixture(t)
	for _, keys := range keyPairs {
		first := f.add(Spec{UniqueKey: "u", Key: keys[0]})
		f.claims(first)
		f.Exec("SELECT pgherald.delete_job($1)", f.add(Spec{UniqueKey: "u", Key: keys[1]}))
		last := f.add(Spec{UniqueKey: "u", Key: keys[1]})
		f.claims()

		// With the newer one gone, an elder that is pending again is the duplicate.
		f.Exec("SELECT pgherald.release($1, 1), pgherald.cancel($2)", first, last)
		if id := f.add(Spec{UniqueKey: "u"}); id != first {
			t.Fatalf("with the keys %q job %d is pending beside job %d", keys, id, first)
		}
		f.claims(first)
		f.complete(first)
	}
}

func TestATwinWaitsForTheHandlerOfACancelledOne(t *testing.T) {
	f := newFixture(t)
	f.schedule()
	bell := f.listen()
	for _, keys := range keyPairs {
		first := f.add(Spec{UniqueKey: "u", Key: keys[0]})
		bell.leadsTo(first)
		f.Exec("SELECT pgherald.cancel($1)", first)
		second := f.add(Spec{UniqueKey: "u", Key: keys[1]})
		f.claims()
		bell.count()
		f.Exec("SELECT pgherald._end_attempt($1, 1, 'fail', '', NULL)", first)
		bell.leadsTo(second)
		f.complete(second)
	}
}

func TestARetriedJobNeverOverlapsItsTwin(t *testing.T) {
	f := newFixture(t)
	for _, keys := range keyPairs {
		for _, twinRuns := range []bool{false, true} {
			retried := f.add(Spec{UniqueKey: "u", Key: keys[0]})
			f.Exec("SELECT pgherald.give_up(id, attempt, 'e') FROM pgherald.claim('q', 1)")
			twin := f.add(Spec{UniqueKey: "u", Key: keys[1]})
			first, second := retried, twin
			if twinRuns {
				f.claims(twin)
				first, second = twin, retried
			}
			f.Expect("true", "SELECT pgherald.retry($1)", retried)
			if !twinRuns {
				f.claims(first)
			}
			f.claims()
			f.complete(first)
			f.claims(second)
			f.complete(second)
		}
	}

	// The twin keeps its delay.
	retried := f.add(Spec{UniqueKey: "u"})
	f.Exec("SELECT pgherald.give_up(id, attempt, 'e') FROM pgherald.claim('q', 1)")
	f.add(Spec{UniqueKey: "u"})
	f.Exec("SELECT pgherald.release(id, attempt, '1 hour'), pgherald.retry($1) FROM pgherald.claim('q', 1)", retried)
	f.claims(retried)
	f.complete(retried)
	f.claims()
}

func TestADuplicateMergesOnlyWhereThatChangesNoWaits(t *testing.T) {
	f := newFixture(t)
	for _, key := range []string{"", "a"} {
		for _, choice := range []OnDuplicate{Keep, Replace, Debounce} {
			first, second := f.add(Spec{Queue: "other"}), f.add(Spec{Queue: "other"})
			var twins []int64
			for round := range 2 {
				for i, job := range []Spec{{}, {After: AllOf(first)}, {After: AllOf(second, first)}, {After: AllOf(first), IfFailed: RunIfFailed}} {
					job.UniqueKey, job.Key, job.OnDuplicate = "u", key, choice
					id := f.add(job)
					if round == 0 && !slices.Contains(twins, id) {
						twins = append(twins, id)
					} else if round == 0 || id != twins[i] {
						t.Fatalf("round %d gave job %d for %+v, beside %v", round, id, job, twins)
					}
				}
			}
			f.Exec("SELECT pgherald.complete(id, attempt) FROM pgherald.claim('other', 2)")
			for _, id := range twins {
				f.claims(id)
				f.claims()
				f.complete(id)
			}
		}
	}

	// A duplicate that is cancelled at once changes nothing.
	lost, pending := f.add(Spec{}), f.add(Spec{UniqueKey: "u", Args: 1})
	f.Exec("SELECT pgherald.cancel($1)", lost)
	f.add(Spec{UniqueKey: "u", Args: 2, OnDuplicate: Debounce, RunAt: time.Now().Add(time.Hour), After: AllOf(lost)})
	f.Expect("1", "SELECT args FROM pgherald.claim('q', 1) WHERE id = $1", pending)
}

func TestNoJobComesToWaitForItself(t *testing.T) {
	f := newFixture(t)
	for _, link := range []func(int64) Spec{
		func(pending int64) Spec { return Spec{After: AllOf(pending)} },
		func(int64) Spec { return Spec{Key: "a"} },
	} {
		pending := f.add(Spec{UniqueKey: "u", Key: "a"})
		near := f.add(link(pending))
		far := f.add(Spec{After: AllOf(near)})
		again := f.add(Spec{UniqueKey: "u", After: AllOf(far)})
		for _, id := range []int64{pending, near, far, again} {
			f.claims(id)
			f.complete(id)
		}
	}

	// A retry would put a job in front of the twin for which its predecessor waits.
	blocker := f.add(Spec{Queue: "other"})
	waiting := f.add(Spec{UniqueKey: "u", After: AllOf(blocker)})
	retried := f.add(Spec{Key: "a", After: AllOf(waiting)})
	f.Exec("SELECT pgherald.cancel($1)", retried)
	f.claims(f.add(Spec{UniqueKey: "u", Key: "a"}))
	f.Exec("SELECT pgherald.complete(id, attempt) FROM pgherald.claim('other', 1)")
	f.claims()
	f.Exec("SELECT pgherald.release(id, attempt) FROM pgherald.jobs WHERE status = 'in_progress'")
	f.Refuses("55000", "would wait for a job that waits for it", "SELECT pgherald.retry($1)", retried)
	for range 2 {
		f.Expect("1", "SELECT count(pgherald.complete(id, attempt)) FROM pgherald.claim('q', 10)")
	}
}

func TestUniqueJobsThatTwoTransactionsMakeWaitForEachOtherAllRun(t *testing.T) {
	f := newFixture(t)
	for _, level := range levels {
		x, y := f.add(Spec{UniqueKey: "x"}), f.add(Spec{UniqueKey: "y"})
		a, b := f.begin(level), f.begin(level)
		f.execIn(a, "SELECT pgherald.enqueue('q', 'k', unique_key => 'x', after => ARRAY[$1::bigint])", y)
		f.execIn(b, "SELECT pgherald.enqueue('q', 'k', unique_key => 'y', after => ARRAY[$1::bigint])", x)
		f.OK(a.Commit(t.Context()))
		if err := b.Commit(t.Context()); sqlState(err) == "40001" && level == pgx.Serializable {
			f.add(Spec{UniqueKey: "y", After: AllOf(x)})
		} else {
			f.OK(err)
		}
		for range 2 {
			f.Expect("2", "SELECT count(pgherald.complete(id, attempt)) FROM pgherald.claim('q', 10)")
		}
		f.Expect("0", unfinishedSQL)
	}
}

func TestPlainWorkOutlivesThePredecessorOfItsTwin(t *testing.T) {
	f := newFixture(t)
	for _, lose := range []string{"SELECT pgherald.cancel($1)", "SELECT pgherald.give_up($1, attempt, 'e') FROM pgherald.claim('other', 1)"} {
		for _, plainFirst := range []bool{true, false} {
			job, other := Spec{UniqueKey: fmt.Sprint(lose, plainFirst)}, f.add(Spec{Queue: "other"})
			if plainFirst {
				f.add(job)
			}
			f.add(Spec{UniqueKey: job.UniqueKey, After: AllOf(other)})
			plain := f.add(job)
			f.Exec(lose, other)
			f.claims(plain)
		}
	}
}

func TestNewArgumentsGetEveryAttempt(t *testing.T) {
	f := newFixture(t)
	for _, choice := range []OnDuplicate{Replace, Debounce} {
		id := f.add(Spec{UniqueKey: "u", MaxAttempts: 2})
		f.Exec("SELECT pgherald.fail(id, attempt, 'e'), pgherald.retry(id) FROM pgherald.claim('q', 1)")
		f.add(Spec{UniqueKey: "u", Args: 2, Meta: Meta{"a": 1}, OnDuplicate: choice})
		f.Expect(`2 {"a": 1} 1`, "SELECT concat_ws(' ', args, meta, attempts_left) FROM pgherald.claim_jobs('q', 1)")
		f.complete(id)
	}
}

// Each transaction takes over the job's lock from the one before, so that no claim finds it free.
func TestAStreamOfDuplicatesDoesNotStarveTheJob(t *testing.T) {
	f := newFixture(t)
	for _, key := range []string{"", "a"} {
		job := Spec{Queue: "q", Kind: "k", Key: key, UniqueKey: "u" + key}
		first := f.add(job)
		var holder pgx.Tx
		conn := pgtest.Connect(t, f.dsn)
		pgtest.Eventually(t, "a claim gets the job", func() bool {
			var err error
			if holder != nil {
				f.OK(holder.Commit(t.Context()))
			}
			holder, err = conn.Begin(t.Context())
			f.OK(err)
			_, err = Enqueue(t.Context(), holder, job)
			f.OK(err)
			return slices.Contains(f.claim(10, "1 hour"), first)
		})
		f.OK(holder.Commit(t.Context()))
		f.Expect("2", "SELECT count(*) FROM pgherald.jobs WHERE unique_key = $1", job.UniqueKey)
	}
}

func TestCancellingAndEnqueueingAUniqueKeyDoesNotDeadlock(t *testing.T) {
	f := newFixture(t)
	for _, change := range []string{"cancel", "delete_job", "retry"} {
		job := Spec{Queue: "q", Kind: "k", UniqueKey: change, RunAt: time.Now().Add(time.Hour)}
		tx := f.begin("")
		f.execIn(tx, "SELECT pgherald."+change+"($1)", f.add(job))
		lone := make(chan error, 1)
		go func() {
			_, err := Enqueue(t.Context(), f.pool, job)
			lone <- err
		}()
		f.Await("1", "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
		_, err := Enqueue(t.Context(), tx, job)
		f.OK(errors.Join(err, tx.Commit(t.Context()), receive(t, lone)))
		f.Expect("1", "SELECT count(*) FROM pgherald.jobs WHERE unique_key = $1 AND status = 'pending'", change)
	}
}

func TestAJobThatIsCancelledAndRetriedAsItRunsStillCounts(t *testing.T) {
	f := newFixture(t)
	f.OK(LimitTenants(t.Context(), f.pool, "q", Limits{MaxRunning: 1}))
	for _, c := range []struct {
		job    Spec
		limits Limits
		stop   string
	}{
		{Spec{}, Limits{MaxRunning: 1}, "SELECT pgherald._end_attempts(ARRAY[$1::bigint], '{1}', '{release}', '{NULL}', '{0}')"},
		{Spec{Tenant: "a"}, Limits{}, "SELECT pgherald._exchange('q', ARRAY[$1::bigint], '{1}', 0, '1s', false)"},
		{Spec{UniqueKey: "u"}, Limits{}, "SELECT pgherald._fire_timers('q', now() + '2 hours') WHERE $1::bigint > 0"},
	} {
		f.OK(LimitQueue(t.Context(), f.pool, "q", c.limits))
		id := f.add(c.job)
		f.claims(id)
		f.add(c.job)
		for range 2 {
			f.Expect("(t,t)", "SELECT (pgherald.cancel($1), pgherald.retry($1))", id)
			f.claims()
		}
		f.Expect("pending", statusSQL, id)
		f.Exec(c.stop, id)
		for range 2 {
			f.Expect("1", "SELECT count(pgherald.complete(id, attempt)) FROM pgherald.claim('q', 10)")
		}
	}
}

func TestTheCostOfManyDuplicatesInOneTransactionIsLinear(t *testing.T) {
	f := aloneFixture(t)
	for name, call := range map[string]string{
		"debounce": "pgherald.enqueue('q', 'k', to_jsonb(i), unique_key => 'd%[1]d', on_duplicate => 'debounce', run_at => clock_timestamp() + '1h')",
		"after":    "pgherald.enqueue('q', 'k', unique_key => 'a%[1]d', after => ARRAY[pgherald.enqueue('other', 'k')])",
	} {
		cost := func(n int) int {
			return f.entriesReadOnce(fmt.Sprintf("SELECT "+call+" FROM generate_series(1, %[1]d) i", n))
		}
		if few, many := cost(200), cost(1600); many > 12*few {
			t.Errorf("%s read %d entries for 1,600 duplicates, and %d for 200", name, many, few)
		}
	}
	f.Expect("1600", "SELECT args FROM pgherald.jobs WHERE unique_key = 'd1600'")
	f.Expect("0", "SELECT count(*) FROM pgherald._amendments")
}
