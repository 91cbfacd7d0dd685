package jobqueue

import (
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestTheChannelRingsWheneverAJobBecomesReady(t *testing.T) {
	f := newFixture(t)
	f.Exec("SELECT pgherald.configure('retry_base', '50 ms')")
	f.schedule()
	bell := f.listen()
	// Each cause gets a ring of its own: earlier ones are discarded first.
	after := func(cause func() int64) int64 {
		t.Helper()
		bell.count()
		id := cause()
		bell.leadsTo(id)
		return id
	}
	for _, key := range []string{"", "a"} {
		id := after(func() int64 { return f.add(Spec{Key: key}) })
		after(func() int64 { f.Exec("SELECT pgherald.fail($1, 1, 'e')", id); return id })
		after(func() int64 { f.Exec("SELECT pgherald.release($1, 2, '20 ms')", id); return id })
		f.Exec("SELECT pgherald.give_up($1, 3, 'e')", id)
		after(func() int64 { f.Exec("SELECT pgherald.retry($1)", id); return id })
		f.Exec("SELECT pgherald.release($1, 4)", id)
		after(func() int64 { f.claim(1, "50 ms"); return id })
		f.complete(id)
		f.complete(after(func() int64 { return f.add(Spec{Key: key, RunAt: time.Now().Add(100 * time.Millisecond)}) }))
	}
	for _, end := range []string{"complete($1, 1)", "give_up($1, 1, 'e')", "_exchange('q', ARRAY[$1::bigint], '{1}', 0, '1s', false)"} {
		first, second := f.add(Spec{Key: "b"}), f.add(Spec{Key: "b"})
		f.claims(first)
		f.complete(after(func() int64 { f.Exec("SELECT pgherald."+end, first); return second }))
	}
}

func TestWithoutASchedulerEveryEnqueueRings(t *testing.T) {
	f := newFixture(t)
	bell := f.listen()
	var open []pgx.Tx
	for range 5 {
		tx := f.begin("")
		_, err := Enqueue(t.Context(), tx, Spec{Queue: "q", Kind: "k"})
		f.OK(err)
		open = append(open, tx)
	}
	for _, tx := range open {
		f.OK(tx.Commit(t.Context()))
	}
	_, err := EnqueueMany(t.Context(), f.pool, []Spec{{Queue: "q", Kind: "k", Key: "a"}})
	f.OK(err)
	if rings := bell.count(); rings != 6 {
		t.Fatalf("%d rings for 6 transactions", rings)
	}
}

// enqueueSilently returns an open transaction whose commit will not ring.
func (f *fixture) enqueueSilently() (tx pgx.Tx, id int64) {
	conn := pgtest.Connect(f, f.dsn)
	pgtest.Eventually(f, "the gate opens", func() (silent bool) {
		f.Exec(strings.Repeat("BEGIN; NOTIFY pgherald_scheduler, 'crowded'; COMMIT;", 16))
		var err error
		tx, err = conn.Begin(f.Context())
		f.OK(err)
		f.OK(tx.QueryRow(f.Context(), "SELECT NOT pgherald._ring('probe'), pgherald.enqueue('q', 'k')").Scan(&silent, &id))
		if !silent {
			f.OK(tx.Rollback(f.Context()))
		}
		return silent
	})
	return tx, id
}

const waitingAtGateSQL = `SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database
	WHERE datname = current_database() AND locktype = 'advisory' AND NOT granted`

func TestASilentEnqueueIsRungHoweverLateItCommits(t *testing.T) {
	f := newFixture(t)
	f.schedule()
	bell := f.listen()
	tx, id := f.enqueueSilently()
	f.Await("1", waitingAtGateSQL)
	bell.count()
	f.OK(tx.Commit(t.Context()))
	bell.leadsTo(id)
}

func TestANewLeaderRingsForItsPredecessorsSilentEnqueues(t *testing.T) {
	for name, commitsFirst := range map[string]bool{"committed": true, "still open": false} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			stop := f.schedule()
			bell := f.listen()
			tx, id := f.enqueueSilently()
			_ = stop()
			f.Await("true", "SELECT pgherald._ring('probe')")
			if !commitsFirst {
				f.schedule()
				f.Await("1", waitingAtGateSQL)
			}
			bell.count()
			f.OK(tx.Commit(t.Context()))
			if commitsFirst {
				f.schedule()
			}
			bell.leadsTo(id)
		})
	}
}

func TestNoWakeUpIsLostWhileACrowdOpensAndShutsTheGate(t *testing.T) {
	f := newFixture(t)
	f.schedule()
	bell := f.listen()
	conns := make([]*pgx.Conn, 32)
	for i := range conns {
		conns[i] = pgtest.Connect(t, f.dsn)
	}
	// The last job of each burst needs a ring. Bursts go on until the gate, which
	// shuts every second, has been open for more than two.
	var opened time.Time
	for deadline := time.Now().Add(pgtest.Patience); opened.IsZero() || time.Since(opened) < 2200*time.Millisecond; {
		var burst sync.WaitGroup
		for _, conn := range conns {
			burst.Go(func() {
				if _, err := Enqueue(t.Context(), conn, Spec{Queue: "q", Kind: "k"}); err != nil {
					t.Error(err)
				}
			})
		}
		for claimed := 0; claimed < len(conns); claimed += len(f.claim(100, "1 hour")) {
			bell.next()
		}
		burst.Wait()
		bell.count()
		if opened.IsZero() && f.Text("SELECT pgherald._ring('probe')") == "false" {
			opened = time.Now()
		}
		if opened.IsZero() && time.Now().After(deadline) {
			t.Fatal("the gate never opened")
		}
	}
}

func TestAJobThatAClaimSkippedIsRungAgain(t *testing.T) {
	f := newFixture(t)
	id := f.add(Spec{})
	tx := f.begin("")
	_, err := Cancel(t.Context(), tx, id)
	f.OK(err)
	s := newScheduler(f.dsn)
	s.Remind = 50 * time.Millisecond
	f.background(s.Run)
	bell := f.listen()
	for range 4 { // more than a takeover rings
		bell.next()
	}
	f.claims()
	f.OK(tx.Rollback(t.Context()))
	bell.leadsTo(id)
}
