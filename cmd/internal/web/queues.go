package web

import (
	"context"
	"math"
	"net/http"

	"github.com/jackc/pgx/v5"
)

// limitsSeenSQL spells a row of pgherald.limits, or its absence, so that a change can say which limits it means to replace.
const limitsSeenSQL = "format('%s_%s_%s', max_running, rate, extract(epoch FROM per))"

func (s *Site) queues(r *http.Request) (any, error) {
	return s.queryJSON(r, readParameters(r), `
		SELECT json_build_object('queues', coalesce(json_agg(q ORDER BY queue), '[]')) FROM (
			SELECT queue, paused, pending, ready, waiting, blocked, suspended, in_progress, failed, completed, cancelled,
			       extract(epoch FROM oldest_ready)::float8 AS oldest_ready_seconds, max_running, rate,
			       CASE WHEN rate IS NOT NULL THEN extract(epoch FROM per)::float8 END AS per_seconds, `+limitsSeenSQL+` AS seen,
			       queue IN (SELECT queue FROM pgherald.tenant_limits) AS limits_tenants
			FROM pgherald.queue_stats() LEFT JOIN pgherald.limits USING (queue)) q`)
}

func (s *Site) tenants(r *http.Request) (any, error) {
	p := readParameters(r, "limit")
	return s.queryJSON(r, p, `
		SELECT json_build_object('tenants', coalesce(json_agg(t ORDER BY pending + in_progress DESC, tenant), '[]')) FROM (
			SELECT tenant, pending, in_progress, held_by, max_running, rate,
			       CASE WHEN rate IS NOT NULL THEN extract(epoch FROM per)::float8 END AS per_seconds
			FROM pgherald.tenant_stats($1, $2)) t`, r.PathValue("queue"), p.limit(defaultRows, largestPage))
}

func (s *Site) changeQueue(r *http.Request) (any, error) {
	queue := r.PathValue("queue")
	p, sql, args := readParameters(r), "", []any{queue}
	switch name := r.PathValue("action"); name {
	case "pause", "resume":
		sql = "SELECT pgherald." + name + "($1)"
	case "limit":
		p = readParameters(r, "max_running", "rate", "per_seconds", "seen")
		sql = "SELECT pgherald.limit_queue($1, $2, $3, make_interval(secs => $4::text::float8))"
		args = append(args, p.number("max_running", math.MaxInt32), p.number("rate", math.MaxInt32), p.text("per_seconds"))
	default:
		return nil, noRoute(r)
	}
	if p.err != nil {
		return nil, p.err
	}
	answer, err := s.inDatabase(r, func(ctx context.Context, conn *pgx.Conn) (any, error) {
		return progress{Changed: 1}, pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
			if p.Has("seen") {
				if err := holdLimits(ctx, tx, queue, p.Get("seen")); err != nil {
					return err
				}
			}
			_, err := tx.Exec(ctx, sql, args...)
			return err
		})
	})
	s.logChange(r, err, "queue", queue, "values", r.URL.RawQuery)
	return answer, err
}

// holdLimits fails unless the queue's limits are those that the caller saw, and keeps them so until tx ends.
func holdLimits(ctx context.Context, tx pgx.Tx, queue, seen string) error {
	if _, err := tx.Exec(ctx, "SELECT pgherald._lock_limits()"); err != nil {
		return err
	}
	var current string
	err := tx.QueryRow(ctx, "SELECT "+limitsSeenSQL+" FROM (SELECT) one LEFT JOIN pgherald.limits ON queue = $1", queue).Scan(&current)
	if err == nil && current != seen {
		return failure{http.StatusConflict, "someone else has changed the limits of " + queue, "Nothing was saved. Open them again."}
	}
	return err
}
