package jobqueue

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgherald/pgherald/internal/scheduler"
)

const (
	exchangeTimeout = 30 * time.Second
	// A claim that also ends delays and leases costs more, and the scheduler has mostly done that.
	timersEvery  = time.Second
	recheckEvery = 250 * time.Millisecond
	// maxBatchBytes keeps a batch's results far below the 256 MiB that one jsonb value can hold.
	maxBatchBytes = 16 << 20
	// With more free slots than these, Postgres works on the next claim while the handlers of the last one run.
	// A tenant's new job waits for the claim in flight, and each job of a tenant takes longer to claim.
	maxClaim       = 1000
	maxTenantClaim = 500
	// A batch of this size is started beside the next claim.
	largeBatch = 200
)

// runner works one queue. It has one transaction in flight at a time, which stores every
// result that came in during the previous one and claims for the slots that they free.
// Batches therefore grow with the load, and a lone job waits for no timer.
type runner struct {
	*Worker
	queue    string
	slots    int
	rung     chan struct{}
	finished chan *attempt // never full: it holds all the slots

	// Only run's goroutine uses the rest.
	conn       *pgx.Conn
	running    int
	results    []*attempt       // not yet stored
	blocked    []*attempt       // results whose jobs an open transaction has locked
	recheck    <-chan time.Time // when to try those again
	recheckNow bool
	hopeful    bool // a claim may find something
	timersAt   time.Time
	hasTenants bool // the latest claim brought a job of a tenant
}

func newRunner(w *Worker, queue string, slots int) *runner {
	return &runner{Worker: w, queue: queue, slots: slots, rung: make(chan struct{}, 1), finished: make(chan *attempt, slots)}
}

func (r *runner) ring() {
	select {
	case r.rung <- struct{}{}:
	default:
	}
}

// run claims while `claims` lasts and stores results while `alive` does. It returns how many attempts it left unfinished.
func (r *runner) run(claims, handlers, alive context.Context) int {
	defer func() { scheduler.Close(r.conn) }()
	var poll <-chan time.Time
	if r.config.PollInterval > 0 {
		poll = time.Tick(r.config.PollInterval)
	}
	var backoff scheduler.Backoff
	for alive.Err() == nil {
		r.gather()
		want, stop := 0, claims.Done()
		if claims.Err() != nil {
			if stop = nil; r.unfinished() == 0 {
				break
			}
		} else if r.hopeful {
			want = r.slots - r.running - len(r.blocked)
		}

		if want > 0 || len(r.results) > 0 || r.recheckNow {
			if err := r.exchange(alive, handlers, want); err != nil && alive.Err() == nil {
				r.config.Logger.Warn("job worker will reconnect", "part", "claims", "queue", r.queue, "error", err)
				scheduler.Close(r.conn)
				r.conn = nil
				backoff.Sleep(alive)
			}
			continue
		}
		select {
		case a := <-r.finished:
			r.accept(a)
		case <-r.rung:
			r.hopeful = true
		case <-poll:
			r.hopeful = true
		case <-r.recheck:
			r.recheckNow = true
		case <-stop:
		case <-alive.Done():
		}
	}
	return r.unfinished()
}

func (r *runner) unfinished() int { return r.running + len(r.results) + len(r.blocked) }

// gather takes in what has happened, without waiting.
func (r *runner) gather() {
	for {
		select {
		case a := <-r.finished:
			r.accept(a)
		case <-r.rung:
			r.hopeful = true
		case <-r.recheck:
			r.recheckNow = true
		default:
			return
		}
	}
}

func (r *runner) accept(a *attempt) {
	r.running--
	a.cancel(nil)
	if a.committed {
		r.leases.remove([]*attempt{a})
		return
	}
	r.results = append(r.results, a)
	r.hopeful = r.hopeful || a.key != "" || a.tenant != ""
}

