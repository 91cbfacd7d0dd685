package soak_test

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgproto3/v2"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/jobqueue"
)

func (s *soak) createSchema() {
	conn := pgtest.Connect(s.t, s.postgres.DSN(database))
	if _, _, err := jobqueue.Migrate(s.t.Context(), conn); err != nil {
		s.t.Fatal(err)
	}
	pgtest.Exec(s.t, s.postgres.DSN(database), fmt.Sprintf(`
		CREATE TABLE counter AS SELECT 0::bigint AS n;
		CREATE TABLE effect(id serial, key text, n bigint);
		CREATE ROLE tenant;
		CREATE TABLE secret AS SELECT i::text AS owner FROM generate_series(0, %d) i;
		GRANT SELECT ON secret TO tenant;
		ALTER TABLE secret ENABLE ROW LEVEL SECURITY;
		CREATE POLICY own ON secret USING (owner = current_setting('app.tenant'))`, tenantCount))
}

// visit logs in, which may be refused during a fault, and calls work.
func (s *soak) visit(work func(*rawclient.Client), parameters ...string) {
	c, err := rawclient.Dial(s.proxy.Addr, pgtest.Patience)
	if err != nil {
		s.t.Error(err)
		return
	}
	defer c.Close()
	if s.succeeded(c.Start(rawclient.Version30, append([]string{"user", "postgres", "database", database}, parameters...)...)) {
		work(c)
	}
}

// succeeded accepts an error that a fault explains. It does not accept silence, or a connection closed without a reason.
func (s *soak) succeeded(reply rawclient.Messages) bool {
	if reply.Err() == nil {
		return true
	}
	reports := reply.Only("E")
	if len(reports) == 0 || reply[len(reply)-1].Kind == rawclient.Silent || !strings.Contains(" 08 53 57 ", " "+reports[0].Code[:2]+" ") {
		s.t.Errorf("no fault explains %v", reply.Without("AS"))
	}
	return false
}

// publish numbers its notifications by a row, so that each number commits once, whichever replies are lost.
func (s *soak) publish(ctx context.Context) {
	repeat(ctx, 200*time.Millisecond, func() {
		s.visit(func(c *rawclient.Client) {
			for pause(ctx, 200*time.Millisecond) {
				n := s.acknowledged.Load() + 1
				s.started.Store(n)
				if !s.succeeded(c.Query(fmt.Sprintf("UPDATE counter SET n = %d WHERE n = %d RETURNING pg_notify('sequence', n::text)", n, n-1))) {
					return
				}
				s.acknowledged.Store(n)
			}
		})
	})
}

// listen stays for a while, and must hear each number from its LISTEN on, or be told.
func (s *soak) listen(ctx context.Context, id int) {
	onLoss, subscribe := "close", "LISTEN sequence"
	if id%4 == 0 {
		onLoss = "warn"
	}
	switch id % 50 {
	case 1, 4:
		subscribe = "BEGIN; LISTEN sequence; COMMIT"
	case 2:
		subscribe = "DO $$BEGIN LISTEN sequence; END$$"
	}
	s.visit(func(c *rawclient.Client) {
		lowest := s.acknowledged.Load() + 1
		early := c.Query(subscribe)
		if !s.succeeded(early) {
			return
		}
		highest := s.started.Load() + 1
		s.listening.Add(1)
		defer s.listening.Add(-1)
		early = early.Only("AN")
		for stay := 20 + rand.N(80); stay > 0 && ctx.Err() == nil; stay-- {
			if len(early) == 0 {
				early = c.Next(1)
			}
			m := early[0]
			early = early[1:]
			n, _ := strconv.ParseInt(m.Payload, 10, 64)
			switch {
			case m.Kind == 'A' && n >= lowest && n <= highest:
				s.deliveries.Add(1)
				lowest, highest = n+1, n+1
			case m.Kind == 'N' && onLoss == "warn" && strings.Contains(m.Text, "notifications"):
				s.told.Add(1)
				highest = 1 << 62
			case m.Kind == 'E' && m.Severity == "FATAL" && (onLoss == "close" || strings.Contains(m.Text, "pgherald is shutting down")):
				s.told.Add(1)
				return
			default:
				s.t.Errorf("listener %d (%s, on_loss %s) expected a number from %d to %d and got %v", id, subscribe, onLoss, lowest, highest, m)
				return
			}
		}
	}, "pgherald.on_loss", onLoss)
}

