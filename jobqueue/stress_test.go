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

// An attempt notes whether its job has a predecessor that is not completed.
const earlySQL = `INSERT INTO early SELECT id FROM pgherald._options o, unnest(after) p
	WHERE id = $1 AND (SELECT status FROM pgherald._outcomes WHERE id = p) IS DISTINCT FROM 'completed'`

// A unique job notes how many of the transactions that asked for it, and how many of its twins' effects, it could see.
const refreshSQL = `INSERT INTO refreshes SELECT $1, $2, (SELECT count(*) FROM changes WHERE id = $1), (SELECT count(*) FROM refreshes WHERE unique_key = $2)`

const (
	stressMaxRunning       = 12
	stressRate             = 20 // in 50 ms
	stressTenantMaxRunning = 3
	stressTenantRate       = 6 // in 50 ms
)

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
		if _, err := pool.Exec(ctx, earlySQL, job.ID); err != nil {
			return err
		}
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
		if _, err := pool.Exec(ctx, earlySQL, job.ID); err != nil {
			return err
		}
		_, err := pool.Exec(ctx, effectSQL+` FROM pgherald.jobs WHERE id = $1 AND attempt = $4 AND status = 'in_progress'
			ON CONFLICT DO NOTHING`, job.ID, job.Key, true, job.Attempt)
		return err
	})
	HandleTx(w, "unique", func(ctx context.Context, tx pgx.Tx, job *Job[string]) error {
		if _, err := tx.Exec(ctx, earlySQL, job.ID); err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, refreshSQL, job.ID, job.Args); err != nil || rand.IntN(10) > 0 {
			return err
		}
		return errors.New("a failure, which may meet a duplicate")
	})
	Handle(w, "workflow", func(ctx context.Context, job *Job[any]) error { return playWorkflow(ctx, pool, job) })
	return w.Run(ctx)
}

// playWorkflow has a step, a wait for the signal that is named after the job, and another step. Each step's
// effect commits with it, at one of the isolation levels, and the wait's outcome is the job's result.
func playWorkflow(ctx context.Context, pool *pgxpool.Pool, job *Job[any]) error {
	step := func(name string) error {
		return job.StepTx(ctx, name, nil, func(ctx context.Context, tx pgx.Tx) error {
			_, err := tx.Exec(ctx, fmt.Sprintf("SET TRANSACTION ISOLATION LEVEL %s; INSERT INTO stepped VALUES (%d, '%s')", levels[rand.IntN(3)], job.ID, name))
			return err
		})
	}
	if err := step("charge"); err != nil {
		return err
	}
	var payload int64
	if _, err := job.AwaitSignal(ctx, strconv.FormatInt(job.ID, 10), 0, &payload); err != nil {
		return err
	}
	if err := step("ship"); err != nil || rand.IntN(10) > 0 {
		job.Result = payload
		return err
	}
	return errors.New("a failure after the steps")
}

