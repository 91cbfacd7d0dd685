package web

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/jackc/pgx/v5"
)

// action is a change to a job.
type action struct {
	name     string
	statuses []string // those that a plan takes
	refusal  string   // why the job's state may forbid it
	// oldestFirst is for the action that lets jobs run, so that those of a key come back in their order.
	// The others go from the newest, or removing a job would let the next of its key start.
	oldestFirst    bool
	cancelsWaiters bool
}

var actions = map[string]action{
	"retry": {
		name: "retry", statuses: []string{"failed", "cancelled"}, oldestFirst: true,
		refusal: "it is running or has completed, or a job that it waits for was cancelled or deleted",
	},
	"cancel": {name: "cancel", statuses: []string{"pending", "in_progress"}, cancelsWaiters: true, refusal: "it has finished"},
	"delete": {
		name: "delete", statuses: []string{"pending", "failed", "cancelled", "completed"}, cancelsWaiters: true,
		refusal: "it is running; cancel it first",
	},
}

// logChange is called whatever the outcome: a request that fails may have done part of its work.
func (s *Site) logChange(r *http.Request, err error, details ...any) {
	user, _, _ := r.BasicAuth()
	request := []any{"action", r.PathValue("action"), "database", r.PathValue("database"), "user", user, "addr", r.RemoteAddr}
	details = append(request, details...)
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
	p := readParameters(r, "seen")
	seen := p.sightings("seen")
	id, err := jobID(r)
	if err = errors.Join(err, p.err); err != nil {
		return nil, err
	}
	if seen == nil {
		seen = []sighting{{ID: id}}
	}
	if len(seen) > 1 || seen[0].ID != id {
		return nil, badRequest("seen is not that of job %d", id)
	}
	answer, err := s.inDatabase(r, func(ctx context.Context, conn *pgx.Conn) (any, error) {
		return progress{Changed: 1}, act.applyToOne(ctx, conn, seen[0])
	})
	s.logChange(r, err, "job", id)
	return answer, err
}

func (a action) applyToOne(ctx context.Context, conn *pgx.Conn, job sighting) error {
	refuse := func(reason, hint string) error {
		return failure{http.StatusConflict, fmt.Sprintf("cannot %s job %d: %s", a.name, job.ID, reason), hint}
	}
	if a.name == "retry" { // pgherald.retry would return true, and the job would wait on
		var blocker *int64
		if err := conn.QueryRow(ctx, "SELECT pgherald._failed_blocker($1)", job.ID).Scan(&blocker); err != nil {
			return err
		}
		if blocker != nil {
			return refuse(fmt.Sprintf("it waits for job %d, which has failed", *blocker), "Retry that one.")
		}
	}
	var changed *bool
	err := conn.QueryRow(ctx, "SELECT pgherald._change_job($1, $2, nullif($3, ''), $4, $5, $6)",
		a.name, job.ID, job.Status, job.Attempt, job.Waiters, job.Newest).Scan(&changed)
	switch {
	case err != nil:
		return err
	case changed == nil:
		return refuse("it has changed since you saw it", "Nothing was done. Look at it again.")
	case !*changed:
		return refuse(a.refusal, "")
	}
	return nil
}
