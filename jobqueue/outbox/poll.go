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

// pollSource learns of inserts from a trigger, which copies the rows.
type pollSource struct{ *lead }

// check has nothing to refuse: any server can run a trigger, and only establish needs the right to make one.
func (*pollSource) check(context.Context) error { return nil }

// establish creates the trigger, or renews it if the payload is in another column now.
func (p *pollSource) establish(ctx context.Context, found record) error {
	trigger, err := p.readTrigger(ctx)
	if err == nil && found.started {
		err = p.verifyTrigger(ctx, trigger)
	}
	if err != nil {
		return err
	}
	// Without the relay's row a trigger has copied nothing, so the writers must be waited for again.
	if found.exists && trigger.enabled && trigger.current {
		err = p.alterTrigger(ctx, "")
	} else {
		err = p.createTrigger(ctx)
	}
	if err != nil || found.started {
		return err
	}
	// Creating the trigger waited for all writers, so whatever this snapshot misses has fired it.
	err = pgx.BeginTxFunc(ctx, p.conn, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(tx pgx.Tx) error {
		return p.markStarted(ctx, tx, position{}, 0)
	})
	if isRefusal(err) {
		// The relay is about to stop, and its copies would pile up.
		_, undoErr := p.conn.Exec(ctx, briefLockWait+fmt.Sprintf("DROP TRIGGER %s ON %s; DELETE FROM pgherald._relay_pending WHERE relay = %s",
			objectName(p.settings.Name), p.table.name, quoteLiteral(p.settings.Name)))
		err = errors.Join(err, undoErr)
	}
	return err
}

func (p *pollSource) createTrigger(ctx context.Context) error {
	if err := errors.Join(p.require(ctx, p.table.name, "TRIGGER"), p.requireFunction(ctx, "pgherald._relay_capture")); err != nil {
		return err
	}
	when := ""
	if p.table.partitioned {
		when = fmt.Sprintf("WHEN (current_setting(%s, true) IS DISTINCT FROM 'arrived')", moveSetting(p.settings.Name))
	}
	return p.alterTrigger(ctx, fmt.Sprintf(
		"CREATE OR REPLACE TRIGGER %s AFTER INSERT ON %s FOR EACH ROW %s EXECUTE FUNCTION pgherald._relay_capture(%s, %s)",
		objectName(p.settings.Name), p.table.name, when, quoteLiteral(p.settings.Name), quoteLiteral(p.settings.PayloadColumn)))
}

func (p *pollSource) verify(ctx context.Context) error {
	return p.confirm(ctx, func(ctx context.Context, _ record) error {
		trigger, err := p.readTrigger(ctx)
		if err != nil {
			return err
		}
		return p.verifyTrigger(ctx, trigger)
	})
}

func (p *pollSource) run(ctx context.Context, to *sender) error {
	// A connection of its own keeps reading while the relay is busy, so Postgres's queue never fills.
	listener, err := connect(ctx, p.upstream)
	if err != nil {
		return err
	}
	defer hangUp(listener.PgConn())
	if _, err := listener.Exec(ctx, "LISTEN "+objectName(p.settings.Name)); err != nil {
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
		tick := time.NewTicker(p.pacing.poll)
		defer tick.Stop()
		for {
			if err := to.drainPending(ctx); err != nil {
				return err
			}
			p.enter(stateRelaying)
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
