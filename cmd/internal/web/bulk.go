package web

import (
	"context"
	"errors"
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

// progress is the outcome of one request.
type progress struct {
	Changed int    `json:"changed"`
	Skipped int    `json:"skipped"`
	Next    string `json:"next,omitempty"` // the query string of the request that goes on
}

// bulkChange applies an action to the jobs of a plan, or to those that match a filter.
type bulkChange struct {
	action
	progress
	conn *pgx.Conn
}

func (s *Site) changeJobs(r *http.Request) (any, error) {
	act, known := actions[r.PathValue("action")]
	if !known {
		return nil, noRoute(r)
	}
	change := &bulkChange{action: act}
	prepare := change.ofFilter
	if r.URL.Query().Has("seen") {
		prepare = change.ofPlan
	}
	run, err := prepare(r)
	if err != nil {
		return nil, err
	}
	_, err = s.inDatabase(r, func(ctx context.Context, conn *pgx.Conn) (any, error) {
		change.conn = conn
		return nil, run(ctx)
	})
	s.logChange(r, err, "filter", r.URL.RawQuery, "changed", change.Changed, "skipped", change.Skipped)
	if err != nil {
		return nil, partialFailure{explain(err), change.progress}
	}
	return change.progress, nil
}

func (b *bulkChange) ofPlan(r *http.Request) (func(context.Context) error, error) {
	p := readParameters(r, "seen")
	jobs := p.sightings("seen")
	return func(ctx context.Context) error {
		done, err := b.run(ctx, jobs)
		if err == nil && done < len(jobs) {
			b.Next = "seen=" + joinSightings(jobs[done:])
		}
		return err
	}, p.err
}

func (b *bulkChange) ofFilter(r *http.Request) (func(context.Context) error, error) {
	p, filter := readFilter(r, "after", "limit")
	after, limit := p.number("after", math.MaxInt64), p.limit(jobsPerRequest, jobsPerRequest)
	if p.err == nil && !slices.ContainsFunc(filter, func(value any) bool { return value != nil }) {
		return nil, failure{http.StatusBadRequest, "a change to many jobs needs a filter",
			"For all jobs, pass the value of before that jobs/count gives."}
	}
	order, cursor, most := "DESC", "before", any(limit+1)
	if b.oldestFirst {
		order, cursor, most = "ASC", "after", nil
	}
	return func(ctx context.Context) error {
		var ids []int64
		var newest *int64
		err := b.conn.QueryRow(ctx, `
			WITH found AS (SELECT id FROM pgherald.find_jobs($1, $2, $3, $4, $5, $8, $6) id WHERE id > coalesce($7::bigint, 0))
			SELECT ARRAY(SELECT id FROM found ORDER BY id `+order+` LIMIT $9), (SELECT max(id) FROM found)`,
			append(filter, after, most, limit+1)...).Scan(&ids, &newest)
		if err != nil {
			return err
		}
		var jobs []sighting
		for _, id := range ids[:min(len(ids), limit)] {
			jobs = append(jobs, sighting{ID: id, Status: p.Get("status")})
		}
		done, err := b.run(ctx, jobs)
		if err == nil && done < len(ids) {
			// Jobs that are enqueued from now on are left alone, or the change might never end.
			p.Set("before", strconv.FormatInt(*newest+1, 10))
			if done > 0 {
				p.Set(cursor, strconv.FormatInt(ids[done-1], 10))
			}
			b.Next = p.Encode()
		}
		return err
	}, p.err
}

// run works for timePerRequest, and returns how many of the jobs it has changed or skipped.
func (b *bulkChange) run(ctx context.Context, jobs []sighting) (done int, err error) {
	// Giving up sooner than deadlock_timeout means that no worker is aborted on this change's account.
	if _, err := b.conn.Exec(ctx, "SET lock_timeout = '200ms'"); err != nil {
		return 0, err
	}
	began := time.Now()
	for size := jobsPerTransaction; done < len(jobs) && time.Since(began) < timePerRequest; {
		batch := jobs[done:min(done+size, len(jobs))]
		changed, err := b.apply(ctx, batch)
		if err != nil && !concernsOneJob(err) {
			return done, err
		}
		if err != nil && len(batch) > 1 { // close in on that job
			size = max(1, len(batch)/8)
			continue
		}
		b.Changed += changed
		b.Skipped += len(batch) - changed
		done += len(batch)
		size = min(2*size, jobsPerTransaction)
	}
	return done, nil
}

func (b *bulkChange) apply(ctx context.Context, jobs []sighting) (changed int, err error) {
	err = b.conn.QueryRow(ctx, `SELECT count(*) FROM json_to_recordset($2) seen(id bigint, status text, attempt int, waiters bigint, newest bigint)
		WHERE pgherald._change_job($1, id, status, attempt, waiters, newest)`, b.name, jobs).Scan(&changed)
	if err != nil {
		return 0, err
	}
	return changed, nil
}

// concernsOneJob is true if a job is gone, is locked, or is in a state that forbids the change.
func concernsOneJob(err error) bool {
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	return refused && slices.Contains([]string{"PH002", "55P03", "40P01", "55000"}, refusal.Code)
}
