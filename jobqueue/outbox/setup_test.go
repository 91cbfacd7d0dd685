package outbox

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestAWrongWALLevelSuggestsPollingWhichWorks(t *testing.T) {
	t.Parallel()
	f := fixtureOn(t, pgtest.Start(t, localpg.Options{Settings: map[string]string{"wal_level": "replica"}}), modeWAL, plainTable)
	f.exec("DROP SCHEMA pgherald CASCADE") // the relay installs it
	f.launch().wantFailure("wal_level is replica", "ALTER SYSTEM SET wal_level = logical", "--mode poll")
	f.config.Mode = modePoll
	f.start()
	f.insert("polled")
	f.awaitKind("polled")
}

func TestTheAdviceFitsTheServer(t *testing.T) {
	for server, want := range map[walServer]string{
		{level: "replica", senders: 10, version: 190000}:            "<nil>",
		{level: "minimal", version: 190000}:                         "wal_level is minimal",
		{level: "replica", senders: 10, version: 180004}:            "ALTER SYSTEM SET wal_level",
		{level: "replica", senders: 10, version: 180004, rds: true}: "rds.logical_replication",
	} {
		if got := fmt.Sprint(server.check()); !strings.Contains(got, want) {
			t.Errorf("%+v: %s", server, got)
		}
	}
	f := fixtureOn(t, pgtest.Start(t, localpg.Options{}), modeWAL, plainTable+"; CREATE ROLE rds_replication; CREATE ROLE app LOGIN")
	f.upstream.User = "app"
	f.launch().wantFailure("GRANT rds_replication TO app")
}

func TestAWrongSetUpStopsTheStart(t *testing.T) {
	t.Parallel()
	f := newFixture(t, modeWAL, plainTable+`;
		CREATE VIEW a_view AS TABLE outbox; CREATE UNLOGGED TABLE fleeting (LIKE outbox); CREATE TABLE second (LIKE outbox);
		CREATE TABLE parent (LIKE outbox); CREATE TABLE child () INHERITS (parent);
		CREATE TABLE derived (id int, aggregate_id text GENERATED ALWAYS AS ('a') STORED, event_type text, payload json);
		CREATE TABLE unsortable (id int, aggregate_id text, event_type text, payload json);
		CREATE PUBLICATION pgherald_relay_second FOR TABLE second WITH (publish = 'delete')`)
	f.start().stop()
	for want, config := range map[string]Config{
		"table missing does not exist":                 {Table: "missing"},
		"is not the name of a table":                   {Table: "a.b.c.d"},
		"is not a table":                               {Table: "a_view"},
		"SET LOGGED":                                   {Table: "fleeting"},
		"inheritance children":                         {Table: "parent"},
		"is generated":                                 {Table: "derived"},
		"set --type-column to one of aggregate_id, ev": {Table: "outbox", TypeColumn: "kind"},
		"set --backfill-order":                         {Table: "outbox", BackfillOrder: []string{"at"}},
		"ordering operator":                            {Table: "unsortable", Backfill: true, BackfillOrder: []string{"payload"}},
		"for type json":                                {Table: "unsortable", Backfill: true, BackfillOrder: []string{"payload"}, Mode: modePoll},
		"follows the table public.outbox":              {Table: "second", Name: "outbox"},
		"set up with --mode wal":                       {Table: "outbox", Mode: modePoll},
		"DROP PUBLICATION pgherald_relay_second":       {Table: "second"},
		`database "nowhere" does not exist`:            {Table: "outbox", Database: "nowhere"},
	} {
		f.config, f.config.To = config, "jobs:events"
		f.launch().wantFailure(want)
	}
	// None has left behind anything that grows.
	f.want("SELECT count(*) FROM "+ourSlot, "1")
	f.want("SELECT name FROM pgherald.relays UNION ALL SELECT tgname FROM pg_trigger WHERE tgname LIKE 'pgherald_relay%'", "outbox")

	f.exec("DELETE FROM pgherald.migrations WHERE version > 1; DROP FUNCTION pgherald._version")
	f.config = Config{Table: "outbox", To: "jobs:events"}
	f.launch().wantFailure("pgherald migrate")
}

