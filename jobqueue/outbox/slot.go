package outbox

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// walSource learns of inserts from a logical replication slot and a publication.
type walSource struct{ *lead }

// walServer is what decides whether a server can decode its WAL, and how to make it.
type walServer struct {
	level   string
	senders int
	version int
	rds     bool // Amazon RDS or Aurora, where nobody may run ALTER SYSTEM or give REPLICATION
}

func (s walServer) check() error {
	// From version 19, the first logical slot raises the level from replica by itself.
	decodes := s.level == "logical" || s.level == "replica" && s.version >= 190000
	switch {
	case !decodes && s.rds:
		return refuse("wal_level is %s: set rds.logical_replication to 1 in the parameter group and reboot, or use --mode poll", s.level)
	case !decodes:
		return refuse("wal_level is %s: run ALTER SYSTEM SET wal_level = logical and restart Postgres, or use --mode poll", s.level)
	case s.senders == 0 && s.rds:
		return refuse("max_wal_senders is 0: raise it in the parameter group and reboot, or use --mode poll")
	case s.senders == 0:
		return refuse("max_wal_senders is 0: run ALTER SYSTEM SET max_wal_senders = 10 and restart Postgres, or use --mode poll")
	}
	return nil
}

func (s walServer) grantReplication(role string) string {
	if s.rds {
		return "GRANT rds_replication TO " + role
	}
	return "ALTER ROLE " + role + " REPLICATION"
}

func (w *walSource) check(ctx context.Context) error {
	var server walServer
	err := w.conn.QueryRow(ctx, `
		SELECT current_setting('wal_level'), current_setting('max_wal_senders')::int, current_setting('server_version_num')::int,
		       to_regrole('rds_replication') IS NOT NULL`).Scan(&server.level, &server.senders, &server.version, &server.rds)
	if err != nil {
		return err
	}
	faults := errors.Join(server.check(), w.checkStandbyNames(ctx))
	if server.senders == 0 {
		return faults
	}
	conn, err := w.connectReplication(ctx)
	if err == nil {
		hangUp(conn)
	}
	if sqlState(err) == insufficientPrivilege {
		err = refuse("%w: run %s, or use --mode poll", err, server.grantReplication(w.role))
	}
	return errors.Join(faults, err)
}

// checkStandbyNames keeps the relay from being taken for a synchronous standby. Commits would
// then wait for the relay, which confirms nothing before it has committed too.
func (w *walSource) checkStandbyNames(ctx context.Context) error {
	var names string
	if err := w.conn.QueryRow(ctx, "SHOW synchronous_standby_names").Scan(&names); err != nil || !strings.Contains(names, "*") {
		return err
	}
	return refuse("synchronous_standby_names is '%s', so Postgres could make commits wait for the relay: name the standbys instead of *, or use --mode poll", names)
}

func (w *walSource) connectReplication(ctx context.Context) (*pgconn.PgConn, error) {
	ctx, cancel := context.WithTimeout(ctx, statementLimit)
	defer cancel()
	config := w.upstream.Config.Copy()
	config.RuntimeParams["replication"] = "database"
	conn, err := pgconn.ConnectConfig(ctx, config)
	if err != nil {
		return nil, fmt.Errorf("open a replication connection: %w", err)
	}
	// The timeout frees the slot of a leader that has frozen.
	if err := conn.Exec(ctx, sessionSettings+"; SET wal_sender_timeout = "+strconv.FormatInt(w.pacing.silence.Milliseconds(), 10)).Close(); err != nil {
		hangUp(conn)
		return nil, fmt.Errorf("configure the replication connection: %w", err)
	}
	return conn, nil
}

// slotState is a row of pg_replication_slots.
type slotState struct {
	exists    bool
	lost      bool
	confirmed pglogrepl.LSN // 0 while the slot is being created
}

func (l *link) readSlot(ctx context.Context) (slotState, error) {
	slot := slotState{exists: true}
	err := l.conn.QueryRow(ctx, `
		SELECT coalesce(wal_status = 'lost', false), coalesce(confirmed_flush_lsn, '0/0')::text
		FROM pg_replication_slots WHERE slot_name = $1`, l.slot).Scan(&slot.lost, &slot.confirmed)
	if errors.Is(err, pgx.ErrNoRows) {
		return slotState{}, nil
	}
	return slot, err
}