// runWorkflows enqueues workflows, and signals each a moment later, so that signals come before, during and after the suspension.
func runWorkflows(ctx context.Context, conn *pgx.Conn, stopping *atomic.Bool) error {
	for random := rand.New(rand.NewPCG(2, 0)); !stopping.Load(); {
		id, err := Enqueue(ctx, conn, Spec{Queue: "q", Kind: "workflow", Tenant: "flow", Priority: -1, MaxAttempts: 10000})
		if err != nil {
			return err
		}
		time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
		err = pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: levels[random.IntN(3)]}, func(tx pgx.Tx) error {
			_, err := Signal(ctx, tx, strconv.FormatInt(id, 10), id)
			time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// sent places a committed job's enqueue and commit on a clock that all enqueuers share.
type sent struct{ id, enqueuing, committed int64 }

func TestStress(t *testing.T) {
	f := emptyFixture(t).migrated()
	f.Exec(`CREATE TABLE effects (id bigint, key text, place bigint, idempotent boolean);
		CREATE UNIQUE INDEX ON effects (id) WHERE idempotent; CREATE INDEX ON effects (key);
		CREATE TABLE sent (id bigint, enqueuing bigint, committed bigint);
		CREATE TABLE early (id bigint);
		CREATE TABLE changes (id bigint, unique_key text);
		CREATE TABLE refreshes (id bigint, unique_key text, changes bigint, place bigint);
		CREATE TABLE stepped (id bigint, name text);
		CREATE TABLE starts (id bigint, tenant text, at timestamptz, running bigint, of_tenant bigint);
		CREATE FUNCTION note_start() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			INSERT INTO public.starts SELECT NEW.id, NEW.tenant, NEW.started_at, count(*), count(*) FILTER (WHERE tenant = NEW.tenant)
			FROM pgherald._heads WHERE queue = 'q' AND state = 'running' HAVING bool_or(id = NEW.id); -- unless the claim has turned it back
			RETURN NULL;
		END $$;
		CREATE CONSTRAINT TRIGGER note_start AFTER INSERT OR UPDATE OF started_at ON pgherald._heads INITIALLY DEFERRED
			FOR EACH ROW WHEN (NEW.state = 'running') EXECUTE FUNCTION note_start();
		SELECT pgherald.configure('retry_base', '10 ms'), pgherald.configure('retry_max', '50 ms')`)
	f.OK(LimitQueue(t.Context(), f.pool, "q", Limits{MaxRunning: stressMaxRunning, Rate: stressRate, Per: 50 * time.Millisecond}))
	f.OK(LimitTenants(t.Context(), f.pool, "q", Limits{MaxRunning: stressTenantMaxRunning, Rate: stressTenantRate, Per: 50 * time.Millisecond}))
	self, err := os.Executable()
	f.OK(err)
	launch := func(role string) *cmdtest.Process {
		cmd := exec.Command(self)
		cmd.Env = append(os.Environ(), roleVariable+"="+role, dsnVariable+"="+f.dsn)
		_, err := cmd.StdinPipe()
		f.OK(err)
		return cmdtest.LaunchCommand(t, cmd)
	}
	roles := []string{"worker", "worker", "scheduler", "worker", "scheduler"}
	processes := make([]*cmdtest.Process, len(roles))
	for i, role := range roles {
		processes[i] = launch(role)
	}

	var clock, latest atomic.Int64
	var stopping atomic.Bool
	var enqueuers sync.WaitGroup
	defer enqueuers.Wait()
	defer stopping.Store(true)
	committed := make([][]sent, 9)
	for i := range committed {
		conn := pgtest.Connect(t, f.dsn)
		enqueuers.Go(func() {
			for random := rand.New(rand.NewPCG(1, uint64(i))); !stopping.Load(); {
				jobs, err := enqueueSome(t.Context(), conn, levels[i%3], random, &clock, latest.Load())
				if state := sqlState(err); state == "40001" || state == "40P01" {
					_, err = conn.Exec(t.Context(), "ROLLBACK") // over a unique key
				} else if len(jobs) > 0 {
					latest.Store(jobs[0].id)
				}
				if err != nil {
					t.Error(err)
					return
				}
				committed[i] = append(committed[i], jobs...)
			}
		})
	}

	signaller := pgtest.Connect(t, f.dsn)
	enqueuers.Go(func() {
		if err := runWorkflows(t.Context(), signaller, &stopping); err != nil {
			t.Error(err)
		}
	})

	const takeoversSQL = "SELECT count(*) FROM pgherald._errors WHERE error LIKE 'the lease expired%'"
	kills := 0
	for began := time.Now(); time.Since(began) < *stressFor || kills < 2*len(roles) || f.Text(takeoversSQL) == "0"; kills++ {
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

	// A claim may have skipped a duplicate whose enqueue then rolled back, which is what reminders are for.
	f.Exec("SELECT pgherald._ring_ready()")
	// From here on nothing polls and nothing reminds, so a stranded key or a lost wake-up stops the progress.
	for left := f.Text(unfinishedSQL); left != "0"; {
		before := left
		pgtest.Eventually(t, "one of "+before+" jobs finishes", func() bool {
			time.Sleep(100 * time.Millisecond)
			left = f.Text(unfinishedSQL)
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
	f.OK(err)
	f.Exec("ANALYZE")
	t.Logf("%d jobs, %d kills, %s takeovers; %s", len(rows), kills, f.Text(takeoversSQL), f.Text(`SELECT format('%s waited, %s duplicates, at most %s running, %s suspensions',
		(SELECT count(after) FROM pgherald._options), (SELECT count(*) - count(DISTINCT id) FROM changes), (SELECT max(running) FROM starts),
		(SELECT sum(attempt - 1 - jsonb_array_length(errors)) FROM pgherald.jobs WHERE kind = 'workflow'))`))
	for fault, query := range map[string]string{
		"lost, or not committed":       "SELECT id FROM sent FULL JOIN (SELECT * FROM pgherald.jobs WHERE kind NOT IN ('unique', 'workflow')) j USING (id) WHERE status IS DISTINCT FROM 'completed' OR committed IS NULL",
		"not one effect":               "SELECT id FROM sent FULL JOIN effects USING (id) GROUP BY id HAVING count(place) <> 1 OR count(committed) <> 1",
		"started before a predecessor": "SELECT id FROM early",
		"missed its signal":            "SELECT id FROM pgherald.jobs WHERE kind = 'workflow' AND result IS DISTINCT FROM to_jsonb(id)",
		"did not run each step once": `SELECT id FROM pgherald.jobs LEFT JOIN stepped USING (id) WHERE kind = 'workflow'
			GROUP BY id HAVING string_agg(name, ' ' ORDER BY name) IS DISTINCT FROM 'charge ship'`,
		"over its tenant's max_running": "SELECT id FROM starts WHERE of_tenant > " + strconv.Itoa(stressTenantMaxRunning),
		"over its tenant's rate": `SELECT id FROM (SELECT id, at - lag(at, ` + strconv.Itoa(stressTenantRate) + `) OVER (PARTITION BY tenant ORDER BY at)
			FROM starts WHERE tenant IS NOT NULL) apart(id, gap) WHERE gap < '50 ms'`,
		"over max_running":                             "SELECT id FROM starts WHERE running > " + strconv.Itoa(stressMaxRunning),
		"over the rate":                                "SELECT id FROM (SELECT id, at - lag(at, " + strconv.Itoa(stressRate) + ") OVER (ORDER BY at) FROM starts) apart(id, gap) WHERE gap < '50 ms'",
		"unique, and not one effect":                   "SELECT id FROM (SELECT DISTINCT id, true AS asked FROM changes) c FULL JOIN refreshes USING (id) GROUP BY id HAVING count(place) <> 1 OR count(asked) <> 1",
		"overlapped its twin":                          "SELECT min(id) FROM refreshes GROUP BY unique_key, place HAVING count(*) > 1",
		"ran without seeing a duplicate's transaction": "SELECT id FROM refreshes r WHERE changes < (SELECT count(*) FROM changes WHERE id = r.id)",
		"overlapped":                                   "SELECT min(id) FROM effects WHERE key <> '' GROUP BY key, place HAVING count(*) > 1",
		"overtaken after its commit": `SELECT id FROM (
			SELECT id, committed, max(enqueuing) OVER (PARTITION BY key ORDER BY place) AS latest
			FROM effects JOIN sent USING (id) WHERE key <> '') ran WHERE latest > committed`,
		"overtaken within its transaction": `SELECT id FROM (
			SELECT id, enqueuing, max(enqueuing) OVER (PARTITION BY key, committed ORDER BY place) AS latest
			FROM effects JOIN sent USING (id) WHERE key <> '') ran WHERE latest > enqueuing`,
	} {
		if ids := f.Text("SELECT array_agg(id) FROM (" + query + " LIMIT 10) faulty(id)"); ids != "NULL" {
			t.Errorf("%s: jobs %s", fault, ids)
		}
	}
}

// enqueueSome runs one transaction, which may dawdle or roll back, and returns what it committed.
func enqueueSome(ctx context.Context, conn *pgx.Conn, level pgx.TxIsoLevel, random *rand.Rand, clock *atomic.Int64, recent int64) ([]sent, error) {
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
		specs[i].Tenant = []string{"", "a", "a", "b", "c"}[random.IntN(5)]
		if random.IntN(20) == 0 {
			specs[i].RunAt = time.Now().Add(50 * time.Millisecond)
		}
		if recent > 0 && random.IntN(4) == 0 {
			specs[i].After = AllOf(recent)
		}
		jobs[i].enqueuing = clock.Add(1)
	}
	var ids []int64
	if random.IntN(2) == 0 {
		ids, err = EnqueueMany(ctx, tx, specs)
	}
	for len(ids) < len(specs) && err == nil {
		if len(ids) > 0 && random.IntN(4) == 0 {
			specs[len(ids)].After = AllOf(ids...)
		}
		var id int64
		id, err = Enqueue(ctx, tx, specs[len(ids)])
		ids = append(ids, id)
	}
	if err == nil && random.IntN(3) == 0 {
		_, err = tx.Exec(ctx, `INSERT INTO changes SELECT pgherald.enqueue('q', 'unique', to_jsonb($1::text), max_attempts => 10000,
			run_at => clock_timestamp() + '10 ms', unique_key => $1, on_duplicate => $2, key => nullif($3, 0)::text, after => $4, tenant => 'b'), $1`,
			strconv.Itoa(random.IntN(8)), []string{"keep", "replace", "debounce"}[random.IntN(3)], -random.IntN(3), ids[:random.IntN(8)/7])
	}
	if err != nil {
		return nil, fmt.Errorf("at %s: %w", level, err)
	}
	time.Sleep(time.Duration(random.IntN(80)) * time.Millisecond)
	if random.IntN(5) == 0 {
		return nil, tx.Rollback(ctx)
	}
	if err := tx.Commit(ctx); err != nil {
		return nil, err
	}
	at := clock.Add(1)
	for i, id := range ids {
		jobs[i].id, jobs[i].committed = id, at
	}
	return jobs, nil
}
