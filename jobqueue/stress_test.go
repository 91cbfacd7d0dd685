package jobqueue

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

var stressFor = flag.Duration("stress", 4*time.Second, "the least time for which the stress test enqueues and kills")

// The test binary plays the processes that get killed.
const (
	roleVariable = "JOBQUEUE_TEST_ROLE"
	dsnVariable  = "JOBQUEUE_TEST_DSN"
)

var levels = []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable}

// Each effect notes how many of its key's effects it could see. If the key's jobs
// run one at a time, that is its place in the key; if two overlap, they note the same.
const effectSQL = "INSERT INTO effects SELECT $1, $2, (SELECT count(*) FROM effects WHERE key = $2), $3"

func playRole(role, dsn string) error {
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // ends when the test does
		os.Exit(1)
	}()
	ctx := context.Background()
	if role == "scheduler" {
		return newScheduler(dsn).Run(ctx)
	}
	pool, err := pgxpool.New(ctx, dsn)
	if err != nil {
		return err
	}
	w, err := NewWorker(pool, WorkerConfig{Queues: map[string]int{"q": 8}, Lease: time.Second, DisableScheduler: true, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return err
	}
	Handle(w, "transactional", func(ctx context.Context, job *Job[any]) error {
		return pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: levels[job.Attempt%3]}, func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, effectSQL, job.ID, job.Key, false); err != nil {
				return err
			}
			if err := job.Complete(ctx, tx); err != nil || rand.IntN(10) > 0 {
				return err
			}
			return errors.New("a failure after completing")
		})
	})
	// This kind is completed in batches, so it may run twice and has to be idempotent.
	Handle(w, "batched", func(ctx context.Context, job *Job[any]) error {
		_, err := pool.Exec(ctx, effectSQL+` FROM pgherald.jobs WHERE id = $1 AND attempt = $4 AND status = 'in_progress'
			ON CONFLICT DO NOTHING`, job.ID, job.Key, true, job.Attempt)
		return err
	})
	return w.Run(ctx)
}

// sent places a committed job's enqueue and commit on a clock that all enqueuers share.
type sent struct{ id, enqueuing, committed int64 }

