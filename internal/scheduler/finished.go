package scheduler

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// Finished sums up jobs of one queue, kind and status whose durations fall into the same buckets.
type Finished struct {
	Queue, Kind, Status string
	// A bucket is the number of bounds below the duration, or -1 if the jobs have no such duration.
	RunBucket, WaitBucket   int
	Count                   int64
	RunSeconds, WaitSeconds float64
}

// FinishedCursor says which finished jobs have been counted.
type FinishedCursor struct {
	at       time.Time // by this machine's clock, of which only differences are used
	snapshot *string
}

// CountFromNow returns a cursor before which every job counts as seen.
func CountFromNow() FinishedCursor { return FinishedCursor{at: time.Now()} }

const (
	// A job is recorded as finished this long, at most, before its transaction commits.
	commitDelay = 10 * time.Second
	// countAtMost bounds the work of one call after a long pause.
	countAtMost = time.Hour
)

// Finished calls add for the jobs of the database that have finished since the cursor, and returns the next one.
// After an error add may have been called for some, so the cursor moves on all the same.
func (s *Supervisor) Finished(ctx context.Context, database string, since FinishedCursor, bounds []float64, add func(Finished),
) (next FinishedCursor, err error) {
	conn, err := s.connect(ctx, database, nil)
	if err != nil {
		return since, err
	}
	defer Close(conn)
	next = CountFromNow()
	window := min(next.at.Sub(since.at), countAtMost)
	if since.snapshot != nil {
		window += commitDelay
	}
	var batch pgx.Batch
	batch.Queue("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
	batch.Queue("SELECT pg_current_snapshot()::text").QueryRow(func(row pgx.Row) error { return row.Scan(&next.snapshot) })
	batch.Queue("SELECT * FROM pgherald._finished_since($1::bigint * interval '1 microsecond', $2::text::pg_snapshot, $3)",
		window.Microseconds(), since.snapshot, bounds,
	).Query(func(rows pgx.Rows) error {
		var f Finished
		columns := []any{&f.Queue, &f.Kind, &f.Status, &f.RunBucket, &f.WaitBucket, &f.Count, &f.RunSeconds, &f.WaitSeconds}
		_, err := pgx.ForEachRow(rows, columns, func() error {
			add(f)
			return nil
		})
		return err
	})
	batch.Queue("COMMIT")
	err = conn.SendBatch(ctx, &batch).Close()
	return next, err
}
