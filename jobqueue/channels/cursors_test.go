package channels_test

import (
	"errors"
	"iter"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/jobqueue/channels"
)

const payloadsAfter = "SELECT string_agg(payload, ' ') FROM pgherald.history_after($1, $2)"

// cursorAt waits for the channel to reach a position.
func (f *fixture) cursorAt(channel string, position int) string {
	f.Await(strconv.Itoa(position), "SELECT pgherald.last_position($1)", channel)
	return f.Text("SELECT pgherald.cursor(ARRAY[$1])", channel)
}

// publish sends the numbers from first to last on the channel a, and returns the cursor after them.
func (f *fixture) publish(first, last int) string {
	f.Exec(publishSeries, first, last)
	f.sequence()
	return f.Text("SELECT pgherald.cursor('{a}')")
}

func (f *fixture) follow(client *channels.Client, channel string, start channels.Start) subscription {
	next, stop := iter.Pull2(client.Follow(f.ctx, channel, start))
	f.Cleanup(stop)
	return subscription{f, next}
}

func (f *fixture) refusesCursor(cursor string) {
	f.Helper()
	f.Refuses("PH004", "", payloadsAfter, "a", cursor)
	if err := f.follow(f.client(f.dsn), "a", channels.Start{Cursor: cursor}).failure(); !errors.Is(err, channels.ErrAhead) {
		f.Errorf("got %v, want ErrAhead", err)
	}
}

func TestACursorResumesAfterAFailoverOnlyIfItsMessagesSurvived(t *testing.T) {
	t.Parallel()
	primary := pgtest.Start(t, localpg.Options{})
	old := fixtureAt(t, "postgres", primary.DSN("postgres"))
	standby := pgtest.Start(t, localpg.Options{StandbyOf: primary})
	shared := old.publish(1, 2)
	promoted := &fixture{Session: old.Session, ctx: old.ctx, dsn: standby.DSN("postgres")}
	promoted.DB = old.openPool(promoted.dsn)
	promoted.Await(shared, "SELECT pgherald.cursor('{a}')")
	promoted.Exec("SELECT pg_promote()")
	lost := old.publish(3, 5)

	promoted.refusesCursor(lost)
	promoted.publish(13, 17)
	promoted.refusesCursor(lost)
	promoted.Expect("13 14 15 16 17", payloadsAfter, "a", shared)
	promoted.follow(promoted.client(promoted.dsn), "a", channels.Start{Cursor: shared}).yields(3, "13")

	// A restart loses nothing, and its epoch is unknown to the other server.
	old.OK(primary.Restart(old.ctx))
	old.pool.Reset()
	later := old.publish(6, 6)
	old.Expect("6", payloadsAfter, "a", lost)
	promoted.refusesCursor(later)
}

func TestACursorFromBeyondADumpIsRefusedAfterItsRestore(t *testing.T) {
	for name, restore := range map[string]struct{ option, before string }{
		"whole": {"--schema=pgherald", "DROP SCHEMA pgherald CASCADE;"},
		"data only": {"--data-only", `SELECT 'TRUNCATE ' || string_agg('pgherald.' || tablename, ', ')
			FROM pg_tables WHERE schemaname = 'pgherald'`},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			dumped := f.publish(1, 2)
			script, err := exec.CommandContext(f.ctx, filepath.Join(pgtest.Shared(t).Bin, "pg_dump"), restore.option, "--inserts", f.dsn).Output()
			f.OK(err)
			lost := f.publish(3, 4)
			connected := f.follow(f.client(f.dsn), "a", channels.Start{Cursor: dumped})
			connected.yields(3, "3")
			connected.yields(4, "4")

			if strings.HasPrefix(restore.before, "SELECT") {
				restore.before = f.Text(restore.before) + ";"
			}
			pgtest.Exec(t, f.dsn, restore.before+regexp.MustCompile(`(?m)^\\.*$`).ReplaceAllString(string(script), ""))
			f.publish(13, 16)
			f.refusesCursor(lost)
			f.Expect("13 14 15 16", payloadsAfter, "a", dumped)
			if err := connected.failure(); !errors.Is(err, channels.ErrAhead) {
				t.Errorf("the subscriber that stayed got %v", err)
			}

			// Also when the message at its position is the last that was pruned.
			f.Exec("UPDATE pgherald._published SET published_at = '2000-01-01' WHERE pos <= 4; SELECT pgherald._prune()")
			f.refusesCursor(lost)
			f.Refuses("PH003", "pruned", payloadsAfter, "a", dumped)
		})
	}
}