// beTenant may fail in a fault, but must never see a row, setting or statement of another.
func (s *soak) beTenant(ctx context.Context, id int) {
	s.visit(func(c *rawclient.Client) {
		c.Queue(&pgproto3.Query{String: fmt.Sprintf("SET ROLE tenant; SET app.tenant = %d", id)})
		if !s.succeeded(c.Replies(&pgproto3.Parse{Name: "mine", Query: fmt.Sprintf(
			"SELECT concat_ws(' ', owner, %d, current_user, current_setting('application_name')) FROM secret", id)}, &pgproto3.Sync{})) {
			return
		}
		for stay := rand.N(200); stay > 0 && pause(ctx, 20*time.Millisecond); stay-- {
			reply := c.Replies(&pgproto3.Bind{PreparedStatement: "mine"}, &pgproto3.Execute{}, &pgproto3.Sync{})
			if !s.succeeded(reply) {
				if reply[len(reply)-1].Last() {
					return
				}
				continue // a client that the fault has left connected must still be itself
			}
			if s.tenantChecks.Add(1); fmt.Sprint(reply.Column()) != fmt.Sprintf("[%d %[1]d tenant app%d]", id, id%2) {
				s.t.Errorf("tenant %d got %v", id, reply)
				return
			}
		}
	}, "application_name", fmt.Sprint("app", id%2))
}

// runPgbench does not mind an abort, which is what pgbench does in a fault: checkTables judges its work.
func (s *soak) runPgbench(ctx context.Context, args ...string) {
	output, err := exec.CommandContext(ctx, filepath.Join(s.bin, "pgbench"), append(args, s.proxy.DSN(database))...).CombinedOutput()
	if err != nil && args[0] == "-i" {
		s.t.Fatalf("pgbench: %v\n%s", err, output)
	}
}

func (s *soak) newPool() *pgxpool.Pool {
	pool, err := pgxpool.New(context.Background(), s.proxy.DSN(database))
	if err != nil {
		panic(err) // it only parses the DSN
	}
	return pool
}

func (s *soak) enqueueJobs(ctx context.Context) {
	pool := s.newPool()
	defer pool.Close()
	repeat(ctx, 40*time.Millisecond, func() {
		n := s.jobs.Load() + 1
		job := jobqueue.Spec{Queue: "soak", Kind: "effect", Args: n, Key: fmt.Sprint(n % 10), DedupeKey: fmt.Sprint(n), MaxAttempts: 1000}
		if _, err := jobqueue.Enqueue(s.t.Context(), pool, job); err == nil {
			s.jobs.Store(n)
		}
	})
}

func (s *soak) workJobs(ctx context.Context) {
	pool := s.newPool()
	defer pool.Close()
	worker, err := jobqueue.NewWorker(pool, jobqueue.WorkerConfig{Queues: map[string]int{"soak": 3}, Lease: 3 * time.Second, Logger: slog.New(slog.DiscardHandler)})
	if err == nil {
		jobqueue.HandleTx(worker, "effect", func(ctx context.Context, tx pgx.Tx, job *jobqueue.Job[int64]) error {
			_, err := tx.Exec(ctx, "INSERT INTO effect(key, n) VALUES ($1, $2)", job.Key, job.Args)
			return err
		})
		err = worker.Run(ctx)
	}
	if err != nil {
		s.t.Errorf("the worker: %v", err)
	}
}

// checkTables requires each job's effect once and in order, and pgbench's books to balance.
func (s *soak) checkTables() (transactions int) {
	s.until("every job has run", "SELECT count(DISTINCT n) = $1 FROM effect WHERE n <= $1", s.jobs.Load())
	ctx, conn := s.t.Context(), pgtest.Connect(s.t, s.postgres.DSN(database))
	var misplaced int
	var balanced bool
	err := conn.QueryRow(ctx, `SELECT
		(SELECT count(*) FROM (SELECT n - lag(n) OVER (PARTITION BY key ORDER BY id) AS step FROM effect) e WHERE step <> 10),
		count(*),
		coalesce(sum(delta), 0) = ALL (VALUES ((SELECT sum(abalance) FROM pgbench_accounts)),
			((SELECT sum(tbalance) FROM pgbench_tellers)), ((SELECT sum(bbalance) FROM pgbench_branches)))
		FROM pgbench_history`).Scan(&misplaced, &transactions, &balanced)
	if err != nil || misplaced > 0 || !balanced {
		s.t.Errorf("%d jobs ran twice or out of order; pgbench balanced: %t; error: %v", misplaced, balanced, err)
	}
	return transactions
}
