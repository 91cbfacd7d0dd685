package outbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestOnlyCommittedInsertsBecomeJobs(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, plainTable+"; CREATE TABLE other (LIKE outbox INCLUDING ALL)")
		f.insert("before the first start")
		f.start()
		f.exec(`INSERT INTO outbox VALUES (DEFAULT, 'order-1', 'placed', '{"note": "é \"q\" \\ \n"}')`)
		f.exec("BEGIN; INSERT INTO outbox VALUES (DEFAULT, 'x', 'rolled back'); ROLLBACK")
		f.exec("BEGIN; SAVEPOINT s; INSERT INTO outbox VALUES (DEFAULT, 'x', 'undone'); ROLLBACK TO s; INSERT INTO outbox VALUES (DEFAULT, NULL, 'bare'); COMMIT")
		f.exec("INSERT INTO other VALUES (DEFAULT, 'x', 'elsewhere'); UPDATE outbox SET event_type = 'updated'; TRUNCATE outbox")
		f.exec(`INSERT INTO outbox VALUES (DEFAULT, '', 'deleted at once', '"text"'); DELETE FROM outbox`)
		f.awaitKind("deleted at once")
		f.want("SELECT concat_ws('|', queue, kind, key, args) FROM pgherald.jobs ORDER BY id",
			`events|placed|order-1|{"note": "é \"q\" \\ \n"}`, "events|bare|{}", `events|deleted at once|"text"`)
		f.want("SELECT count(*) FROM pgherald._relay_pending", "0")
	})
}

func TestALowerIDThatCommitsLaterIsRelayed(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, plainTable)
		f.start()
		commit := f.begin("INSERT INTO outbox VALUES (DEFAULT, 'a', 'slow')")
		f.insert("quick")
		f.awaitKind("quick")
		commit()
		f.awaitKind("slow")
		f.wantKinds("quick", "slow")
	})
}

// Resuming at the last commit's own LSN would replay that transaction.
func TestARestartRepeatsNothingAndSkipsNothing(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, plainTable)
		f.pacing.idleStore, f.pacing.heartbeat = time.Hour, time.Hour // only a commit moves the checkpoint, and the slot stays behind
		r := f.start()
		f.insert("first")
		r.awaitRelayed(1)
		r.stop()
		f.insert("while stopped")
		f.start()
		f.insert("last")
		f.awaitKind("last")
		f.wantKinds("first", "while stopped", "last")
	})
}

func TestADeposedLeaderWritesNothing(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, plainTable)
		f.pacing.idleStore, f.pacing.heartbeat = time.Hour, time.Hour // only the compare-and-swap can notice
		r := f.start()
		f.exec("UPDATE pgherald.relays SET epoch = epoch + 1")
		f.insert("once")
		r.awaitRelayed(1)
		if !strings.Contains(r.logged(), errFenced.Error()) {
			t.Fatal("the write was not refused")
		}
		f.wantKinds("once")
	})
}

func TestOneOfManyLeadsAndAnotherTakesOver(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, plainTable)
		relays := []*running{f.launch(), f.launch(), f.launch()}
		for round := range 3 {
			var leader *running
			pgtest.Eventually(t, "one leads and the others stand by", func() bool {
				states := map[string]int{}
				for _, r := range relays {
					state := r.Stats().State
					if states[state]++; state == stateRelaying {
						leader = r
					}
				}
				return states[stateRelaying] == 1 && states[stateStandby] == 2-round
			})
			f.insertNumbered(100*round+1, 100*round+50)
			f.insertNumbered(100*round+51, 100*round+100)
			if round < 2 {
				leader.stop()
			}
		}
		f.insert("last")
		f.awaitKind("last")
		f.wantNumbered("300")
	})
}

// severable is a connection from which, once cut, nothing reaches the server, not even its end.
type severable struct {
	net.Conn
	cut   *atomic.Bool
	ended <-chan struct{}
}

