package outbox

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

const partitionedTable = `
	CREATE TABLE outbox (id bigserial, aggregate_id text, event_type text, payload jsonb) PARTITION BY RANGE (id);
	CREATE TABLE early PARTITION OF outbox FOR VALUES FROM (0) TO (100) PARTITION BY RANGE (id);
	CREATE TABLE earliest PARTITION OF early FOR VALUES FROM (0) TO (10)`

func TestTheTriggerDoesNothingOnAnotherTable(t *testing.T) {
	t.Parallel()
	role := fmt.Sprintf("app_%d", time.Now().UnixNano())
	f := newFixture(t, modePoll, plainTable+fmt.Sprintf(`; CREATE ROLE %[1]s; CREATE SCHEMA own AUTHORIZATION %[1]s;
		GRANT USAGE ON SCHEMA pgherald TO %[1]s; GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA pgherald TO %[1]s`, role))
	f.start().stop()
	f.exec("SET LOCAL ROLE " + role + `;
		CREATE TYPE own.mood AS ENUM ('calm');
		CREATE FUNCTION own.to_json(own.mood) RETURNS json LANGUAGE plpgsql AS $$ BEGIN RAISE 'the cast ran as %', current_user; END $$;
		CREATE CAST (own.mood AS json) WITH FUNCTION own.to_json;
		CREATE TABLE own.events (id int, aggregate_id text, event_type text, payload jsonb, mood own.mood);
		CREATE TRIGGER known AFTER INSERT ON own.events FOR EACH ROW EXECUTE FUNCTION pgherald._relay_capture('outbox', 'payload');
		CREATE TRIGGER unknown AFTER INSERT ON own.events FOR EACH ROW EXECUTE FUNCTION pgherald._relay_capture('later', 'payload');
		CREATE TRIGGER bare AFTER INSERT ON own.events FOR EACH ROW EXECUTE FUNCTION pgherald._relay_capture()`)
	for _, level := range []string{"READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"} {
		f.exec("BEGIN ISOLATION LEVEL " + level + "; SET LOCAL ROLE " + role +
			"; INSERT INTO own.events VALUES (1, 'a', 'stray', NULL, NULL), (2, 'a', 'stray', NULL, 'calm'); COMMIT")
	}
	f.want("SELECT count(*) FROM pgherald._relay_pending", "0")
	f.want("SELECT name FROM pgherald.relays", "outbox")
}

func TestASnapshotOlderThanTheRelayHasItsInsertsCaptured(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ level, ddl string }{{"REPEATABLE READ", plainTable}, {"SERIALIZABLE", partitionedTable}} {
		f := newFixture(t, modePoll, c.ddl)
		old := pgtest.Connect(t, f.dsn)
		if _, err := old.Exec(t.Context(), "BEGIN ISOLATION LEVEL "+c.level+"; SELECT 1"); err != nil {
			t.Fatal(err)
		}
		r := f.start()
		if _, err := old.Exec(t.Context(), "INSERT INTO outbox (event_type) VALUES ('old'); COMMIT"); err != nil {
			t.Fatal(err)
		}
		f.insert("new")
		r.awaitRelayed(2)
		f.wantKinds("old", "new")
	}
}

func TestAnEscapeThatTheEncodingLacksBlocksNothing(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		server, name := pgtest.Shared(t), fmt.Sprintf("escape_%s_%d", mode, time.Now().UnixNano())
		pgtest.Exec(t, server.DSN("postgres"), "CREATE DATABASE "+name+" ENCODING SQL_ASCII TEMPLATE template0")
		f := fixtureAt(t, server.DSN(name), mode, strings.Replace(plainTable, "jsonb", "text", 1))
		r := f.start()
		f.exec(`INSERT INTO outbox VALUES (1, 'a', 'escaped', '"caf\u00e9"'), (2, 'a', 'fine', '1')`)
		r.awaitRelayed(1)
		f.wantKinds("fine")
		f.want("SELECT event_id FROM pgherald.relay_set_aside", "1")
	})
}

func TestARowThatCannotBeDeletedIsSentAndStays(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, plainTable+`;
			CREATE TABLE refers (at_once bigint REFERENCES outbox, at_commit bigint REFERENCES outbox INITIALLY DEFERRED);
			CREATE TABLE held AS SELECT 6 AS id;
			CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
				IF OLD.id IN (TABLE held) THEN RAISE 'secret'; END IF;
				RETURN OLD;
			END $$;
			CREATE TRIGGER hold BEFORE DELETE ON outbox FOR EACH ROW EXECUTE FUNCTION hold()`)
		f.config.DeleteSent = true
		r := f.start()
		f.exec(`INSERT INTO outbox SELECT n, 'a', 'numbered', to_jsonb(n) FROM generate_series(1, 8) n; INSERT INTO refers VALUES (2, 4)`)
		r.awaitRelayed(8)
		r.stop()
		f.wantNumbered("8")
		f.want("SELECT id FROM outbox ORDER BY id", "2", "4", "6")
		if log := r.logged(); !strings.Contains(log, "rows=3 first_id=2") || !strings.Contains(log, "refers_at_once_fkey") || strings.Contains(log, "secret") {
			t.Fatal("the warning is wrong")
		}
	})
}

