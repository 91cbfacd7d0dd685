package jobqueue

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/utf8sql"
)

// Record is a row of the view pgherald.jobs.
type Record struct {
	ID    int64           `json:"id"`
	Queue string          `json:"queue"`
	Kind  string          `json:"kind"`
	Args  json.RawMessage `json:"args"`
	Key   *string         `json:"key"`
	// Status is pending, in_progress, completed, failed or cancelled.
	Status      string         `json:"status"`
	Attempt     int            `json:"attempt"`
	MaxAttempts int            `json:"max_attempts"`
	Priority    int            `json:"priority"`
	Errors      []AttemptError `json:"errors"`
	CreatedAt   time.Time      `json:"created_at"`
	RunAt       time.Time      `json:"run_at"`
	FinishedAt  *time.Time     `json:"finished_at"`
	// StartedAt and Worker are those of the latest attempt.
	StartedAt *time.Time      `json:"started_at"`
	Worker    *string         `json:"worker"`
	Result    json.RawMessage `json:"result"`
	Progress  json.RawMessage `json:"progress"`
	UniqueKey *string         `json:"unique_key"`
	After     []int64         `json:"after"`
	IfFailed  IfFailed        `json:"if_failed"`
	Tenant    *string         `json:"tenant"`
	Meta      json.RawMessage `json:"meta"`
	// AttemptsLeft is how many more attempts the job may start.
	AttemptsLeft int `json:"attempts_left"`
	// AwaitedSignal is the signal until which the job is suspended.
	AwaitedSignal *string `json:"awaited_signal"`
	// Blocked means that a job of After has failed, and this one waits for its retry.
	Blocked bool `json:"blocked"`
}

// Outcome is the state of a job that another waits for.
type Outcome struct {
	ID     int64           `json:"id"`
	Status string          `json:"status"`
	Result json.RawMessage `json:"result"`
}

// ResultsOf returns the jobs of a job's [Spec.After], in that order. Their results are kept for as long as that job is.
func ResultsOf(ctx context.Context, db DB, id int64) ([]Outcome, error) {
	query := "SELECT id, status, " + utf8sql.Column("result") + " FROM pgherald.results_of($1)"
	rows, _ := utf8sql.Query(ctx, db, query, id) // rows carries the error
	outcomes, err := pgx.CollectRows(rows, utf8sql.RowTo[Outcome])
	return outcomes, wrap("read results", err)
}

// AttemptError is why an attempt failed.
type AttemptError struct {
	Attempt int       `json:"attempt"`
	At      time.Time `json:"at"`
	Error   string    `json:"error"`
}

// Filter selects jobs. An empty field matches all.
type Filter struct {
	Queue, Kind, Key, UniqueKey, Tenant string
	// Status is that of a [Record], or blocked or suspended for the pending jobs that are.
	Status string
	// Args matches the jobs whose arguments contain it, as Postgres's operator @> has it.
	Args any
	// Before matches lower ids. For the next page, give the last id of this one.
	Before int64
	// Limit is the most jobs to return. Default: 50.
	Limit int
}

// A start is kept to the years that JSON can hold in any zone, or one job would spoil the encoding of a whole list.
var selectRecords = "SELECT id, queue, " + utf8sql.Columns("kind, args, key") + ", status, attempt, max_attempts, priority, " +
	utf8sql.Column("errors") + ", created_at, greatest('0001-01-02Z', least(run_at, '9999-12-30Z')), finished_at, started_at, " +
	utf8sql.Columns("worker, result, progress, unique_key") + ", after, if_failed, " +
	utf8sql.Columns("tenant, meta") + ", attempts_left, " + utf8sql.Column("awaited_signal") + ", blocked FROM pgherald.jobs WHERE "

var statuses = []string{"pending", "in_progress", "completed", "failed", "cancelled", "blocked", "suspended"}

// Get returns a job, or [ErrNotFound].
func Get(ctx context.Context, db DB, id int64) (Record, error) {
	rows, _ := utf8sql.Query(ctx, db, selectRecords+"id = $1", id) // rows carries the error
	job, err := pgx.CollectExactlyOneRow(rows, utf8sql.RowTo[Record])
	if errors.Is(err, pgx.ErrNoRows) {
		return job, fmt.Errorf("%w: job %d does not exist", ErrNotFound, id)
	}
	return job, wrap("get job", err)
}

// List returns the jobs that match, newest first.
func List(ctx context.Context, db DB, filter Filter) ([]Record, error) {
	if filter.Status != "" && !slices.Contains(statuses, filter.Status) {
		return nil, fmt.Errorf("list jobs: status must be one of %s, got %q", strings.Join(statuses, ", "), filter.Status)
	}
	// Only the conditions that apply, so that a cached plan can use their indexes.
	conditions, parameters := "true", []any{min(cmp.Or(filter.Limit, 50), math.MaxInt32)}
	where := func(given bool, condition string, value any) {
		if given {
			parameters = append(parameters, value)
			conditions += fmt.Sprintf(" AND "+condition, len(parameters))
		}
	}
	args, err := Spec{Args: filter.Args}.encodeArgs()
	if err != nil {
		return nil, wrap("list jobs", err)
	}
	where(filter.Queue != "", "queue = $%d", filter.Queue)
	switch filter.Status {
	case "blocked":
		conditions += " AND status = 'pending' AND blocked"
	case "suspended":
		conditions += " AND status = 'pending' AND awaited_signal IS NOT NULL"
	default:
		where(filter.Status != "", "status = $%d", filter.Status)
	}
	where(filter.Tenant != "", "tenant = $%d", filter.Tenant)
	where(filter.Kind != "", "kind = $%d", filter.Kind)
	where(filter.Key != "", "key = $%d", filter.Key)
	where(filter.UniqueKey != "", "unique_key = $%d", filter.UniqueKey)
	where(filter.Args != nil, "args @> $%d::text::jsonb", args)
	where(filter.Before != 0, "id < $%d", filter.Before)
	// The view reads every match before it gives the first. find_jobs does not, but has fewer filters, and needs a grant.
	var findable bool
	if filter.UniqueKey == "" && filter.Args == nil {
		if err := db.QueryRow(ctx, "SELECT has_function_privilege('pgherald.find_jobs'::regproc, 'EXECUTE')").Scan(&findable); err != nil {
			return nil, wrap("list jobs", err)
		}
	}
	if findable {
		conditions = `id = ANY (ARRAY(SELECT pgherald.find_jobs(nullif($2, ''), nullif($3, ''), nullif($4, ''), nullif($5, ''),
			nullif($6::bigint, 0), $1::int, nullif($7, ''))))`
		parameters = append(parameters[:1], filter.Queue, filter.Status, filter.Kind, filter.Key, filter.Before, filter.Tenant)
	}
	rows, _ := utf8sql.Query(ctx, db, selectRecords+conditions+" ORDER BY id DESC LIMIT $1::int", parameters...) // rows carries the error
	jobs, err := pgx.CollectRows(rows, utf8sql.RowTo[Record])
	return jobs, wrap("list jobs", err)
}
