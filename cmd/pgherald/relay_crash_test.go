package main

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/natstest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

const (
	crashWriters    = 4
	crashAggregates = 20 // a multiple of crashWriters, so that an aggregate has one writer
)

// Event n belongs to the writer n % crashWriters and the aggregate n % crashAggregates. Its id
// follows from n, so a transaction whose outcome a crash has hidden can be sent again.
const insertCrashEvents = `
	INSERT INTO outbox SELECT md5(n::text)::uuid, n %% %d, '%s', to_jsonb(n)
	FROM generate_series(%d, %d, %d) n ON CONFLICT DO NOTHING`

// writeCrashEvents commits one writer's events from first to last, through any restarts of Postgres.
func writeCrashEvents(ctx context.Context, dsn string, random *rand.Rand, first, last int) error {
	var conn *pgx.Conn
	defer func() {
		if conn != nil {
			_ = conn.Close(ctx)
		}
	}()
	for first <= last {
		size := 1 + random.IntN(8)
		if random.IntN(50) == 0 {
			size = last
		}
		end := min(first+(size-1)*crashWriters, last)
		sql := fmt.Sprintf(insertCrashEvents, crashAggregates, "event", first, end, crashWriters)
		if random.IntN(10) == 0 {
			sql = "BEGIN;" + fmt.Sprintf(insertCrashEvents, crashAggregates, "phantom", -first-1, -first-1, 1) + "; ROLLBACK;" + sql
		}
		var err error
		if conn == nil || conn.IsClosed() {
			conn, err = pgx.Connect(ctx, dsn)
		}
		if err == nil {
			_, err = conn.Exec(ctx, sql)
		}
		switch {
		case err == nil:
			first = end + crashWriters
		case ctx.Err() != nil:
			return err
		default:
			time.Sleep(10 * time.Millisecond) // Postgres is down
		}
	}
	return nil
}

// wantEachInOrder checks that the first arrivals are the events 0 to total-1, in order within each aggregate.
func wantEachInOrder(t *testing.T, what string, arrivals []int, total int) (repeats int) {
	t.Helper()
	var seen [crashAggregates]int
	for _, n := range arrivals {
		if n < 0 {
			t.Fatalf("%s: event %d was rolled back", what, n)
		}
		switch aggregate, place := n%crashAggregates, n/crashAggregates; {
		case place == seen[aggregate]:
			seen[aggregate]++
		case place < seen[aggregate]:
			repeats++
		default:
			t.Fatalf("%s: event %d came before event %d", what, n, seen[aggregate]*crashAggregates+aggregate)
		}
	}
	if len(arrivals)-repeats != total {
		t.Fatalf("%s: %d of %d events arrived", what, len(arrivals)-repeats, total)
	}
	return repeats
}

// PGHERALD_TEST_RELAY_EVENTS=100000 runs it at full size.
func TestRelayLosesNothingToKillsAndRestarts(t *testing.T) {
	total := relayTestSize(t, "PGHERALD_TEST_RELAY_EVENTS", 4000)
	for _, mode := range []string{"wal", "poll"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			relayThroughCrashes(t, mode, total)
		})
	}
}

func relayThroughCrashes(t *testing.T, mode string, total int) {
	server, broker := pgtest.Start(t, localpg.Options{}), natstest.Start(t)
	dsn, random := server.DSN("postgres"), rand.New(rand.NewPCG(uint64(total), 1))
	old := total / 10 / crashWriters * crashWriters
	pgtest.Exec(t, dsn, "CREATE TABLE outbox (id uuid PRIMARY KEY, aggregate_id text, event_type text, payload jsonb);"+
		fmt.Sprintf(insertCrashEvents, crashAggregates, "event", 0, old-1, 1))

	destinations, relays := []string{"jobs:events", broker.URL}, make([]*cmdtest.Process, 2)
	launch := func(i int) {
		relays[i] = cmdtest.Launch(t, "relay", "--upstream", dsn, "--table", "outbox", "--mode", mode,
			"--name", fmt.Sprint("r", i), "--to", destinations[i], "--backfill", "--backfill-order", "payload")
	}
	kills, restarts := 0, 0
	kill := func(i int) {
		time.Sleep(time.Duration(random.IntN(60_000)) * time.Microsecond) // the random moment
		relays[i].Kill()
		if log := relays[i].Log(); strings.Contains(log, "pgherald: error") {
			t.Fatalf("the relay had stopped by itself:\n%s", log)
		}
		kills++
		launch(i)
	}
	for i := range relays {
		launch(i)
		kill(i) // during the first start
	}

	rounds := 6 + total/2000
	for round := range rounds {
		if round%4 != 3 { // mostly strike relays at work, and sometimes relays that are starting
			for _, relay := range relays {
				relay.AwaitLog(`msg="relay is `)
			}
		}
		edge := func(round int) int { return old + (total-old)*round/rounds/crashWriters*crashWriters }
		first, last := edge(round), edge(round+1)-1
		if round == rounds-1 {
			last = total - 1
		}
		ctx, cancel := context.WithTimeout(t.Context(), 2*pgtest.Patience)
		var writers errgroup.Group
		for w := range crashWriters {
			own := rand.New(rand.NewPCG(random.Uint64(), 0))
			writers.Go(func() error { return writeCrashEvents(ctx, dsn, own, first+w, last) })
		}
		time.Sleep(time.Duration(random.IntN(40_000)) * time.Microsecond)
		switch round % 6 {
		case 1:
			server.Crash()
			fallthrough
		case 4:
			if err := server.Restart(t.Context()); err != nil {
				t.Fatal(err)
			}
			restarts++
		case 2:
			broker.Restart()
			restarts++
		}
		// After a restart one relay lives on, and has to recover by itself.
		kill(random.IntN(2))
		if round%3 == 0 {
			kill(random.IntN(2))
		}
		err := writers.Wait()
		if cancel(); err != nil {
			t.Fatal(err)
		}
	}

	// Within a batch a message can overtake those of other aggregates. Once one
	// has arrived, the next is in a later batch, and all before it have arrived.
	conn, js := pgtest.Connect(t, dsn), broker.Connect()
	for _, kind := range []string{"late", "last"} {
		pgtest.Exec(t, dsn, fmt.Sprintf(insertCrashEvents, crashAggregates, kind, total, total, 1))
		total++
		pgtest.Eventually(t, "the "+kind+" event is a job and a message", func() bool {
			stream, err := js.Stream(t.Context(), "pgherald_r1")
			if err == nil {
				_, err = stream.GetLastMsgForSubject(t.Context(), "r1."+kind)
			}
			return err == nil && relayQuery[bool](t, conn, "SELECT EXISTS (SELECT FROM pgherald.jobs WHERE kind = '"+kind+"')")
		})
	}
	jobs := relayQuery[[]int](t, conn, "SELECT array_agg(args::int ORDER BY id) FROM pgherald.jobs")
	if repeats := wantEachInOrder(t, "jobs", jobs, total); repeats > 0 {
		t.Errorf("%d jobs are repeats", repeats)
	}
	var messages []int
	for _, message := range broker.Messages("pgherald_r1") {
		var n int
		if err := json.Unmarshal(message.Data(), &n); err != nil {
			t.Fatal(err)
		}
		messages = append(messages, n)
	}
	repeats := wantEachInOrder(t, "messages", messages, total)
	if n := relayQuery[int](t, conn, "SELECT count(*) FROM pgherald.relay_set_aside"); n > 0 {
		t.Errorf("%d rows were set aside", n)
	}
	t.Logf("%d events, %d kills, %d restarts, %d repeated messages", total, kills, restarts, repeats)
}