func TestCursorsInSQL(t *testing.T) {
	f := newFixture(t)
	start := f.Text("SELECT pgherald.cursor('{b,a,é,a}')")
	snapshot := f.begin()
	_, err := snapshot.Exec(f.ctx, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
	f.OK(err)
	f.Exec("SELECT pgherald.publish('é', 'x')")
	end := f.publish(1, 3)
	var inSnapshot string
	f.OK(snapshot.QueryRow(f.ctx, "SELECT pgherald.cursor('{a,b,é}')").Scan(&inSnapshot))
	if inSnapshot != start {
		t.Errorf("got %s in the snapshot, want %s", inSnapshot, start)
	}
	f.Expect("1 2 3", payloadsAfter, "a", start)
	f.Expect("x", payloadsAfter, "é", start)
	f.Expect("NULL", payloadsAfter, "a", end)
	f.Expect("3", payloadsAfter, "a", f.Text("SELECT max(cursor) FROM pgherald.history_after('a', $1, 2)", start))

	for _, bad := range []string{"", "7", "latest", end + "x", end + strings.Repeat("9", 18), f.Text("SELECT pgherald.cursor('{b}')")} {
		f.Refuses("22023", "cursor must be one that was given for channel 'a'", payloadsAfter, "a", bad)
	}
	f.Refuses("22023", "after must be a cursor", payloadsAfter, "a", nil)
	for _, bad := range []string{"NULL", "'{}'", "ARRAY(SELECT generate_series(1, 101)::text)"} {
		f.Refuses("22023", "channels must be 1 to 100 names", "SELECT pgherald.cursor("+bad+")")
	}
	f.Refuses("22023", "channel must be", "SELECT pgherald.cursor('{a,NULL}')")

	database := pgtest.Database(t, pgtest.Shared(t))
	other := fixtureAt(t, database, pgtest.Shared(t).DSN(database))
	other.publish(1, 4)
	other.refusesCursor(end)
}

func TestCursorsNeedTheRightsOfHistoryAndLastPosition(t *testing.T) {
	f := newFixture(t)
	start := f.cursorAt("a", 0)
	f.publish(1, 1)
	reader := &fixture{Session: f.Session, ctx: f.ctx, dsn: f.role("")}
	reader.DB = f.openPool(reader.dsn)
	reader.Refuses("42501", "history", payloadsAfter, "a", start)
	reader.Refuses("42501", "last_position", "SELECT pgherald.cursor('{a}')")
	reader.Expect("0", "SELECT (SELECT count(*) FROM pgherald._readable_channels) + (SELECT count(*) FROM pgherald._readable_positions)")
	f.Exec("GRANT EXECUTE ON FUNCTION pgherald.history, pgherald.last_position TO " + f.database + "_role")
	reader.Expect("NULL", payloadsAfter, "a", reader.cursorAt("a", 1))
	reader.follow(reader.client(reader.dsn), "a", channels.Start{Cursor: start}).yields(1, "1")
}

func TestTheFirstCursorComesBeforeAnyMessage(t *testing.T) {
	f := newFixture(t)
	f.publish(1, 2)
	var first string
	crash := errors.New("crash")
	start := channels.Start{Position: channels.Latest, OnStart: func(cursor string) error {
		first = cursor
		return crash
	}}
	if err := f.follow(f.client(f.dsn), "a", start).failure(); !errors.Is(err, crash) {
		t.Fatal(err)
	}
	f.publish(3, 3)
	f.follow(f.client(f.dsn), "a", channels.Start{Cursor: first, Position: channels.Latest}).yields(3, "3")
}

func TestOnlyTheLeadingSchedulersNotificationsAreBelieved(t *testing.T) {
	f := newFixture(t)
	// A session that has been the leader stands for one that has come by its process id.
	former := pgtest.Connect(t, f.dsn)
	send := func(sql string) {
		_, err := former.Exec(f.ctx, sql)
		f.OK(err)
	}
	send("SET pgherald.leader = on; SELECT pgherald.publish('a', '1'), pgherald._sequence()")
	s := f.subscribe(f.client(f.dsn), "a", 0)
	s.yields(1, "1")
	send("NOTIFY a, '2 items left'")
	f.publish(2, 2)
	s.yields(2, "2")

	f.schedule(f.dsn, nil)
	f.Exec(publishSeries, 3, 3)
	s.yields(3, "3")
	send("NOTIFY a, '4 items left'")
	f.Exec(publishSeries, 4, 4)
	s.yields(4, "4")
}

func TestWhatNotifySendsIsNeverTakenForAPublishedMessage(t *testing.T) {
	f := newFixture(t)
	f.schedule(f.dsn, nil)
	f.Exec("SELECT pgherald.publish('b', 'one')")
	f.cursorAt("b", 1)
	send := func(sql string) channels.Start {
		return channels.Start{Position: channels.Latest, OnStart: func(string) error {
			_, err := f.pool.Exec(f.ctx, sql)
			return err
		}}
	}
	client := f.client(f.dsn)
	f.follow(client, "a", send("SELECT pgherald.notify('a', '1 item left'), pgherald.publish('a', 'one')")).yields(1, "one")
	f.follow(client, "b", send("SELECT pgherald.notify('b', '2 items left'), pgherald.publish('b', 'two')")).yields(2, "two")
	f.follow(client, "b", send("SELECT pgherald.notify('b', '3 items left'), pgherald.publish('b', 'three')")).yields(3, "three")
}
