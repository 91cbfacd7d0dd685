package outbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// A leader that cannot reach the broker for this long lets another process try.
const giveUpLeadAfter = time.Minute

// sender takes batches to the destination.
type sender struct {
	*lead
	broker *broker // nil when the destination is the job queue
}

// deliver sends a batch and moves the checkpoint past it.
func (s *sender) deliver(ctx context.Context, b *batch) error {
	s.status.update(func(st *status) { st.oldest = b.oldest })
	if err := s.awaitVisible(ctx, b.xids); err != nil {
		return err
	}
	if s.broker != nil {
		if err := s.publishPatiently(ctx, b.events); err != nil {
			return err
		}
	}
	commit := func(ctx context.Context) error { return s.commit(ctx, b) }
	err := s.use(ctx, commit)
	if errors.As(err, new(badJob)) {
		if err = findRefused(ctx, s.link, b.events, (*event).sendable, s.queueJobs, putAside); err == nil {
			err = s.use(ctx, commit)
		}
	}
	if errors.As(err, new(badDelete)) {
		if err = findRefused(ctx, s.link, b.events, (*event).deletable, s.queueDeleteSent, keep); err == nil {
			err = s.use(ctx, commit)
		}
	}
	if bad, isBad := errors.AsType[badDelete](err); isBad {
		keep(b.events, bad) // they can be deleted in parts, but not together
		err = s.use(ctx, commit)
	}
	if err != nil {
		return fmt.Errorf("store a batch: %w", err)
	}
	s.checkpoint = b.end
	s.account(b.events)
	s.warnOfKept(b.events)
	return nil
}

// findRefused finds the events whose statements fail with an E, by halving, in transactions that it rolls back, and marks each.
func findRefused[E error](ctx context.Context, l *link, events []event,
	included func(*event) bool, queue func(*pgx.Batch, []event), mark func([]event, E),
) error {
	if !slices.ContainsFunc(events, func(e event) bool { return included(&e) }) {
		return nil
	}
	err := l.use(ctx, func(ctx context.Context) error {
		var statements pgx.Batch
		statements.Queue("BEGIN")
		queue(&statements, events)
		return l.rollBack(ctx, l.conn.SendBatch(ctx, &statements).Close())
	})
	cause, refused := errors.AsType[E](err)
	if !refused {
		return err
	}
	if len(events) == 1 {
		mark(events, cause)
		return nil
	}
	half := len(events) / 2
	if err := findRefused(ctx, l, events[:half], included, queue, mark); err != nil {
		return err
	}
	return findRefused(ctx, l, events[half:], included, queue, mark)
}

// awaitVisible waits until other sessions can see the transactions. A commit is in the WAL a
// moment before that, or for as long as a synchronous standby takes, and a handler that started
// meanwhile would not find the data that its event speaks of.
func (s *sender) awaitVisible(ctx context.Context, xids []uint32) error {
	for wait := 100 * time.Microsecond; len(xids) > 0; wait = min(2*wait, 100*time.Millisecond) {
		var next int64
		var running []int64
		err := s.use(ctx, func(ctx context.Context) error {
			return s.conn.QueryRow(ctx, `
				SELECT pg_snapshot_xmax(s)::text::bigint, ARRAY(SELECT pg_snapshot_xip(s)::text::bigint) FROM pg_current_snapshot() s`).Scan(&next, &running)
		})
		if err != nil {
			return err
		}
		xids = slices.DeleteFunc(xids, func(xid uint32) bool {
			// The stream has 32 bits of each id, which compare on a circle.
			return int32(xid-uint32(next)) < 0 && !slices.ContainsFunc(running, func(full int64) bool { return uint32(full) == xid })
		})
		if len(xids) > 0 {
			if err := sleep(ctx, wait); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *sender) publishPatiently(ctx context.Context, events []event) error {
	state, began := s.Stats().State, time.Now()
	wait := backoff{limit: s.pacing.maxBackoff}
	for {
		err := s.broker.publish(ctx, events)
		if err == nil {
			s.enter(state)
		}
		if err == nil || ctx.Err() != nil || time.Since(began) > giveUpLeadAfter {
			return err
		}
		if err := s.waitAfter(ctx, err, &wait); err != nil {
			return err
		}
	}
}

// commit is the one transaction of a batch. The advisory lock chooses a leader; what keeps
// a deposed one from writing is the compare-and-swap here.
func (s *sender) commit(ctx context.Context, b *batch) error {
	var statements pgx.Batch
	statements.Queue("BEGIN")
	statements.Queue(`
		UPDATE pgherald.relays SET lsn = $5::text::pg_lsn, partial_lsn = $6::text::pg_lsn, partial_rows = $7
		WHERE name = $1 AND epoch = $2 AND lsn = $3::text::pg_lsn AND partial_rows = $4 AND lsn <= $5::text::pg_lsn`,
		s.settings.Name, s.epoch, s.checkpoint.lsn.String(), s.checkpoint.partialRows,
		b.end.lsn.String(), b.end.partialLSN.String(), b.end.partialRows,
	).Exec(expectRows(1))
	if s.broker == nil {
		s.queueJobs(&statements, b.events)
	}
	s.queueSetAside(&statements, b.events)
	if s.settings.DeleteSent {
		s.queueDeleteSent(&statements, b.events)
	}
	if len(b.pending) > 0 {
		statements.Queue(indexScansOnly)
		// Without the range, a plan made for an empty table may read the whole backlog for each batch.
		statements.Queue("DELETE FROM pgherald._relay_pending WHERE relay = $1 AND seq BETWEEN $2 AND $3 AND seq = ANY ($4)",
			s.settings.Name, b.pending[0], b.pending[len(b.pending)-1], b.pending).Exec(expectRows(len(b.pending)))
	}
	if err := s.conn.SendBatch(ctx, &statements).Close(); err != nil {
		return s.rollBack(ctx, err)
	}
	_, err := s.conn.Exec(ctx, "COMMIT")
	return err
}

func expectRows(n int) func(pgconn.CommandTag) error {
	return func(tag pgconn.CommandTag) error {
		if tag.RowsAffected() != int64(n) {
			return errFenced
		}
		return nil
	}
}

func (s *sender) queueSetAside(statements *pgx.Batch, events []event) {
	var ids []*string
	var reasons, rows []string
	for i := range events {
		if e := &events[i]; e.problem != "" {
			var id *string
			if e.id != nil {
				id = new(string(e.id))
			}
			ids, reasons, rows = append(ids, id), append(reasons, e.problem), append(rows, string(e.row()))
		}
	}
	if len(ids) > 0 {
		statements.Queue(`
			INSERT INTO pgherald.relay_set_aside (relay, event_id, reason, data)
			SELECT $1, * FROM unnest($2::text[], $3::text[], $4::text[])`, s.settings.Name, ids, reasons, rows)
	}
}

func (s *sender) account(events []event) {
	var sent, setAside int64
	var first *event
	for i := range events {
		if e := &events[i]; e.sendable() {
			sent++
		} else if e.problem != "" {
			if setAside++; first == nil {
				first = e
			}
		}
	}
	s.status.update(func(st *status) {
		st.Relayed += sent
		st.SetAside += setAside
		st.oldest = time.Time{}
	})
	if first != nil {
		s.log.Warn("rows were set aside in pgherald.relay_set_aside", "rows", setAside, "first_id", fmt.Sprintf("%.80s", first.id), "first_reason", first.problem)
	}
}
