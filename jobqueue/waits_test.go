package jobqueue

import (
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
)

func TestIfFailedChoosesWhatAFailureDoesToThoseThatWait(t *testing.T) {
	f := newFixture(t)
	for _, level := range levels {
		good, bad := f.add(Spec{}), f.add(Spec{})
		waits, merely := f.add(Spec{After: AllOf(bad)}), f.add(Spec{After: AllOf(f.add(Spec{Queue: "other"}))})
		ship := f.add(Spec{After: AllOf(good, bad), IfFailed: CancelIfFailed})
		undo := f.add(Spec{After: AllOf(ship, good, bad), IfFailed: RunIfFailed})
		f.claims(good, bad)
		f.Exec(fmt.Sprintf("BEGIN ISOLATION LEVEL %s; SELECT pgherald.complete(%d, 1, '7'), pgherald.give_up(%d, 1, 'e'); COMMIT", level, good, bad))
		f.claims(undo)
		f.Expect("false", "SELECT pgherald.retry($1)", ship)
		f.Expect("(1,1)", "SELECT (waiting, blocked) FROM pgherald.queue_stats() WHERE queue = 'q'")
		f.Expect(fmt.Sprint(waits), "SELECT id FROM pgherald.jobs WHERE blocked")
		f.Expect(fmt.Sprint(waits), "SELECT pgherald.find_jobs(status => 'blocked')")

		// A result outlives its job for as long as a reader does.
		f.Exec("SELECT pgherald.delete_job($1)", good)
		outcomes, err := ResultsOf(t.Context(), f.pool, undo)
		f.OK(err)
		if got := fmt.Sprintf("%s %s %s %s", outcomes[0].Status, outcomes[1].Status, outcomes[1].Result, outcomes[2].Status); got != "cancelled completed 7 failed" {
			t.Fatal(got)
		}
		f.complete(undo)
		f.Exec("SELECT pgherald.delete_job(id) FROM unnest($1::bigint[]) id", []int64{undo, ship, waits, merely})
		f.Expect("0", "SELECT (SELECT count(*) FROM pgherald._kept_results) + (SELECT count(*) FROM pgherald._readers)")
	}

	// Whoever cancels a workflow cancels all of it.
	first := f.add(Spec{})
	undo := f.add(Spec{After: AllOf(first), IfFailed: RunIfFailed})
	f.Exec("SELECT pgherald.cancel($1)", first)
	f.Expect("cancelled", statusSQL, undo)
}

func TestAJobWaitsForAPredecessorThatIsNotCommitted(t *testing.T) {
	f := aloneFixture(t)
	for _, level := range levels {
		for _, commits := range []bool{true, false} {
			tx := f.begin("")
			first, err := Enqueue(t.Context(), tx, Spec{Queue: "q", Kind: "k", Key: "a"})
			f.OK(err)
			// The removal of a later job says nothing about an earlier one.
			removed := f.add(Spec{})
			f.Exec("SELECT pgherald.complete(id, attempt), pgherald.delete_job(id) FROM pgherald.claim('q', 1)")
			var second int64
			f.OK(pgx.BeginTxFunc(t.Context(), f.pool, pgx.TxOptions{IsoLevel: level}, func(tx pgx.Tx) (err error) {
				second, err = Enqueue(t.Context(), tx, Spec{Queue: "q", Kind: "k", Key: "a", After: AllOf(first, removed)})
				return err
			}))
			f.claims()
			f.Exec("SELECT pgherald._tick()")
			f.claims()
			if !commits {
				f.OK(tx.Rollback(t.Context()))
				f.Await("cancelled", "SELECT status FROM pgherald._tick(), pgherald.jobs WHERE id = $1", second)
				continue
			}
			f.OK(tx.Commit(t.Context()))
			for _, id := range []int64{first, second} {
				f.claims(id)
				f.complete(id)
			}
		}
	}
}

func TestACancellationKeepsTheErrorOfTheJobsOwnAttempt(t *testing.T) {
	f := newFixture(t)
	first := f.add(Spec{})
	second := f.add(Spec{After: AllOf(first), IfFailed: RunIfFailed})
	for _, id := range []int64{first, second} {
		f.claims(id)
		f.Exec("SELECT pgherald.give_up($1, 1, 'its own')", id)
	}
	f.Exec("SELECT pgherald.retry($1), pgherald.retry($2), pgherald.cancel($1)", first, second)
	f.Expect("cancelled 2 its own", "SELECT concat_ws(' ', status, jsonb_array_length(errors), errors->0->>'error') FROM pgherald.jobs WHERE id = $1", second)
}

func TestTheCostOfAFanInIsLinearBesideAnOldTransaction(t *testing.T) {
	f := aloneFixture(t)
	f.execIn(f.begin(pgx.RepeatableRead), "SELECT pg_current_xact_id()")
	cost := func(n int) int {
		queue := fmt.Sprint("joined", n)
		f.Exec(`SELECT pgherald.enqueue($2, 'k', after => ARRAY(SELECT pgherald.enqueue_many((
			SELECT jsonb_agg('{"queue": "q", "kind": "k"}'::jsonb) FROM generate_series(1, $1)))))`, n, queue)
		f.Exec("SELECT pgherald._exchange('q', array_agg(id), array_agg(attempt), 0, '1s', false) FROM pgherald.claim('q', $1)", n)
		read := f.entriesReadOnce("SELECT pgherald.claim('" + queue + "', 1)")
		f.Expect("in_progress", "SELECT status FROM pgherald.jobs WHERE queue = $1", queue)
		return read
	}
	if few, many := cost(1000), cost(8000); many > 16*few {
		t.Errorf("read %d entries for 8,000 predecessors, and %d for 1,000", many, few)
	}
}
