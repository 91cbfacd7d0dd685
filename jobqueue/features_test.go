package jobqueue

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

const argsSQL = "SELECT args FROM pgherald.jobs WHERE id = $1"

func TestADuplicateIsKeptReplacedOrDebounced(t *testing.T) {
	f := newFixture(t)
	for _, key := range []string{"", "a"} {
		later := time.Now().Add(time.Hour)
		id := f.add(Spec{Key: key, UniqueKey: "u", Args: 1})
		for _, step := range []struct {
			spec Spec
			want string
		}{
			{Spec{Args: 2, RunAt: later}, "1 false"},
			{Spec{Args: 3, RunAt: later, OnDuplicate: Replace}, "3 false"},
			{Spec{Args: 4, RunAt: later, OnDuplicate: Debounce}, "4 true"},
			{Spec{Args: 5, OnDuplicate: Replace}, "5 true"},
			{Spec{Args: 6, OnDuplicate: Debounce}, "6 false"},
		} {
			step.spec.Queue, step.spec.Kind, step.spec.Key, step.spec.UniqueKey = "q", "k", key, "u"
			ids, err := EnqueueMany(t.Context(), f.pool, []Spec{step.spec})
			if err != nil || ids[0] != id {
				t.Fatalf("got %v, %v, want %d", ids, err, id)
			}
			f.Expect(step.want, "SELECT args::text || ' ' || (run_at > now()) FROM pgherald.jobs WHERE id = $1", id)
			if strings.HasSuffix(step.want, "true") {
				f.claims()
			}
		}
		if f.add(Spec{Queue: "other", UniqueKey: "u"}) == id {
			t.Fatal("a duplicate across queues")
		}
		f.Expect(key+"/u", "SELECT concat(key, '/', unique_key) FROM pgherald.jobs WHERE id = $1", id)
		f.Expect(key+"/6", "SELECT concat(key, '/', args) FROM pgherald.claim('q', 10)")
		f.complete(id)
	}
	first := f.add(Spec{UniqueKey: "both"})
	f.add(Spec{UniqueKey: "both", DedupeKey: "d"})
	f.Expect("true", "SELECT pgherald.enqueue('q', 'k', dedupe_key => 'd') = $1", first)
}

func TestARunningJobIsNoDuplicateAndItsRetryLosesNeither(t *testing.T) {
	f := newFixture(t)
	for _, keys := range keyPairs {
		first := f.add(Spec{UniqueKey: "u", Key: keys[0], Args: 1})
		f.claims(first)
		second := f.add(Spec{UniqueKey: "u", Key: keys[1], Args: 2})
		f.claims()
		f.Exec("SELECT pgherald.release($1, 1)", first)
		if f.add(Spec{UniqueKey: "u", Key: keys[1], Args: 3, OnDuplicate: Replace}) != second {
			t.Fatal("the second job is not the duplicate")
		}
		f.Expect("1", argsSQL, first)
		f.claims(first)
		f.Exec("SELECT pgherald.give_up($1, 2, 'e')", first)
		f.claims(second)
		f.Expect("3", argsSQL, second)
		f.complete(second)

		f.Expect("true", "SELECT pgherald.retry($1)", first)
		if f.add(Spec{UniqueKey: "u"}) != first {
			t.Fatal("a retried job is not the duplicate")
		}
		f.claims(first)
		f.complete(first)
	}
	f.Exec("SELECT pgherald.configure('keep_completed', '0'); SELECT pgherald._prune()")
	f.Expect("0", "SELECT (SELECT count(*) FROM pgherald._uniques) + (SELECT count(*) FROM pgherald._options)")
}

func TestAClaimLooksPastAnyNumberOfJobsThatStillWait(t *testing.T) {
	f := newFixture(t)
	done, paused := f.add(Spec{}), f.add(Spec{Queue: "other"})
	f.claims(done)
	f.complete(done)
	f.Exec("SELECT pgherald.enqueue('q', 'k', after => ARRAY[$1::bigint]) FROM generate_series(1, 4100)", paused)
	f.claims(f.add(Spec{After: AllOf(done)}))
}

