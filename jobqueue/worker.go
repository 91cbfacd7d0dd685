package jobqueue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/scheduler"
)

// WorkerConfig configures a [Worker]. Only Queues is required.
type WorkerConfig struct {
	// Queues gives, for each queue to work on, how many of its jobs may run at once: 1 to 100,000.
	Queues map[string]int
	// Lease is how long the jobs of a dead worker wait for another. A live worker extends
	// it by itself. Between 100 ms and 7 days. Default: 30 s.
	Lease time.Duration
	// Timeout ends a handler's context. If the handler ignores that, its lease is left to
	// expire, and it keeps its slot. Negative: none. Default: 10 minutes.
	Timeout time.Duration
	// ShutdownTimeout is how long running handlers may go on once Run's context has ended.
	// Then their contexts end, and jobs that they fail are released. Default: 20 s.
	ShutdownTimeout time.Duration
	// PollInterval makes an idle worker claim this often, and keeps it from listening. It is for poolers
	// through which LISTEN does not work. Default: an idle worker waits to be rung.
	PollInterval time.Duration
	// DisableScheduler leaves delays, retries, takeovers, periodic jobs and retention to
	// `pgherald serve` or to other workers. By default a worker steps in when nobody does them.
	DisableScheduler bool
	// Middleware runs around every handler, the first outermost.
	Middleware []Middleware
	// Name is recorded in the jobs that this worker starts. At most 255 bytes. Default: "host:pid".
	Name string
	// Logger gets the handlers' errors, and connection trouble. Default: slog.Default().
	Logger *slog.Logger
}

const (
	maxSlots       = 100_000
	connectTimeout = 10 * time.Second
	// lastWords is how long cancelled handlers have to return, and their results to be stored.
	lastWords = 5 * time.Second
)

var queueName = regexp.MustCompile(`^[a-z0-9_]{1,49}$`)

// Worker runs the jobs of some queues. Register handlers with [Handle] or [HandleTx], then call [Worker.Run].
type Worker struct {
	pool     *pgxpool.Pool
	config   WorkerConfig
	handlers map[string]func(context.Context, *attempt) error
	started  atomic.Bool
	runners  map[string]*runner // by channel
	leases   leases
	remind   time.Duration

	// These are set before the first claim.
	shared *pgxpool.Pool // for the attempts' short statements
	role   string        // that the pool's hooks take, or ""
}

// NewWorker returns a worker that takes the transactions of [HandleTx] from pool. So that
// busy handlers cannot starve it, it opens connections of its own with the pool's
// configuration: one for each queue, one to listen and extend leases, one for the scheduler,
// and up to four for progress, steps and waits.
func NewWorker(pool *pgxpool.Pool, config WorkerConfig) (*Worker, error) {
	config.Queues = maps.Clone(config.Queues)
	config.Middleware = slices.Clone(config.Middleware)
	config.Lease = cmp.Or(config.Lease, 30*time.Second)
	config.Timeout = cmp.Or(config.Timeout, 10*time.Minute)
	config.ShutdownTimeout = cmp.Or(config.ShutdownTimeout, 20*time.Second)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	if config.Name == "" {
		host, _ := os.Hostname() // the process id alone still says something
		config.Name = fmt.Sprintf("%.200s:%d", escapeToASCII(host), os.Getpid())
	}
	if pool == nil {
		return nil, errors.New("new worker: the pool is nil")
	}
	if err := config.validate(); err != nil {
		return nil, fmt.Errorf("new worker: %w", err)
	}
	w := &Worker{pool: pool, config: config, remind: scheduler.DefaultRemind,
		handlers: map[string]func(context.Context, *attempt) error{}, runners: map[string]*runner{}}
	w.leases.held = map[claim]*attempt{}
	for queue, slots := range config.Queues {
		w.runners["pgherald_jobs_"+queue] = newRunner(w, queue, slots)
	}
	return w, nil
}

