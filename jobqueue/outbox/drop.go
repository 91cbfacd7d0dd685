package outbox

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

// Dropped says what [Drop] removed.
type Dropped struct {
	// Objects names each thing removed. It is empty if there was no such relay.
	Objects []string
	// UnsentRows were waiting in poll mode or in a backfill.
	UnsentRows int64
	// UnreadWALBytes lay beyond the checkpoint, and may have held events.
	UnreadWALBytes int64
}

// Drop removes a relay's slot, publication, trigger and checkpoint. It uses only config's
// Database, and Name or Table. Rows that were set aside stay, and so does the table.
// It refuses a relay that is running, and finishes the work of an interrupted call.
func Drop(ctx context.Context, upstream *pgx.ConnConfig, config Config) (Dropped, error) {
	var dropped Dropped
	name, err := config.name()
	if err != nil {
		return dropped, err
	}
	conn, err := connect(ctx, connConfig(upstream, config.Database, name))
	if err != nil {
		return dropped, err
	}
	defer hangUp(conn.PgConn())
	if err := drop(ctx, conn, name, &dropped); err != nil {
		return dropped, fmt.Errorf("drop relay %s: %w", name, err)
	}
	return dropped, nil
}

var errRunning = errors.New("it is running: stop all its processes first")

// whenFree tries again for a moment, since the backends of a process that has just ended outlive it.
func whenFree(ctx context.Context, try func() error) error {
	for deadline := time.Now().Add(2 * time.Second); ; {
		err := try()
		if busy := errors.Is(err, errRunning) || sqlState(err) == objectInUse; !busy || time.Now().After(deadline) {
			return err
		}
		if err := sleep(ctx, 20*time.Millisecond); err != nil {
			return err
		}
	}
}

// drop removes the checkpoint last: should it be interrupted, a relay that starts reports a gap.
func drop(ctx context.Context, conn *pgx.Conn, name string, dropped *Dropped) error {
	err := whenFree(ctx, func() error {
		leads, err := tryLead(ctx, conn, name)
		if err == nil && !leads {
			err = errRunning
		}
		return err
	})
	if err != nil {
		return err
	}
	var database uint32
	var hasSchema, hasPublication bool
	var triggers []string
	err = conn.QueryRow(ctx, `
		SELECT oid, to_regclass('pgherald.relays') IS NOT NULL, EXISTS (SELECT FROM pg_publication WHERE pubname = $1),
		       ARRAY(SELECT tgname || ' on ' || tgrelid::regclass FROM pg_trigger WHERE (tgname = $1 OR tgname = ANY ($2)) AND tgparentid = 0 ORDER BY tgname DESC)
		FROM pg_database WHERE datname = current_database()`, objectName(name), moveTriggers(name)).Scan(&database, &hasSchema, &hasPublication, &triggers)
	if err != nil {
		return err
	}
	slot := slotName(name, database)
	err = whenFree(ctx, func() error {
		tag, err := conn.Exec(ctx, "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1", slot)
		if err == nil && tag.RowsAffected() > 0 {
			dropped.Objects = append(dropped.Objects, "replication slot "+slot)
		}
		return err
	})
	if err != nil {
		return err
	}
	if hasPublication {
		if _, err := conn.Exec(ctx, "DROP PUBLICATION "+objectName(name)); err != nil {
			return fmt.Errorf("%w: have its owner run DROP PUBLICATION %s, and repeat this command", err, objectName(name))
		}
		dropped.Objects = append(dropped.Objects, "publication "+objectName(name))
	}
	for _, trigger := range triggers {
		statement := "DROP TRIGGER " + strings.Replace(trigger, " on ", " ON ", 1)
		if _, err := conn.Exec(ctx, briefLockWait+statement); err != nil {
			return fmt.Errorf("%w: have the table's owner run %s, and repeat this command", err, statement)
		}
		dropped.Objects = append(dropped.Objects, "trigger "+trigger)
	}
	if !hasSchema {
		return nil
	}
	var checkpoint *string
	err = conn.QueryRow(ctx, `
		WITH pending AS (DELETE FROM pgherald._relay_pending WHERE relay = $1 RETURNING 1),
		     relay AS (DELETE FROM pgherald.relays WHERE name = $1 RETURNING lsn)
		SELECT (SELECT count(*) FROM pending), (SELECT lsn::text FROM relay)`, name).Scan(&dropped.UnsentRows, &checkpoint)
	if err != nil || checkpoint == nil {
		return err
	}
	dropped.Objects = append(dropped.Objects, "checkpoint "+name)
	if *checkpoint == "0/0" {
		return nil // poll mode, where the server may have no position to give
	}
	return conn.QueryRow(ctx, "SELECT greatest(pg_current_wal_lsn() - $1::text::pg_lsn, 0)::bigint", *checkpoint).Scan(&dropped.UnreadWALBytes)
}
