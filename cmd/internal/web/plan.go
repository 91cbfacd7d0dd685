package web

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
)

// maxPlannedJobs keeps a plan to about 5 MB.
const maxPlannedJobs = 200_000

// sighting is a job as somebody saw it. A change that names one happens only if the job is still so: see pgherald._change_job.
// The caller keeps the sightings, so that a change needs no state here and may go on through another process.
type sighting struct {
	ID      int64  `json:"id"`
	Status  string `json:"status,omitempty"`
	Attempt *int64 `json:"attempt"`
	Waiters *int64 `json:"waiters"`
	// Newest bounds the ids of the jobs that wait for it, however indirectly.
	Newest *int64 `json:"newest"`
}

// A sighting is written ID.STATUS.ATTEMPT.WAITERS.NEWEST, with a letter for the status, since hundreds must fit in a URL.
var (
	statusLetters = map[string]string{"pending": "p", "scheduled": "p", "in_progress": "r", "completed": "d", "failed": "f", "cancelled": "c"}
	letterStatus  = map[string]string{"p": "pending", "r": "in_progress", "d": "completed", "f": "failed", "c": "cancelled"}
)

const sightingSeparator = "_"

func (s sighting) String() string {
	return fmt.Sprintf("%d.%s.%d.%d.%d", s.ID, statusLetters[s.Status], *s.Attempt, *s.Waiters, *s.Newest)
}

func joinSightings(jobs []sighting) string {
	texts := make([]string, len(jobs))
	for i, job := range jobs {
		texts[i] = job.String()
	}
	return strings.Join(texts, sightingSeparator)
}

func parseSighting(text string) (_ sighting, valid bool) {
	parts := strings.Split(text, ".")
	if len(parts) != 5 {
		return sighting{}, false
	}
	id, idErr := strconv.ParseInt(parts[0], 10, 64)
	attempt, attemptErr := strconv.ParseInt(parts[2], 10, 32)
	waiters, waitersErr := strconv.ParseInt(parts[3], 10, 64)
	newest, newestErr := strconv.ParseInt(parts[4], 10, 64)
	status, known := letterStatus[parts[1]]
	return sighting{id, status, &attempt, &waiters, &newest}, known && errors.Join(idErr, attemptErr, waitersErr, newestErr) == nil
}

func (p *parameters) sightings(name string) (jobs []sighting) {
	if !p.Has(name) {
		return nil
	}
	for text := range strings.SplitSeq(p.Get(name), sightingSeparator) {
		job, valid := parseSighting(text)
		if !valid && p.err == nil {
			p.err = badRequest("%s has %q, which is no value of seen from a job or a plan", name, text)
		}
		jobs = append(jobs, job)
	}
	return jobs
}

// plan lists the jobs that an action would change, in the order in which to change them.
type plan struct {
	Jobs    []string       `json:"seen"`
	Counts  map[string]int `json:"counts"`  // by status
	Cancels int64          `json:"cancels"` // other jobs, which wait for these
	More    bool           `json:"more"`    // more jobs match than a plan holds
}

func (s *Site) planChange(r *http.Request) (any, error) {
	p, filter := readFilter(r, "action")
	if p.err != nil {
		return nil, p.err
	}
	name, statuses := p.Get("action"), actions[p.Get("action")].statuses
	if name == "start" {
		name, statuses = "retry", []string{"scheduled"}
	}
	act, known := actions[name]
	if !known {
		return nil, badRequest("action must be retry, start, cancel or delete, got %q", name)
	}
	return s.inDatabase(r, func(ctx context.Context, conn *pgx.Conn) (any, error) {
		return act.plan(ctx, conn, append([]any{statuses}, filter...))
	})
}

// candidate is a job that matches a plan's filter.
type candidate struct {
	sighting
	Lost []int64 // the predecessors that forbid a retry, unless they are retried first
}

func (a action) plan(ctx context.Context, conn *pgx.Conn, arguments []any) (*plan, error) {
	order, newest := "DESC", any(maxPlannedJobs+1)
	if a.oldestFirst {
		order, newest = "ASC", nil
	}
	rows, _ := conn.Query(ctx, // rows carries the error
		"SELECT * FROM pgherald._sight_jobs($1, $2, $3, $4, $5, $6, $7, $8) ORDER BY id "+order+" LIMIT $9",
		append(arguments, newest, maxPlannedJobs+1)...)
	jobs, err := pgx.CollectRows(rows, pgx.RowToStructByPos[candidate])
	if err != nil {
		return nil, err
	}
	made := &plan{Jobs: []string{}, Counts: map[string]int{}, More: len(jobs) > maxPlannedJobs}
	var ids []int64
	anyAwaited := false
	isLeftOut := func(id int64) bool {
		_, planned := slices.BinarySearch(ids, id) // a retry goes from the oldest
		return !planned
	}
	for _, job := range jobs[:min(len(jobs), maxPlannedJobs)] {
		if a.name == "retry" && slices.ContainsFunc(job.Lost, isLeftOut) {
			continue
		}
		made.Jobs = append(made.Jobs, job.String())
		made.Counts[job.Status]++
		ids = append(ids, job.ID)
		anyAwaited = anyAwaited || *job.Waiters > 0
	}
	if a.cancelsWaiters && anyAwaited {
		err = conn.QueryRow(ctx, "SELECT pgherald._count_cancelled_with($1)", ids).Scan(&made.Cancels)
	}
	return made, err
}