func (c severable) Write(p []byte) (int, error) {
	if c.cut.Load() {
		<-c.ended
	}
	return c.Conn.Write(p)
}

func (c severable) Close() error {
	if c.cut.Load() {
		<-c.ended
	}
	return c.Conn.Close()
}

func TestALeaderThatFallsSilentLosesTheLead(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, plainTable)
		var cut atomic.Bool
		dial := f.upstream.DialFunc
		f.upstream.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			return severable{conn, &cut, t.Context().Done()}, err
		}
		f.pacing.silence = time.Second
		f.start()
		cut.Store(true)
		f.insert("first")
		f.upstream.DialFunc, f.pacing.silence = dial, pgtest.Patience
		f.start()
		f.insert("second")
		f.awaitKind("second")
		f.wantKinds("first", "second")
	})
}

func TestColumnsChangeWhileItRuns(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, "CREATE TABLE outbox (junk int, id bigserial, aggregate_id text, event_type text, payload jsonb)")
		r := f.start()
		f.exec(`INSERT INTO outbox (event_type, payload) VALUES ('at first', '"1"');
			ALTER TABLE outbox DROP junk, ADD extra text DEFAULT 'x';
			INSERT INTO outbox (event_type, payload) VALUES ('shifted', '"2"');
			ALTER TABLE outbox ALTER payload TYPE text;
			INSERT INTO outbox (event_type, payload) VALUES ('retyped', '[3]');
			ALTER TABLE outbox RENAME payload TO body;
			INSERT INTO outbox (event_type, body) VALUES ('renamed', '[4]');
			ALTER TABLE outbox ADD payload bytea;
			INSERT INTO outbox (event_type, payload) VALUES ('moved', '[5]')`)
		r.awaitRelayed(4)
		f.want("SELECT kind || ' ' || args::text FROM pgherald.jobs ORDER BY id", `at first "1"`, `shifted "2"`, "retyped [3]", "moved [5]")
		f.want("SELECT concat_ws('|', event_id, reason, data::json->>'body', data::json->>'extra') FROM pgherald.relay_set_aside",
			`4|the row has no column "payload"|[4]|x`)
	})
}

func TestToastedValuesArriveWhole(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, plainTable)
		r := f.start()
		f.exec(`INSERT INTO outbox (event_type, payload) SELECT 'external', jsonb_agg(md5(n::text)) FROM generate_series(1, 10000) n`)
		f.exec(`INSERT INTO outbox (event_type, payload) SELECT 'compressed', to_jsonb(repeat('x', 100000))`)
		f.exec(`INSERT INTO outbox (event_type, payload) SELECT 'copied', payload FROM outbox WHERE id = 1`)
		r.awaitRelayed(3)
		f.want("SELECT pg_relation_size(reltoastrelid) > 100000 FROM pg_class WHERE relname = 'outbox'", "true")
		f.want("SELECT count(*) FROM pgherald.jobs JOIN outbox ON kind = event_type AND args = payload", "3")
	})
}

