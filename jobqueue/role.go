package jobqueue

import (
	"context"

	"github.com/pgherald/pgherald/internal/utf8sql"
)

// askFunc runs a statement that gives one value, through pgx or database/sql.
type askFunc func(value any, sql string, args ...any) error

func askThrough(ctx context.Context, db DB) askFunc {
	return func(value any, sql string, args ...any) error {
		return utf8sql.QueryRow(ctx, db, sql, args...).Scan(value)
	}
}

func askThroughSQL(ctx context.Context, db SQLDB) askFunc {
	return func(value any, sql string, args ...any) error {
		return utf8sql.QueryRowSQL(ctx, db, sql, args...).Scan(value)
	}
}

const (
	roleWithoutAccessSQL = `SELECT convert_to(CASE WHEN current_setting('role') = 'none' THEN NULL
		WHEN NOT has_schema_privilege('pgherald', 'USAGE') THEN current_setting('role')
		WHEN NOT has_function_privilege(to_regproc('pgherald.complete'), 'EXECUTE') THEN current_setting('role') END, 'UTF8')`
	setLocalRoleSQL = "SELECT set_config('role', nullif($1, ''), true)"
)

// askAsWorker asks in a handler's transaction. If that has taken a role without access to the queue, such as a tenant's,
// the statement runs as the worker's. The handler's role comes back afterwards, for deferred triggers too.
func (j *Job[T]) askAsWorker(ask askFunc, value any, sql string, args ...any) error {
	var handlersRole []byte
	if err := ask(&handlersRole, roleWithoutAccessSQL); err != nil {
		return err
	}
	if handlersRole == nil {
		return ask(value, sql, args...)
	}
	var workersRole string
	if j.attempt != nil {
		workersRole = j.attempt.worker.role
	}
	if err := ask(new(string), setLocalRoleSQL, workersRole); err != nil {
		return err
	}
	if err := ask(value, sql, args...); err != nil {
		return err // the transaction is aborted, which undoes the change of role
	}
	return ask(new(string), setLocalRoleSQL, string(handlersRole))
}
