package jobqueue

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Job is one attempt at a job whose arguments decode into T.
type Job[T any] struct {
	ID int64
	// Attempt starts at 1 and rises with every claim. After a [Release] or a [Retry] it can pass MaxAttempts.
	Attempt     int
	MaxAttempts int
	// AttemptsLeft is how many more the job gets if this one fails. On its last it is 0.
	AttemptsLeft int
	Queue        string
	Kind         string
	Key          string // empty if it has none
	Tenant       string // empty if it has none
	Meta         Meta
	Priority     int
	CreatedAt    time.Time
	Args         T
	// Result is for the handler to set. It is encoded with encoding/json, to at most 1 MiB, and
	// stored when the job completes. One that cannot be stored fails the job for good.
	Result any

	attempt *attempt // nil in a Job that a test has made
}

const completeSQL = "SELECT pgherald.complete($1, $2, nullif($3, '')::jsonb)"

// Complete completes the job in the handler's transaction, whose effects then happen exactly
// once. The handler must commit before it returns. After [ErrLeaseLost] it can only roll back.
func (j *Job[T]) Complete(ctx context.Context, tx DB) error {
	result, err := j.encodeResult()
	if err == nil {
		err = j.askAsWorker(askThrough(ctx, tx), nil, completeSQL, j.ID, j.Attempt, string(result))
	}
	return j.completed(err)
}

// CompleteSQL is [Job.Complete] for database/sql.
func (j *Job[T]) CompleteSQL(ctx context.Context, tx SQLDB) error {
	result, err := j.encodeResult()
	if err == nil {
		err = j.askAsWorker(askThroughSQL(ctx, tx), new(any), completeSQL, j.ID, j.Attempt, string(result))
	}
	return j.completed(err)
}

// Progress stores a value, as JSON of at most 1 MiB, for others to read while the job runs. It uses a
// connection of the worker's own, outside the handler's transaction. It may return [ErrLeaseLost].
func (j *Job[T]) Progress(ctx context.Context, progress any) error {
	encoded, err := json.Marshal(progress)
	if err == nil && j.attempt != nil {
		err = j.attempt.writeShared(ctx, []any{nil}, "SELECT pgherald.progress($1, $2, $3::text::jsonb)", j.ID, j.Attempt, string(encoded))
	}
	return wrap("store progress", err)
}

// Results returns how the jobs of [Spec.After] have ended, in that order. Without a worker, as in a test, there are none.
func (j *Job[T]) Results(ctx context.Context) ([]Outcome, error) {
	if j.attempt == nil {
		return nil, nil
	}
	return ResultsOf(ctx, j.attempt.shared, j.ID)
}

func (j *Job[T]) encodeResult() ([]byte, error) {
	if j.Result == nil {
		return nil, nil
	}
	result, err := json.Marshal(j.Result)
	if err == nil && len(result) > maxJSON {
		err = fmt.Errorf("it must be at most %d bytes of JSON, got %d bytes", maxJSON, len(result))
	}
	if err != nil {
		return nil, GiveUp(fmt.Errorf("the handler succeeded, but its result cannot be stored: %w", err))
	}
	return result, nil
}

func (j *Job[T]) completed(err error) error {
	if err == nil && j.attempt != nil {
		j.attempt.completedItself.Store(true)
	}
	if j.Result != nil && refusesData(err) {
		err = GiveUp(fmt.Errorf("the handler succeeded, but its result cannot be stored: %w", err))
	}
	return wrap("complete", err)
}

// Handle registers the handler for a kind of job, in all the worker's queues. Returning nil
// completes the job; an error or a panic fails the attempt (see also [GiveUp] and [Release]).
// Arguments that do not decode into T fail the job at once, as does a number that a float64, and
// so `any`, would round. A kind without a handler fails the attempt,
// so that in a rolling deploy the job is retried until a worker that knows it takes it.
//
// Handle panics if the kind has a handler already, or the worker has started.
func Handle[T any](w *Worker, kind string, handler func(ctx context.Context, job *Job[T]) error) {
	if w.started.Load() {
		panic("jobqueue: Handle called after Run")
	}
	if w.handlers[kind] != nil {
		panic(fmt.Sprintf("jobqueue: two handlers for the kind %q", kind))
	}
	w.handlers[kind] = wrapHandler(func(ctx context.Context, a *attempt) error {
		job, err := newJob[T](a)
		if err != nil {
			return err
		}
		err = handler(ctx, job)
		if err == nil && !a.completedItself.Load() {
			a.result, err = job.encodeResult()
		}
		return err
	}, w.config.Middleware)
}

func newJob[T any](a *attempt) (job *Job[T], err error) {
	job = &Job[T]{ID: a.id, Attempt: int(a.number), MaxAttempts: int(a.maxAttempts), AttemptsLeft: int(a.attemptsLeft),
		Queue: a.queue, Kind: a.kind, Key: a.key, Tenant: a.tenant, Priority: int(a.priority), CreatedAt: a.createdAt, attempt: a}
	if err := decodeExactly(a.args, &job.Args); err != nil {
		return nil, GiveUp(fmt.Errorf("the arguments do not decode into %T: %w", job.Args, err))
	}
	job.Meta, err = decodeMeta(a.meta)
	if err != nil {
		return nil, GiveUp(fmt.Errorf("the meta does not decode: %w", err))
	}
	return job, nil
}