func TestAnEventStoreServesAsItIs(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, `
			CREATE SCHEMA "Event's"; CREATE DOMAIN body AS bytea; CREATE TYPE kind AS ENUM ('Opened', 'Audited', 'Closed');
			CREATE TABLE "Event's"."Store" ("Event ID" uuid, stream int, version int, "Kind" kind, "da'ta" body) PARTITION BY LIST (stream);
			CREATE TABLE one PARTITION OF "Event's"."Store" FOR VALUES IN (1);
			INSERT INTO one VALUES (gen_random_uuid(), 1, 2, 'Opened', '2'), (gen_random_uuid(), 1, 1, 'Opened', '1')`)
		f.config.Table, f.config.IgnoreTypes = `"Event's"."Store"`, []string{"Aud*"}
		f.config.IDColumn, f.config.AggregateColumn, f.config.TypeColumn, f.config.PayloadColumn = "Event ID", "stream", "Kind", "da'ta"
		f.config.Backfill, f.config.BackfillOrder, f.config.DeleteSent = true, []string{"stream", "version"}, true
		r := f.start()
		f.exec(`CREATE TABLE two ("da'ta" body, "Kind" kind, version int, stream int, "Event ID" uuid);
			ALTER TABLE "Event's"."Store" ATTACH PARTITION two FOR VALUES IN (2)`)
		f.exec(`INSERT INTO "Event's"."Store" VALUES (gen_random_uuid(), 1, 3, 'Audited', '3')`)
		f.exec(`INSERT INTO two VALUES ('{"é": 4}', 'Closed', 1, 2, gen_random_uuid())`)
		r.awaitRelayed(3)
		f.want("SELECT concat_ws('|', kind, key, args) FROM pgherald.jobs ORDER BY id", "Opened|1|1", "Opened|1|2", `Closed|2|{"é": 4}`)
		f.want(`SELECT "Kind" FROM "Event's"."Store"`, "Audited")
		if name := r.Stats().Name; name != "event_s_store" {
			t.Fatalf("the name is %q", name)
		}
	})
}

func TestRowsThatCannotBeJobsAreSetAside(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, "CREATE TABLE outbox (id text PRIMARY KEY, aggregate_id text, event_type text, payload text)")
		f.config.DeleteSent = true
		r := f.start()
		f.exec(`INSERT INTO outbox VALUES ('good', 'a', 'first', '1'), ('untyped', 'a', NULL, '1'), ('prose', 'a', 't', 'confidential'),
			('two values', 'a', 't', '1},{"queue":"q","kind":"k"'), ('empty', 'a', 't', ''), ('nul', 'a', 't', '"\u0000"'), ('better', 'a', 'second', '2'),
			('big number', 'a', 't', '1e999999'), ('big', 'a', 't', '"' || repeat('x', 1100000) || '"'), ('long key', repeat('k', 1025), 't', '1'),
			('deep', 'a', 't', repeat('[', 20000) || repeat(']', 20000)), ('best', 'a', 'third', '3')`)
		r.awaitRelayed(3)
		f.wantKinds("first", "second", "third")
		const notJSON, refused = `column "payload" is not valid JSON`, "the job queue refuses it: "
		f.want("SELECT event_id || ': ' || reason FROM pgherald.relay_set_aside ORDER BY id",
			`untyped: column "event_type" is null or empty`, "prose: "+notJSON, "two values: "+notJSON, "empty: "+notJSON,
			"nul: "+refused+"unsupported Unicode escape sequence", "big number: "+refused+"value overflows numeric format",
			"big: "+refused+"args must be at most 1048576 bytes of JSON, got 1100002 bytes",
			"long key: "+refused+"key must be 1 to 1024 bytes long, got 1025 bytes", "deep: "+notJSON)
		f.want("SELECT count(*) FROM outbox o JOIN pgherald.relay_set_aside a ON a.data::jsonb = to_jsonb(o)", "9")
		f.want("SELECT count(*) FROM outbox", "9")
		r.awaitStats("they are counted", func(s Stats) bool { return s.SetAside == 9 })
		if log := r.logged(); !strings.Contains(log, "rows=9") || strings.Contains(log, "confidential") {
			t.Fatal("the log must count the rows and not show them")
		}
	})
}

func TestBytesThatAreNotUTF8BlockNothing(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		server, name := pgtest.Shared(t), fmt.Sprintf("ascii_%s_%d", mode, time.Now().UnixNano())
		pgtest.Exec(t, server.DSN("postgres"), "CREATE DATABASE "+name+" ENCODING SQL_ASCII TEMPLATE template0")
		f := fixtureAt(t, server.DSN(name), mode, plainTable)
		r := f.start()
		f.exec(`INSERT INTO outbox VALUES (1, E'caf\xe9', 'latin'), (2, 'café', 'fine')`)
		r.awaitRelayed(1)
		f.want("SELECT key FROM pgherald.jobs", "café")
		f.want(`SELECT reason FROM pgherald.relay_set_aside WHERE strpos(data, E'caf\xe9') > 0`, `column "aggregate_id" is not valid UTF-8`)
	})
}

