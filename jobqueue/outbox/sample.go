package outbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// Counting the rows set aside reads them all, so most samples go without.
const countSetAsideEvery = 15

// sampler keeps a relay's statistics current.
type sampler struct {
	*link
	samples int
}

// sample reads the statistics that only Postgres knows, and warns of retained WAL.
func (s *sampler) sample(ctx context.Context) error {
	var lag, retained, total, left int64
	var safe, setAside *int64
	// On Aurora without logical replication the function fails. Where it is forbidden, even naming it does.
	current := "pg_current_wal_lsn()"
	if s.settings.Mode == modePoll {
		current = "NULL::pg_lsn"
	}
	var statements pgx.Batch
	statements.Queue(indexScansOnly)
	statements.Queue(`
		SELECT CASE WHEN lsn > '0/0' THEN greatest(`+current+` - lsn, 0) ELSE 0 END::bigint,
		       coalesce(greatest(`+current+` - restart_lsn, 0), 0)::bigint, safe_wal_size, backfill_total,
		       coalesce(backfill_total + 1 + $3::bigint - (SELECT min(seq) FROM pgherald._relay_pending WHERE relay = $1 AND seq < 0), 0),
		       CASE WHEN $4 THEN (SELECT count(*) FROM pgherald.relay_set_aside WHERE relay = $1) END
		FROM pgherald.relays LEFT JOIN pg_replication_slots ON slot_name = $2 WHERE name = $1`,
		s.settings.Name, s.slot, int64(backfillBase), s.samples%countSetAsideEvery == 0,
	).QueryRow(func(row pgx.Row) error {
		if err := row.Scan(&lag, &retained, &safe, &total, &left, &setAside); !errors.Is(err, pgx.ErrNoRows) {
			return err
		}
		return nil // the leader has yet to make the row
	})
	if err := s.conn.SendBatch(ctx, &statements).Close(); err != nil {
		return err
	}
	s.samples++

	s.status.update(func(st *status) {
		st.LagBytes = lag
		st.BackfillDone, st.BackfillTotal = total-left, total
		if setAside != nil {
			st.SetAside = *setAside
		}
	})
	s.reportRetained(retained, safe)
	return nil
}

// sampleSlot needs no table and no privilege, so it works whatever is wrong with the set-up.
func (s *sampler) sampleSlot(ctx context.Context) error {
	var retained int64
	var safe *int64
	slot, err := s.readSlot(ctx)
	if err == nil && slot.exists {
		err = s.conn.QueryRow(ctx, `
		SELECT coalesce(max(greatest(pg_current_wal_lsn() - restart_lsn, 0)), 0)::bigint, min(safe_wal_size)
		FROM pg_replication_slots WHERE slot_name = $1`, s.slot).Scan(&retained, &safe)
	}
	if err == nil {
		s.reportRetained(retained, safe)
	}
	return err
}

// WatchSlot keeps RetainedWALBytes and Warning of [Relay.Stats] current, and logs the warning,
// until ctx ends. It is for a program that lives on after [Relay.Run] has failed, since the
// slot retains WAL until it is dropped. It must not overlap with Run.
func (r *Relay) WatchSlot(ctx context.Context) {
	for failing := false; ; {
		err := r.visitSlot(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			r.log.Warn("the slot of the stopped relay cannot be watched for now", "error", err)
		}
		failing = err != nil
		if sleep(ctx, r.pacing.watch) != nil {
			return
		}
	}
}

// visitSlot keeps no connection, which would hinder DROP DATABASE for a relay that does nothing.
func (r *Relay) visitSlot(ctx context.Context) error {
	l, err := r.openLink(ctx)
	if err != nil {
		return err
	}
	defer l.close()
	return l.use(ctx, (&sampler{link: l}).sampleSlot)
}

func (s *sampler) reportRetained(retained int64, safe *int64) {
	warning := walWarning(retained, safe, s.settings.WarnWALMiB)
	s.status.update(func(st *status) { st.RetainedWALBytes, st.Warning = retained, warning })
	if warning != "" && time.Since(s.warnedAt) > time.Minute {
		s.log.Warn(warning, "slot", s.slot)
		s.warnedAt = time.Now()
	}
}

// walWarning is given as safe the WAL that may yet be written before Postgres invalidates the slot, if it ever does.
func walWarning(retained int64, safe *int64, limitMiB int64) string {
	switch {
	case safe != nil && *safe < retained:
		return fmt.Sprintf("the replication slot retains %d MiB of WAL, and after %d MiB more Postgres invalidates it: "+
			"get the relay moving, or raise max_slot_wal_keep_size", retained>>20, max(*safe, 0)>>20)
	case retained>>20 >= limitMiB:
		return fmt.Sprintf("the replication slot retains %d MiB of WAL, which can fill the server's disk: "+
			"get the relay moving and end long transactions, or remove it with `pgherald relay drop`", retained>>20)
	}
	return ""
}