// HandleTx is [Handle] for a handler whose database effects must happen exactly once. It
// gets a transaction from the worker's pool, in which the job is completed if it returns
// nil, and which is rolled back otherwise. Being all or nothing, it has no steps: [Job.Step] and [Job.StepTx] return an error.
func HandleTx[T any](w *Worker, kind string, handler func(ctx context.Context, tx pgx.Tx, job *Job[T]) error) {
	Handle(w, kind, func(ctx context.Context, job *Job[T]) error {
		job.attempt.transactional.Store(true)
		err := w.transact(ctx, func(tx pgx.Tx) error {
			if err := handler(ctx, tx, job); err != nil || job.attempt.completedItself.Load() {
				return err
			}
			return job.Complete(ctx, tx)
		})
		job.attempt.committed = err == nil
		return err
	})
}

// claim names an attempt. The same job can be in a worker twice, if the older attempt has lost it.
type claim struct {
	id     int64
	number int32
}

// attempt is a claimed job on its way through a worker.
type attempt struct {
	claim
	queue, kind, key, tenant            string
	args, meta                          []byte
	priority, maxAttempts, attemptsLeft int32
	createdAt                           time.Time
	worker                              *Worker
	shared                              *pgxpool.Pool
	steps                               savedSteps

	cancel          context.CancelCauseFunc
	started         time.Time
	renewed         time.Time   // the lease runs from no earlier than this; under leases.mu
	completedItself atomic.Bool // in a transaction that may not have committed
	transactional   atomic.Bool // the handler is one of HandleTx
	suspended       atomic.Bool // the attempt has ended, whatever the handler goes on to do

	// Set by the handler's goroutine, and read once it has handed the attempt back.
	committed bool // there is nothing left to store
	verdict   verdict
	failure   string
	result    []byte // JSON, or nil
	delay     time.Duration
}

// verdict is how an attempt ended, in the words of pgherald._end_attempt.
type verdict string

const (
	verdictComplete verdict = "complete"
	verdictFail     verdict = "fail"
	verdictGiveUp   verdict = "give_up"
	verdictRelease  verdict = "release"
)

const maxFailure = 8192 // bytes, as many as the schema keeps

var (
	errTimeout  = fmt.Errorf("the handler's timeout passed: %w", context.DeadlineExceeded)
	errShutdown = errors.New("the worker is shutting down")
)

// growStack gives a new goroutine the stack that decoding a job's arguments needs. Growing it now, with few frames to move,
// spares two copies of a deep stack, and so about a third of the worker's processor time for the no-op jobs of bench/jobs.
//
//go:noinline
func growStack() {
	var frame [4 << 10]byte
	runtime.KeepAlive(&frame)
}

// handle calls the handler and hands the attempt back, however the handler ends.
func (w *Worker) handle(ctx context.Context, a *attempt, finished chan<- *attempt) {
	growStack()
	defer func() {
		if cause := recover(); cause != nil {
			a.fail(verdictFail, fmt.Sprintf("panic: %v\n\n%s", cause, debug.Stack()))
		} else if a.verdict == "" {
			a.fail(verdictFail, "the handler called runtime.Goexit")
		}
		finished <- a
	}()
	handler := w.handlers[a.kind]
	if handler == nil {
		a.fail(verdictFail, fmt.Sprintf("the worker has no handler for the kind %q", a.kind))
		return
	}
	a.judge(ctx, handler(ctx, a))
}

func (a *attempt) judge(ctx context.Context, err error) {
	if a.suspended.Load() {
		a.verdict, a.committed = verdictRelease, true
		return
	}
	if err == nil {
		a.verdict = verdictComplete
		if a.completedItself.Load() && !a.committed {
			// This is stored only if the attempt still holds the job.
			a.fail(verdictFail, "the handler completed the job in a transaction that did not commit")
		}
		return
	}
	var release releaseError
	switch cause := context.Cause(ctx); {
	case errors.As(err, &release):
		a.verdict, a.delay = verdictRelease, release.delay
	case errors.As(err, new(giveUpError)):
		a.fail(verdictGiveUp, err.Error())
	case errors.Is(cause, errShutdown):
		a.verdict = verdictRelease
	case cause != nil && !errors.Is(err, cause):
		a.fail(verdictFail, fmt.Sprintf("%v (%v)", err, cause))
	default:
		a.fail(verdictFail, err.Error())
	}
}

// fail keeps the text to what a database in UTF8 can store. For others, see mendResults.
func (a *attempt) fail(v verdict, text string) {
	text = strings.ReplaceAll(text[:min(len(text), maxFailure)], "\x00", "\uFFFD")
	a.verdict, a.failure = v, strings.ToValidUTF8(text, "\uFFFD")
}
