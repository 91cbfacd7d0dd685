package jobqueue

import (
	"database/sql"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	_ "github.com/jackc/pgx/v5/stdlib"
)

func TestEveryWayToEnqueueStoresTheSameJob(t *testing.T) {
	f := newFixture(t)
	ctx := t.Context()
	db, err := sql.Open("pgx", f.dsn+"&default_query_exec_mode=simple_protocol")
	f.OK(err)
	defer func() { f.OK(db.Close()) }()
	full := Spec{Queue: "q", Kind: "it's", Args: map[string]any{"a": "<é\\"}, Key: `"k"`, Priority: -3,
		RunAt: time.Date(2100, 1, 2, 3, 4, 5, 0, time.FixedZone("", 3600)), MaxAttempts: 2}
	for _, job := range []Spec{full, {Queue: "q", Kind: "k"}, {Queue: "q", Kind: "false", Args: false}} {
		_, err = Enqueue(ctx, f.pool, job)
		f.OK(err)
		_, err = EnqueueSQL(ctx, db, job)
		f.OK(err)
		_, err = EnqueueMany(ctx, f.pool, []Spec{job})
		f.OK(err)
		_, err = EnqueueManySQL(ctx, db, []Spec{job})
		f.OK(err)
	}
	f.Expect(`4 false false 0 10 pending|4 it's {"a": "<é\\"} "k" -3 2 pending 4102538645|4 k {} 0 10 pending`, `
		SELECT string_agg(n || ' ' || job, '|' ORDER BY job) FROM (
			SELECT count(*) n, concat_ws(' ', kind, args, key, priority, max_attempts, status,
				CASE WHEN run_at > now() THEN extract(epoch FROM run_at)::bigint END) job
			FROM pgherald.jobs GROUP BY 2) alike`)
}

func TestAJobExistsExactlyIfItsTransactionCommits(t *testing.T) {
	f := newFixture(t)
	ctx := t.Context()
	kept, dropped := f.begin(pgx.Serializable), f.begin(pgx.RepeatableRead)
	_, err := Enqueue(ctx, dropped, Spec{Queue: "q", Kind: "k", Key: "a"})
	f.OK(err)
	early, err := Enqueue(ctx, kept, Spec{Queue: "q", Kind: "k", Key: "a"})
	f.OK(err)

	// Open transactions hold up neither other enqueuers of the key nor its worker.
	late := f.add(Spec{Key: "a"})
	f.claims(late)
	f.OK(dropped.Rollback(ctx))
	f.OK(kept.Commit(ctx))
	f.claims()
	f.complete(late)
	f.claims(early)
	f.Expect("2", "SELECT count(*) FROM pgherald.jobs")
}

func TestDatabaseSQLEnqueuesAndSignalsInItsTransaction(t *testing.T) {
	f := newFixture(t)
	ctx := t.Context()
	db, err := sql.Open("pgx", f.dsn)
	f.OK(err)
	defer func() { f.OK(db.Close()) }()
	var ids []int64
	for _, end := range []func(*sql.Tx) error{(*sql.Tx).Rollback, (*sql.Tx).Commit} {
		tx, err := db.BeginTx(ctx, nil)
		f.OK(err)
		id, err := EnqueueSQL(ctx, tx, Spec{Queue: "q", Kind: "a"})
		f.OK(err)
		ids, err = EnqueueManySQL(ctx, tx, []Spec{{Queue: "q", Kind: "b"}, {Queue: "q", Kind: "c", After: AllOf(id)}})
		f.OK(err)
		ids = append(ids, id)
		for i, payload := range []any{map[string]string{"by": "Zoë's"}, "too late"} {
			if first, err := SignalSQL(ctx, tx, "paid", payload); err != nil || first != (i == 0) {
				t.Fatalf("signal %d: got %v, %v", i, first, err)
			}
		}
		_, err = SignalSQL(ctx, tx, "bare", nil)
		f.OK(err)
		f.Expect("0", "SELECT (SELECT count(*) FROM pgherald.jobs) + (SELECT count(*) FROM pgherald._signals)")
		f.OK(end(tx))
	}
	f.Expect("b c a", "SELECT string_agg(kind, ' ' ORDER BY array_position($1, id)) FROM pgherald.jobs", ids)
	f.claims(ids[2], ids[0])
	f.Expect(`{"by": "Zoë's"}`, "SELECT payload::text FROM pgherald.await_signal($1, 1, 'paid')", ids[0])
	f.Expect("(signalled,)", awaitSQL, ids[0], "bare", "0")

	_, badJob := EnqueueSQL(ctx, db, Spec{Queue: "q"})
	_, badJobs := EnqueueManySQL(ctx, db, []Spec{{Queue: "q", Kind: "k"}, {Kind: "k"}})
	_, badName := SignalSQL(ctx, db, "", nil)
	_, badPayload := SignalSQL(ctx, db, "s", make(chan int))
	for cause, err := range map[string]error{"kind must": badJob, "queue must": badJobs, "name must": badName, "encode payload": badPayload} {
		if err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want %q", err, cause)
		}
	}
	f.Expect("3", "SELECT count(*) FROM pgherald.jobs")
}