func TestRoutesSendOneEventToSeveralHandlers(t *testing.T) {
	t.Parallel()
	f := newFixture(t, modeWAL, plainTable)
	f.config.To = ""
	f.config.Routes = []Route{
		{Handler: "mail", Types: []string{"order.placed"}, Queue: "mail", Priority: -1, MaxAttempts: 3},
		{Handler: "index", Types: []string{"order.*"}, Queue: "search", Priority: 5, Envelope: true},
	}
	r := f.start()
	f.exec(`INSERT INTO outbox VALUES (1, '7', 'order.placed', '[1]'), (2, '7', 'user.left', '[2]'), (3, NULL, 'order.paid', NULL),
		(4, repeat('k', 1019), 'order.placed', '[4]')`) // the last fits the key of one handler only
	r.awaitRelayed(2)
	f.want("SELECT event_id || ': ' || left(reason, 43) FROM pgherald.relay_set_aside ORDER BY id",
		`2: no route matches the event type "user.left"`, "4: the job queue refuses it: key must be 1 to ")
	r.stop()

	f.config.To = "jobs:rest"
	f.launch().wantFailure("sends to jobs:", "--name", "--redirect")
	f.config.Redirect = true
	f.start()
	f.exec("INSERT INTO outbox VALUES (5, 'a', 'user.back')")
	f.awaitKind("user.back")
	f.want("SELECT concat_ws('|', queue, kind, key, priority, max_attempts, args) FROM pgherald.jobs ORDER BY id",
		"mail|mail|7:mail|-1|3|[1]",
		`search|index|7:index|5|10|{"id": "1", "payload": [1], "event_type": "order.placed", "aggregate_id": "7"}`,
		`search|index|5|10|{"id": "3", "payload": {}, "event_type": "order.paid", "aggregate_id": null}`,
		"rest|user.back|a|0|10|{}")
}

// failJobsAfter makes the job queue fail, as a full disk would, once it has that many jobs.
func (f *fixture) failJobsAfter(n int) (repair func()) {
	f.exec(fmt.Sprintf(`CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$
		BEGIN IF (SELECT count(*) FROM pgherald._jobs) >= %d THEN RAISE disk_full; END IF; RETURN NULL; END $$;
		CREATE TRIGGER fail BEFORE INSERT ON pgherald._jobs EXECUTE FUNCTION fail()`, n))
	return func() { f.exec("DROP FUNCTION fail CASCADE") }
}

func TestBackfillSurvivesAnInterruptionAndMeetsTheStream(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, plainTable)
		f.insertNumbered(1, batchEvents+500)
		f.exec("UPDATE outbox SET aggregate_id = aggregate_id WHERE id <= 10") // storage is no longer in order
		repair := f.failJobsAfter(1)
		f.config.Backfill = true

		// This transaction is open while the starting point is being fixed.
		commit := f.begin("INSERT INTO outbox VALUES (DEFAULT, 'a', 'numbered', '2501')")
		r := f.launch()
		f.await("EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock')")
		commit()
		r.awaitStats("one batch is done", func(s Stats) bool { return s.Retries > 0 && s.BackfillDone == batchEvents && s.BackfillTotal == 2501 })
		f.insertNumbered(2502, 2600)
		r.stop()

		repair()
		r = f.start()
		f.insert("last")
		f.awaitKind("last")
		f.wantNumbered("2600")
		if !strings.Contains(r.logged(), "done=2501 total=2501") {
			t.Fatal("no progress was logged")
		}
	})
}