func TestStress(t *testing.T) {
	f := emptyFixture(t).migrated()
	f.exec(`CREATE TABLE effects (id bigint, key text, place bigint, idempotent boolean);
		CREATE UNIQUE INDEX ON effects (id) WHERE idempotent; CREATE INDEX ON effects (key);
		CREATE TABLE sent (id bigint, enqueuing bigint, committed bigint);
		SELECT pgherald.configure('retry_base', '10 ms'), pgherald.configure('retry_max', '50 ms')`)
	self, err := os.Executable()
	f.ok(err)
	launch := func(role string) *cmdtest.Process {
		cmd := exec.Command(self)
		cmd.Env = append(os.Environ(), roleVariable+"="+role, dsnVariable+"="+f.dsn)
		_, err := cmd.StdinPipe()
		f.ok(err)
		return cmdtest.LaunchCommand(t, cmd)
	}
	roles := []string{"worker", "worker", "scheduler", "worker", "scheduler"}
	processes := make([]*cmdtest.Process, len(roles))
	for i, role := range roles {
		processes[i] = launch(role)
	}

	var clock atomic.Int64
	var stopping atomic.Bool
	var enqueuers sync.WaitGroup
	defer enqueuers.Wait()
	defer stopping.Store(true)
	committed := make([][]sent, 9)
	for i := range committed {
		conn := pgtest.Connect(t, f.dsn)
		enqueuers.Go(func() {
			for random := rand.New(rand.NewPCG(1, uint64(i))); !stopping.Load(); {
				jobs, err := enqueueSome(t.Context(), conn, levels[i%3], random, &clock)
				if err != nil {
					t.Error(err)
					return
				}
				committed[i] = append(committed[i], jobs...)
			}
		})
	}

	const takeoversSQL = "SELECT count(*) FROM pgherald._errors WHERE error LIKE 'the lease expired%'"
	kills := 0
	for began := time.Now(); time.Since(began) < *stressFor || kills < 2*len(roles) || f.text(takeoversSQL) == "0"; kills++ {
		if time.Since(began) > *stressFor+pgtest.Patience {
			t.Fatal("no kill hit a running job")
		}
		time.Sleep(100*time.Millisecond + rand.N(400*time.Millisecond))
		victim := kills % len(roles)
		processes[victim].Kill()
		processes[victim] = launch(roles[victim])
	}
	stopping.Store(true)
	enqueuers.Wait()

	// Nothing polls and nothing reminds, so a stranded key or a lost wake-up stops the progress.
	for left := f.text(unfinishedSQL); left != "0"; {
		before := left
		pgtest.Eventually(t, "one of "+before+" jobs finishes", func() bool {
			time.Sleep(100 * time.Millisecond)
			left = f.text(unfinishedSQL)
			return left != before
		})
	}
	var rows [][]any
	for _, jobs := range committed {
		for _, job := range jobs {
			rows = append(rows, []any{job.id, job.enqueuing, job.committed})
		}
	}
	_, err = f.pool.CopyFrom(t.Context(), pgx.Identifier{"sent"}, []string{"id", "enqueuing", "committed"}, pgx.CopyFromRows(rows))
	f.ok(err)
	f.exec("ANALYZE")
	t.Logf("%d jobs, %d kills, %s takeovers", len(rows), kills, f.text(takeoversSQL))
	for fault, query := range map[string]string{
		"lost, or not committed": "SELECT id FROM sent FULL JOIN pgherald.jobs USING (id) WHERE status IS DISTINCT FROM 'completed' OR committed IS NULL",
		"not one effect":         "SELECT id FROM sent FULL JOIN effects USING (id) GROUP BY id HAVING count(place) <> 1 OR count(committed) <> 1",
		"overlapped":             "SELECT min(id) FROM effects WHERE key <> '' GROUP BY key, place HAVING count(*) > 1",
		"overtaken after its commit": `SELECT id FROM (
			SELECT id, committed, max(enqueuing) OVER (PARTITION BY key ORDER BY place) AS latest
			FROM effects JOIN sent USING (id) WHERE key <> '') ran WHERE latest > committed`,
		"overtaken within its transaction": `SELECT id FROM (
			SELECT id, enqueuing, max(enqueuing) OVER (PARTITION BY key, committed ORDER BY place) AS latest
			FROM effects JOIN sent USING (id) WHERE key <> '') ran WHERE latest > enqueuing`,
	} {
		if ids := f.text("SELECT array_agg(id) FROM (" + query + " LIMIT 10) faulty(id)"); ids != "NULL" {
			t.Errorf("%s: jobs %s", fault, ids)
		}
	}
}

// enqueueSome runs one transaction, which may dawdle or roll back, and returns what it committed.
func enqueueSome(ctx context.Context, conn *pgx.Conn, level pgx.TxIsoLevel, random *rand.Rand, clock *atomic.Int64) ([]sent, error) {
	tx, err := conn.BeginTx(ctx, pgx.TxOptions{IsoLevel: level})
	if err != nil {
		return nil, err
	}
	specs := make([]Spec, 1+random.IntN(3))
	jobs := make([]sent, len(specs))
	for i := range specs {
		specs[i] = Spec{Queue: "q", Kind: []string{"transactional", "batched"}[random.IntN(2)], Priority: random.IntN(3), MaxAttempts: 10000}
		if key := random.IntN(1 + random.IntN(40)); key > 0 {
			specs[i].Key = strconv.Itoa(key)
		}
		if random.IntN(20) == 0 {
			specs[i].RunAt = time.Now().Add(50 * time.Millisecond)
		}
		jobs[i].enqueuing = clock.Add(1)
	}
	var ids []int64
	if random.IntN(2) == 0 {
		ids, err = EnqueueMany(ctx, tx, specs)
	}
	for len(ids) < len(specs) && err == nil {
		var id int64
		id, err = Enqueue(ctx, tx, specs[len(ids)])
		ids = append(ids, id)
	}
	if err != nil {
		return nil, fmt.Errorf("at %s: %w", level, err)
	}
	time.Sleep(time.Duration(random.IntN(80)) * time.Millisecond)
	if random.IntN(5) == 0 {
		return nil, tx.Rollback(ctx)
	}
	err = tx.Commit(ctx)
	at := clock.Add(1)
	for i, id := range ids {
		jobs[i].id, jobs[i].committed = id, at
	}
	return jobs, err
}
