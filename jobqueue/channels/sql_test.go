package channels_test

import (
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/jobqueue/channels"
)

func TestMessagesFollowTheirTransactionAndKeepTheirOrder(t *testing.T) {
	f := newFixture(t)
	l := f.listen(f.dsn, "a", `B "'é`)
	f.Exec(`CREATE TABLE t (v text);
		CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pgherald.notify('a', NEW.v); RETURN NULL; END $$;
		CREATE TRIGGER tell AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION tell()`)
	f.Exec("BEGIN; SELECT pgherald.publish('a', 'rolled back'), pgherald.notify('a', 'rolled back'); ROLLBACK")
	f.Exec(`BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT pgherald.publish('B "''é', 'one');
		SAVEPOINT s; SELECT pgherald.publish('B "''é', 'undone'); ROLLBACK TO s;
		INSERT INTO t VALUES ('on'), ('off'), ('on');
		SELECT pgherald.publish('B "''é', 'one'); COMMIT`)
	f.Exec("SELECT pgherald.notify('a'), pgherald.notify('a', NULL), pgherald.publish('B \"''é', '')")
	f.Expect("(8,t,0)", "SELECT (staged, oldest_staged > '0', delivered) FROM pgherald.channel_stats()")
	f.sequence()
	l.hears(`B "'é:1 one`, "a:off", "a:on", `B "'é:2 one`, "a:", `B "'é:3 `)
	f.Expect("(0,00:00:00,8)", "SELECT pgherald.channel_stats()")
	f.Expect("(0,3)", `SELECT (pgherald.last_position('a'), pgherald.last_position('B "''é'))`)
}

func TestALateCommitGetsALaterPosition(t *testing.T) {
	f := newFixture(t)
	l := f.listen(f.dsn, "a")
	late := f.begin()
	f.OK(channels.Publish(f.ctx, late, "a", "late"))
	f.OK(channels.Publish(f.ctx, f.pool, "a", "prompt"))
	f.sequence()
	f.OK(late.Commit(f.ctx))
	f.sequence()
	l.hears("a:1 prompt", "a:2 late")
	f.Expect("late", "SELECT payload FROM pgherald.history('a', 1)")
}

func TestLimitsFailInTheCallersTransaction(t *testing.T) {
	f := newFixture(t)
	for _, function := range []string{"notify", "publish"} {
		for _, name := range []string{"''", "NULL", "repeat('x', 64)", "repeat('é', 32)"} {
			f.Refuses("22023", "channel must be 1 to 63 bytes long", "SELECT pgherald."+function+"("+name+", '')")
		}
	}
	f.Refuses("22023", "at most 7999 bytes long, got 8000", "SELECT pgherald.notify('a', repeat('é', 4000))")
	f.Refuses("22023", "at most 1048576 bytes of text, got 1048577", "SELECT pgherald.publish('a', repeat('x', 1048577))")
	f.Refuses("22023", "got NULL", "SELECT pgherald.publish('a', NULL)")
	f.Refuses("22023", "after must be 0 or more", "SELECT pgherald.history('a', -1)")
	f.Refuses("22023", "n must be between", "SELECT pgherald.history('a', 0, 0)")
	f.Refuses("22023", "channel must be", "SELECT pgherald.last_position(NULL)")
	f.Refuses("22023", "queue must be NULL for keep_published", "SELECT pgherald.configure('keep_published', '1h', 'q')")

	name := strings.Repeat("x", 63)
	l := f.listen(f.dsn, name)
	f.OK(channels.Notify(f.ctx, f.pool, name, strings.Repeat("n", 7999)))
	f.Exec("SELECT pgherald.publish($1, repeat('p', n)) FROM unnest('{7997, 7998, 1048576}'::int[]) n", name)
	f.sequence()
	l.hears(name+":"+strings.Repeat("n", 7999), name+":1 "+strings.Repeat("p", 7997), name+":2", name+":3")
	f.Expect("{7997,7998,1048576}", "SELECT array_agg(length(payload)) FROM pgherald.history($1)", name)
}

func TestRetentionTakesTheOldestAndPositionsGoOn(t *testing.T) {
	f := newFixture(t)
	f.Exec("SELECT pgherald.publish(c, n::text) FROM generate_series(1, 1500) n, unnest('{a,b}'::text[]) c")
	f.sequence()
	f.Exec("SELECT pgherald._prune()")
	f.Expect("1000", "SELECT count(*) FROM pgherald.history('a')")

	// An old message behind younger ones, as after a step of the clock, leaves no hole.
	f.Exec("UPDATE pgherald._published SET published_at = now() - interval '25 hours' WHERE (channel, pos) = ('a', 7)")
	f.Exec("SELECT pgherald._prune()")
	f.Refuses("PH003", "positions 7 to 7 of channel 'a' have been pruned", "SELECT pgherald.history('a', 6)")
	f.Expect("(8,8)", "SELECT (min(pos), max(pos)) FROM (TABLE pgherald._published) p WHERE channel = 'a' AND pos <= 8")
	f.Expect("(8,8)", "SELECT ((SELECT pos FROM pgherald.history('a', 7, 1)), (SELECT pos FROM pgherald.history('a', NULL, 1)))")

	f.prune()
	f.Refuses("PH003", "1 to 1500", "SELECT pgherald.history('b')")
	f.Expect("0", "SELECT count(*) FROM pgherald.history('b', 1500)")
	f.Exec("SELECT pgherald.publish('b', '')")
	f.sequence()
	f.Expect("(a,,1500) (b,1501,1501)", "SELECT string_agg((channel, first_position, last_position)::text, ' ') FROM pgherald.list_channels()")
}

