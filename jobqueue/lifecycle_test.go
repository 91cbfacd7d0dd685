package jobqueue

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

func TestPriorityThenTurnOrdersKeys(t *testing.T) {
	f := newFixture(t)
	a1, a2, plain, b := f.add(Spec{Key: "a"}), f.add(Spec{Key: "a"}), f.add(Spec{}), f.add(Spec{Key: "b"})
	last, first := f.add(Spec{Priority: 1}), f.add(Spec{Key: "c", Priority: -1})
	var order []int64
	for range 6 {
		order = append(order, f.claim(1, "1 hour")...)
		f.complete(order[len(order)-1])
	}
	if want := []int64{first, a1, plain, b, a2, last}; !slices.Equal(order, want) {
		t.Fatalf("ran %v, want %v", order, want)
	}
}

func TestARetryKeepsItsPlaceAndAFailureLetsSuccessorsGo(t *testing.T) {
	f := newFixture(t)
	f.Exec("SELECT pgherald.configure('retry_base', '1 hour'), pgherald.configure('retry_max', '3 hours', 'q')")
	first, second := f.add(Spec{Key: "a", MaxAttempts: 4}), f.add(Spec{Key: "a"})
	for attempt, hours := range []int{1, 2, 3} {
		f.claims(first)
		f.Exec("SELECT pgherald.fail($1, $2, 'no')", first, attempt+1)
		f.claims()
		f.Expect("true", "SELECT extract(epoch FROM run_at - (errors->-1->>'at')::timestamptz) / 3600 / $2 BETWEEN 0.5 AND 1 FROM pgherald.jobs WHERE id = $1", first, hours)
		f.Expect("true", "SELECT pgherald.retry($1)", first)
	}
	f.claims(first)
	f.Exec("SELECT pgherald.fail($1, 4, 'last')", first)
	f.Expect("(failed,4,last)", "SELECT (status, jsonb_array_length(errors), errors->3->>'error') FROM pgherald.jobs WHERE id = $1", first)
	f.claims(second)

	// Revived, it waits for the running job and goes before the waiting one, with fresh attempts.
	f.add(Spec{Key: "a"})
	f.Expect("true", "SELECT pgherald.retry($1)", first)
	f.Expect("false", "SELECT pgherald.retry($1)", second)
	f.claims()
	f.complete(second)
	f.Expect("false", "SELECT pgherald.retry($1)", second)
	f.claims(first)
	f.Exec("SELECT pgherald.fail($1, 5, NULL)", first)
	f.Expect("pending", statusSQL, first)
}

func TestBackOffIsJittered(t *testing.T) {
	f := newFixture(t)
	f.Exec("SELECT pgherald.enqueue('q', 'k') FROM generate_series(1, 20)")
	f.Exec("SELECT pgherald.fail(id, attempt, '') FROM pgherald.claim('q', 20)")
	f.Expect("true", "SELECT count(DISTINCT run_at - (errors->0->>'at')::timestamptz) > 15 FROM pgherald.jobs")
}

func TestAJobThatKillsItsWorkersEndsUpFailed(t *testing.T) {
	f := newFixture(t)
	poison, next := f.add(Spec{Key: "a", MaxAttempts: 2}), f.add(Spec{Key: "a"})
	f.Await("true", "SELECT id = $1 FROM pgherald.claim('q', 1, '1 ms')", next)
	f.Expect("(failed,2)", "SELECT (status, jsonb_array_length(errors)) FROM pgherald.jobs WHERE id = $1", poison)
}

func TestAHeartbeatHoldsTheJobAndDisturbsNoHandler(t *testing.T) {
	f := newFixture(t)
	for _, level := range []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable} {
		id := f.add(Spec{Key: "a"})
		f.claim(1, "1 ms")
		tx := f.begin(level)
		_, err := tx.Exec(t.Context(), "SELECT pg_sleep(0.002)") // takes the snapshot, and outlasts the first lease
		f.OK(err)
		f.Exec("SELECT pgherald.extend($1, 1, '1 hour')", id)
		successor := f.add(Spec{Key: "a"})
		f.claims()
		f.OK((&Job[any]{ID: id, Attempt: 1}).Complete(t.Context(), tx))
		f.claims()
		f.OK(tx.Commit(t.Context()))
		f.claims(successor) // which the handler's snapshot may not have shown
		f.complete(successor)
	}
	_, err := f.begin(pgx.RepeatableRead).Exec(t.Context(), "SELECT pgherald.claim('q', 1)")
	if sqlState(err) != "25000" {
		t.Fatalf("a claim at REPEATABLE READ: %v", err)
	}
}

func TestCancel(t *testing.T) {
	f := newFixture(t)
	cancel := func(db DB, id int64, want bool) {
		t.Helper()
		if got, err := Cancel(t.Context(), db, id); err != nil || got != want {
			t.Fatalf("cancel %d: %v, %v", id, got, err)
		}
	}
	delayed := f.add(Spec{Key: "a", RunAt: time.Now().Add(time.Hour)})
	waiting, running, last := f.add(Spec{Key: "a"}), f.add(Spec{Key: "a"}), f.add(Spec{Key: "a"})
	f.claims()
	cancel(f.pool, delayed, true)
	cancel(f.pool, delayed, false)

	// A cancellation that is still open blocks no claim, and lets nothing overtake.
	tx := f.begin(pgx.ReadCommitted)
	cancel(tx, waiting, true)
	other := f.add(Spec{Key: "b"})
	f.claims(other)
	f.OK(tx.Rollback(t.Context()))
	f.claims(waiting)
	f.complete(waiting)
	cancel(f.pool, waiting, false)

	// A running job keeps its key until its lease is over.
	f.claims(running)
	cancel(f.pool, running, true)
	f.Expect("cancelled", statusSQL, running)
	f.Refuses("PH001", "does not hold", "SELECT pgherald.complete($1, 1)", running)
	f.Refuses("PH001", "does not hold", "SELECT pgherald.extend($1, 1, '1s')", running)
	f.claims()
	f.Exec("SELECT pgherald._fire_timers('q', now() + '2 hours')")
	f.claims(last, other)

	if _, err := Cancel(t.Context(), f.pool, 999); !errors.Is(err, ErrNotFound) {
		t.Fatal(err)
	}
}

