package outbox

import (
	"context"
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

// verifyTrigger also reports whether the trigger has this configuration's arguments.
func (p *pollSource) verifyTrigger(ctx context.Context) (current bool, err error) {
	name := objectName(p.settings.Name)
	var enabled, alike bool
	var versions, stored map[string]string
	err = p.conn.QueryRow(ctx, `
		SELECT coalesce(bool_or(tgrelid = $1) AND bool_and(tgenabled IN ('O', 'A')), false), count(DISTINCT tgenabled) = 1,
		       coalesce(bool_and((tgqual IS NOT NULL) = $5 AND tgargs =
		           convert_to($3, getdatabaseencoding()) || '\x00' || convert_to($4, getdatabaseencoding()) || '\x00'), false),
		       `+triggerVersionsSQL+`, (SELECT trigger_versions FROM pgherald.relays WHERE name = $3)
		FROM `+triggersSQL,
		p.table.oid, name, p.settings.Name, p.settings.PayloadColumn, p.table.partitioned,
	).Scan(&enabled, &alike, &current, &versions, &stored)
	if err != nil {
		return false, err
	}
	if !enabled {
		return false, p.gap("the trigger %s on %s was dropped or disabled", name, p.table.name)
	}
	if stored["place"] == versions["place"] && (!alike || anyAltered(stored, versions)) {
		return false, p.gap("the trigger %s on %s was disabled for a time, or otherwise altered", name, p.table.name)
	}
	if !maps.Equal(stored, versions) {
		_, err = p.conn.Exec(ctx, "UPDATE pgherald.relays SET trigger_versions = $3 WHERE name = $1 AND epoch = $2",
			p.settings.Name, p.epoch, versions)
	}
	return current, err
}

func anyAltered(before, now map[string]string) bool {
	for trigger, version := range now {
		if known, found := before[trigger]; found && known != version {
			return true
		}
	}
	return false
}

// alterTrigger runs the statement, if there is one, and makes the trigger fire under session_replication_role = replica too,
// which only the table's owner may. It stores the versions that result.
func (p *pollSource) alterTrigger(ctx context.Context, statement string) error {
	name := objectName(p.settings.Name)
	always := fmt.Sprintf("ALTER TABLE %s ENABLE ALWAYS TRIGGER %s", p.table.name, name)
	return pgx.BeginFunc(ctx, p.conn, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, briefLockWait+statement); err != nil {
			return err
		}
		var fires, owner bool
		err := tx.QueryRow(ctx, `SELECT bool_and(tgenabled = 'A'), (SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = $1)
			FROM `+triggersSQL,
			p.table.oid, name).Scan(&fires, &owner)
		switch {
		case err != nil, fires && statement == "":
			return err
		case !fires && owner:
			_, err = tx.Exec(ctx, always)
		case !fires:
			p.log.Warn("rows written under session_replication_role = replica are not relayed, " +
				"until the table's owner runs, in one transaction: " + always +
				"; UPDATE pgherald.relays SET trigger_versions = NULL WHERE name = " + quoteLiteral(p.settings.Name))
		}
		if err == nil {
			_, err = tx.Exec(ctx, "UPDATE pgherald.relays SET trigger_versions = "+triggerVersionsSQL+" WHERE name = $3",
				p.table.oid, name, p.settings.Name)
		}
		return err
	})
}
