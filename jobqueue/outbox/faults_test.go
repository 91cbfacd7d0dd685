package outbox

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestAPollingRelaySeesRowsThatAReplicaWrites(t *testing.T) {
	t.Parallel()
	for _, ddl := range []string{plainTable, partitionedTable} {
		f := newFixture(t, modePoll, ddl)
		f.start().stop()
		// As the previous release left it.
		f.exec("ALTER TABLE outbox ENABLE TRIGGER pgherald_relay_outbox; UPDATE pgherald.relays SET trigger_versions = NULL")
		r := f.start()
		f.exec("SET LOCAL session_replication_role = replica; INSERT INTO outbox (event_type) VALUES ('replicated')")
		r.awaitRelayed(1)
		f.wantKinds("replicated")
	}
}

func TestAPollingRelayThatDoesNotOwnItsTableWaitsUntilItCanSeeEveryRow(t *testing.T) {
	t.Parallel()
	const always = "ALTER TABLE public.outbox ENABLE ALWAYS TRIGGER pgherald_relay_outbox"
	for _, ddl := range []string{plainTable, partitionedTable} {
		f := newFixture(t, modePoll, ddl)
		role := "stranger_" + f.upstream.Database
		f.exec(fmt.Sprintf(`CREATE ROLE %[1]s LOGIN; GRANT USAGE ON SCHEMA pgherald TO %[1]s;
			GRANT ALL ON ALL TABLES IN SCHEMA pgherald, public TO %[1]s; GRANT ALL ON ALL FUNCTIONS IN SCHEMA pgherald TO %[1]s`, role))
		f.upstream.User, f.config.Backfill = role, true
		replicate := func(kind string) {
			f.exec("SET LOCAL session_replication_role = replica; INSERT INTO outbox (event_type) VALUES ('" + kind + "')")
		}
		launch := func() *running {
			r := f.launch()
			r.awaitStats("it waits or relays", func(s Stats) bool { return s.State != stateStarting })
			if stats := r.Stats(); stats.State != stateWaiting || !strings.Contains(stats.Error, always) {
				t.Fatalf("the relay is %s: %s", stats.State, stats.Error)
			}
			return r
		}

		r := launch()
		replicate("early")
		f.insert("plain")
		f.exec(always)
		r.awaitState(stateRelaying)
		replicate("late")
		r.awaitRelayed(3)
		r.stop()

		// As the previous release left it.
		f.exec("ALTER TABLE outbox ENABLE TRIGGER pgherald_relay_outbox; UPDATE pgherald.relays SET trigger_versions = NULL")
		r = launch()
		f.insert("kept")
		f.exec(always)
		replicate("upgraded")
		r.awaitRelayed(2)
		f.wantKinds("early", "plain", "late", "kept", "upgraded")
	}
}

func TestATriggerThatWasBrieflyOffIsAGap(t *testing.T) {
	t.Parallel()
	const lose = "; INSERT INTO outbox (event_type) VALUES ('lost');"
	for _, c := range []struct{ ddl, fault string }{
		{plainTable, "ALTER TABLE outbox DISABLE TRIGGER ALL" + lose + "ALTER TABLE outbox ENABLE TRIGGER ALL"},
		{plainTable, "ALTER TABLE outbox DISABLE TRIGGER USER" + lose + "ALTER TABLE outbox ENABLE ALWAYS TRIGGER pgherald_relay_outbox"},
		{partitionedTable, "ALTER TABLE earliest DISABLE TRIGGER USER" + lose + "ALTER TABLE earliest ENABLE ALWAYS TRIGGER pgherald_relay_outbox"},
		{partitionedTable, `CREATE TABLE late PARTITION OF outbox DEFAULT; ALTER TABLE late DISABLE TRIGGER USER;
			INSERT INTO outbox (id, event_type) VALUES (500, 'lost'); ALTER TABLE late ENABLE TRIGGER USER`},
	} {
		f := newFixture(t, modePoll, c.ddl)
		r := f.start()
		f.exec(c.fault)
		r.wantFailure("events may have been skipped", "trigger")
		f.launch().wantFailure("events may have been skipped", "trigger")
	}

	// A new partition is none.
	f := newFixture(t, modePoll, partitionedTable)
	f.start().stop()
	f.exec("CREATE TABLE late PARTITION OF outbox DEFAULT; DROP TABLE earliest; INSERT INTO outbox (id, event_type) VALUES (500, 'kept')")
	f.start().awaitRelayed(1)
}

func TestAColumnFillsTheMetaOfJobs(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		for _, columnType := range []string{"jsonb", "text"} {
			f := newFixture(t, mode, plainTable+"; ALTER TABLE outbox ADD trace "+columnType)
			f.config.MetaColumn = "absent"
			f.launch().wantFailure("--meta-column")
			f.config.MetaColumn = "trace"
			r := f.start()
			f.exec(`INSERT INTO outbox (event_type, trace) VALUES ('a', '{"traceparent": "00-1"}'), ('b', '[1]'), ('c', NULL), ('d', 'null')`)
			r.awaitRelayed(3)
			f.want("SELECT concat(kind, meta) FROM pgherald.jobs ORDER BY id", `a{"traceparent": "00-1"}`, "c", "d")
			f.want("SELECT reason FROM pgherald.relay_set_aside", "the job queue refuses it: meta must be a JSON object, got array")
			r.stop()
		}
	})
}