func TestDoingWhatTheMessagesSayGivesARoleAllItNeeds(t *testing.T) {
	fix := regexp.MustCompile(`(?m)run ((?:GRANT|CREATE PUBLICATION) .*|ALTER ROLE \w+ REPLICATION)`)
	ownersStep := regexp.MustCompile(`ALTER TABLE .*`)
	inBothModes(t, func(t *testing.T, mode string) {
		role := fmt.Sprintf("relay_%s_%d", mode, time.Now().UnixNano())
		f := newFixture(t, mode, plainTable+fmt.Sprintf(`; CREATE ROLE %[1]s LOGIN; CREATE ROLE %[1]s_app; GRANT INSERT ON outbox TO %[1]s_app;
			ALTER ROLE %[1]s SET default_transaction_isolation = serializable; ALTER ROLE %[1]s SET bytea_output = escape`, role))
		f.upstream.User, f.config.Backfill, f.config.DeleteSent = role, true, true
		f.insert("old")
		altered := false
		for refusals := 0; ; refusals++ {
			r := f.launch()
			pgtest.Eventually(t, "it relays or stops", func() bool {
				stats := r.Stats()
				if step := ownersStep.FindString(stats.Error); step != "" && stats.State == stateWaiting && !altered {
					f.exec(step)
					altered = true
				}
				return stats.State == stateRelaying || stats.State == stateStopped
			})
			if r.Stats().State == stateRelaying && refusals > 0 {
				break
			}
			fixes := fix.FindAllStringSubmatch(r.Stats().Error, -1)
			if len(fixes) == 0 || refusals > 0 {
				t.Fatalf("no fix in %q", r.Stats().Error)
			}
			for _, match := range fixes {
				f.exec(match[1])
			}
		}
		// The application's role needs nothing new.
		f.exec("SET LOCAL ROLE " + role + "_app; INSERT INTO outbox VALUES (100, 'a', 'new')")
		f.awaitKind("new")
		f.wantKinds("old", "new")
		f.want("SELECT count(*) FROM outbox", "0")
	})
}

func TestABadConfigIsNamed(t *testing.T) {
	const broker = "nats://127.0.0.1:1"
	for want, config := range map[string]Config{
		"table is required":       {To: "jobs:q"},
		"to is required":          {Table: "t"},
		"must be wal or poll":     {Table: "t", To: "jobs:q", Mode: "tail"},
		"must be 1 to 40":         {Table: "t", To: "jobs:q", Name: "Orders"},
		"must be 1 to 49":         {Table: "t", To: "jobs:My-Queue"},
		"must be jobs:QUEUE":      {Table: "t", To: "kafka://user:hidden@127.0.0.1"},
		"no path or query":        {Table: "t", To: "nats://user:hidden@127.0.0.1/orders"},
		"need a nats://":          {Table: "t", To: "jobs:q", NATSSubject: "s"},
		"without spaces or wild":  {Table: "t", To: broker, NATSSubject: "a.*"},
		"must be one line":        {Table: "t", To: broker, NATSIDPrefix: "a\n"},
		"routes make jobs":        {Table: "t", To: broker, Routes: []Route{{Handler: "h"}}},
		"route 1 needs a handler": {Table: "t", To: "jobs:q", Routes: []Route{{Handler: "a:b"}}},
		`"h" needs a queue`:       {Table: "t", Routes: []Route{{Handler: "h"}}},
		"between 1 and 10000":     {Table: "t", To: "jobs:q", Routes: []Route{{Handler: "h", MaxAttempts: 10001}}},
		"two routes":              {Table: "t", To: "jobs:q", Routes: []Route{{Handler: "h"}, {Handler: "h"}}},
		"must be positive":        {Table: "t", To: "jobs:q", WarnWALMiB: -1},
	} {
		_, err := config.resolve()
		if wantError(t, err, want); strings.Contains(err.Error(), "hidden") {
			t.Errorf("the password is in %q", err)
		}
	}
}

func TestDefaultNamesNeverChange(t *testing.T) {
	for table, want := range map[string]string{
		"outbox": "outbox", "Public.Outbox": "outbox", `"public"."outbox"`: "outbox", "billing.outbox": "billing_outbox",
		strings.Repeat("a", 41): strings.Repeat("a", 31) + "_a37a318e",
	} {
		if got, err := (Config{Table: table}).name(); got != want || err != nil {
			t.Errorf("%s: got %q, %v", table, got, err)
		}
	}
}

func TestPatternsMatchAsRegularExpressionsDo(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		pattern, text := rapid.StringMatching(`[ab*]{0,5}`).Draw(t, "pattern"), rapid.StringMatching(`[ab]{0,5}`).Draw(t, "text")
		if want := regexp.MustCompile("^" + strings.ReplaceAll(pattern, "*", ".*") + "$").MatchString(text); matches(pattern, text) != want {
			t.Fatalf("want %v", want)
		}
	})
}