func TestADuplicateWaitsForTheTransactionThatFoundIt(t *testing.T) {
	f := newFixture(t)
	bell := f.listen()
	for _, level := range levels {
		for _, key := range []string{"", "a"} {
			id, other := f.add(Spec{UniqueKey: "u", Key: key}), f.add(Spec{})
			tx := f.begin(level)
			f.execIn(tx, "SELECT pgherald.enqueue('q', 'k', unique_key => 'u')")
			f.claims(other)
			bell.count()
			f.OK(tx.Commit(t.Context()))
			bell.leadsTo(id)
			f.complete(id)
		}
	}
}

func TestAJobWaitsForAllItsPredecessors(t *testing.T) {
	f := newFixture(t)
	bell := f.listen()
	for _, key := range []string{"", "a"} {
		first, second := f.add(Spec{Queue: "other"}), f.add(Spec{Queue: "other"})
		last := f.add(Spec{Key: key, After: AllOf(first, second, first)})
		behind := f.add(Spec{Key: "a", After: AllOf(last)})
		f.Exec("SELECT pgherald.claim('other', 2)")
		f.complete(first)
		f.Exec("SELECT pgherald.give_up($1, 1, 'e')", second)
		f.Expect("true", "SELECT pgherald.retry($1)", last)
		f.claims()
		f.Expect("pending true", "SELECT status || ' ' || isfinite(run_at) FROM pgherald.jobs WHERE id = $1", last)
		f.Exec("SELECT pgherald.retry($1), pgherald.claim('other', 1)", second)
		bell.count()
		f.Exec("SELECT pgherald._exchange('other', ARRAY[$1::bigint], '{2}', 0, '1s', false)", second)
		bell.leadsTo(last)
		bell.count()
		f.complete(last)
		bell.leadsTo(behind)
		f.complete(behind)
	}

	// In one key, the retry of a failed predecessor goes back in front.
	first := f.add(Spec{Key: "b"})
	second, third := f.add(Spec{Key: "b", After: AllOf(first)}), f.add(Spec{Key: "b"})
	delayed := f.add(Spec{After: AllOf(first), RunAt: time.Now().Add(time.Hour)})
	f.Exec("SELECT pgherald.give_up(id, attempt, 'e') FROM pgherald.claim('q', 10)")
	f.claims()
	f.Exec("SELECT pgherald.retry($1)", first)
	for _, id := range []int64{first, second, third} {
		f.claims(id)
		f.complete(id)
	}
	f.Exec("SELECT pgherald.retry($1)", delayed)
	f.claims(delayed)

	f.Exec("SELECT pgherald.configure('keep_completed', '0'); SELECT pgherald._prune()")
	f.claims(f.add(Spec{After: AllOf(first)}))
	f.Expect("0", "SELECT (SELECT count(*) FROM pgherald._waits) + (SELECT count(*) FROM pgherald._rechecks)")
}

func TestALostPredecessorCancelsWhatWaitsForIt(t *testing.T) {
	f := newFixture(t)
	for _, lose := range []string{
		"SELECT pgherald.cancel($1)", "SELECT pgherald.delete_job($1)",
		"SELECT pgherald.give_up(id, attempt, 'e'), pgherald.delete_job($1) FROM pgherald.claim('q', 1)",
	} {
		first := f.add(Spec{})
		second := f.add(Spec{Queue: "other", Key: "a", After: AllOf(first)})
		third := f.add(Spec{After: AllOf(second)})
		f.Exec(lose, first)
		for _, id := range []int64{second, third, f.add(Spec{After: AllOf(first)})} {
			f.Expect("cancelled", statusSQL, id)
			f.Expect("false", "SELECT pgherald.retry($1)", id)
		}
		f.claims()
	}

	first := f.add(Spec{})
	second := f.add(Spec{After: AllOf(first)})
	f.Exec("SELECT pgherald.cancel($1), pgherald.retry($1), pgherald.retry($2)", first, second)
	f.claims(first)
	f.Exec("SELECT pgherald.give_up($1, 1, 'e'), pgherald.configure('keep_failed', '0')", first)
	f.Exec("SELECT pgherald._prune()")
	f.claims()
	f.Expect("cancelled", statusSQL, second)
}