func TestARowThatMovesBetweenPartitionsIsRelayedOnce(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, `
			CREATE TABLE outbox (id bigserial, aggregate_id text, event_type text, payload jsonb, stage int DEFAULT 0) PARTITION BY RANGE (stage);
			CREATE TABLE fresh PARTITION OF outbox FOR VALUES FROM (0) TO (1);
			CREATE TABLE older PARTITION OF outbox FOR VALUES FROM (1) TO (9) PARTITION BY RANGE (stage);
			CREATE TABLE sent PARTITION OF older FOR VALUES FROM (1) TO (2);
			CREATE TABLE archived (stage int, payload jsonb, event_type text, aggregate_id text, id bigint NOT NULL);
			ALTER TABLE older ATTACH PARTITION archived FOR VALUES FROM (2) TO (9)`)
		r := f.start()
		f.insert("one", "two")
		f.exec("UPDATE outbox SET stage = 1")
		f.exec(`UPDATE older SET stage = 2, id = id + 100; INSERT INTO outbox (event_type) VALUES ('after a move')`)
		// None of these is a move, although each inserts an id that was just updated or deleted.
		f.exec(`UPDATE outbox SET payload = '1' WHERE id = 101; DELETE FROM outbox WHERE id = 101; INSERT INTO outbox (id, event_type) VALUES (101, 'again');
			UPDATE outbox SET payload = '1' WHERE id = 102; INSERT INTO outbox (id, event_type) VALUES (102, 'twin')`)
		f.exec(`MERGE INTO outbox USING (VALUES (3), (200)) given(id) ON outbox.id = given.id
			WHEN MATCHED THEN UPDATE SET stage = 1 WHEN NOT MATCHED THEN INSERT (id, event_type) VALUES (given.id, 'merged')`)
		f.exec("ALTER TABLE outbox RENAME id TO renamed; UPDATE outbox SET payload = '2'; ALTER TABLE outbox RENAME renamed TO id")
		f.insert("last")
		f.awaitKind("last")
		f.wantKinds("one", "two", "after a move", "again", "twin", "merged", "last")

		r.stop()
		if _, err := Drop(t.Context(), f.upstream, f.config); err != nil {
			t.Fatal(err)
		}
		f.want("SELECT count(*) FROM pg_trigger WHERE tgrelid <> 'pgherald._amendments'::regclass", "0")
	})
}

func TestAPublicationThatWasAlteredAndRestoredIsAGap(t *testing.T) {
	t.Parallel()
	f := newFixture(t, modeWAL, plainTable)
	f.start().stop()
	f.exec("UPDATE pgherald.relays SET publication_version = NULL, publication_owner = NULL") // as the previous release left it
	f.start().stop()
	f.exec("ALTER PUBLICATION pgherald_relay_outbox OWNER TO pg_database_owner")
	r := f.start()
	f.insert("seen")
	r.awaitRelayed(1)
	f.exec(`ALTER PUBLICATION pgherald_relay_outbox SET (publish = 'update'); INSERT INTO outbox (event_type) VALUES ('unseen');
		ALTER PUBLICATION pgherald_relay_outbox SET (publish = 'insert')`)
	if r.wantFailure("was altered"); !errors.Is(r.err, ErrGap) {
		t.Fatal(r.err)
	}
	f.launch().wantFailure("was altered")
}

func TestPollModeNeedsNoPositionInTheWAL(t *testing.T) {
	t.Parallel()
	f := newFixture(t, modePoll, plainTable+"; ALTER FUNCTION pg_catalog.pg_current_wal_lsn RENAME TO unavailable")
	r := f.start()
	f.insert("e")
	r.awaitRelayed(1)
	r.stop()
	if err := r.visitSlot(t.Context()); err != nil {
		t.Fatal(err)
	}
	if dropped, err := Drop(t.Context(), f.upstream, f.config); err != nil || len(dropped.Objects) != 2 {
		t.Fatal(dropped, err)
	}
}

func TestAFailoverLosesNothingOrIsAGap(t *testing.T) {
	t.Parallel()
	primary := pgtest.Start(t, localpg.Options{})
	f := fixtureAt(t, primary.DSN("postgres"), modeWAL, plainTable+"; SELECT pg_create_physical_replication_slot('standby')")
	standby := pgtest.Start(t, localpg.Options{StandbyOf: primary, Settings: map[string]string{
		"hot_standby_feedback": "on", "primary_slot_name": "standby", "primary_conninfo": primary.DSN("postgres")}})
	next := *f
	next.conn = pgtest.Connect(t, standby.DSN("postgres"))
	f.upstream = pgtest.Connect(t, strings.Replace(f.dsn, primary.Addr(), primary.Addr()+","+standby.Addr(), 1)).Config()
	syncsSlots := f.column("SELECT current_setting('server_version_num')::int >= 170000")[0] == "true"

	r := f.start()
	f.insertNumbered(1, 10)
	r.awaitRelayed(10)
	if syncsSlots {
		next.exec("ALTER SYSTEM SET sync_replication_slots = on")
		next.exec("SELECT pg_reload_conf()")
		pgtest.Eventually(t, "the standby has the slot", func() bool {
			f.exec("SELECT pg_log_standby_snapshot()") // lets the slot catch up with its copy
			return len(next.column("SELECT 1 FROM pg_replication_slots WHERE synced AND NOT temporary")) == 1
		})
	}
	r.stop()
	f.insertNumbered(11, 20)
	next.await("(SELECT count(*) FROM outbox) = 20")
	primary.Crash()
	next.exec("SELECT pg_promote()")
	next.upstream = f.upstream
	next.insertNumbered(21, 30)

	r = next.launch()
	if !syncsSlots {
		r.wantFailure(fmt.Sprint(ErrGap), "promoted without it")
		return
	}
	r.awaitRelayed(20)
	next.wantNumbered("30")
}