func TestDedupe(t *testing.T) {
	f := newFixture(t)
	ctx := t.Context()
	first := f.add(Spec{DedupeKey: "d"})
	f.claims(first)
	f.complete(first)
	job := func(queue, key string) Spec { return Spec{Queue: queue, Kind: "k", DedupeKey: key} }
	ids, err := EnqueueMany(ctx, f.pool, []Spec{job("q", "d"), job("q", "e"), job("q", ""), job("q", "e"), job("other", "d")})
	f.OK(err)
	if ids[0] != first || ids[1] != ids[3] || !slices.IsSorted([]int64{first, ids[1], ids[2], ids[4]}) {
		t.Fatalf("ids %v after %d", ids, first)
	}
	f.Expect("4", "SELECT count(*) FROM pgherald.jobs")

	for _, commit := range []bool{true, false} {
		key := f.Text("SELECT gen_random_uuid()")
		tx := f.begin(pgx.ReadCommitted)
		holder, err := Enqueue(ctx, tx, job("q", key))
		f.OK(err)
		repeat := make(chan int64, 1)
		go func() {
			id, _ := Enqueue(ctx, f.pool, job("q", key))
			repeat <- id
		}()
		f.Await("1", "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'")
		if commit {
			f.OK(tx.Commit(ctx))
		} else {
			f.OK(tx.Rollback(ctx))
		}
		if id := <-repeat; id == 0 || (id == holder) != commit {
			t.Fatalf("commit %v: the repeat got %d, the first %d", commit, id, holder)
		}
	}

	f.Exec("SELECT pgherald.configure('dedupe_window', '0', 'brief')")
	if a, b := f.add(job("brief", "d")), f.add(job("brief", "d")); a == b {
		t.Fatal("a repeat after the window was dropped")
	}
}

func TestOnceFollowsItsTransaction(t *testing.T) {
	f := newFixture(t)
	ctx := t.Context()
	once := func(db DB, consumer string, want bool) {
		t.Helper()
		if first, err := Once(ctx, db, consumer, "m"); err != nil || first != want {
			t.Fatalf("got %v, %v; want %v", first, err, want)
		}
	}
	tx := f.begin(pgx.ReadCommitted)
	once(tx, "a", true)
	once(tx, "a", false)
	f.OK(tx.Rollback(ctx))
	once(f.pool, "a", true)
	once(f.pool, "a", false)
	once(f.pool, "b", true)
}