// Neither transaction sees the other, whichever commits first, and nothing but a ring leads to a claim.
func TestAnEnqueueAndItsPredecessorsEndMayCross(t *testing.T) {
	f := newFixture(t)
	f.schedule()
	bell := f.listen()
	for _, level := range levels {
		for _, end := range []string{"complete($1, 1)", "cancel($1)"} {
			for _, enderFirst := range []bool{true, false} {
				first := f.add(Spec{Queue: "other"})
				f.Exec("SELECT pgherald.claim('other', 1, '1 hour')")
				ender, enqueuer := f.begin(level), f.begin(level)
				f.execIn(ender, "SELECT pgherald."+end, first)
				second, err := Enqueue(t.Context(), enqueuer, Spec{Queue: "q", Kind: "k", After: AllOf(first)})
				f.OK(err)
				order := map[bool][]pgx.Tx{true: {ender, enqueuer}, false: {enqueuer, ender}}[enderFirst]
				f.OK(order[0].Commit(t.Context()))
				f.claims()
				bell.count()
				f.OK(order[1].Commit(t.Context()))
				if end == "cancel($1)" {
					f.Await("cancelled", statusSQL, second)
				} else {
					bell.leadsTo(second)
				}
			}
		}
	}

	// The handler's snapshot is older than the wait.
	first := f.add(Spec{})
	f.claims(first)
	handler := f.begin(pgx.RepeatableRead)
	f.execIn(handler, "SELECT 1")
	second := f.add(Spec{After: AllOf(first)})
	f.claims()
	bell.count()
	f.execIn(handler, "SELECT pgherald.complete($1, 1)", first)
	f.OK(handler.Commit(t.Context()))
	bell.leadsTo(second)
}

func TestMaxRunningHoldsAndEveryEndRings(t *testing.T) {
	f := newFixture(t)
	f.Exec("SELECT pgherald.enqueue('q', 'k', key => CASE WHEN i % 2 = 0 THEN i::text END) FROM generate_series(1, 20) i")
	f.claim(1, "1 hour")
	f.OK(LimitQueue(t.Context(), f.pool, "q", Limits{MaxRunning: 2}))
	f.claims(2)
	bell := f.listen()
	for _, end := range []string{"complete(id, 1)", "give_up(id, 1, 'e')", "release(id, 1, '1h')", "_exchange('q', ARRAY[id], '{1}', 0, '1s', false)",
		"_exchange('q', ARRAY[id], '{1}', 0, '1s', false)", "cancel(id), pgherald._end_attempt(id, 1, 'fail', '', NULL)"} {
		f.claims()
		f.Exec("SELECT pgherald._ring_ready()")
		if bell.count() > 0 {
			t.Fatal("it rang at the limit")
		}
		f.Exec("SELECT pgherald." + end + " FROM (SELECT min(id) FROM pgherald.jobs WHERE status = 'in_progress') running(id)")
		if rings, ids := bell.count(), f.claim(10, "1 hour"); rings == 0 || len(ids) != 1 {
			t.Fatalf("after %s: %d rings, claimed %v", end, rings, ids)
		}
	}
	f.Exec("SELECT pgherald.cancel(id) FROM pgherald.jobs WHERE status = 'in_progress'")
	f.claims() // their handlers have not stopped yet
	f.OK(LimitQueue(t.Context(), f.pool, "q", Limits{}))
	if rings, ids := bell.count(), f.claim(10, "1 hour"); rings == 0 || len(ids) != 10 {
		t.Fatalf("without limits: %d rings, claimed %v", rings, ids)
	}
}

