package jobqueue

import (
	"runtime"
	"testing"

	"github.com/jackc/pgx/v5"
)

func (f *fixture) execIn(tx pgx.Tx, sql string, args ...any) {
	f.Helper()
	if _, err := tx.Exec(f.Context(), sql, args...); err != nil {
		f.Fatalf("%s: %v", sql, err)
	}
}

func TestUnrelatedSerializableHandlersDoNotAbortEachOther(t *testing.T) {
	f := newFixture(t)
	f.Exec("SELECT pgherald.configure('retry_base', '1 hour')")
	for _, end := range []string{"complete($1, 1)", "fail($1, 1, 'e')", "give_up($1, 1, 'e')", "release($1, 1, '1 hour')"} {
		for _, key := range []string{"", end} {
			ids := []int64{f.add(Spec{Key: key}), f.add(Spec{})}
			f.claims(ids...)
			handlers := []pgx.Tx{f.begin(pgx.Serializable), f.begin(pgx.Serializable)}
			for i, tx := range handlers {
				f.execIn(tx, "SELECT pgherald."+end, ids[i])
			}
			for i, tx := range handlers {
				f.execIn(tx, "SELECT pgherald.enqueue('next', 'k'), pgherald.enqueue('next', 'k', key => 'a'), pgherald.once('c', $1::bigint::text)", ids[i])
			}
			// Without predicate locks, no other interleaving can conflict either.
			f.Expect("NULL", `SELECT string_agg(relation::regclass::text, ' ') FROM pg_locks l JOIN pg_database d ON d.oid = l.database
				WHERE mode = 'SIReadLock' AND datname = current_database() AND relation::regclass::text NOT LIKE 'pgherald._settings%'`)
			for _, tx := range handlers {
				f.OK(tx.Commit(t.Context()))
				f.OK(tx.Conn().Close(t.Context()))
			}
			f.Expect("0", "SELECT count(*) FROM pgherald.jobs WHERE status = 'in_progress'")
		}
	}
}

func TestASerializableHandlerIsFenced(t *testing.T) {
	f := newFixture(t)
	strict := fixtureAt(t, f.dsn+"&default_transaction_isolation=serializable")
	id := f.add(Spec{})
	strict.Refuses("PH001", "does not hold", "SELECT pgherald.complete($1, 0)", id)
	f.claims(id)
	stale := f.begin(pgx.Serializable)
	f.execIn(stale, "SELECT 1")
	f.Exec("SELECT pgherald._fire_timers('q', now() + '2 hours')")
	f.claims(id)
	if _, err := stale.Exec(t.Context(), "SELECT pgherald.complete($1, 1)", id); sqlState(err) != "40001" {
		t.Fatalf("a takeover after the snapshot: %v", err)
	}
	strict.Refuses("PH001", "does not hold", "SELECT pgherald.complete($1, 1)", id)
	strict.Exec("SELECT pgherald.complete($1, 2)", id)
	strict.Refuses("PH001", "does not hold", "SELECT pgherald.complete($1, 2)", id)
	strict.Refuses("PH001", "does not hold", "SELECT pgherald.complete(NULL, NULL)")
	strict.Expect("1", "SELECT count(*) FROM pgherald._end_attempts('{999}', '{1}', '{fail}', '{e}', '{0}')")
	f.Expect("0", "SELECT count(*) FROM pgherald._heads")
}

func TestAnUrgentSuccessorGoesBeforeOtherKeys(t *testing.T) {
	for level, end := range map[pgx.TxIsoLevel]string{
		pgx.ReadCommitted: "complete($1, 1)", pgx.RepeatableRead: "give_up($1, 1, 'e')", pgx.Serializable: "complete($1, 1)",
	} {
		t.Run(string(level), func(t *testing.T) {
			f := newFixture(t)
			first := f.add(Spec{Key: "a", Priority: 10})
			f.claims(first)
			tx := f.begin(level)
			f.execIn(tx, "SELECT 1") // a snapshot without the successor
			urgent := f.add(Spec{Key: "a", Priority: -10})
			cancelled := f.add(Spec{Key: "b", Priority: 10})
			urgentToo := f.add(Spec{Key: "b", Priority: -10})
			f.Exec("SELECT pgherald.release(id, attempt, '1 hour') FROM pgherald.claim('q', 1)")
			f.Exec("SELECT pgherald.enqueue('q', 'k', key => i::text) FROM generate_series(1, 1000) i")
			f.execIn(tx, "SELECT pgherald."+end, first)
			f.OK(tx.Commit(t.Context()))
			f.Exec("SELECT pgherald.cancel($1)", cancelled)
			if got := f.claim(2, "1 hour"); len(got) != 2 || got[0] != urgent || got[1] != urgentToo {
				t.Fatalf("claimed %v, want %d and %d", got, urgent, urgentToo)
			}
		})
	}
}

func TestBusyKeysDoNotCrowdOutANewOne(t *testing.T) {
	f := newFixture(t)
	f.Exec("SELECT pgherald.enqueue('q', 'k', key => (i % 40)::text) FROM generate_series(1, 120) i")
	f.Exec("SELECT pgherald._tick()") // consumes the repeated hints
	running := f.claim(40, "1 hour")
	newcomer := f.add(Spec{Key: "new"})
	f.Exec("SELECT pgherald.complete(id, 1) FROM unnest($1::bigint[]) id", running)
	f.Expect("true", "SELECT id = $1 FROM pgherald.claim('q', 1)", newcomer)
}

func TestAClaimLimitsHowLongItsRowsMayGoUnread(t *testing.T) {
	f := newFixture(t)
	limits := map[string]string{"0": "10000", "60000": "60000"}
	if runtime.GOOS != "linux" {
		limits = map[string]string{"0": "0"}
	}
	for own, during := range limits {
		tx := f.begin(pgx.ReadCommitted)
		shows := func(want string) {
			t.Helper()
			var got string
			f.OK(tx.Conn().QueryRow(t.Context(), "SHOW tcp_user_timeout").Scan(&got))
			if got != want {
				t.Errorf("tcp_user_timeout is %s, want %s", got, want)
			}
		}
		f.execIn(tx, "SET tcp_user_timeout = "+own)
		f.execIn(tx, "SELECT pgherald.claim('q', 1)")
		shows(during)
		f.OK(tx.Commit(t.Context()))
		shows(own)
	}
}
