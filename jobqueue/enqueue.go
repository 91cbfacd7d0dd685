package jobqueue

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/utf8sql"
)

// DB runs statements through pgx: a pgx.Tx, a *pgx.Conn or a *pgxpool.Pool.
type DB interface {
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

// SQLDB runs statements through database/sql: a *sql.Tx, a *sql.Conn or a *sql.DB.
type SQLDB interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
}

// Spec describes a job to enqueue. Queue and Kind are required.
type Spec struct {
	// Queue is 1 to 49 characters of a-z, 0-9 and _.
	Queue string `json:"queue"`
	// Kind selects the handler. At most 255 bytes.
	Kind string `json:"kind"`
	// Args is encoded with encoding/json, to at most 1 MiB. Default: {}.
	Args any `json:"args,omitempty"`
	// Key makes the jobs that share it, in one queue, run one at a time and in order. At most 1024 bytes.
	Key string `json:"key,omitempty"`
	// Priority orders keys and jobs without one, smaller first. It never reorders a key's jobs.
	Priority int `json:"priority,omitempty"`
	// RunAt is the earliest start. Later jobs of the key wait for it. Default: now.
	RunAt time.Time `json:"run_at,omitzero"`
	// MaxAttempts is between 1 and 10000. Default: 10.
	MaxAttempts int `json:"max_attempts,omitempty"`
	// DedupeKey makes a repeat within the queue's dedupe window return the first job's id. At most 1024 bytes.
	DedupeKey string `json:"dedupe_key,omitempty"`
	// UniqueKey makes this a duplicate of the queue's pending job that has it, whose id is then returned.
	// A job that is running, or that waits for other jobs than this one, is no duplicate. At most 1024 bytes.
	UniqueKey string `json:"unique_key,omitempty"`
	// OnDuplicate says what becomes of that pending job. Default: [Keep].
	OnDuplicate OnDuplicate `json:"on_duplicate,omitempty"`
	// After holds the job back until these have completed. If one is cancelled or deleted, the job is cancelled.
	After Predecessors `json:"after,omitzero"`
	// IfFailed says what becomes of the job if one of After fails for good. Default: [WaitIfFailed].
	IfFailed IfFailed `json:"if_failed,omitempty"`
	// Tenant is whose job this is. Tenants take turns, and can have limits: see [LimitTenants]. At most 255 bytes.
	Tenant string `json:"tenant,omitempty"`
	// Meta is for middleware.
	Meta Meta `json:"meta,omitempty"`
}

// IfFailed is a choice for [Spec.IfFailed].
type IfFailed string

// What becomes of a job when a job that it waits for has failed.
const (
	WaitIfFailed   IfFailed = "wait"   // it stays pending, so that a retry of the failed job resumes the workflow
	CancelIfFailed IfFailed = "cancel" // it is cancelled
	RunIfFailed    IfFailed = "run"    // it runs all the same, and [Job.Results] tells it what happened
)

// OnDuplicate is a choice for [Spec.OnDuplicate].
type OnDuplicate string

// What becomes of a pending job when its duplicate is enqueued.
const (
	Keep     OnDuplicate = "keep"     // it keeps its Kind, Args and RunAt
	Replace  OnDuplicate = "replace"  // it gets the new Kind and Args
	Debounce OnDuplicate = "debounce" // it gets the new Kind, Args and RunAt
)

// Predecessors are the jobs that another waits for.
type Predecessors struct{ list string }

// AllOf names the jobs for [Spec.After], of any queues.
func AllOf(ids ...int64) Predecessors {
	list := make([]string, len(ids))
	for i, id := range ids {
		list[i] = strconv.FormatInt(id, 10)
	}
	return Predecessors{strings.Join(list, ",")}
}

// MarshalJSON writes an array of ids.
func (p Predecessors) MarshalJSON() ([]byte, error) { return []byte("[" + p.list + "]"), nil }

// UnmarshalJSON reads an array of ids.
func (p *Predecessors) UnmarshalJSON(data []byte) error {
	var ids []int64
	err := json.Unmarshal(data, &ids)
	*p = AllOf(ids...)
	return err
}

// Parameters travel as text, which every driver and every pgx query mode sends alike.
const (
	enqueueSQL = `SELECT pgherald.enqueue($1, $2, $3::text::jsonb, nullif($4, ''), $5, $6, nullif($7, 0), nullif($8, ''),
		nullif($9, ''), nullif($10, ''), string_to_array(nullif($11, ''), ',')::bigint[],
		nullif($12, ''), nullif($13, '')::jsonb, nullif($14, ''))`
	enqueueManySQL = "SELECT * FROM pgherald.enqueue_many($1::text::jsonb)"
	onceSQL        = "SELECT pgherald.once($1, $2)"
)

