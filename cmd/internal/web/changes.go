package web

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// A change to many jobs takes as many requests as it needs, each of many short transactions.
const (
	jobsPerRequest     = 20_000
	jobsPerTransaction = 200
	timePerRequest     = 5 * time.Second
)

// action is a change to a job.
type action struct {
	function string
	refusal  string // why the function returns false
	// oldestFirst is for the action that lets jobs run, so that those of a key come back in their order.
	// The others go from the newest, or removing a job would let the next of its key start.
	oldestFirst bool
}

var actions = map[string]action{
	"retry":  {"pgherald.retry", "it is running or has completed, or a job that it waits for was cancelled or deleted", true},
	"cancel": {"pgherald.cancel", "it has finished", false},
	"delete": {"pgherald.delete_job", "it is running; cancel it first", false},
}

// logChange is called whatever the outcome: a request that fails may have done part of its work.
func (s *Site) logChange(r *http.Request, err error, details ...any) {
	user, _, _ := r.BasicAuth()
	details = append([]any{"action", r.PathValue("action"), "database", r.PathValue("database"), "user", user, "addr", r.RemoteAddr}, details...)
	if err != nil {
		s.Log.Warn("a change from the web console failed", append(details, "error", err)...)
		return
	}
	s.Log.Info("changed from the web console", details...)
}

func (s *Site) changeJob(r *http.Request) (any, error) {
	act, known := actions[r.PathValue("action")]
	if !known {
		return nil, noRoute(r)
	}
	id, err := jobID(r)
	if err = errors.Join(err, readParameters(r).err); err != nil {
		return nil, err
	}
	answer, err := s.inDatabase(r, func(ctx context.Context, conn *pgx.Conn) (any, error) {
		var changed bool
		err := conn.QueryRow(ctx, "SELECT "+act.function+"($1)", id).Scan(&changed)
		if err == nil && !changed {
			err = failure{status: http.StatusConflict, Message: fmt.Sprintf("cannot %s job %d: %s", r.PathValue("action"), id, act.refusal)}
		}
		return progress{Changed: 1}, err
	})
	s.logChange(r, err, "job", id)
	return answer, err
}

// progress is the outcome of one request.
type progress struct {
	Changed int    `json:"changed"`
	Skipped int    `json:"skipped"`
	Next    string `json:"next,omitempty"` // the query string of the request that goes on
}

// bulkChange applies an action to the jobs that match a filter.
type bulkChange struct {
	action
	progress
	conn   *pgx.Conn
	status any // that a job must still have; nil for any
}

func (s *Site) changeJobs(r *http.Request) (any, error) {
	act, known := actions[r.PathValue("action")]
	if !known {
		return nil, noRoute(r)
	}
	p, filter := readFilter(r, "after", "limit")
	after, limit := p.number("after", math.MaxInt64), p.limit(jobsPerRequest, jobsPerRequest)
	if p.err != nil {
		return nil, p.err
	}
	if !slices.ContainsFunc(filter, func(value any) bool { return value != nil }) {
		return nil, failure{http.StatusBadRequest, "a change to many jobs needs a filter", "For all jobs, pass the value of before that jobs/count gives."}
	}
	change := bulkChange{action: act, status: p.text("status")}
	_, err := s.inDatabase(r, func(ctx context.Context, conn *pgx.Conn) (any, error) {
		change.conn = conn
		return nil, change.run(ctx, p, append(filter, after), limit)
	})
	s.logChange(r, err, "filter", r.URL.RawQuery, "changed", change.Changed, "skipped", change.Skipped)
	if err != nil && change.Changed > 0 {
		explained := explain(err)
		explained.Message += fmt.Sprintf(" (after %d jobs were changed)", change.Changed)
		err = explained
	}
	return change.progress, err
}

func (b *bulkChange) run(ctx context.Context, p *parameters, filter []any, limit int) error {
	order, cursor, most := "DESC", "before", any(limit+1)
	if b.oldestFirst {
		order, cursor, most = "ASC", "after", nil
	}
	var ids []int64
	var newest *int64
	if err := b.conn.QueryRow(ctx, `WITH found AS (SELECT id FROM pgherald.find_jobs($1, $2, $3, $4, $5, $7) id WHERE id > coalesce($6::bigint, 0))
		SELECT ARRAY(SELECT id FROM found ORDER BY id `+order+` LIMIT $8), (SELECT max(id) FROM found)`,
		append(filter, most, limit+1)...).Scan(&ids, &newest); err != nil {
		return err
	}
	// Giving up sooner than deadlock_timeout means that no worker is aborted on this change's account.
	if _, err := b.conn.Exec(ctx, "SET lock_timeout = '200ms'; SET plan_cache_mode = force_generic_plan"); err != nil {
		return err
	}
	began, done := time.Now(), 0
	for size := jobsPerTransaction; done < min(len(ids), limit) && time.Since(began) < timePerRequest; {
		batch := ids[done:min(done+size, len(ids), limit)]
		changed, err := b.apply(ctx, batch)
		if err != nil && !isContention(err) {
			return err
		}
		if err != nil && len(batch) > 1 { // close in on the job that is locked or gone
			size = max(1, len(batch)/8)
			continue
		}
		b.Changed, b.Skipped, done = b.Changed+changed, b.Skipped+len(batch)-changed, done+len(batch)
		size = min(2*size, jobsPerTransaction)
	}
	if done < len(ids) {
		// Jobs that are enqueued from now on are left alone, or the change might never end.
		p.Set("before", strconv.FormatInt(*newest+1, 10))
		if done > 0 {
			p.Set(cursor, strconv.FormatInt(ids[done-1], 10))
		}
		b.Next = p.Encode()
	}
	return nil
}

func (b *bulkChange) apply(ctx context.Context, ids []int64) (changed int, err error) {
	err = b.conn.QueryRow(ctx, `SELECT count(*) FROM unnest($1::bigint[]) wanted
		WHERE CASE WHEN (SELECT $2::text IS NULL OR status = $2 FROM pgherald.jobs WHERE id = wanted) THEN `+b.function+`(wanted) END`,
		ids, b.status).Scan(&changed)
	if err != nil {
		return 0, err
	}
	return changed, nil
}

func isContention(err error) bool {
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	return refused && slices.Contains([]string{"PH002", "55P03", "40P01"}, refusal.Code)
}

func (s *Site) changeQueue(r *http.Request) (any, error) {
	p, sql, args := readParameters(r), "", []any{r.PathValue("queue")}
	switch name := r.PathValue("action"); name {
	case "pause", "resume":
		sql = "SELECT pgherald." + name + "($1)"
	case "limit":
		p = readParameters(r, "max_running", "rate", "per_seconds")
		sql = "SELECT pgherald.limit_queue($1, $2, $3, make_interval(secs => $4::text::float8))"
		args = append(args, p.number("max_running", math.MaxInt32), p.number("rate", math.MaxInt32), p.text("per_seconds"))
	default:
		return nil, noRoute(r)
	}
	if p.err != nil {
		return nil, p.err
	}
	answer, err := s.inDatabase(r, func(ctx context.Context, conn *pgx.Conn) (any, error) {
		_, err := conn.Exec(ctx, sql, args...)
		return progress{Changed: 1}, err
	})
	s.logChange(r, err, "queue", args[0], "values", r.URL.RawQuery)
	return answer, err
}
