package channels_test

import (
	"context"
	"flag"
	"fmt"
	"iter"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/pgherald/pgherald/fanout/pgheraldv1"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/jobqueue/channels"
)

var stressRounds = flag.Int("rounds", 1, "how often the stress test goes through its faults")

const lastMessage = "the end"

// stress has writers that record each message in the table sent, in the transaction that publishes it.
type stress struct {
	*fixture
	postgres         *localpg.Server
	sequencer, proxy *cmdtest.Process
	furthest         atomic.Int64 // the highest position that a subscriber has seen
}

func TestEveryCommittedMessageArrivesOnceAndInOrderThroughFaults(t *testing.T) {
	t.Parallel()
	s := &stress{postgres: pgtest.Start(t, localpg.Options{})}
	s.fixture = fixtureAt(t, "postgres", s.postgres.DSN("postgres"))
	s.ctx = t.Context() // many rounds take long, and each wait has its own limit
	s.Exec("CREATE TABLE sent (payload text NOT NULL)")
	s.sequencer = cmdtest.Serve(t, s.dsn)
	s.Await("1", leaders)
	s.proxy = cmdtest.Serve(t, s.dsn, "--listen", pgtest.FreeAddr(t), "--grpc-listen", pgtest.FreeAddr(t))

	writing, stopWriting := context.WithCancel(s.ctx)
	reading, stopReading := context.WithCancel(s.ctx)
	var writers, readers sync.WaitGroup
	defer func() { stopWriting(); stopReading(); writers.Wait(); readers.Wait() }()
	for id := range 6 {
		writers.Go(func() { s.write(writing, id) })
	}
	direct, proxied, hub := s.client(s.dsn), s.client(s.proxy.DSN("postgres")), s.dial(s.proxy.GRPCAddr)
	routes := []route{direct.Subscribe, proxied.Subscribe, overGRPC(hub)}
	seen := make([][]string, 2*len(routes))
	for id := range seen {
		readers.Go(func() { seen[id] = s.read(reading, id, routes[id/2], id%2 == 1) })
	}

	for range *stressRounds {
		for _, fault := range []func(){s.killSequencer, s.killProxy, s.crashPostgres, s.killProxy, s.restartPostgres} {
			s.awaitProgress()
			fault()
		}
	}
	s.awaitProgress()
	stopWriting()
	writers.Wait()
	s.pool.Reset()
	s.Await("0", "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'writer'")
	s.Exec("WITH m AS (INSERT INTO sent VALUES ($1) RETURNING payload) SELECT pgherald.publish('a', payload) FROM m", lastMessage)
	defer time.AfterFunc(pgtest.Patience, stopReading).Stop()
	readers.Wait()

	s.Expect("0", `SELECT count(*) FROM ((TABLE sent EXCEPT ALL SELECT payload FROM pgherald._published)
		UNION ALL (SELECT payload FROM pgherald._published EXCEPT ALL TABLE sent)) differences`)
	s.Expect("0", `SELECT count(*) FROM (
		SELECT split_part(payload, ' ', 2)::int - lag(split_part(payload, ' ', 2)::int) OVER (PARTITION BY split_part(payload, ' ', 1) ORDER BY pos) AS step
		FROM pgherald._published WHERE payload <> $1) steps WHERE step <= 0`, lastMessage)
	s.Expect("true", "SELECT count(*) = max(pos) FROM pgherald._published")
	want := s.Text("SELECT string_agg(left(payload, 20), ',' ORDER BY pos) FROM pgherald._published")
	for id, got := range seen {
		if strings.Join(got, ",") != want {
			t.Errorf("subscriber %d saw %d messages, which are not the %d that were kept", id, len(got), strings.Count(want, ",")+1)
		}
	}
	t.Logf("%d messages through %d faults", len(seen[0]), 5**stressRounds)
}

func (s *stress) awaitProgress() {
	goal := s.furthest.Load() + 300
	pgtest.Eventually(s, "messages flow", func() bool { return s.furthest.Load() >= goal })
}

// killSequencer kills the first leader. Later on the proxy may lead, and is killed as well.
func (s *stress) killSequencer() {
	s.sequencer.Kill()
	s.sequencer = cmdtest.Serve(s, s.dsn)
}

func (s *stress) killProxy() {
	s.proxy.Kill()
	s.proxy = cmdtest.Serve(s, s.dsn, "--listen", s.proxy.Addr, "--grpc-listen", s.proxy.GRPCAddr)
}

func (s *stress) crashPostgres() {
	s.postgres.Crash()
	s.OK(s.postgres.Restart(s.ctx))
}

func (s *stress) restartPostgres() {
	s.postgres.Stop()
	s.OK(s.postgres.Restart(s.ctx))
}

// write numbers its messages, commits some late, and rolls some back.
func (s *stress) write(ctx context.Context, id int) {
	random := rand.New(rand.NewPCG(16, uint64(id)))
	for n := 0; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
		conn, err := pgx.Connect(ctx, s.dsn+"&application_name=writer")
		if err != nil {
			continue
		}
		for err == nil && ctx.Err() == nil {
			script := "BEGIN;"
			for range 1 + random.IntN(3) {
				n++
				payload := fmt.Sprintf("'%d %d ' || repeat('x', %d)", id, n, 9000*(random.IntN(50)/49))
				script += fmt.Sprintf("INSERT INTO sent VALUES (%s); SELECT pgherald.publish('a', %[1]s);", payload)
			}
			script += []string{"ROLLBACK", "SELECT pg_sleep(0.03); COMMIT", "COMMIT"}[min(random.IntN(8), 2)]
			_, err = conn.Exec(s.ctx, script)
		}
		_ = conn.Close(s.ctx)
	}
}

type route func(ctx context.Context, channel string, after int64) iter.Seq2[channels.Message, error]

// read returns the start of each payload. A fickle reader keeps leaving and coming back.
func (s *stress) read(ctx context.Context, id int, subscribe route, fickle bool) (seen []string) {
	random := rand.New(rand.NewPCG(17, uint64(id)))
	for {
		for m, err := range subscribe(ctx, "a", int64(len(seen))) {
			if err != nil || m.Position != int64(len(seen)+1) {
				s.Errorf("subscriber %d got position %d and %v after %d", id, m.Position, err, len(seen))
				return seen
			}
			if seen = append(seen, m.Payload[:min(len(m.Payload), 20)]); m.Payload == lastMessage {
				return seen
			}
			if m.Position > s.furthest.Load() {
				s.furthest.Store(m.Position)
			}
			if fickle && random.IntN(200) == 0 {
				break
			}
		}
	}
}

// overGRPC calls again while the hub is unavailable, as its callers must.
func overGRPC(hub pgheraldv1.NotificationsClient) route {
	return func(ctx context.Context, channel string, after int64) iter.Seq2[channels.Message, error] {
		return func(yield func(channels.Message, error) bool) {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			stream, err := hub.Subscribe(ctx, &pgheraldv1.SubscribeRequest{Database: "postgres", Channels: []string{channel}, After: map[string]int64{channel: after}})
			for err == nil {
				var event *pgheraldv1.SubscribeResponse
				event, err = stream.Recv()
				if n := event.GetNotification(); n != nil && !yield(channels.Message{Position: n.GetPosition(), Payload: n.GetText()}, nil) {
					return
				}
			}
			if status.Code(err) != codes.Unavailable {
				yield(channels.Message{}, err)
			}
			time.Sleep(20 * time.Millisecond)
		}
	}
}