func TestBackfillLeavesNoGapUnderLoad(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, plainTable)
		f.config.Backfill = true
		f.insertNumbered(1, 1)
		r, n := f.launch(), 1
		for deadline := time.Now().Add(pgtest.Patience); r.Stats().Relayed < 2 || r.Stats().State != stateRelaying; {
			if n++; time.Now().After(deadline) {
				t.Fatal("the relay did not start")
			}
			f.insertNumbered(n, n)
		}
		r.awaitRelayed(int64(n))
		f.wantNumbered(fmt.Sprint(n))
	})
}

func TestLosingTheSourceStopsTheRelay(t *testing.T) {
	t.Parallel()
	const dropSlot = "SELECT pg_drop_replication_slot(slot_name) FROM " + ourSlot
	for _, c := range []struct {
		name, mode, sql, want string
		live                  bool
	}{
		{"slot dropped", modeWAL, dropSlot, "is gone", false},
		{"slot recreated", modeWAL, "SELECT pg_drop_replication_slot(slot_name), pg_create_logical_replication_slot(slot_name, 'pgoutput') FROM " + ourSlot, "recreated", false},
		{"slot advanced", modeWAL, "SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) FROM " + ourSlot, "beyond the checkpoint", false},
		{"publication dropped", modeWAL, "DROP PUBLICATION pgherald_relay_outbox", "publication", true},
		{"table published anew", modeWAL, "ALTER PUBLICATION pgherald_relay_outbox DROP TABLE outbox; ALTER PUBLICATION pgherald_relay_outbox ADD TABLE outbox", "publication", false},
		{"table replaced", modeWAL, "DROP TABLE outbox; " + plainTable, "dropped or replaced", true},
		{"trigger disabled", modePoll, "ALTER TABLE outbox DISABLE TRIGGER USER", "trigger", true},
		{"trigger dropped", modePoll, "DROP TRIGGER pgherald_relay_outbox ON outbox", "trigger", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, c.mode, plainTable)
			r := f.start()
			if !c.live {
				r.stop()
				f.await("NOT EXISTS (SELECT FROM " + ourSlot + " AND active)")
				f.insert("missed")
			}
			f.exec(c.sql)
			if !c.live {
				r = f.launch()
			}
			if r.wantFailure(c.want, "relay drop"); !errors.Is(r.err, ErrGap) || r.Stats().State != stateStopped {
				t.Fatalf("got %v in the state %s", r.err, r.Stats().State)
			}
			// The way out that the message gives.
			if _, err := Drop(t.Context(), f.upstream, f.config); err != nil {
				t.Fatal(err)
			}
			f.insert("recovered")
			f.config.Backfill = true
			f.start()
			f.awaitKind("recovered")
		})
	}
}

func TestDropRemovesAllButTheRowsSetAside(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		f := newFixture(t, mode, plainTable)
		r := f.start()
		f.insert("", "sent")
		r.awaitRelayed(1)
		_, err := Drop(t.Context(), f.upstream, f.config)
		wantError(t, err, "it is running")
		r.stop()
		f.insert("unsent")

		dropped, err := Drop(t.Context(), f.upstream, Config{Name: "outbox"})
		if err != nil || (mode == modePoll) != (dropped.UnsentRows == 1) || (mode == modeWAL) != (dropped.UnreadWALBytes > 0) {
			t.Fatalf("got %+v, %v", dropped, err)
		}
		f.want(`SELECT slot_name::text FROM ` + ourSlot + ` UNION ALL SELECT pubname FROM pg_publication UNION ALL SELECT name FROM pgherald.relays
			UNION ALL SELECT tgname FROM pg_trigger WHERE tgrelid = 'outbox'::regclass UNION ALL SELECT data FROM pgherald._relay_pending`)
		f.want("SELECT count(*) FROM pgherald.relay_set_aside", "1")
		if dropped, err = Drop(t.Context(), f.upstream, f.config); err != nil || len(dropped.Objects) > 0 {
			t.Fatalf("the second time: %+v, %v", dropped, err)
		}
	})
}