func TestPauseHoldsClaimsAndResumeRings(t *testing.T) {
	f := newFixture(t)
	f.OK(Pause(t.Context(), f.pool, "q"))
	keyed, plain := f.add(Spec{Key: "a"}), f.add(Spec{})
	f.add(Spec{Key: "a"})
	bell := f.listen()
	f.claims()
	if rings := bell.count(); rings != 0 {
		t.Fatalf("a claim on a paused queue rang %d times, which would keep its workers spinning", rings)
	}
	f.Expect("(q,t,3,2,0)", "SELECT (queue, paused, pending, ready, in_progress) FROM pgherald.queue_stats()")
	f.OK(Resume(t.Context(), f.pool, "q"))
	bell.next()
	f.claims(keyed, plain)
}

func TestRetention(t *testing.T) {
	f := newFixture(t)
	f.Exec("SELECT pgherald.configure('dedupe_window', '0'), pgherald.once('c', 'm')")
	f.Exec("SELECT pgherald.enqueue('q', 'k', dedupe_key => i::text) FROM generate_series(1, 2500) i")
	f.Exec("SELECT pgherald.extend(id, attempt, '1s'), pgherald.give_up(id, attempt, 'e') FROM pgherald.claim('q', 1)")
	f.Exec("SELECT pgherald.complete(id, attempt) FROM pgherald.claim('q', 2497)")
	f.Exec("SELECT pgherald.cancel(2500)")
	const counts = "SELECT (pending, failed, completed, cancelled) FROM pgherald.queue_stats()"
	f.Await("false", "SELECT pgherald._prune()")
	f.Expect("(1,1,2497,1)", counts)
	f.Expect("false", "SELECT pgherald.once('c', 'm')")

	f.Exec("SELECT pgherald.configure('keep_completed', '0', 'q'), pgherald.configure('keep_cancelled', '0'), pgherald.configure('keep_inbox', '0')")
	stop := f.schedule()
	f.Await("(1,1,0,0)", counts)
	_ = stop()
	f.Expect("true", "SELECT pgherald.once('c', 'm')")

	f.Exec("SELECT pgherald.configure('keep_failed', '0')")
	f.Await("1", "SELECT (SELECT count(*) FROM pgherald._jobs) FROM pgherald._prune()")
	f.Expect("0", `SELECT count(*) FROM (SELECT id FROM pgherald._errors UNION ALL SELECT id FROM pgherald._dedupe
		UNION ALL SELECT id FROM pgherald._heartbeats) leftovers`)
}

func TestARevivedJobGoesBeforeTheWaitingJobsOfItsKey(t *testing.T) {
	for _, successor := range []string{"ready", "delayed", "promoted during the retry"} {
		t.Run(successor, func(t *testing.T) {
			f := newFixture(t)
			next := Spec{Key: "a"}
			if successor == "delayed" {
				next.RunAt = time.Now().Add(24 * time.Hour)
			}
			first, second, third := f.add(Spec{Key: "a"}), f.add(next), f.add(Spec{Key: "a"})
			f.Exec("SELECT pgherald.give_up(id, attempt, '') FROM pgherald.claim('q', 1)")
			if successor != "promoted during the retry" {
				f.Exec("SELECT pgherald._tick()")
			}
			tx := f.begin(pgx.ReadCommitted)
			f.execIn(tx, "SELECT pgherald.retry($1)", first)
			f.claims() // and does not wait
			f.OK(tx.Commit(t.Context()))
			f.claims(first)
			f.complete(first)
			if successor == "delayed" {
				f.claims()
				f.Exec("SELECT pgherald.retry($1)", second)
			}
			f.claims(second)
			f.complete(second)
			f.claims(third)
		})
	}
}

func TestAJobThatIsMakingWayIsStillFound(t *testing.T) {
	for change, then := range map[string]string{"cancel": "(cancelled,f)", "retry": "(pending,t)"} {
		t.Run(change, func(t *testing.T) {
			f := newFixture(t)
			first, second := f.add(Spec{Key: "a"}), f.add(Spec{Key: "a", RunAt: time.Now().Add(time.Hour)})
			f.Exec("SELECT pgherald.cancel($1)", first)
			f.Exec("SELECT pgherald._tick()")
			tx := f.begin(pgx.ReadCommitted)
			f.execIn(tx, "SELECT pgherald.retry($1)", first)
			changed := make(chan bool, 1)
			go func() {
				var found bool
				err := f.pool.QueryRow(t.Context(), "SELECT pgherald."+change+"($1)", second).Scan(&found)
				changed <- found && err == nil
			}()
			f.Await("1", "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
			f.OK(tx.Commit(t.Context()))
			if !receive(t, changed) {
				t.Fatal("the job was not found")
			}
			f.Expect(then, "SELECT (status, run_at <= now()) FROM pgherald.jobs WHERE id = $1", second)
		})
	}
}