// Enqueue adds a job and returns its id. On a transaction, the job exists exactly if that commits.
func Enqueue(ctx context.Context, db DB, job Spec) (id int64, err error) {
	parameters, err := job.parameters()
	if err == nil {
		err = utf8sql.QueryRow(ctx, db, enqueueSQL, parameters...).Scan(&id)
	}
	return id, wrap("enqueue", err)
}

// EnqueueSQL is [Enqueue] for database/sql.
func EnqueueSQL(ctx context.Context, db SQLDB, job Spec) (id int64, err error) {
	parameters, err := job.parameters()
	if err == nil {
		err = utf8sql.QueryRowSQL(ctx, db, enqueueSQL, parameters...).Scan(&id)
	}
	return id, wrap("enqueue", err)
}

// EnqueueMany adds all the jobs or none, in order and in one statement, and returns
// their ids. It takes at most 100,000, and Postgres limits their JSON to 256 MiB.
func EnqueueMany(ctx context.Context, db DB, jobs []Spec) ([]int64, error) {
	encoded, err := encodeJobs(jobs)
	if err != nil || len(jobs) == 0 {
		return nil, wrap("enqueue", err)
	}
	rows, err := utf8sql.Query(ctx, db, enqueueManySQL, encoded)
	if err != nil {
		return nil, wrap("enqueue", err)
	}
	ids, err := pgx.AppendRows(make([]int64, 0, len(jobs)), rows, pgx.RowTo[int64])
	return ids, wrap("enqueue", err)
}

// EnqueueManySQL is [EnqueueMany] for database/sql.
func EnqueueManySQL(ctx context.Context, db SQLDB, jobs []Spec) ([]int64, error) {
	encoded, err := encodeJobs(jobs)
	if err != nil || len(jobs) == 0 {
		return nil, wrap("enqueue", err)
	}
	rows, err := utf8sql.QuerySQL(ctx, db, enqueueManySQL, encoded)
	if err != nil {
		return nil, wrap("enqueue", err)
	}
	defer func() { _ = rows.Close() }()
	ids := make([]int64, 0, len(jobs))
	for rows.Next() {
		var id int64
		if err := rows.Scan(&id); err != nil {
			return nil, wrap("enqueue", err)
		}
		ids = append(ids, id)
	}
	if err := rows.Err(); err != nil {
		return nil, wrap("enqueue", err)
	}
	return ids, nil
}

// Once records that consumer has seen the message, and reports whether this is the
// first time. Call it in the transaction that holds the message's effects.
func Once(ctx context.Context, tx DB, consumer, messageID string) (first bool, err error) {
	err = utf8sql.QueryRow(ctx, tx, onceSQL, consumer, messageID).Scan(&first)
	return first, wrap("record message", err)
}

// OnceSQL is [Once] for database/sql.
func OnceSQL(ctx context.Context, tx SQLDB, consumer, messageID string) (first bool, err error) {
	err = utf8sql.QueryRowSQL(ctx, tx, onceSQL, consumer, messageID).Scan(&first)
	return first, wrap("record message", err)
}

func (s Spec) parameters() ([]any, error) {
	args, meta, err := s.encodeArgsAndMeta()
	var runAt any
	if !s.RunAt.IsZero() {
		runAt = s.RunAt
	}
	return []any{s.Queue, s.Kind, args, s.Key, s.Priority, runAt, s.MaxAttempts, s.DedupeKey, s.UniqueKey,
		string(s.OnDuplicate), s.After.list, s.Tenant, meta, string(s.IfFailed)}, err
}

// encodeArgsAndMeta returns an empty meta if there is none.
func (s Spec) encodeArgsAndMeta() (args, meta string, err error) {
	args, err = s.encodeArgs()
	if err != nil || len(s.Meta) == 0 {
		return args, "", err
	}
	encoded, err := json.Marshal(s.Meta)
	return args, string(encoded), wrap("encode meta", err)
}

func (s Spec) encodeArgs() (string, error) {
	if s.Args == nil {
		return "{}", nil
	}
	args, err := json.Marshal(s.Args)
	return string(args), wrap("encode args", err)
}

func encodeJobs(jobs []Spec) (string, error) {
	for i, job := range jobs {
		// encoding/json would replace the bad bytes, and so merge different keys.
		for _, text := range []string{job.Kind, job.Key, job.DedupeKey, job.UniqueKey, job.Tenant} {
			if !utf8.ValidString(text) {
				return "", fmt.Errorf("job %d: kind, key, dedupe key, unique key and tenant must be valid UTF-8", i)
			}
		}
	}
	encoded, err := json.Marshal(jobs)
	return string(encoded), wrap("encode args", err)
}
