// Package sqltest runs a test's statements, and ends the test if one fails or gives another value than it should.
package sqltest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// DB is a connection or a pool.
type DB interface {
	Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error)
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

// Session is a test with its database.
type Session struct {
	*testing.T
	DB DB
}

// OK ends the test if there is an error.
func (s Session) OK(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

// Exec runs one statement or, without arguments, several.
func (s Session) Exec(sql string, args ...any) {
	s.Helper()
	if _, err := s.DB.Exec(s.Context(), sql, args...); err != nil {
		s.Fatalf("%s: %v", sql, err)
	}
}

// Text returns the query's one value as text, or "NULL".
func (s Session) Text(sql string, args ...any) (value string) {
	s.Helper()
	if err := s.DB.QueryRow(s.Context(), "SELECT coalesce(("+sql+")::text, 'NULL')", args...).Scan(&value); err != nil {
		s.Fatalf("%s: %v", sql, err)
	}
	return value
}

// Expect ends the test unless the query gives want.
func (s Session) Expect(want, sql string, args ...any) {
	s.Helper()
	if got := s.Text(sql, args...); got != want {
		s.Fatalf("%s\n got %s\nwant %s", sql, got, want)
	}
}

// Await repeats the query until it gives want.
func (s Session) Await(want, sql string, args ...any) {
	s.Helper()
	pgtest.Eventually(s, fmt.Sprint(sql, args, " gives ", want), func() bool { return s.Text(sql, args...) == want })
}

// Refuses fails the test unless the statement raises that SQLSTATE with a message that contains the text.
func (s Session) Refuses(state, text, sql string, args ...any) {
	s.Helper()
	_, err := s.DB.Exec(s.Context(), sql, args...)
	if refusal, refused := errors.AsType[*pgconn.PgError](err); !refused || refusal.Code != state || !strings.Contains(err.Error(), text) {
		s.Errorf("%s\n got %v\nwant %s with %q", sql, err, state, text)
	}
}