func TestABacklogDoesNotHoldUpOtherChannels(t *testing.T) {
	for name, flood := range map[string]string{
		"one channel":    "SELECT pgherald.publish('big', n::text) FROM generate_series(1, 11000) n",
		"many channels":  "SELECT pgherald.publish('big' || n % 5000, n::text) FROM generate_series(1, 11000) n",
		"large payloads": "SELECT pgherald.publish('big', rpad(n::text, 1000000)) FROM generate_series(1, 30) n",
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.Exec(flood)
			f.Exec("SELECT pgherald.publish('small', n::text) FROM generate_series(1, 3) n")
			if name == "one channel" {
				f.Exec("SELECT pgherald.publish('big', n::text) FROM generate_series(11001, 11300) n")
			}
			f.Expect("true", "SELECT more FROM pgherald._sequence()")
			f.Expect("3", "SELECT pgherald.last_position('small')")
			f.Expect("true", "SELECT count(*) <= 4000 AND sum(octet_length(payload)) <= 8388608 FROM pgherald._published")
			f.sequence()
			f.Expect("0", `SELECT count(*) FROM (SELECT pos, row_number() OVER (PARTITION BY channel ORDER BY payload::int) AS due
				FROM pgherald._published) p WHERE pos <> due`)
			f.Expect("true", "SELECT staged = 0 AND delivered = (SELECT count(*) FROM pgherald._published) FROM pgherald.channel_stats()")
		})
	}
}

func TestTheSequencerCommitsDurablyWhateverTheDefault(t *testing.T) {
	f := newFixture(t)
	f.OK(channels.Publish(f.ctx, f.pool, "a", ""))
	tx := f.begin()
	_, err := tx.Exec(f.ctx, "SET synchronous_commit = off; SELECT pgherald._sequence()")
	f.OK(err)
	var setting string
	f.OK(tx.QueryRow(f.ctx, "SHOW synchronous_commit").Scan(&setting))
	if setting != "on" {
		t.Fatalf("synchronous_commit is %s", setting)
	}
}

func TestAnIdleSequencerRunsNoQuery(t *testing.T) {
	f := newFixture(t)
	var log queryLog
	f.schedule(f.dsn, &log)
	l := f.listen(f.dsn, "a")
	awaitTick := func() {
		ticks := log.count("_tick")
		f.Exec("NOTIFY pgherald_scheduler")
		pgtest.Eventually(t, "the scheduler ticks", func() bool { return log.count("_tick") > ticks })
	}
	awaitTick()
	awaitTick()
	before := log.count("pgherald._sequence")
	awaitTick()
	awaitTick()
	if idle := log.count("pgherald._sequence") - before; idle != 0 {
		t.Fatalf("%d queries while idle", idle)
	}
	f.OK(channels.Notify(f.ctx, f.pool, "a", "x"))
	l.hears("a:x")
	pgtest.Eventually(t, "the ring leads to one query", func() bool { return log.count("pgherald._sequence") == before+1 })
}

func TestASilentSenderIsDeliveredHoweverLateItCommits(t *testing.T) {
	f := newFixture(t)
	f.schedule(f.dsn, nil)
	l := f.listen(f.dsn, "a", "pgherald_staged")
	tx := f.begin()
	pgtest.Eventually(t, "the gate opens", func() (silent bool) {
		f.Exec(strings.Repeat("BEGIN; NOTIFY pgherald_scheduler, 'crowded'; COMMIT;", 16))
		_, err := tx.Exec(f.ctx, "ROLLBACK AND CHAIN")
		f.OK(err)
		f.OK(tx.QueryRow(f.ctx, "SELECT NOT pgherald._ring('probe')").Scan(&silent))
		return silent
	})
	f.OK(channels.Publish(f.ctx, tx, "a", "x"))
	f.Await("1", `SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database
		WHERE datname = current_database() AND locktype = 'advisory' AND NOT granted`)
	f.OK(tx.Commit(f.ctx))
	l.hears("a:1 x") // with no ring before it
}

func TestReadingHistoryIsARightOfItsOwn(t *testing.T) {
	f := newFixture(t)
	dsn := f.role("GRANT EXECUTE ON FUNCTION pgherald.publish, pgherald.notify, pgherald.last_position TO app")
	pgtest.Exec(t, dsn, "SELECT pgherald.publish('a', 'x'), pgherald.notify('a')")
	// Although nothing is missing yet.
	err := f.subscribe(f.client(dsn), "a", channels.Latest).failure()
	if sqlState(err) != "42501" || !strings.Contains(err.Error(), "history") {
		t.Fatal(err)
	}
}