func TestARateHoldsInEveryWindowAndNobodyPolls(t *testing.T) {
	f := newFixture(t)
	f.OK(LimitQueue(t.Context(), f.pool, "q", Limits{Rate: 7, Per: 100 * time.Millisecond, MaxRunning: 5}))
	f.Exec("SELECT pgherald.enqueue('q', 'k', key => nullif(i % 4, 0)::text) FROM generate_series(1, 60) i")
	for range 2 {
		w := f.worker(WorkerConfig{Queues: map[string]int{"q": 3}})
		Handle(w, "k", func(context.Context, *Job[any]) error { return nil })
		f.background(w.Run)
	}
	f.Await("0", unfinishedSQL)
	f.Expect("0", `SELECT count(*) FROM (SELECT started_at - lag(started_at, 7) OVER (ORDER BY started_at) FROM pgherald.jobs) apart(gap) WHERE gap < '100 ms'`)

	f.OK(LimitQueue(t.Context(), f.pool, "slow", Limits{Rate: 3, Per: time.Hour}))
	f.Exec("SELECT pgherald.enqueue('slow', 'k') FROM generate_series(1, 5)")
	for _, want := range []string{"2", "1", "0"} {
		f.Expect(want, "SELECT count(*) FROM pgherald.claim('slow', 2)")
		f.Exec("SELECT pgherald._prune()")
	}
}

func TestResultsProgressAndWhoRanAJob(t *testing.T) {
	f := newFixture(t)
	w := f.worker(WorkerConfig{Name: "w1"})
	Handle(w, "k", func(ctx context.Context, job *Job[int]) error {
		job.Result = map[string]int{"double": 2 * job.Args}
		err := job.Progress(ctx, "half")
		f.Expect(`in_progress w1 "half"`, "SELECT concat_ws(' ', status, worker, progress, result) FROM pgherald.jobs WHERE id = $1", job.ID)
		return err
	})
	HandleTx(w, "tx", func(ctx context.Context, _ pgx.Tx, job *Job[int]) error {
		job.Result = map[string]int{"double": 2 * job.Args}
		return job.Progress(ctx, "half")
	})
	ids := []int64{f.add(Spec{Args: 2}), f.add(Spec{Args: 2, Key: "a"}), f.add(Spec{Args: 2, Key: "a"}), f.add(Spec{Kind: "tx", Args: 2})}
	f.OK(w.Drain(t.Context()))
	for _, id := range ids {
		job, err := Get(t.Context(), f.pool, id)
		f.OK(err)
		if string(job.Result) != `{"double": 4}` || string(job.Progress) != `"half"` || *job.Worker != "w1" ||
			job.StartedAt.Before(job.CreatedAt) || job.StartedAt.After(*job.FinishedAt) {
			t.Errorf("got %+v", job)
		}
	}
	f.Refuses("PH001", "does not hold", "SELECT pgherald.progress($1, 1, '1')", ids[0])
}

func TestDeleteRemovesAnyJobThatIsNotRunning(t *testing.T) {
	f := newFixture(t)
	running, next, last := f.add(Spec{Key: "a"}), f.add(Spec{Key: "a", UniqueKey: "u"}), f.add(Spec{Key: "a"})
	f.claims(running)
	deletes := func(id int64, want bool) {
		t.Helper()
		if deleted, err := Delete(t.Context(), f.pool, id); err != nil || deleted != want {
			t.Fatalf("job %d: %t, %v", id, deleted, err)
		}
	}
	deletes(running, false)
	deletes(next, true)
	deletes(f.add(Spec{}), true)
	f.Exec("SELECT pgherald.progress($1, 1, '1'), pgherald.give_up($1, 1, 'e')", running)
	deletes(running, true)
	f.claims(last)
	f.complete(last)
	waiting := f.add(Spec{After: AllOf(last)})
	deletes(last, true)
	f.claims(waiting)
	f.Exec("SELECT pgherald.cancel($1)", waiting)
	deletes(waiting, true)
	for _, table := range []string{"jobs", "heads", "backlog", "outcomes", "errors", "progress", "options", "uniques", "waits"} {
		f.Expect("0", "SELECT count(*) FROM pgherald._"+table)
	}
	if _, err := Delete(t.Context(), f.pool, last); !errors.Is(err, ErrNotFound) {
		t.Error(err)
	}
	if _, err := Get(t.Context(), f.pool, last); !errors.Is(err, ErrNotFound) {
		t.Error(err)
	}
}

