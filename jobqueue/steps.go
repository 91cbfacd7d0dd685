package jobqueue

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/utf8sql"
)

// savedSteps are the steps of an attempt's job. A handler may run several at once.
type savedSteps struct {
	mu     sync.Mutex
	values map[string]json.RawMessage // nil until they have been read
}

// insideStepTx marks the context of the work of a [Job.StepTx]. Steps that merely run beside it lack the mark.
type insideStepTx struct{ *attempt }

// Step runs work, unless an earlier attempt has saved a step of that name. value is nil, or a pointer to what
// work sets: it is saved with encoding/json, to at most 1 MiB, and a later attempt gets it back in place of the work.
//
// The work runs again if the worker dies before the step is saved, so give a remote call an idempotency key. The step
// is saved at once, on a connection of the worker's own. For database effects use [Job.StepTx], not another transaction.
// Inside [HandleTx] or the work of a StepTx it returns an error, since a rollback would undo the work and leave the step.
func (j *Job[T]) Step(ctx context.Context, name string, value any, work func(context.Context) error) error {
	if j.attempt == nil {
		return work(ctx)
	}
	return j.step(ctx, name, value, func() (json.RawMessage, error) {
		if err := work(ctx); err != nil {
			return nil, err
		}
		atOnce := func(into any, sql string, args ...any) error {
			return j.attempt.writeShared(ctx, []any{into}, sql, args...)
		}
		return j.saveStep(atOnce, name, value)
	})
}

// StepTx is [Job.Step] for work whose database effects must happen exactly once. The work gets a
// transaction from the worker's pool, in which the step is saved. Without a worker, as in a test, it gets nil.
func (j *Job[T]) StepTx(ctx context.Context, name string, value any, work func(context.Context, pgx.Tx) error) error {
	if j.attempt == nil {
		return work(ctx, nil)
	}
	return j.step(ctx, name, value, func() (saved json.RawMessage, err error) {
		err = j.attempt.worker.transact(ctx, func(tx pgx.Tx) error {
			if err := work(context.WithValue(ctx, insideStepTx{j.attempt}, true), tx); err != nil {
				return err
			}
			asWorker := func(into any, sql string, args ...any) error {
				return j.askAsWorker(askThrough(ctx, tx), into, sql, args...)
			}
			saved, err = j.saveStep(asWorker, name, value)
			return err
		})
		return saved, err
	})
}

// step decodes the saved value also after the work, so that the first attempt sees what later ones will.
func (j *Job[T]) step(ctx context.Context, name string, value any, workAndSave func() (json.RawMessage, error)) error {
	if j.attempt.suspended.Load() {
		return ErrSuspended
	}
	if j.attempt.transactional.Load() || ctx.Value(insideStepTx{j.attempt}) != nil {
		return fmt.Errorf("the step %s cannot run inside HandleTx or StepTx, whose rollback would undo its work and leave it saved: "+
			"use Handle, with a StepTx for each transaction", name)
	}
	saved, found, err := j.attempt.savedStep(ctx, name)
	if err != nil {
		return wrap("read steps", err)
	}
	if !found {
		saved, err = workAndSave()
		if err != nil {
			return err
		}
		j.attempt.rememberStep(name, saved)
	}
	return decodeInto(value, saved, "the step "+name)
}

func (j *Job[T]) saveStep(ask askFunc, name string, value any) (saved json.RawMessage, err error) {
	encoded, err := json.Marshal(value)
	if err != nil {
		return nil, GiveUp(fmt.Errorf("the step %s ran, but its value cannot be stored: %w", name, err))
	}
	var text []byte
	err = ask(&text, "SELECT "+utf8sql.Column("coalesce(pgherald.save_step($1, $2, $3, $4::text::jsonb), 'null')"),
		j.ID, j.Attempt, name, string(encoded))
	if refusesData(err) {
		// Another attempt would repeat the work, and end the same way.
		return nil, GiveUp(fmt.Errorf("the step %s ran, but cannot be stored: %w", name, err))
	}
	return text, wrap("save step", err)
}

func (a *attempt) savedStep(ctx context.Context, name string) (value json.RawMessage, found bool, err error) {
	a.steps.mu.Lock()
	known := a.steps.values != nil
	a.steps.mu.Unlock()
	var earlier []SavedStep
	if !known && a.number > 1 {
		earlier, err = Steps(ctx, a.shared, a.id)
		if err != nil {
			return nil, false, err
		}
	}
	a.steps.mu.Lock()
	defer a.steps.mu.Unlock()
	if a.steps.values == nil {
		a.steps.values = map[string]json.RawMessage{}
		for _, step := range earlier {
			a.steps.values[step.Name] = step.Value
		}
	}
	value, found = a.steps.values[name]
	return value, found, nil
}

