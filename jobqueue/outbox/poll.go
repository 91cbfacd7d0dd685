package outbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"
)

// A statement that waits for a lock on the table makes the application's inserts wait behind it.
const briefLockWait = "SET LOCAL lock_timeout = '1s'; "

// establishTrigger creates the trigger, or renews it if the payload is in another column now.
func (s *session) establishTrigger(ctx context.Context, started bool) error {
	if started {
		if current, err := s.verifyTrigger(ctx); err != nil || current {
			return err
		}
	}
	if err := errors.Join(s.require(ctx, s.table.name, "TRIGGER"), s.requireFunction(ctx, "pgherald._relay_capture")); err != nil {
		return err
	}
	when := ""
	if s.table.partitioned {
		when = fmt.Sprintf("WHEN (current_setting(%s, true) IS DISTINCT FROM 'arrived')", moveSetting(s.settings.Name))
	}
	_, err := s.conn.Exec(ctx, briefLockWait+fmt.Sprintf(
		"CREATE OR REPLACE TRIGGER %s AFTER INSERT ON %s FOR EACH ROW %s EXECUTE FUNCTION pgherald._relay_capture(%s, %s)",
		objectName(s.settings.Name), s.table.name, when, quoteLiteral(s.settings.Name), quoteLiteral(s.settings.PayloadColumn)))
	if err != nil {
		return fmt.Errorf("create the trigger on %s: %w", s.table.name, err)
	}
	if started {
		return nil
	}
	// Creating the trigger waited for all writers, so whatever this snapshot misses has fired it.
	err = pgx.BeginTxFunc(ctx, s.conn, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(tx pgx.Tx) error {
		return s.markStarted(ctx, tx, position{}, 0)
	})
	if isRefusal(err) {
		// The relay is about to stop, and its copies would pile up.
		_, undoErr := s.conn.Exec(ctx, briefLockWait+fmt.Sprintf("DROP TRIGGER %s ON %s; DELETE FROM pgherald._relay_pending WHERE relay = %s",
			objectName(s.settings.Name), s.table.name, quoteLiteral(s.settings.Name)))
		err = errors.Join(err, undoErr)
	}
	return err
}

// verifyTrigger also reports whether the trigger has this configuration's arguments.
func (s *session) verifyTrigger(ctx context.Context) (current bool, err error) {
	var enabled bool
	err = s.conn.QueryRow(ctx, `
		SELECT coalesce(bool_or(tgrelid = $1) AND bool_and(tgenabled IN ('O', 'A')), false),
		       coalesce(bool_and((tgqual IS NOT NULL) = $5 AND tgargs = convert_to($3, getdatabaseencoding()) || '\x00' || convert_to($4, getdatabaseencoding()) || '\x00'), false)
		FROM pg_trigger WHERE tgname = $2 AND tgrelid = ANY ($1::oid || ARRAY(SELECT relid::oid FROM pg_partition_tree($1::oid)))`,
		s.table.oid, objectName(s.settings.Name), s.settings.Name, s.settings.PayloadColumn, s.table.partitioned).Scan(&enabled, &current)
	if err == nil && !enabled {
		err = s.gap("the trigger %s on %s was dropped or disabled", objectName(s.settings.Name), s.table.name)
	}
	return current, err
}

// poll relays the trigger's copies until something fails.
func (s *session) poll(ctx context.Context) error {
	// A connection of its own keeps reading while the relay is busy, so Postgres's queue never fills.
	listener, err := connect(ctx, s.upstream)
	if err != nil {
		return err
	}
	defer hangUp(listener.PgConn())
	if _, err := listener.Exec(ctx, "LISTEN "+objectName(s.settings.Name)); err != nil {
		return err
	}
	rung := make(chan struct{}, 1)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		for {
			if _, err := listener.WaitForNotification(ctx); err != nil {
				return fmt.Errorf("listen for inserts: %w", err)
			}
			signal(rung)
		}
	})
	group.Go(func() error {
		tick := time.NewTicker(s.pacing.poll)
		defer tick.Stop()
		for {
			if err := s.drainPending(ctx); err != nil {
				return err
			}
			s.enter(stateRelaying)
			select {
			case <-rung:
			case <-tick.C:
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
	})
	return group.Wait()
}