func (c WorkerConfig) validate() error {
	for queue, slots := range c.Queues {
		if !queueName.MatchString(queue) {
			return fmt.Errorf("a queue must be 1 to 49 characters of a-z, 0-9 and _, got %q", queue)
		}
		if slots < 1 || slots > maxSlots {
			return fmt.Errorf("the concurrency of queue %s must be between 1 and %d, got %d", queue, maxSlots, slots)
		}
	}
	switch {
	case len(c.Queues) == 0:
		return errors.New("the field Queues must name at least one queue")
	case c.Lease < 100*time.Millisecond || c.Lease > 7*24*time.Hour:
		return fmt.Errorf("the field Lease must be between 100ms and 7 days, got %s", c.Lease)
	case c.ShutdownTimeout < 0:
		return fmt.Errorf("the field ShutdownTimeout must not be negative, got %s", c.ShutdownTimeout)
	case c.PollInterval < 0:
		return fmt.Errorf("the field PollInterval must not be negative, got %s", c.PollInterval)
	}
	return nil
}

// Run works until ctx ends, then stops claiming, waits for the handlers and stores their
// results. It returns an error if it cannot start, or if at shutdown it had to leave jobs
// to their leases. In between it outlasts any outage. A worker runs only once.
func (w *Worker) Run(ctx context.Context) error {
	if w.started.Swap(true) {
		return errors.New("run worker: Run was called before")
	}
	if len(w.handlers) == 0 {
		return errors.New("run worker: it has no handlers, and would fail every job")
	}
	if err := w.checkAccess(ctx); err != nil && ctx.Err() == nil {
		return wrap("run worker", err)
	}
	closeShared, err := w.openShared(ctx)
	if err != nil {
		return wrap("run worker", err)
	}
	defer closeShared()

	// Shutdown ends these in turn: claims (ctx), handlers, then everything else.
	alive, quit := context.WithCancel(context.WithoutCancel(ctx))
	handlers, interrupt := context.WithCancelCause(context.WithoutCancel(ctx))
	var support, runners sync.WaitGroup
	defer support.Wait()
	defer quit()
	defer interrupt(errShutdown)

	support.Go(func() { w.keep(alive, "listener", w.listen) })
	support.Go(func() { w.watchLeases(alive) })
	if !w.config.DisableScheduler {
		clock := &scheduler.Scheduler{Connect: w.connectScheduler, Remind: w.remind, Poll: w.config.PollInterval}
		support.Go(func() { w.keep(ctx, "scheduler", clock.Run) })
	}
	support.Go(func() {
		<-ctx.Done()
		if pause(alive, w.config.ShutdownTimeout) {
			interrupt(errShutdown)
			pause(alive, lastWords)
			quit()
		}
	})
	var abandoned atomic.Int64
	for _, r := range w.runners {
		runners.Go(func() { abandoned.Add(int64(r.run(ctx, handlers, alive))) })
	}
	runners.Wait()
	if n := abandoned.Load(); n > 0 {
		return fmt.Errorf("stop worker: %d jobs were still running or unrecorded, and will run again when their leases expire", n)
	}
	return nil
}

// checkAccess turns a wrong address, a missing schema or a missing grant into an error at the start.
func (w *Worker) checkAccess(ctx context.Context) error {
	conn, err := w.connect(ctx, nil)
	if err != nil {
		return err
	}
	defer scheduler.Close(conn)
	if err := CheckSchema(ctx, conn); err != nil {
		return err
	}
	return scheduler.Transact(ctx, conn, func(batch *pgx.Batch) {
		batch.Queue("SELECT pgherald._exchange('any', '{}', '{}', 0, '1s', false, $1)", w.config.Name)
		batch.Queue("SELECT coalesce(nullif(current_setting('role'), 'none'), '')").QueryRow(func(row pgx.Row) error { return row.Scan(&w.role) })
	})
}

// keep restarts a part that works until its connection fails.
func (w *Worker) keep(ctx context.Context, part string, run func(context.Context) error) {
	var backoff scheduler.Backoff
	for {
		if err := run(ctx); ctx.Err() == nil {
			w.config.Logger.Warn("job worker will reconnect", "part", part, "error", err)
		}
		if !backoff.Sleep(ctx) {
			return
		}
	}
}

// pause reports whether d passed before ctx ended.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
