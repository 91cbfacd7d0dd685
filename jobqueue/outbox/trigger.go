package outbox

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/jackc/pgx/v5"
)

// A trigger that is disabled and enabled again between two looks leaves only a new version of its row in pg_trigger,
// so the relay keeps the versions. Those of partitions go by the trigger's OID, since partitions come and go. The entry
// "place" differs after a restore or an upgrade of Postgres, which make every trigger anew.
const (
	triggersSQL = `pg_trigger WHERE tgname = $2
		AND tgrelid = ANY ($1::oid || ARRAY(SELECT relid::oid FROM pg_partition_tree($1::oid)))`
	triggerVersionsSQL = `(SELECT coalesce(jsonb_object_agg(CASE WHEN tgrelid = $1 THEN 'table' ELSE oid::text END, xmin::text), '{}')
		|| (SELECT jsonb_build_object('place', oid || '/' || xmin) FROM pg_type WHERE oid = 'pgherald.relays'::regtype)
		FROM ` + triggersSQL + `)`
)

// trigger is the state of the relay's trigger, on the table and on its partitions.
type trigger struct {
	enabled  bool
	alike    bool // all are enabled in the same way
	always   bool // all fire under session_replication_role = replica too
	current  bool // it has this configuration's arguments
	versions map[string]string
	stored   map[string]string // the versions at the last look
}

func (p *pollSource) readTrigger(ctx context.Context) (t trigger, err error) {
	err = p.conn.QueryRow(ctx, `
		SELECT coalesce(bool_or(tgrelid = $1) AND bool_and(tgenabled IN ('O', 'A')), false), count(DISTINCT tgenabled) = 1,
		       coalesce(bool_and(tgenabled = 'A'), false),
		       coalesce(bool_and((tgqual IS NOT NULL) = $5 AND tgargs =
		           convert_to($3, getdatabaseencoding()) || '\x00' || convert_to($4, getdatabaseencoding()) || '\x00'), false),
		       `+triggerVersionsSQL+`, (SELECT trigger_versions FROM pgherald.relays WHERE name = $3)
		FROM `+triggersSQL,
		p.table.oid, objectName(p.settings.Name), p.settings.Name, p.settings.PayloadColumn, p.table.partitioned,
	).Scan(&t.enabled, &t.alike, &t.always, &t.current, &t.versions, &t.stored)
	return t, err
}

func (p *pollSource) verifyTrigger(ctx context.Context, t trigger) error {
	name := objectName(p.settings.Name)
	if !t.enabled {
		return p.gap("the trigger %s on %s was dropped or disabled", name, p.table.name)
	}
	if t.stored["place"] == t.versions["place"] && (!t.alike || anyAltered(t.stored, t.versions)) {
		return p.gap("the trigger %s on %s was disabled for a time, or otherwise altered", name, p.table.name)
	}
	if !t.always || maps.Equal(t.stored, t.versions) { // one that does not always fire has yet to be altered
		return nil
	}
	_, err := p.conn.Exec(ctx, "UPDATE pgherald.relays SET trigger_versions = $3 WHERE name = $1 AND epoch = $2",
		p.settings.Name, p.epoch, t.versions)
	return err
}

func anyAltered(before, now map[string]string) bool {
	for trigger, version := range now {
		if known, found := before[trigger]; found && known != version {
			return true
		}
	}
	return false
}

func (l *link) enableAlways() string {
	return fmt.Sprintf("ALTER TABLE %s ENABLE ALWAYS TRIGGER %s", l.table.name, objectName(l.settings.Name))
}

// ownersStep says what only the table's owner can do for a polling relay.
func (l *link) ownersStep() string {
	return "rows written under session_replication_role = replica would be missed: " +
		"once the relay has created its trigger, have the table's owner run " + l.enableAlways()
}

// alterTrigger runs the statement, if there is one, and makes the trigger fire under session_replication_role = replica too.
// It stores the versions that result. If that is left to the table's owner, its error is no refusal: the relay
// waits, and the trigger collects the other rows meanwhile.
func (p *pollSource) alterTrigger(ctx context.Context, statement string) error {
	name := objectName(p.settings.Name)
	var always, owner bool
	err := pgx.BeginFunc(ctx, p.conn, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, briefLockWait+statement); err != nil {
			return err
		}
		err := tx.QueryRow(ctx, `SELECT bool_and(tgenabled = 'A'), (SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = $1)
			FROM `+triggersSQL,
			p.table.oid, name).Scan(&always, &owner)
		switch {
		case err != nil, always && statement == "":
			return err
		case !always && !owner: // the owner's statement is not to be taken for a gap
			_, err = tx.Exec(ctx, "UPDATE pgherald.relays SET trigger_versions = NULL WHERE name = $1", p.settings.Name)
			return err
		case !always:
			if _, err := tx.Exec(ctx, p.enableAlways()); err != nil {
				return err
			}
		}
		_, err = tx.Exec(ctx, "UPDATE pgherald.relays SET trigger_versions = "+triggerVersionsSQL+" WHERE name = $3",
			p.table.oid, name, p.settings.Name)
		return err
	})
	if err != nil {
		return fmt.Errorf("set up the trigger on %s: %w", p.table.name, err)
	}
	if !always && !owner {
		return errors.New(p.ownersStep())
	}
	return nil
}