func (a *attempt) rememberStep(name string, value json.RawMessage) {
	a.steps.mu.Lock()
	defer a.steps.mu.Unlock()
	a.steps.values[name] = value
}

func decodeInto(target any, value json.RawMessage, what string) error {
	if target == nil || len(value) == 0 {
		return nil
	}
	if err := decodeExactly(value, target); err != nil {
		return GiveUp(fmt.Errorf("%s does not decode into %T: %w", what, target, err))
	}
	return nil
}

// Sleep returns nil once d has passed since the job first called it with that name. Until then it returns [ErrSuspended],
// which the handler must return: the job holds no worker meanwhile, and the handler runs again when the time is up.
func (j *Job[T]) Sleep(ctx context.Context, name string, d time.Duration) error {
	if j.attempt == nil {
		return nil
	}
	var state string
	err := j.attempt.writeShared(ctx, []any{&state}, "SELECT pgherald.sleep($1, $2, $3, $4::bigint * interval '1 microsecond')",
		j.ID, j.Attempt, name, max(d, 0).Microseconds())
	return j.attempt.afterWaiting("sleep", state, err)
}

// AwaitSignal reports true once [Signal] has been called with that name, before or after, and decodes its payload into
// payload, which may be nil. It reports false if the timeout, counted from the job's first call, has passed without it;
// zero is no timeout. Later attempts get the same answer. Until there is one it returns [ErrSuspended], as [Job.Sleep] does.
func (j *Job[T]) AwaitSignal(ctx context.Context, name string, timeout time.Duration, payload any) (signalled bool, err error) {
	if j.attempt == nil {
		return false, ErrSuspended
	}
	var microseconds any
	if timeout != 0 {
		microseconds = max(timeout, 0).Microseconds()
	}
	var state, text string
	err = j.attempt.writeShared(ctx, []any{&state, &text}, `SELECT state, coalesce(payload::text, '')
		FROM pgherald.await_signal($1, $2, $3, $4::bigint * interval '1 microsecond')`,
		j.ID, j.Attempt, name, microseconds)
	if err := j.attempt.afterWaiting("await signal", state, err); err != nil {
		return false, err
	}
	return state == "signalled", decodeInto(payload, json.RawMessage(text), "the signal "+name)
}

func (a *attempt) afterWaiting(action, state string, err error) error {
	if state == "suspended" && err == nil {
		a.suspended.Store(true)
	}
	if a.suspended.Load() {
		return ErrSuspended
	}
	return wrap(action, err)
}

// SavedStep is a value that an attempt has saved. The names of awaited signals start with "signal:", and those of sleeps with "sleep:".
type SavedStep struct {
	Name    string          `json:"name"`
	Value   json.RawMessage `json:"value"`
	Attempt int             `json:"attempt"`
	SavedAt time.Time       `json:"saved_at"`
}

// Steps returns a job's steps, the oldest first.
func Steps(ctx context.Context, db DB, id int64) ([]SavedStep, error) {
	rows, _ := utf8sql.Query(ctx, db, // rows carries the error
		"SELECT "+utf8sql.Columns("name, value")+", attempt, saved_at FROM pgherald.steps($1)", id)
	steps, err := pgx.CollectRows(rows, utf8sql.RowTo[SavedStep])
	return steps, wrap("list steps", err)
}

const signalSQL = "SELECT pgherald.signal($1, nullif($2, '')::jsonb)"

// Signal wakes the jobs that await the name, now or within keep_signals, and reports whether it is the first of that
// name: later ones are ignored. payload is nil, or is encoded with encoding/json. On a transaction it counts once that commits.
func Signal(ctx context.Context, db DB, name string, payload any) (first bool, err error) {
	encoded, err := encodePayload(payload)
	if err == nil {
		err = utf8sql.QueryRow(ctx, db, signalSQL, name, encoded).Scan(&first)
	}
	return first, wrap("signal", err)
}

// SignalSQL is [Signal] for database/sql.
func SignalSQL(ctx context.Context, db SQLDB, name string, payload any) (first bool, err error) {
	encoded, err := encodePayload(payload)
	if err == nil {
		err = utf8sql.QueryRowSQL(ctx, db, signalSQL, name, encoded).Scan(&first)
	}
	return first, wrap("signal", err)
}

func encodePayload(payload any) (string, error) {
	if payload == nil {
		return "", nil
	}
	encoded, err := json.Marshal(payload)
	return string(encoded), wrap("encode payload", err)
}
