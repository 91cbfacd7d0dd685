package web

import (
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"strconv"
)

const defaultPage, largestPage = 50, 1000

// readFilter also returns the arguments of pgherald.find_jobs, without n.
func readFilter(r *http.Request, others ...string) (*parameters, []any) {
	p := readParameters(r, append([]string{"queue", "status", "kind", "key", "before", "tenant"}, others...)...)
	return p, []any{p.text("queue"), p.text("status"), p.text("kind"), p.text("key"), p.number("before", math.MaxInt64), p.text("tenant")}
}

func jobID(r *http.Request) (int64, error) {
	id, err := strconv.ParseInt(r.PathValue("id"), 10, 64)
	if err != nil {
		return 0, badRequest("%q is not the id of a job", r.PathValue("id"))
	}
	return id, nil
}

func (s *Site) listJobs(r *http.Request) (any, error) {
	p, filter := readFilter(r, "limit")
	// OFFSET 0 keeps the planner to one look-up in the view for each id.
	return s.queryJSON(r, p, `
		WITH page AS (SELECT ARRAY(SELECT pgherald.find_jobs($1, $2, $3, $4, $5, $7::int + 1, $6)) AS ids)
		SELECT json_build_object('next_before', CASE WHEN cardinality(ids) > $7 THEN ids[$7] END, 'jobs', (
			SELECT coalesce(json_agg(j ORDER BY id DESC), '[]') FROM unnest(ids[:$7]) wanted, LATERAL (
				SELECT id, queue, kind, key, status, attempt, max_attempts, priority, created_at, run_at, started_at, finished_at,
				       tenant, attempts_left, blocked, awaited_signal,
				       left(args::text, 200) AS args_preview, left(errors -> -1 ->> 'error', 200) AS last_error
				FROM pgherald.jobs WHERE id = wanted OFFSET 0) j))
		FROM page`, append(filter, p.limit(defaultPage, largestPage))...)
}

func (s *Site) countJobs(r *http.Request) (any, error) {
	p, filter := readFilter(r)
	return s.queryJSON(r, p, `
		SELECT json_build_object('count', count(*), 'before', max(id) + 1) FROM pgherald.find_jobs($1, $2, $3, $4, $5, NULL, $6) id`, filter...)
}

func (s *Site) showJob(r *http.Request) (any, error) {
	id, err := jobID(r)
	if err != nil {
		return nil, err
	}
	// seen is a sighting. A job may have any number of steps, each of any size.
	job, err := s.queryJSON(r, readParameters(r), `
		SELECT (SELECT to_jsonb(j) || (to_jsonb(related) - 'newest_cancelled') || jsonb_build_object(
			'seen', concat_ws('.', id, $2::jsonb ->> status, attempt, waiters_total, newest_cancelled),
			'waits_for', (
				SELECT coalesce(jsonb_agg(to_jsonb(b) || jsonb_build_object('reason', reason) ORDER BY b.status <> 'failed', b.id), '[]')
				FROM pgherald.job_blockers($1), LATERAL (SELECT id, kind, status FROM pgherald.jobs WHERE id = blocker OFFSET 0) b),
			'waiters', (
				SELECT coalesce(jsonb_agg(w ORDER BY w.id), '[]')
				FROM unnest(waiters) waiter, LATERAL (SELECT id, kind, status FROM pgherald.jobs WHERE id = waiter OFFSET 0) w),
			'steps_total', (SELECT count(*) FROM pgherald.steps($1)),
			'steps', (
				SELECT coalesce(jsonb_agg(s ORDER BY saved_at, name), '[]') FROM (
					SELECT name, attempt, saved_at, left(value::text, 2000) AS value, length(value::text) > 2000 AS truncated
					FROM (SELECT * FROM pgherald.steps($1) ORDER BY saved_at DESC, name DESC LIMIT 100) latest) s))
		FROM pgherald.jobs j, pgherald._job_relations($1) related WHERE id = $1)`, id, statusLetters)
	if err == nil && job.(json.RawMessage) == nil {
		err = failure{http.StatusNotFound, fmt.Sprintf("job %d does not exist", id), "It may have been deleted, or pruned after it finished."}
	}
	return job, err
}
