package jobqueue

import (
	"errors"
	"fmt"
	"time"
)

var (
	// ErrLeaseLost means that an attempt no longer holds its job: the job was cancelled,
	// or the lease expired. It is also the [context.Cause] of that handler's context.
	ErrLeaseLost = errors.New("the attempt no longer holds the job")
	// ErrSuspended is what [Job.Sleep] and [Job.AwaitSignal] return once they have ended the attempt, which does not count.
	// The handler should return it. Middleware should not take it for a failure.
	ErrSuspended = errors.New("the job is suspended")
	// ErrReleased matches the errors of [Release], which middleware should not take for failures either.
	ErrReleased = errors.New("the job is released")
	// ErrNotFound means that no job has that id, or that retention has removed it.
	ErrNotFound = errors.New("no such job")
)

// GiveUp wraps a handler's error so that the job fails now, whatever attempts it has left.
func GiveUp(err error) error {
	if err == nil {
		err = errors.New("the handler gave up")
	}
	return giveUpError{err}
}

type giveUpError struct{ error }

func (e giveUpError) Unwrap() error { return e.error }

// Release returns an error with which a handler puts its job back, to run again
// after delay. The job keeps its place in its key, and the attempt does not count.
func Release(delay time.Duration) error { return releaseError{max(delay, 0)} }

type releaseError struct{ delay time.Duration }

func (e releaseError) Error() string { return "released for " + e.delay.String() }

func (e releaseError) Is(target error) bool { return target == ErrReleased }

// wrap says what failed, and adds the sentinel that matches the schema's own SQLSTATEs.
func wrap(action string, err error) error {
	if err == nil {
		return nil
	}
	switch sqlState(err) {
	case "PH001":
		return fmt.Errorf("%s: %w: %w", action, ErrLeaseLost, err)
	case "PH002":
		return fmt.Errorf("%s: %w: %w", action, ErrNotFound, err)
	case "3F000": // invalid_schema_name
		return fmt.Errorf("%s: %w: %w", action, ErrNoSchema, err)
	}
	return fmt.Errorf("%s: %w", action, err)
}

// sqlState understands the errors of pgx and lib/pq.
func sqlState(err error) string {
	var coded interface{ SQLState() string }
	if errors.As(err, &coded) {
		return coded.SQLState()
	}
	return ""
}
