package outbox

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

const checkpointLSN = "(SELECT lsn FROM pgherald.relays)"

func TestTheCheckpointNeverMovesBack(t *testing.T) {
	t.Parallel()
	f := newFixture(t, modeWAL, plainTable)
	f.pacing.idleStore, f.pacing.heartbeat = time.Hour, time.Hour
	r := f.start()
	// As if another process had relayed further, without this one's knowing.
	f.exec("UPDATE pgherald.relays SET lsn = 'FF/0'")
	f.insert("stale")
	r.awaitStats("the write is refused", func(s Stats) bool { return s.Retries > 0 })
	f.wantKinds()
	f.want("SELECT "+checkpointLSN, "FF/0")
}

func TestAHugeTransactionIsRelayedInPartsAndTheSlotHearsOnlyWhatIsStored(t *testing.T) {
	t.Parallel()
	f := newFixture(t, modeWAL, plainTable)
	r := f.start()
	repair := f.failJobsAfter(batchEvents + 1)
	f.insertNumbered(1, 2*batchEvents+500)
	f.insertNumbered(2*batchEvents+501, 2*batchEvents+600)
	r.awaitStats("it has failed repeatedly", func(s Stats) bool { return s.Retries > 2 && s.Lag > 0 && s.LagBytes > 0 })
	r.stop()
	f.want("SELECT count(*) FROM pgherald.jobs", "4000")
	f.want("SELECT partial_rows = 4000 AND lsn <= partial_lsn FROM pgherald.relays", "true")
	f.want("SELECT confirmed_flush_lsn <= "+checkpointLSN+" FROM "+ourSlot, "true")

	repair()
	f.start().awaitRelayed(600)
	f.wantNumbered("4600")
	f.want("SELECT partial_rows FROM pgherald.relays", "0")
}

func TestAnIdleTableRetainsNoWAL(t *testing.T) {
	t.Parallel()
	f := newFixture(t, modeWAL, plainTable)
	f.start()
	f.exec("CREATE TABLE busy AS SELECT generate_series(1, 10000)")
	written := quoteLiteral(f.column("SELECT pg_current_wal_lsn()")[0])
	pgtest.Eventually(t, "the slot lets go of that WAL", func() bool {
		f.exec("CHECKPOINT") // logs a place from which decoding can restart
		return f.column("SELECT restart_lsn >= " + written + " FROM " + ourSlot)[0] == "true"
	})
	f.want("SELECT confirmed_flush_lsn <= "+checkpointLSN+" FROM "+ourSlot, "true")
}

func TestTheSlotOfAnInterruptedFirstStartIsKept(t *testing.T) {
	t.Parallel()
	f := newFixture(t, modeWAL, plainTable)
	f.start().stop()
	f.exec("UPDATE pgherald.relays SET started_at = NULL, lsn = '0/0', published_as = 0")
	f.insert("after the slot was made")
	f.start()
	f.awaitKind("after the slot was made")
}

// These steps change the whole server, and share one to spare its start.
func TestServerEvents(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t, localpg.Options{Settings: map[string]string{"max_slot_wal_keep_size": "64MB"}})
	restart := func(f *fixture) {
		if err := server.Restart(f.t.Context()); err != nil {
			f.t.Fatal(err)
		}
		f.conn = pgtest.Connect(f.t, f.dsn)
	}

	t.Run("a shutdown is not held up and a crash repeats nothing", func(t *testing.T) {
		f := fixtureOn(t, server, modeWAL, plainTable)
		f.pacing.heartbeat, f.pacing.idleStore, f.pacing.silence = time.Hour, time.Hour, time.Hour
		r := f.start()
		f.insert("first")
		r.awaitRelayed(1)
		restart(f) // never returns if the relay neither confirms nor hangs up
		f.insert("second")
		r.awaitRelayed(2)
		server.Crash()
		restart(f)
		f.insert("third")
		r.awaitRelayed(3)
		f.wantKinds("first", "second", "third")
	})

	t.Run("no job precedes the visibility of its data", func(t *testing.T) {
		f := fixtureOn(t, server, modeWAL, plainTable)
		f.exec("ALTER DATABASE " + f.upstream.Database + " SET synchronous_commit = local; SET synchronous_commit = local")
		r := f.start()
		setStandby := func(name string) {
			f.exec("ALTER SYSTEM SET synchronous_standby_names = " + quoteLiteral(name))
			f.exec("SELECT pg_reload_conf()")
		}
		setStandby("absent")
		// The commit is flushed, and so decoded, and then waits for the standby. The setting takes hold at some moment.
		writer, done := pgtest.Connect(t, f.dsn), make(chan error, 1)
		done <- nil
		pgtest.Eventually(t, "a commit waits for the standby", func() bool {
			select {
			case <-done:
				go func() {
					_, err := writer.Exec(t.Context(), "SET LOCAL synchronous_commit = on; INSERT INTO outbox VALUES (DEFAULT, 'a', 'held')")
					done <- err
				}()
			default:
			}
			return len(f.column("SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'")) > 0
		})
		r.awaitStats("the relay has held it for a while", func(s Stats) bool { return s.Lag > 200*time.Millisecond })
		f.want("SELECT count(*) <= (SELECT count(*) FROM outbox) FROM pgherald.jobs", "true")
		setStandby("")
		if err := <-done; err != nil {
			t.Fatal(err)
		}
		f.await("(SELECT count(*) FROM pgherald.jobs) = (SELECT count(*) FROM outbox)")

		// Nor does the relay let itself be taken for that standby.
		setStandby("*")
		r.awaitStats("it has let go", func(s Stats) bool { return strings.Contains(s.Error, "name the standbys") })
		f.await("NOT EXISTS (TABLE pg_stat_replication)")
		f.launch().wantFailure("name the standbys")
		setStandby("")
		r.awaitState(stateRelaying)
	})

	t.Run("a warning precedes the slot's invalidation, which stops the relay", func(t *testing.T) {
		f := fixtureOn(t, server, modeWAL, plainTable)
		r := f.start()
		f.failJobsAfter(0)
		f.insert("stuck")
		r.awaitStats("it is stuck", func(s Stats) bool { return s.Retries > 0 })
		writeSegments := func(n int) {
			for range n {
				f.exec("SELECT pg_logical_emit_message(false, 'filler', ''), pg_switch_wal()")
			}
		}
		writeSegments(3)
		f.exec("SELECT pg_logical_emit_message(true, 'filler', repeat('x', 10 << 20))")
		r.awaitStats("it warns", func(s Stats) bool { return s.Warning != "" && s.RetainedWALBytes > 32<<20 })
		pgtest.Eventually(t, "the warning is logged", func() bool { return strings.Contains(r.logged(), "max_slot_wal_keep_size") })
		writeSegments(3)
		f.exec("CHECKPOINT")
		if r.wantFailure("invalidated"); !errors.Is(r.err, ErrGap) {
			t.Fatal(r.err)
		}
	})
}

func TestWALWarning(t *testing.T) {
	for _, c := range []struct {
		retained int64
		safe     *int64
		want     string
	}{
		{1023 << 20, nil, ""},
		{1024 << 20, nil, "fill the server's disk"},
		{10 << 20, new(int64(11 << 20)), ""},
		{10 << 20, new(int64(9 << 20)), "after 9 MiB more"},
		{10 << 20, new(int64(-1 << 20)), "after 0 MiB more"},
	} {
		if got := walWarning(c.retained, c.safe, 1024); !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("with %d retained: got %q, want %q", c.retained, got, c.want)
		}
	}
}