// readPublication returns the OID of the table's entry in the relay's publication,
// or 0 unless the publication carries all of the table's inserts.
func (w *walSource) readPublication(ctx context.Context) (exists bool, entry uint32, err error) {
	// to_jsonb, because before Postgres 15 there is no column for a row filter.
	err = w.conn.QueryRow(ctx, `
		SELECT count(*) > 0, coalesce(min(r.oid), 0) FROM pg_publication p
		LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = $2 AND p.pubinsert AND to_jsonb(r)->>'prqual' IS NULL
		     AND (p.pubviaroot OR (SELECT relkind FROM pg_class WHERE oid = $2) = 'r')
		WHERE p.pubname = $1`, objectName(w.settings.Name), w.table.oid).Scan(&exists, &entry)
	return exists, entry, err
}

func (w *walSource) verify(ctx context.Context) error { return w.confirm(ctx, w.verifySlot) }

func (w *walSource) verifySlot(ctx context.Context, r record) error {
	slot, err := w.readSlot(ctx)
	switch {
	case err != nil:
		return err
	case !slot.exists:
		return w.gap("the replication slot %s is gone: it was dropped, or this server was restored or promoted without it", w.slot)
	case slot.lost:
		return w.gap("Postgres has invalidated the replication slot %s and removed WAL that it needed (see max_slot_wal_keep_size)", w.slot)
	case slot.confirmed > r.checkpoint.lsn:
		return w.gap("the replication slot %s is at %s, beyond the checkpoint %s: it was recreated, advanced or read by something else",
			w.slot, slot.confirmed, r.checkpoint.lsn)
	}
	_, entry, err := w.readPublication(ctx)
	if err != nil {
		return err
	}
	if entry != r.publishedAs {
		return w.gap("the publication %s was dropped, recreated or altered, and has not carried all inserts into %s",
			objectName(w.settings.Name), w.table.name)
	}
	if err := w.verifyPublicationVersion(ctx); err != nil {
		return err
	}
	if err := w.checkPartitions(ctx); err != nil {
		return err
	}
	return w.checkStandbyNames(ctx)
}

// verifyPublicationVersion notices options that were changed and changed back, which leaves no other trace.
func (w *walSource) verifyPublicationVersion(ctx context.Context) error {
	var unchanged, sameOwner *bool // nil for a relay that an earlier release set up
	err := w.conn.QueryRow(ctx, `
		SELECT publication_version = p.xmin::text::bigint, publication_owner = pubowner
		FROM pgherald.relays LEFT JOIN pg_publication p ON pubname = $2 WHERE name = $1`,
		w.settings.Name, objectName(w.settings.Name)).Scan(&unchanged, &sameOwner)
	switch {
	case err != nil:
		return err
	case unchanged == nil:
	case *unchanged:
		return nil
	case *sameOwner:
		return w.gap("the publication %s was altered, and may not have carried all inserts into %s meanwhile", objectName(w.settings.Name), w.table.name)
	default:
		w.log.Warn("the publication has a new owner: if its options were also changed for a time, events may have been skipped")
	}
	return w.storePublicationVersion(ctx)
}

func (w *walSource) storePublicationVersion(ctx context.Context) error {
	_, err := w.conn.Exec(ctx, `
		UPDATE pgherald.relays SET publication_version = p.xmin::text::bigint, publication_owner = pubowner
		FROM pg_publication p WHERE name = $1 AND pubname = $2 AND pubinsert`, w.settings.Name, objectName(w.settings.Name))
	return err
}

// enableFailover lets standbys that synchronise slots keep a copy, which Postgres can from version 17.
func (w *walSource) enableFailover(ctx context.Context) error {
	var needed bool
	err := w.conn.QueryRow(ctx, `
		SELECT EXISTS (SELECT FROM pg_replication_slots s WHERE slot_name = $1 AND to_jsonb(s)->>'failover' = 'false' AND wal_status <> 'lost')`, w.slot).Scan(&needed)
	if err != nil || !needed {
		return err
	}
	conn, err := w.connectReplication(ctx)
	if err != nil {
		return err
	}
	defer hangUp(conn)
	return conn.Exec(ctx, "ALTER_REPLICATION_SLOT "+w.slot+" (FAILOVER true)").Close()
}

