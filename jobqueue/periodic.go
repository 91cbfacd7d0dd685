package jobqueue

import (
	"context"
	"errors"
	"time"

	"github.com/pgherald/pgherald/internal/utf8sql"
)

// Periodic describes a job that is enqueued on a schedule.
type Periodic struct {
	// Name identifies the schedule in its database.
	Name string
	// Cron is five cron fields, @hourly, @daily, @weekly, @monthly, @yearly, or "@every 90 seconds".
	Cron string
	// TimeZone is the zone in which Cron is read, such as Europe/Berlin. Default: UTC.
	TimeZone string
	// Job is what is enqueued. It has no RunAt, DedupeKey, UniqueKey or After.
	Job Spec
}

// Schedule creates or replaces a periodic job, and returns its next time. Every process
// may call it as it starts: each time fires once, and times that were missed fire as one.
func Schedule(ctx context.Context, db DB, periodic Periodic) (next time.Time, err error) {
	job := periodic.Job
	if !job.RunAt.IsZero() || job.DedupeKey != "" {
		return next, errors.New("schedule: a periodic job has no RunAt and no DedupeKey")
	}
	if job.UniqueKey != "" || job.OnDuplicate != "" || job.After != AllOf() {
		return next, errors.New("schedule: a periodic job has no UniqueKey, OnDuplicate or After")
	}
	args, meta, err := job.encodeArgsAndMeta()
	if err == nil {
		err = utf8sql.QueryRow(ctx, db, `SELECT pgherald.schedule($1, $2, $3, $4, $5::text::jsonb, nullif($6, ''), $7,
			nullif($8, 0), nullif($9, ''), nullif($10, ''), nullif($11, '')::jsonb, nullif($12, ''))`,
			periodic.Name, periodic.Cron, job.Queue, job.Kind, args, job.Key, job.Priority, job.MaxAttempts, periodic.TimeZone,
			job.Tenant, meta, string(job.IfFailed)).Scan(&next)
	}
	return next, wrap("schedule", err)
}

// Unschedule removes a periodic job, and reports whether there was one. Jobs it has enqueued stay.
func Unschedule(ctx context.Context, db DB, name string) (found bool, err error) {
	err = utf8sql.QueryRow(ctx, db, "SELECT pgherald.unschedule($1)", name).Scan(&found)
	return found, wrap("unschedule", err)
}
