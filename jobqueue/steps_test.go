package jobqueue

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

const awaitSQL = "SELECT pgherald.await_signal(id, attempt, $2, $3::text::interval) FROM pgherald.jobs WHERE id = $1"

func TestTheFirstValueOfAStepStaysAndAStaleAttemptSavesNone(t *testing.T) {
	f := newFixture(t)
	for _, level := range levels {
		id := f.add(Spec{})
		f.claim(1, "1 ms")
		tx := f.begin(level)
		f.execIn(tx, "SELECT pgherald.save_step($1, 1, 'a', '1'), pg_sleep(0.002)", id)
		f.claims() // the lease is over, but the step may yet commit
		f.OK(tx.Commit(t.Context()))
		f.claims(id)
		f.Expect("1", "SELECT pgherald.save_step($1, 2, 'a', '2')", id)
		f.Expect("a=1", "SELECT name || '=' || value::text FROM pgherald.steps($1)", id)
		if _, err := f.begin(level).Exec(t.Context(), "SELECT pgherald.save_step($1, 1, 'b', '1')", id); sqlState(err) != "PH001" {
			t.Fatalf("a stale attempt at %s: %v", level, err)
		}
		f.complete(id)
		f.Exec("SELECT pgherald.delete_job($1)", id)
		f.Expect("0", "SELECT count(*) FROM pgherald._steps")
	}
}

func TestASuspendedJobHoldsOnlyItsPlaceInItsKey(t *testing.T) {
	f := newFixture(t)
	f.OK(LimitQueue(t.Context(), f.pool, "q", Limits{MaxRunning: 1}))
	id, behind, other := f.add(Spec{Key: "a", UniqueKey: "u", MaxAttempts: 1}), f.add(Spec{Key: "a"}), f.add(Spec{})
	f.claims(id)
	f.Expect("(suspended,)", awaitSQL, id, "paid", "1 hour")
	f.Expect("(pending,paid,1)", "SELECT (status, awaited_signal, attempts_left) FROM pgherald.jobs WHERE id = $1", id)
	f.Expect("1", "SELECT suspended FROM pgherald.queue_stats()")
	f.Expect(fmt.Sprint(id), "SELECT pgherald.find_jobs(status => 'suspended')")
	f.claims(other)
	f.complete(other)
	twin := f.add(Spec{UniqueKey: "u", OnDuplicate: Replace, Priority: 1}) // the job is under way, and so no duplicate
	f.claims()

	bell := f.listen()
	f.Expect("(t,f)", `SELECT (pgherald.signal('paid', '7'), pgherald.signal('paid', '8'))`)
	bell.leadsTo(id)
	f.Expect("(signalled,7)", awaitSQL, id, "paid", "1 hour")
	for _, next := range []int64{behind, twin} {
		f.complete(id)
		f.claims(next)
		id = next
	}
}

func TestASignalMayComeFirstAndATimeoutStaysOne(t *testing.T) {
	f := newFixture(t)
	f.schedule()
	bell := f.listen()
	id := f.add(Spec{})
	f.claims(id)
	f.Exec("SELECT pgherald.signal('none'), pgherald.signal('null', 'null')")
	f.Expect("(signalled,)", awaitSQL, id, "none", "0")
	f.Expect("(signalled,null)", awaitSQL, id, "null", "0")
	for f.Text(awaitSQL, id, "late", "200 ms") == "(suspended,)" {
		bell.leadsTo(id)
	}
	f.Exec("SELECT pgherald.signal('late'), pgherald.configure('keep_signals', '0')")
	f.Expect("(timed_out,)", awaitSQL, id, "late", "1 hour")
	f.Await("0", "SELECT (SELECT count(*) FROM pgherald._signals) FROM pgherald._prune()")
	f.Expect("(signalled,null)", awaitSQL, id, "null", "0")
}

// Neither transaction sees or waits for the other, whichever commits first, and nothing but a ring leads to a claim.
func TestASignalAndASuspensionMayCross(t *testing.T) {
	f := newFixture(t)
	f.schedule()
	bell := f.listen()
	for _, level := range levels {
		for _, signalFirst := range []bool{true, false} {
			id := f.add(Spec{Tenant: "t"})
			f.claims(id)
			signaller, handler := f.begin(level), f.begin(level)
			f.execIn(signaller, "SELECT pgherald.signal($1::bigint::text)", id)
			f.execIn(handler, "SELECT pgherald.await_signal($1, 1, $1::bigint::text)", id)
			order := map[bool][]pgx.Tx{true: {signaller, handler}, false: {handler, signaller}}[signalFirst]
			f.OK(order[0].Commit(t.Context()))
			f.Await("0", "SELECT count(*) FROM pgherald._signal_checks")
			bell.count()
			f.OK(order[1].Commit(t.Context()))
			bell.leadsTo(id)
		}
	}

	// A cancellation does not hold up a signal, nor lose it by rolling back.
	id := f.add(Spec{})
	f.claims(id)
	f.Expect("(suspended,)", awaitSQL, id, "s", "1 hour")
	canceller := f.begin("")
	f.execIn(canceller, "SELECT pgherald.cancel($1)", id)
	f.Exec("SELECT pgherald.signal('s')")
	f.claims()
	f.OK(canceller.Rollback(t.Context()))
	bell.leadsTo(id)
}

