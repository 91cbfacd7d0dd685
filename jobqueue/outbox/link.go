package outbox

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/jobqueue"
)

// link is a relay's connection, with the names that it has found there. The parts of a session share it.
type link struct {
	*Relay

	mu   sync.Mutex // guards conn once the heartbeat runs
	conn *pgx.Conn

	database, role string // quoted
	slot           string
	table          table // set by inspect
}

// openLink returns a link that the caller must close.
func (r *Relay) openLink(ctx context.Context) (*link, error) {
	conn, err := connect(ctx, r.upstream)
	if err != nil {
		return nil, err
	}
	l := &link{Relay: r, conn: conn}
	var databaseOID uint32
	err = l.use(ctx, func(ctx context.Context) error {
		return conn.QueryRow(ctx, `SELECT quote_ident(current_user), quote_ident(datname), oid FROM pg_database WHERE datname = current_database()`).
			Scan(&l.role, &l.database, &databaseOID)
	})
	if err != nil {
		l.close()
		return nil, err
	}
	l.slot = slotName(r.settings.Name, databaseOID)
	return l, nil
}

func (l *link) close() { hangUp(l.conn.PgConn()) }

// use gives work the connection, for a bounded time.
func (l *link) use(ctx context.Context, work func(context.Context) error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, statementLimit)
	defer cancel()
	return work(ctx)
}

// rollBack returns cause. If the connection is broken, its next use says so.
func (l *link) rollBack(ctx context.Context, cause error) error {
	if _, err := l.conn.Exec(ctx, "ROLLBACK"); cause == nil {
		return err
	}
	return cause
}

func (l *link) enter(state string) {
	if l.status.enter(state, nil) {
		l.log.Info("relay is "+describeState(state), "table", l.table.name, "mode", l.settings.Mode, "to", l.settings.destination())
	}
}

func describeState(state string) string {
	if state == stateStandby {
		return "standing by while another process leads"
	}
	return state
}

// checkSchema installs the schema in a database that has none. An upgrade is left to the operator.
func (l *link) checkSchema(ctx context.Context) error {
	var absent, usable bool
	err := l.conn.QueryRow(ctx, `
		SELECT count(*) = 0, coalesce(bool_and(has_schema_privilege(oid, 'USAGE')), true)
		FROM pg_namespace WHERE nspname = 'pgherald'`).Scan(&absent, &usable)
	switch {
	case err != nil:
		return err
	case !usable:
		return l.refuseUsage()
	case absent && l.established:
		return l.gap("the schema pgherald was dropped, and the checkpoint with it")
	case absent:
		if _, _, err := jobqueue.Migrate(ctx, l.conn); sqlState(err) == insufficientPrivilege {
			return refuse("%w: run `pgherald migrate` as the database's owner", err)
		} else if err != nil {
			return err
		}
		l.log.Info("installed the schema pgherald")
	}
	if err := l.checkVersion(ctx); err != nil || l.started {
		return err
	}
	return l.requireSchemaObjects(ctx)
}

func (l *link) refuseUsage() error {
	return refuse("a privilege is missing: run GRANT USAGE ON SCHEMA pgherald TO %s", l.role)
}

func (l *link) checkVersion(ctx context.Context) error {
	err := jobqueue.CheckSchema(ctx, l.conn)
	if errors.Is(err, jobqueue.ErrNoSchema) {
		return refusal{err}
	}
	return err
}

func (l *link) requireSchemaObjects(ctx context.Context) error {
	var refusals []error
	for _, table := range []string{"pgherald.relays", "pgherald._relay_pending", "pgherald.relay_set_aside"} {
		refusals = append(refusals, l.require(ctx, table, "SELECT", "INSERT", "UPDATE", "DELETE"))
	}
	if !l.settings.nats {
		refusals = append(refusals, l.requireFunction(ctx, "pgherald.enqueue_many"))
	}
	return errors.Join(refusals...)
}

// require refuses if the role lacks one of the privileges on a table. Like requireFunction, it
// finds the name in the catalog, which takes no USAGE on the schema.
func (l *link) require(ctx context.Context, table string, privileges ...string) error {
	var lacking []string
	err := l.conn.QueryRow(ctx, `
		SELECT array_agg(p) FROM unnest($2::text[]) p WHERE NOT has_table_privilege(
			(SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE format('%I.%I', nspname, relname) = $1), p)`,
		table, privileges).Scan(&lacking)
	if err != nil {
		return fmt.Errorf("check privileges on %s: %w", table, err)
	}
	if len(lacking) > 0 {
		return refuse("a privilege is missing: run GRANT %s ON %s TO %s", strings.Join(lacking, ", "), table, l.role)
	}
	return nil
}

func (l *link) requireFunction(ctx context.Context, name string) error {
	var allowed bool
	err := l.conn.QueryRow(ctx, `
		SELECT coalesce(bool_and(has_function_privilege(p.oid, 'EXECUTE')), true)
		FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace WHERE nspname || '.' || proname = $1`, name).Scan(&allowed)
	if err != nil || allowed {
		return err
	}
	return refuse("a privilege is missing: run GRANT EXECUTE ON FUNCTION %s TO %s", name, l.role)
}
