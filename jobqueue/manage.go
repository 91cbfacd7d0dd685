package jobqueue

import "context"

// Cancel cancels a job, and reports false if it had finished. A running handler has its
// context cancelled within half a lease, and its key waits until it has returned.
func Cancel(ctx context.Context, db DB, id int64) (cancelled bool, err error) {
	err = db.QueryRow(ctx, "SELECT pgherald.cancel($1)", id).Scan(&cancelled)
	return cancelled, wrap("cancel", err)
}

// Retry makes a failed or cancelled job pending, with as many attempts as it first had, and
// ends the delay of a pending one. It reports false if the job is running or has completed.
func Retry(ctx context.Context, db DB, id int64) (pending bool, err error) {
	err = db.QueryRow(ctx, "SELECT pgherald.retry($1)", id).Scan(&pending)
	return pending, wrap("retry", err)
}

// Pause stops claims from a queue. Running jobs finish, and jobs can still be enqueued.
func Pause(ctx context.Context, db DB, queue string) error {
	return wrap("pause", db.QueryRow(ctx, "SELECT pgherald.pause($1)", queue).Scan(nil))
}

// Resume undoes [Pause].
func Resume(ctx context.Context, db DB, queue string) error {
	return wrap("resume", db.QueryRow(ctx, "SELECT pgherald.resume($1)", queue).Scan(nil))
}
