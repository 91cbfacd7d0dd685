package web

import (
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"strconv"
)

const defaultPage, largestPage = 50, 1000

// readFilter also returns the first five arguments of pgherald.find_jobs.
func readFilter(r *http.Request, others ...string) (*parameters, []any) {
	p := readParameters(r, append([]string{"queue", "status", "kind", "key", "before"}, others...)...)
	return p, []any{p.text("queue"), p.text("status"), p.text("kind"), p.text("key"), p.number("before", math.MaxInt64)}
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
		WITH page AS (SELECT ARRAY(SELECT pgherald.find_jobs($1, $2, $3, $4, $5, $6::int + 1)) AS ids)
		SELECT json_build_object('next_before', CASE WHEN cardinality(ids) > $6 THEN ids[$6] END, 'jobs', (
			SELECT coalesce(json_agg(j ORDER BY id DESC), '[]') FROM unnest(ids[:$6]) wanted, LATERAL (
				SELECT id, queue, kind, key, status, attempt, max_attempts, priority, created_at, run_at, started_at, finished_at,
				       left(args::text, 200) AS args_preview, left(errors -> -1 ->> 'error', 200) AS last_error
				FROM pgherald.jobs WHERE id = wanted OFFSET 0) j))
		FROM page`, append(filter, p.limit(defaultPage, largestPage))...)
}

func (s *Site) countJobs(r *http.Request) (any, error) {
	p, filter := readFilter(r)
	return s.queryJSON(r, p, `SELECT json_build_object('count', count(*), 'before', max(id) + 1) FROM pgherald.find_jobs($1, $2, $3, $4, $5, NULL) id`, filter...)
}

func (s *Site) showJob(r *http.Request) (any, error) {
	id, err := jobID(r)
	if err != nil {
		return nil, err
	}
	job, err := s.queryJSON(r, readParameters(r), `
		SELECT (SELECT to_jsonb(j) || jsonb_build_object('waits_for', (
			SELECT coalesce(jsonb_agg(jsonb_build_object('id', blocker, 'reason', reason, 'kind', b.kind, 'status', b.status) ORDER BY blocker), '[]')
			FROM pgherald.job_blockers($1), LATERAL (SELECT kind, status FROM pgherald.jobs WHERE id = blocker OFFSET 0) b))
		FROM pgherald.jobs j WHERE id = $1)`, id)
	if err == nil && job.(json.RawMessage) == nil {
		err = failure{http.StatusNotFound, fmt.Sprintf("job %d does not exist", id), "It may have been deleted, or pruned after it finished."}
	}
	return job, err
}