// exchange stores the results and starts up to `want` jobs. After an error the results are
// kept: storing one twice is harmless, since the attempt no longer holds its job.
func (r *runner) exchange(ctx, handlers context.Context, want int) (err error) {
	ctx, cancel := context.WithTimeout(ctx, exchangeTimeout)
	defer cancel()
	if r.conn == nil {
		if r.conn, err = r.connect(ctx, nil); err != nil {
			return err
		}
	}
	if r.recheckNow {
		return r.setAsideBlocked(ctx)
	}
	later := r.holdBackResults()
	defer func() { r.results = append(r.results, later...) }()
	want = max(want-len(later), 0) // they keep their slots
	want = min(want, maxClaim)
	if r.hasTenants {
		want = min(want, maxTenantClaim)
	}
	sent := time.Now()
	timers := want > 0 && sent.Sub(r.timersAt) >= timersEvery
	lost := map[claim]bool{}
	var claimed []*attempt
	err = scheduler.Transact(ctx, r.conn, func(batch *pgx.Batch) {
		ids, numbers := r.queueFailures(batch, lost)
		batch.Queue(`SELECT id, attempt, kind, args::text, key, priority, max_attempts, created_at, tenant, meta::text, attempts_left
			FROM pgherald._exchange($1, $2, $3, $4, $5::bigint * interval '1 microsecond', $6, $7, nullif($8, '')::jsonb)`,
			r.queue, ids, numbers, want, r.config.Lease.Microseconds(), timers, r.config.Name, r.encodeResults(),
		).Query(func(rows pgx.Rows) (err error) {
			claimed, err = r.readClaims(rows, lost)
			return err
		})
	})
	if sqlState(err) == "55P03" { // lock_not_available
		r.recheckNow = true
		_, err = r.conn.Exec(ctx, "ROLLBACK")
		return err
	}
	if refusesData(err) {
		return r.mendResults(ctx, err)
	}
	if err != nil {
		return err
	}
	if timers {
		r.timersAt = sent
	}
	if want > 0 {
		r.hopeful = len(claimed) == want
	}
	if len(claimed) > 0 {
		r.hasTenants = slices.ContainsFunc(claimed, func(a *attempt) bool { return a.tenant != "" })
	}
	r.running += len(claimed)
	r.settle(lost)
	moreToDo := r.hopeful || len(r.finished) > 0
	if moreToDo && len(claimed) >= largeBatch {
		go r.start(handlers, claimed, sent) // run waits for each of them
	} else {
		r.start(handlers, claimed, sent)
	}
	return nil
}

// setAsideBlocked keeps a transaction that has locked one job, by cancelling or
// completing it, from holding up the queue.
func (r *runner) setAsideBlocked(ctx context.Context) error {
	all := slices.Concat(r.results, r.blocked)
	ids := make([]int64, len(all))
	for i, a := range all {
		ids[i] = a.id
	}
	var locked []int64
	err := scheduler.Transact(ctx, r.conn, func(batch *pgx.Batch) {
		batch.Queue("SELECT pgherald._locked($1)", ids).QueryRow(func(row pgx.Row) error { return row.Scan(&locked) })
	})
	if err != nil {
		return err
	}
	slices.Sort(locked)
	r.results, r.blocked, r.recheckNow = nil, nil, false
	for _, a := range all {
		if _, found := slices.BinarySearch(locked, a.id); found {
			r.blocked = append(r.blocked, a)
		} else {
			r.results = append(r.results, a)
			r.hopeful = r.hopeful || a.key != ""
		}
	}
	if len(r.blocked) > 0 {
		r.recheck = time.After(recheckEvery)
	}
	return nil
}

// queueFailures queues the results other than completions, and returns the completions.
func (r *runner) queueFailures(batch *pgx.Batch, lost map[claim]bool) (completed []int64, completedNumbers []int32) {
	completed, completedNumbers = make([]int64, 0, len(r.results)), make([]int32, 0, len(r.results))
	var ids, delays []int64
	var numbers []int32
	var verdicts, failures []string
	for _, a := range r.results {
		if a.verdict == verdictComplete {
			completed, completedNumbers = append(completed, a.id), append(completedNumbers, a.number)
			continue
		}
		ids, numbers, delays = append(ids, a.id), append(numbers, a.number), append(delays, a.delay.Microseconds())
		verdicts, failures = append(verdicts, string(a.verdict)), append(failures, a.failure)
	}
	if len(ids) > 0 {
		batch.Queue("SELECT * FROM pgherald._end_attempts($1, $2, $3, $4, $5)", ids, numbers, verdicts, failures, delays).Query(collectClaims(lost))
	}
	return completed, completedNumbers
}

