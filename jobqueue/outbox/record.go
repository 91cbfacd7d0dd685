package outbox

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
)

// record is a relay's row in pgherald.relays.
type record struct {
	exists, started bool
	epoch           int64
	checkpoint      position
	publishedAs     uint32
}

// lead is a session's hold on the relay's row. Until takeOver it only reads.
type lead struct {
	*link
	epoch      int64
	checkpoint position // as stored; belongs to the goroutine that delivers
}

// readRecord also refuses a row that belongs to a relay configured otherwise.
func (l *lead) readRecord(ctx context.Context) (record, error) {
	r := record{exists: true}
	var source uint32
	var sourceName *string
	var mode, destination string
	err := l.conn.QueryRow(ctx, `
		SELECT started_at IS NOT NULL, epoch, lsn::text, partial_lsn::text, partial_rows, published_as,
		       source::oid, (SELECT source::text FROM pg_class WHERE oid = source), mode, destination
		FROM pgherald.relays WHERE name = $1`, l.settings.Name).Scan(
		&r.started, &r.epoch, &r.checkpoint.lsn, &r.checkpoint.partialLSN, &r.checkpoint.partialRows, &r.publishedAs,
		&source, &sourceName, &mode, &destination)
	switch {
	case errors.Is(err, pgx.ErrNoRows) && l.established:
		return record{}, l.gap("the relay was dropped while this process ran")
	case errors.Is(err, pgx.ErrNoRows):
		return record{}, nil
	case err != nil:
		return record{}, fmt.Errorf("read the checkpoint: %w", err)
	case sourceName == nil || (source != l.table.oid && l.established):
		return record{}, l.gap("table %s was dropped or replaced", l.table.name)
	case source != l.table.oid:
		return record{}, refuse("a relay of this name follows the table %s: give this one another --name, or remove that one with `pgherald relay drop`", *sourceName)
	case mode != l.settings.Mode:
		return record{}, refuse("the relay was set up with --mode %s: use that, or let it catch up and remove it with `pgherald relay drop`", mode)
	case destination != l.settings.destination() && !l.settings.Redirect:
		return record{}, refuse("a relay of this name sends to %s: give this one another --name so that both get every event, or pass --redirect to send to %s from now on",
			destination, l.settings.destination())
	}
	l.established = l.established || r.started
	return r, nil
}

// takeOver makes this session the owner of the checkpoint. At a relay's first start it fixes
// the point from which rows are relayed; a crash on the way there starts that over.
func (l *lead) takeOver(ctx context.Context, from source) error {
	r, err := l.readRecord(ctx)
	if err != nil {
		return err
	}
	if !r.started {
		if err := l.checkFirstStart(ctx); err != nil {
			return err
		}
	}
	err = l.conn.QueryRow(ctx, `
		INSERT INTO pgherald.relays AS r (name, source, mode, destination) VALUES ($1, $2::oid, $3, $4)
		ON CONFLICT (name) DO UPDATE SET epoch = r.epoch + 1, destination = excluded.destination
		RETURNING epoch`, l.settings.Name, l.table.oid, l.settings.Mode, l.settings.destination()).Scan(&l.epoch)
	if err != nil {
		return fmt.Errorf("take over the checkpoint: %w", err)
	}
	if err := from.establish(ctx, r); err != nil {
		if !r.started && isRefusal(err) {
			// Otherwise the row would refuse the other mode, which the message may suggest.
			_, undoErr := l.conn.Exec(ctx, "DELETE FROM pgherald.relays WHERE name = $1 AND started_at IS NULL", l.settings.Name)
			err = errors.Join(err, undoErr)
		}
		return err
	}
	if err := l.watchMoves(ctx); err != nil {
		return fmt.Errorf("create the triggers for rows that move between partitions: %w", err)
	}
	r, err = l.readRecord(ctx)
	l.checkpoint = r.checkpoint
	return err
}

// confirm checks that this session still leads, and then has check judge the source.
func (l *lead) confirm(ctx context.Context, check func(context.Context, record) error) error {
	r, err := l.readRecord(ctx)
	if err != nil {
		return err
	}
	if r.epoch != l.epoch {
		return errFenced
	}
	if err = check(ctx, r); errors.Is(err, ErrGap) {
		// A table that was dropped just now took its trigger and its place in the publication along, and is the cause to name.
		if _, cause := l.readRecord(ctx); errors.Is(cause, ErrGap) {
			return cause
		}
	}
	return err
}

func (l *lead) checkFirstStart(ctx context.Context) error {
	if l.settings.Backfill {
		if err := l.require(ctx, l.table.name, "SELECT"); err != nil {
			return err
		}
	}
	if !l.table.idUnique && (l.settings.nats || l.settings.DeleteSent) {
		l.log.Warn("no unique index covers the id column alone, and the relay counts on ids being unique", "column", l.settings.IDColumn)
	}
	var others []string
	err := l.conn.QueryRow(ctx, "SELECT array_agg(name ORDER BY name) FROM pgherald.relays WHERE source = $1::oid AND name <> $2",
		l.table.oid, l.settings.Name).Scan(&others)
	if len(others) > 0 {
		l.log.Warn("other relays follow this table: drop any that no longer runs, or its backlog will grow for ever", "relays", strings.Join(others, ","))
	}
	return err
}

// markStarted ends a first start, in tx, whose snapshot is the starting point.
func (l *lead) markStarted(ctx context.Context, tx pgx.Tx, start position, publishedAs uint32) error {
	var total int64
	if l.settings.Backfill {
		var err error
		if total, err = l.copyExisting(ctx, tx); err != nil {
			return fmt.Errorf("copy the rows to backfill: %w", err)
		}
	}
	tag, err := tx.Exec(ctx, `
		UPDATE pgherald.relays SET started_at = now(), lsn = $3::text::pg_lsn, published_as = $4, backfill_total = $5
		WHERE name = $1 AND epoch = $2`, l.settings.Name, l.epoch, start.lsn.String(), publishedAs, total)
	if err == nil && tag.RowsAffected() == 0 {
		err = errFenced
	}
	return err
}