func TestListNeedsOnlyTheView(t *testing.T) {
	f := newFixture(t)
	name, reader := f.role("_reader")
	f.Exec("GRANT USAGE ON SCHEMA pgherald TO " + name + "; GRANT SELECT ON pgherald.jobs TO " + name)
	f.Exec("SELECT pgherald.enqueue('q', 'k', key => (i % 2)::text) FROM generate_series(1, 9) i")
	for _, db := range []DB{f.pool, reader.pool} {
		jobs, err := List(t.Context(), db, Filter{Queue: "q", Status: "pending", Kind: "k", Key: "1", Before: 9, Limit: 2})
		if err != nil || len(jobs) != 2 || jobs[0].ID != 7 || jobs[1].ID != 5 {
			t.Fatal(jobs, err)
		}
	}
}

func TestAJobOfAnyDateCanBeListedAsJSON(t *testing.T) {
	f := newFixture(t)
	f.Exec("SELECT pgherald.enqueue('q', 'k', key => 'a', run_at => at) FROM unnest('{294276-12-01, 4713-01-01 BC}'::timestamptz[]) at")
	jobs, err := List(t.Context(), f.pool, Filter{})
	f.OK(err)
	if _, err := json.Marshal(jobs); err != nil || len(jobs) != 2 || jobs[0].RunAt.Year() != 1 || jobs[1].RunAt.Year() != 9999 {
		t.Errorf("got %+v and %v", jobs, err)
	}
}

func TestBadUsesOfTheFeaturesNameTheirCause(t *testing.T) {
	f := newFixture(t)
	f.add(Spec{})
	for call, message := range map[string]string{
		"enqueue('q', 'k', unique_key => '')":                           "unique_key must be 1 to 1024 bytes",
		"enqueue('q', 'k', unique_key => 'u', on_duplicate => 'drop')":  "on_duplicate must be keep, replace or debounce",
		"enqueue('q', 'k', on_duplicate => 'replace')":                  "unique_key must be given",
		"enqueue('q', 'k', after => '{1,999}')":                         "each of after must be the id of a job, got 999",
		"enqueue('q', 'k', after => '{NULL}')":                          "each of after must be the id of a job, got NULL",
		`enqueue_many('[{"queue": "q", "kind": "k", "after": 1}]')`:     "after must be an array of ids",
		`enqueue_many('[{"queue": "q", "kind": "k", "after": ["x"]}]')`: "after must be an array of ids",
		"enqueue('q', 'k', tenant => '')":                               "tenant must be 1 to 255 bytes",
		"enqueue('q', 'k', meta => '1')":                                "meta must be a JSON object",
		"enqueue('q', 'k', if_failed => 'skip')":                        "if_failed must be wait, cancel or run",
		`enqueue_many(('[' || repeat('{},', 100000) || '{}]')::jsonb)`:  "jobs must be at most 100000",
		"limit_tenants('q', 0)":                                         "max_running must be at least 1",
		"limit_tenants('q', 1, tenant => '')":                           "tenant must be 1 to 255 bytes",
		"save_step(1, 1, 'signal:a', '1')":                              "name must be one that starts with neither",
		"save_step(1, 1, 'a', to_jsonb(repeat('x', 1 << 20)))":          "value must be at most",
		"signal('')":                                            "name must be 1 to 1024 bytes",
		"await_signal(1, 1, 'a', '-1s')":                        "timeout must be between",
		"limit_queue('q', 0)":                                   "max_running must be at least 1",
		"limit_queue('q', rate => -1)":                          "rate must be at least 1",
		"limit_queue('q', rate => 1, per => '0')":               "per must be between",
		"limit_queue('q', rate => 1, per => '100000000 years')": "per must be between",
		"find_jobs(n => -1)":                                    "n must be 0 or more",
		"claim('q', 1, worker => '')":                           "worker must be 1 to 255 bytes",
		"complete(1, 1, to_jsonb(repeat('x', 1 << 20)))":        "result must be at most",
		"progress(1, 1, to_jsonb(repeat('x', 1 << 20)))":        "progress must be at most",
	} {
		f.Refuses("22023", message, "SELECT pgherald."+call)
	}
}