func TestBadInputNamesTheArgumentAndItsLimit(t *testing.T) {
	f := newFixture(t)
	const queueRule = "queue must be 1 to 49 characters of a-z, 0-9 and _"
	for call, message := range map[string]string{
		`enqueue('Mail', 'k')`:                                     queueRule + ", got 'Mail'",
		`enqueue('a b', 'k')`:                                      queueRule,
		`enqueue('é', 'k')`:                                        queueRule,
		`enqueue('', 'k')`:                                         queueRule,
		`enqueue(NULL, 'k')`:                                       queueRule + ", got NULL",
		`enqueue(repeat('a', 50), 'k')`:                            queueRule,
		`enqueue('q', '')`:                                         "kind must be 1 to 255 bytes long, got 0 bytes",
		`enqueue('q', NULL)`:                                       "kind must be 1 to 255 bytes long, got NULL",
		`enqueue('q', 'k', to_jsonb(repeat('a', 1048575)))`:        "args must be at most 1048576 bytes of JSON, got 1048577 bytes",
		`enqueue('q', 'k', key => repeat('é', 513))`:               "key must be 1 to 1024 bytes long, got 1026 bytes",
		`enqueue('q', 'k', dedupe_key => '')`:                      "dedupe_key must be 1 to 1024",
		`enqueue('q', 'k', max_attempts => 0)`:                     "max_attempts must be between 1 and 10000, got 0",
		`enqueue('q', 'k', run_at => 'infinity')`:                  "run_at must be a finite time",
		`enqueue_many('{}')`:                                       "jobs must be a JSON array, got object",
		`enqueue_many('[null]')`:                                   "each of jobs must be a JSON object, got null",
		`enqueue_many('[{"queue":"q","kind":"k","kye":"a"}]')`:     "got 'kye'",
		`enqueue_many('[{"queue":"q","kind":"k"},{"kind":"k"}]')`:  queueRule,
		`enqueue_many('[{"priority":"x"}]')`:                       "priority must be a 32-bit integer, got 'x'",
		`enqueue_many('[{"priority":1},{"priority":2147483648}]')`: "priority must be a 32-bit integer, got '2147483648'",
		`enqueue_many('[{"max_attempts":1.5,"dedupe_key":"d"}]')`:  "max_attempts must be an integer between 1 and 10000, got '1.5'",
		`enqueue_many('[{"priority":1,"run_at":"soon"}]')`:         "run_at must be a finite time, got 'soon'",
		`enqueue_many('[{"run_at":"2030-02-30"}]')`:                "run_at must be a finite time, got '2030-02-30'",
		`schedule('s', '@every often', 'q', 'k')`:                  "the period in cron must be an interval, got 'often'",
		`claim('Q', 1)`:                                            queueRule,
		`claim('q', -1)`:                                           "n must be between 0 and 100000, got -1",
		`claim('q', NULL)`:                                         "n must be between 0 and 100000, got NULL",
		`claim('q', 1, '-1s')`:                                     "lease must be between 1 millisecond and 7 days",
		`extend(1, 1, NULL)`:                                       "lease must be between 1 millisecond and 7 days, got NULL",
		`release(1, 1, '-1s')`:                                     "delay must be between 0",
		`pause('Q')`:                                               queueRule,
		`once('c', NULL)`:                                          "message_id must be 1 to 1024",
		`configure('keep', '1s')`:                                  "setting must be one of dedupe_window,",
		`configure('retry_max', '-1')`:                             "value must be between 0",
	} {
		f.Refuses("22023", message, "SELECT pgherald."+call)
	}
	f.Expect("0", "SELECT count(*) FROM pgherald.jobs")

	// The limits themselves are allowed, with keys that do not compress.
	f.Exec(`SELECT pgherald.enqueue(repeat('a', 49), repeat('k', 255), to_jsonb(repeat('a', 1048574)), k, dedupe_key => k)
		FROM (SELECT string_agg(md5(i::text), '') k FROM generate_series(1, 32) i) long`)
	f.Expect("1", "SELECT count(*) FROM pgherald.claim(repeat('a', 49), 1)")

	if _, err := EnqueueMany(t.Context(), f.pool, []Spec{{Queue: "q", Kind: "k", Key: "\xff"}}); err == nil || !strings.Contains(err.Error(), "UTF-8") {
		t.Errorf("a key that is not UTF-8: %v", err)
	}
	if _, err := Enqueue(t.Context(), emptyFixture(t).pool, Spec{Queue: "q", Kind: "k"}); !errors.Is(err, ErrNoSchema) {
		t.Errorf("without the schema: %v", err)
	}
}