// createPublication is for inserts only: publishing updates and deletes would make them need a replica identity.
func (l *link) createPublication() string {
	return fmt.Sprintf("CREATE PUBLICATION %s FOR TABLE %s WITH (publish = 'insert', publish_via_partition_root = true)",
		objectName(l.settings.Name), l.table.name)
}

// publish creates the publication unless an administrator has.
func (w *walSource) publish(ctx context.Context) (created bool, entry uint32, err error) {
	create := w.createPublication()
	exists, entry, err := w.readPublication(ctx)
	switch {
	case err != nil || entry != 0:
		return false, entry, err
	case exists:
		return false, 0, refuse("the publication %[1]s does not carry all inserts into %s: run DROP PUBLICATION %[1]s; %[3]s",
			objectName(w.settings.Name), w.table.name, create)
	}
	if _, err := w.conn.Exec(ctx, create); sqlState(err) == insufficientPrivilege {
		return false, 0, refuse("%w: have the table's owner run %s", err, create)
	} else if err != nil {
		return false, 0, fmt.Errorf("create the publication: %w", err)
	}
	_, entry, err = w.readPublication(ctx)
	return true, entry, err
}

func (w *walSource) establish(ctx context.Context, found record) error {
	if found.started {
		return nil
	}
	published, entry, err := w.publish(ctx)
	if err != nil {
		return err
	}
	if err := w.storePublicationVersion(ctx); err != nil {
		return err
	}
	slot, err := w.readSlot(ctx)
	if err != nil {
		return err
	}
	// The slot of an interrupted first start is kept, unless it is older than
	// the publication or a backfill needs its snapshot, which is gone.
	if slot.confirmed != 0 && !slot.lost && !published && !w.settings.Backfill {
		return pgx.BeginFunc(ctx, w.conn, func(tx pgx.Tx) error { return w.markStarted(ctx, tx, position{lsn: slot.confirmed}, entry) })
	}
	if slot.exists {
		if _, err := w.conn.Exec(ctx, "SELECT pg_drop_replication_slot($1)", w.slot); err != nil {
			return fmt.Errorf("drop the slot of an interrupted first start: %w", err)
		}
	}
	err = w.createSlot(ctx, entry)
	if isRefusal(err) {
		// The relay is about to stop, and nobody would know of a slot that fills the disk.
		_, undoErr := w.conn.Exec(ctx, "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1", w.slot)
		err = errors.Join(err, undoErr)
	}
	return err
}

func (w *walSource) createSlot(ctx context.Context, entry uint32) error {
	conn, err := w.connectReplication(ctx)
	if err != nil {
		return err
	}
	defer hangUp(conn)
	slow := time.AfterFunc(5*time.Second, func() {
		w.log.Warn("creating the replication slot waits for open transactions to end: see pg_stat_activity and pg_prepared_xacts")
	})
	created, err := pglogrepl.CreateReplicationSlot(ctx, conn, w.slot, "pgoutput", pglogrepl.CreateReplicationSlotOptions{SnapshotAction: "EXPORT_SNAPSHOT"})
	slow.Stop()
	if sqlState(err) == configurationLimitExceeded {
		return refuse("%w: drop an unused slot, raise max_replication_slots, or use --mode poll", err)
	} else if err != nil {
		return fmt.Errorf("create the replication slot: %w", err)
	}
	start, err := pglogrepl.ParseLSN(created.ConsistentPoint)
	if err != nil {
		return err
	}
	// The snapshot sees exactly the transactions that the stream will leave out.
	return pgx.BeginTxFunc(ctx, w.conn, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "SET TRANSACTION SNAPSHOT "+quoteLiteral(created.SnapshotName)); err != nil {
			return err
		}
		return w.markStarted(ctx, tx, position{lsn: start}, entry)
	})
}

// quoteLiteral counts on standard_conforming_strings, which sessionSettings turns on.
func quoteLiteral(text string) string { return "'" + strings.ReplaceAll(text, "'", "''") + "'" }
