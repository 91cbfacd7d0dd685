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

// readRecord also refuses a row that belongs to a relay configured otherwise.
func (s *session) readRecord(ctx context.Context) (record, error) {
	r := record{exists: true}
	var source uint32
	var sourceName *string
	var mode, destination string
	err := s.conn.QueryRow(ctx, `
		SELECT started_at IS NOT NULL, epoch, lsn::text, partial_lsn::text, partial_rows, published_as,
		       source::oid, (SELECT source::text FROM pg_class WHERE oid = source), mode, destination
		FROM pgherald.relays WHERE name = $1`, s.settings.Name).Scan(
		&r.started, &r.epoch, &r.checkpoint.lsn, &r.checkpoint.partialLSN, &r.checkpoint.partialRows, &r.publishedAs,
		&source, &sourceName, &mode, &destination)
	switch {
	case errors.Is(err, pgx.ErrNoRows) && s.established:
		return record{}, s.gap("the relay was dropped while this process ran")
	case errors.Is(err, pgx.ErrNoRows):
		return record{}, nil
	case err != nil:
		return record{}, fmt.Errorf("read the checkpoint: %w", err)
	case sourceName == nil || (source != s.table.oid && s.established):
		return record{}, s.gap("table %s was dropped or replaced", s.table.name)
	case source != s.table.oid:
		return record{}, refuse("a relay of this name follows the table %s: give this one another --name, or remove that one with `pgherald relay drop`", *sourceName)
	case mode != s.settings.Mode:
		return record{}, refuse("the relay was set up with --mode %s: use that, or let it catch up and remove it with `pgherald relay drop`", mode)
	case destination != s.settings.destination() && !s.settings.Redirect:
		return record{}, refuse("a relay of this name sends to %s: give this one another --name so that both get every event, or pass --redirect to send to %s from now on",
			destination, s.settings.destination())
	}
	s.established = s.established || r.started
	return r, nil
}

// establish makes this session the owner of the checkpoint. At a relay's first start it fixes
// the point from which rows are relayed; a crash on the way there starts that over.
func (s *session) establish(ctx context.Context) error {
	r, err := s.readRecord(ctx)
	if err != nil {
		return err
	}
	if !r.started {
		if err := s.checkFirstStart(ctx); err != nil {
			return err
		}
	}
	err = s.conn.QueryRow(ctx, `
		INSERT INTO pgherald.relays AS r (name, source, mode, destination) VALUES ($1, $2::oid, $3, $4)
		ON CONFLICT (name) DO UPDATE SET epoch = r.epoch + 1, destination = excluded.destination
		RETURNING epoch`, s.settings.Name, s.table.oid, s.settings.Mode, s.settings.destination()).Scan(&s.epoch)
	if err != nil {
		return fmt.Errorf("take over the checkpoint: %w", err)
	}
	switch {
	case s.settings.Mode == modePoll:
		err = s.establishTrigger(ctx, r.started)
	case !r.started:
		err = s.establishSlot(ctx)
	}
	if err != nil {
		if !r.started && isRefusal(err) {
			// Otherwise the row would refuse the other mode, which the message may suggest.
			_, undoErr := s.conn.Exec(ctx, "DELETE FROM pgherald.relays WHERE name = $1 AND started_at IS NULL", s.settings.Name)
			err = errors.Join(err, undoErr)
		}
		return err
	}
	if err := s.watchMoves(ctx); err != nil {
		return fmt.Errorf("create the triggers for rows that move between partitions: %w", err)
	}
	if s.settings.Mode == modeWAL {
		if err := s.use(ctx, s.enableFailover); err != nil {
			return fmt.Errorf("make the replication slot a failover slot: %w", err)
		}
	}
	r, err = s.readRecord(ctx)
	s.checkpoint = r.checkpoint
	return err
}

func (s *session) checkFirstStart(ctx context.Context) error {
	if s.settings.Backfill {
		if err := s.require(ctx, s.table.name, "SELECT"); err != nil {
			return err
		}
	}
	if !s.table.idUnique && (s.settings.nats || s.settings.DeleteSent) {
		s.log.Warn("no unique index covers the id column alone, and the relay counts on ids being unique", "column", s.settings.IDColumn)
	}
	var others []string
	err := s.conn.QueryRow(ctx, "SELECT array_agg(name ORDER BY name) FROM pgherald.relays WHERE source = $1::oid AND name <> $2",
		s.table.oid, s.settings.Name).Scan(&others)
	if len(others) > 0 {
		s.log.Warn("other relays follow this table: drop any that no longer runs, or its backlog will grow for ever", "relays", strings.Join(others, ","))
	}
	return err
}

// markStarted ends a first start, in tx, whose snapshot is the starting point.
func (s *session) markStarted(ctx context.Context, tx pgx.Tx, start position, publishedAs uint32) error {
	var total int64
	if s.settings.Backfill {
		var err error
		if total, err = s.copyExisting(ctx, tx); err != nil {
			return fmt.Errorf("copy the rows to backfill: %w", err)
		}
	}
	tag, err := tx.Exec(ctx, `
		UPDATE pgherald.relays SET started_at = now(), lsn = $3::text::pg_lsn, published_as = $4, backfill_total = $5
		WHERE name = $1 AND epoch = $2`, s.settings.Name, s.epoch, start.lsn.String(), publishedAs, total)
	if err == nil && tag.RowsAffected() == 0 {
		err = errFenced
	}
	return err
}

// verify checks that this session still leads and that no row can have passed unseen.
func (s *session) verify(ctx context.Context) error {
	r, err := s.readRecord(ctx)
	switch {
	case err != nil:
		return err
	case r.epoch != s.epoch:
		return errFenced
	case s.settings.Mode == modePoll:
		_, err := s.verifyTrigger(ctx)
		return err
	}
	return s.verifySlot(ctx, r)
}
