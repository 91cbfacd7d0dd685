package jobqueue

import (
	"cmp"
	"context"
	"time"

	"github.com/pgherald/pgherald/internal/utf8sql"
)

// Cancel cancels a job, and reports false if it had finished. A running handler has its
// context cancelled within half a lease, and its key waits until it has returned.
// The jobs that wait for it are cancelled too.
func Cancel(ctx context.Context, db DB, id int64) (cancelled bool, err error) {
	err = utf8sql.QueryRow(ctx, db, "SELECT pgherald.cancel($1)", id).Scan(&cancelled)
	return cancelled, wrap("cancel", err)
}

// Retry makes a failed or cancelled job pending, with as many attempts as it first had, and
// ends the delay of a pending one. It reports false if the job is running or has
// completed, or if a job that it waits for is cancelled or deleted.
func Retry(ctx context.Context, db DB, id int64) (pending bool, err error) {
	err = utf8sql.QueryRow(ctx, db, "SELECT pgherald.retry($1)", id).Scan(&pending)
	return pending, wrap("retry", err)
}

// Delete removes a job, and reports false if it is running. Unless it had completed,
// the jobs that wait for it are cancelled.
func Delete(ctx context.Context, db DB, id int64) (deleted bool, err error) {
	err = utf8sql.QueryRow(ctx, db, "SELECT pgherald.delete_job($1)", id).Scan(&deleted)
	return deleted, wrap("delete", err)
}

// Limits hold for a queue or a tenant across all workers. Zero is no limit.
type Limits struct {
	// MaxRunning is how many jobs may run at once.
	MaxRunning int
	// Rate is how many attempts may start within any period of the length Per, by default a second.
	Rate int
	Per  time.Duration
}

// LimitQueue replaces a queue's limits.
func LimitQueue(ctx context.Context, db DB, queue string, limits Limits) error {
	return wrap("limit queue", utf8sql.QueryRow(ctx, db,
		"SELECT pgherald.limit_queue($1, nullif($2, 0), nullif($3, 0), $4::bigint * interval '1 microsecond')",
		queue, limits.MaxRunning, limits.Rate, cmp.Or(limits.Per, time.Second).Microseconds()).Scan(nil))
}

// LimitTenants replaces the limits that hold for each tenant of a queue. Jobs without a tenant have none.
func LimitTenants(ctx context.Context, db DB, queue string, limits Limits) error {
	return LimitTenant(ctx, db, queue, "", limits)
}

// LimitTenant gives one tenant limits of its own, in place of those of [LimitTenants]. With zero limits it has those again.
func LimitTenant(ctx context.Context, db DB, queue, tenant string, limits Limits) error {
	return wrap("limit tenants", utf8sql.QueryRow(ctx, db,
		"SELECT pgherald.limit_tenants($1, nullif($2, 0), nullif($3, 0), $4::bigint * interval '1 microsecond', nullif($5, ''))",
		queue, limits.MaxRunning, limits.Rate, cmp.Or(limits.Per, time.Second).Microseconds(), tenant).Scan(nil))
}

// Pause stops claims from a queue. Running jobs finish, and jobs can still be enqueued.
func Pause(ctx context.Context, db DB, queue string) error {
	return wrap("pause", utf8sql.QueryRow(ctx, db, "SELECT pgherald.pause($1)", queue).Scan(nil))
}

// Resume undoes [Pause].
func Resume(ctx context.Context, db DB, queue string) error {
	return wrap("resume", utf8sql.QueryRow(ctx, db, "SELECT pgherald.resume($1)", queue).Scan(nil))
}
