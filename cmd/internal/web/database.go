package web

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/http"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/jobtrust"
	"github.com/pgherald/pgherald/internal/scheduler"
)

const (
	maxDatabaseConnections = 2
	databaseTimeout        = requestTimeout - 5*time.Second // leaves the time to say so
)

// inDatabase gives work a connection of the service role to the database that the path names.
func (s *Site) inDatabase(r *http.Request, work func(context.Context, *pgx.Conn) (any, error)) (any, error) {
	name := r.PathValue("database")
	if !isText(name) { // in the start-up packet, a NUL would begin another parameter
		return nil, badRequest("the database's name is not valid text")
	}
	if !s.Trust.Includes(name) {
		return nil, failure{http.StatusNotFound, fmt.Sprintf("database %q is not one of job_databases", name), ""}
	}
	ctx, cancel := context.WithTimeout(r.Context(), databaseTimeout)
	defer cancel()
	if err := s.connections.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.connections.Release(1)

	config := s.Trust.Config(name)
	for setting, value := range map[string]string{
		"application_name": "pgherald console", "client_encoding": "UTF8", "timezone": "UTC", "jit": "off",
		"search_path":                   "pg_catalog, pg_temp", // the database's owner can set other defaults
		"default_transaction_isolation": "read committed",
		"statement_timeout":             "20s",
		"lock_timeout":                  "5s",
	} {
		config.RuntimeParams[setting] = value
	}
	conn, err := pgx.ConnectConfig(ctx, config)
	if refusal, refused := errors.AsType[jobtrust.Refusal](err); refused && refusal.Code != jobtrust.NoSchemaCode {
		return nil, failure{http.StatusForbidden, refusal.Message, ""}
	}
	if err != nil {
		return nil, err
	}
	defer scheduler.Close(conn)
	return work(ctx, conn)
}

// queryJSON answers with the one value that sql returns.
func (s *Site) queryJSON(r *http.Request, p *parameters, sql string, args ...any) (any, error) {
	if p.err != nil {
		return nil, p.err
	}
	return s.inDatabase(r, func(ctx context.Context, conn *pgx.Conn) (any, error) {
		var answer []byte
		err := conn.QueryRow(ctx, sql, args...).Scan(&answer)
		return json.RawMessage(answer), err
	})
}

func (s *Site) databases(r *http.Request) (any, error) {
	found, _ := s.Monitor.Queues(r.Context()) // the overview reports those that did not answer
	names := []string{}
	for _, d := range found {
		names = append(names, d.Database)
	}
	return map[string]any{"databases": names, "upstream_database": s.Monitor.Upstream.ServiceDatabase(), "admin": s.Admin()}, nil
}

func (s *Site) schedules(r *http.Request) (any, error) {
	return s.queryJSON(r, readParameters(r), `SELECT json_build_object('schedules', coalesce(json_agg(s ORDER BY next_at, name), '[]')) FROM pgherald.schedules s`)
}

func (s *Site) setAside(r *http.Request) (any, error) {
	p := readParameters(r, "relay", "before", "limit")
	return s.queryJSON(r, p, `
		WITH page AS (
			SELECT id, relay, set_aside_at, event_id, reason, left(data, 16384) AS data, length(data) > 16384 AS truncated
			FROM pgherald.relay_set_aside WHERE ($1::text IS NULL OR relay = $1) AND ($2::bigint IS NULL OR id < $2) ORDER BY id DESC LIMIT $3::int + 1),
		shown AS (SELECT * FROM page ORDER BY id DESC LIMIT $3)
		SELECT json_build_object('rows', coalesce(json_agg(shown ORDER BY id DESC), '[]'),
		                         'next_before', CASE WHEN (SELECT count(*) FROM page) > $3 THEN min(id) END) FROM shown`,
		p.text("relay"), p.number("before", math.MaxInt64), p.limit(defaultPage, largestPage))
}
