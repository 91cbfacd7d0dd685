package jobqueue

import (
	"slices"
	"testing"
	"time"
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