func TestSuspendedJobsCostAClaimNothingAndOneSignalWakesThemAll(t *testing.T) {
	f := aloneFixture(t)
	f.Exec(enqueuePlain, 3900, 1)
	before := f.entriesRead(claimHundred)
	f.execIn(f.begin(pgx.RepeatableRead), "SELECT pg_current_xact_id()")
	f.Exec("SELECT pgherald.await_signal(id, attempt, 's') FROM pgherald.claim('q', 2500)")
	f.Await("false", "SELECT more FROM pgherald._pass_signals()")
	if after := f.entriesRead(claimHundred); after > before+before/4 {
		t.Errorf("read %d entries beside 2,500 suspended jobs, and %d without", after, before)
	}
	f.schedule()
	f.Exec("SELECT pgherald.signal('s')")
	f.Await("(2500,0)", "SELECT (ready, suspended) FROM pgherald.queue_stats()")
}

func TestAStepMayRunBesideAStepTxButNoStepInsideHandleTx(t *testing.T) {
	f := newFixture(t)
	w := f.worker(WorkerConfig{})
	Handle(w, "beside", func(outside context.Context, job *Job[any]) error {
		return job.StepTx(outside, "a", nil, func(context.Context, pgx.Tx) error {
			saved := make(chan error)
			go func() { saved <- job.Step(outside, "b", nil, func(context.Context) error { return nil }) }()
			return <-saved
		})
	})
	HandleTx(w, "inside", func(_ context.Context, _ pgx.Tx, job *Job[any]) error {
		return job.StepTx(t.Context(), "c", nil, func(context.Context, pgx.Tx) error { return nil })
	})
	beside, inside := f.add(Spec{Kind: "beside"}), f.add(Spec{Kind: "inside", MaxAttempts: 1})
	f.OK(w.Drain(t.Context()))
	f.Expect("completed", statusSQL, beside)
	f.Expect("b a", "SELECT string_agg(name, ' ' ORDER BY saved_at) FROM pgherald._steps")
	f.Expect("true", "SELECT errors->0->>'error' LIKE 'the step c cannot run inside%' FROM pgherald.jobs WHERE id = $1", inside)
}

func TestAWorkflowInGo(t *testing.T) {
	f := newFixture(t)
	f.Exec("CREATE TABLE shipped (charge text); SELECT pgherald.configure('retry_base', '0')")
	var log []string
	w := f.worker(WorkerConfig{Middleware: []Middleware{
		func(ctx context.Context, job *Job[json.RawMessage], next func(context.Context) error) error {
			err := next(ctx)
			log = append(log, fmt.Sprint(job.Tenant, " ", job.Meta["trace"], " ", job.AttemptsLeft, " ", err))
			return err
		}}})
	charges := 0
	Handle(w, "k", func(ctx context.Context, job *Job[any]) error {
		var charge, payment string
		err := job.Step(ctx, "charge", &charge, func(context.Context) error {
			charges++
			charge = "ch_1"
			return nil
		})
		if err != nil {
			return err
		}
		if _, err := job.AwaitSignal(ctx, "paid:"+charge, time.Hour, &payment); err != nil {
			return err
		}
		if err := job.Sleep(ctx, "cool off", 0); err != nil {
			return err
		}
		err = job.StepTx(ctx, "ship", nil, func(ctx context.Context, tx pgx.Tx) error {
			_, err := tx.Exec(ctx, "INSERT INTO shipped VALUES ($1)", charge+payment)
			return err
		})
		if job.Attempt == 2 {
			return errors.Join(err, errors.New("once more"))
		}
		return errors.Join(err, job.Sleep(ctx, "for long", time.Hour))
	})
	enqueuer := Enqueuer{Middleware: []EnqueueMiddleware{func(ctx context.Context, jobs []Spec, next EnqueueFunc) ([]int64, error) {
		jobs[0].Meta["trace"] = int64(1812345678901234567)
		return next(ctx, jobs)
	}}}
	id, err := enqueuer.Enqueue(t.Context(), f.pool, Spec{Queue: "q", Kind: "k", Tenant: "shop", MaxAttempts: 3})
	f.OK(err)
	f.OK(w.Drain(t.Context()))
	_, err = Signal(t.Context(), f.pool, "paid:ch_1", " by card")
	f.OK(err)
	f.OK(w.Drain(t.Context()))

	const labels = "shop 1812345678901234567 "
	if want := []string{labels + "2 the job is suspended", labels + "2 once more", labels + "1 the job is suspended"}; !slices.Equal(log, want) || charges != 1 {
		t.Fatalf("%d charges, and the attempts %q", charges, log)
	}
	f.Expect("ch_1 by card", "SELECT charge FROM shipped")
	f.Expect("pending true", "SELECT status || ' ' || (run_at > now() + '59 minutes') FROM pgherald.jobs WHERE id = $1", id)
	f.Expect("charge,signal:paid:ch_1,sleep:cool off,ship,sleep:for long", "SELECT string_agg(name, ',') FROM pgherald.steps($1)", id)
}