// holdBackResults takes out of the batch what would bring it over maxBatchBytes.
func (r *runner) holdBackResults() (later []*attempt) {
	size := 0
	for i, a := range r.results {
		if size += len(a.result) + len(a.failure); size > maxBatchBytes {
			r.results, later = r.results[:i], slices.Clone(r.results[i:])
			break
		}
	}
	return later
}

// encodeResults returns the JSON object that pgherald._complete_many takes, or "" if no handler set a result.
func (r *runner) encodeResults() string {
	var object []byte
	for _, a := range r.results {
		if a.result != nil {
			object = fmt.Appendf(object, `,"%d/%d":%s`, a.id, a.number, a.result)
		}
	}
	if object == nil {
		return ""
	}
	return "{" + string(object[1:]) + "}"
}

func (r *runner) readClaims(rows pgx.Rows, lost map[claim]bool) (claimed []*attempt, err error) {
	var row struct {
		claim
		kind, key, tenant                   pgtype.Text
		args, meta                          []byte
		priority, maxAttempts, attemptsLeft int32
		createdAt                           pgtype.Timestamptz
	}
	columns := []any{&row.id, &row.number, &row.kind, &row.args, &row.key, &row.priority, &row.maxAttempts, &row.createdAt,
		&row.tenant, &row.meta, &row.attemptsLeft}
	_, err = pgx.ForEachRow(rows, columns, func() error {
		if !row.kind.Valid {
			lost[row.claim] = true
			return nil
		}
		claimed = append(claimed, &attempt{claim: row.claim, queue: r.queue, kind: row.kind.String, key: row.key.String,
			tenant: row.tenant.String, args: row.args, meta: row.meta, priority: row.priority, maxAttempts: row.maxAttempts,
			attemptsLeft: row.attemptsLeft, createdAt: row.createdAt.Time, worker: r.Worker, shared: r.shared})
		return nil
	})
	return claimed, err
}

func (r *runner) start(handlers context.Context, claimed []*attempt, sent time.Time) {
	if len(claimed) == 0 {
		return
	}
	now := time.Now()
	stopTimer := func() {}
	if r.config.Timeout > 0 { // a timer for each job would take a fifth of the worker's processor time in bench/jobs
		handlers, stopTimer = context.WithDeadlineCause(handlers, now.Add(r.config.Timeout), errTimeout)
	}
	contexts := make([]context.Context, len(claimed))
	for i, a := range claimed {
		contexts[i], a.cancel = context.WithCancelCause(handlers)
		a.started, a.renewed = now, sent
	}
	r.leases.add(claimed)
	var batch sync.WaitGroup
	for i, a := range claimed {
		batch.Go(func() { r.handle(contexts[i], a, r.finished) })
	}
	go func() {
		batch.Wait()
		stopTimer()
	}()
}

// settle forgets the results that were stored, and logs the unhappy ones.
func (r *runner) settle(lost map[claim]bool) {
	r.leases.remove(r.results)
	for _, a := range r.results {
		var message string
		switch {
		case len(lost) > 0 && lost[a.claim]:
			if !a.completedItself.Load() {
				message = "job result discarded: the job was cancelled, or its lease expired"
			}
		case a.verdict == verdictFail, a.verdict == verdictGiveUp:
			message = "job attempt failed"
		}
		if message != "" {
			r.config.Logger.Warn(message, "queue", r.queue, "kind", a.kind, "job", a.id, "attempt", a.number, "error", a.failure)
		}
	}
	clear(r.results)
	r.results = r.results[:0]
}