func TestAPartitionOutsideTheWALIsNoticed(t *testing.T) {
	t.Parallel()
	f := newFixture(t, modeWAL, partitionedTable+`; CREATE FOREIGN DATA WRAPPER nothing; CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing;
		CREATE FOREIGN TABLE remote PARTITION OF outbox DEFAULT SERVER nowhere`)
	f.launch().wantFailure("public.remote is a foreign table")
	f.exec("DROP FOREIGN TABLE remote; ALTER TABLE earliest SET UNLOGGED")
	f.launch().wantFailure("ALTER TABLE public.earliest SET LOGGED")
	f.exec("ALTER TABLE earliest SET LOGGED")
	r := f.start()
	f.exec("CREATE UNLOGGED TABLE fleeting PARTITION OF early DEFAULT")
	if r.wantFailure("public.fleeting is unlogged"); !errors.Is(r.err, ErrGap) {
		t.Fatalf("got %v, want a gap", r.err)
	}
}

func TestOverloadsOnTheSearchPathAreNotCalled(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		const fails = ` LANGUAGE plpgsql AS $$ BEGIN RAISE 'an overload ran'; END $$;`
		f := newFixture(t, mode, `CREATE SCHEMA shop;
			CREATE TABLE shop.outbox (id varchar PRIMARY KEY, aggregate_id text, event_type text, payload jsonb);
			CREATE FUNCTION quote_ident(name) RETURNS text`+fails+`
			CREATE FUNCTION format(text, name, name) RETURNS text`+fails+`
			CREATE FUNCTION unnest(text[]) RETURNS SETOF text`+fails+`
			CREATE FUNCTION same(varchar, varchar) RETURNS boolean`+fails+`
			CREATE OPERATOR = (FUNCTION = same, LEFTARG = varchar, RIGHTARG = varchar)`)
		f.upstream.RuntimeParams["search_path"] = "shop, public"
		f.config.DeleteSent = true
		r := f.start()
		f.exec("INSERT INTO shop.outbox VALUES ('one', 'a', 'sent')")
		r.awaitRelayed(1)
		f.want("SELECT count(*) FROM shop.outbox", "0")
	})
}

func TestTheSlotOfAStoppedRelayIsWatched(t *testing.T) {
	t.Parallel()
	f := newFixture(t, modeWAL, plainTable)
	f.config.WarnWALMiB = 1
	f.start().stop()
	f.exec("DROP TABLE outbox; DROP SCHEMA pgherald CASCADE")
	r := f.launch()
	r.wantFailure("does not exist")
	if !strings.Contains(r.logged(), "retains all WAL until") {
		t.Fatal("the log does not say that the slot is left")
	}
	ctx, cancel := context.WithCancel(t.Context())
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer cancel()
	before := r.Stats().RetainedWALBytes
	watcher.Go(func() { r.WatchSlot(ctx) })
	f.exec("CREATE TABLE busy AS SELECT generate_series(1, 30000)")
	pgtest.Eventually(t, "the slot is seen to grow", func() bool {
		stats := r.Stats()
		return stats.RetainedWALBytes > before+1<<20 && stats.Warning != "" && stats.State == stateStopped
	})
	if _, err := Drop(t.Context(), f.upstream, f.config); err != nil {
		t.Fatal(err)
	}
	pgtest.Eventually(t, "the warning ends", func() bool { return r.Stats().RetainedWALBytes == 0 && r.Stats().Warning == "" })
}

func TestAnIDOfAnExtensionsTypeIsDeletedByItsIndex(t *testing.T) {
	t.Parallel()
	f := newFixture(t, modePoll, "CREATE EXTENSION citext; "+strings.Replace(plainTable, "bigserial", "citext", 1))
	f.config.DeleteSent = true
	r := f.start()
	// Only citext's own operator, which is also the index's, takes the two spellings as equal.
	f.exec("INSERT INTO outbox VALUES ('One', 'a', 'sent'); UPDATE outbox SET id = 'ONE'")
	r.awaitRelayed(1)
	f.want("SELECT count(*) FROM outbox", "0")
}
