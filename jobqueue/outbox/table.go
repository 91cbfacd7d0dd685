package outbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
)

// table is what the catalog says of the followed table.
type table struct {
	oid         uint32
	name        string // qualified and quoted
	idType      string // as written in a cast
	idUnique    bool
	partitioned bool
	// idEqualsSchema holds the id's = operator, which for a type such as citext is not pg_catalog.
	idEqualsSchema string
}

// inspect finds the table, and refuses a set-up in which its rows could not be relayed.
func (l *link) inspect(ctx context.Context) error {
	var kind, persistence string
	var inherited bool
	var oid *uint32
	var lookUp pgx.Batch
	lookUp.Queue(usersSearchPath)
	lookUp.Queue("SELECT pg_catalog.to_regclass($1::pg_catalog.text)::pg_catalog.oid", l.settings.Table).
		QueryRow(func(row pgx.Row) error { return row.Scan(&oid) })
	err := l.conn.SendBatch(ctx, &lookUp).Close()
	if err == nil {
		err = l.conn.QueryRow(ctx, `
			SELECT c.oid, format('%I.%I', n.nspname, c.relname), c.relkind::text, c.relpersistence::text,
			       c.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid)
			FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = $1`,
			oid).Scan(&l.table.oid, &l.table.name, &kind, &persistence, &inherited)
	}
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return refuse("table %s does not exist in database %s: create it, or name it with its schema in --table", l.settings.Table, l.database)
	case sqlState(err) == insufficientPrivilege:
		return refuse("%w: GRANT USAGE on the schema of %s TO %s", err, l.settings.Table, l.role)
	case sqlClass(err) == "42" || sqlClass(err) == "0A" || sqlClass(err) == "22":
		return refuse("--table %q is not the name of a table: %w", l.settings.Table, err)
	case err != nil:
		return err
	case kind != "r" && kind != "p":
		return refuse("%s is not a table: give --table the table that the rows are inserted into", l.table.name)
	case inherited:
		return refuse("%s has inheritance children, whose inserts would be missed: use declarative partitions, or a relay for each child", l.table.name)
	case persistence != "p" && l.settings.Mode == modeWAL:
		return refuse("%[1]s is unlogged, so its inserts are not in the WAL: run ALTER TABLE %[1]s SET LOGGED, or use --mode poll", l.table.name)
	}
	l.table.partitioned = kind == "p"
	if l.settings.Mode == modeWAL {
		if err := l.checkPartitions(ctx); err != nil {
			return err
		}
	}
	if err := l.inspectColumns(ctx); err != nil {
		return err
	}
	if l.settings.DeleteSent {
		return l.require(ctx, l.table.name, "SELECT", "DELETE")
	}
	return nil
}

// checkPartitions looks for a partition whose inserts are not in the WAL. It does
// without pg_partition_tree, which would wait for locks on the partitions.
func (l *link) checkPartitions(ctx context.Context) error {
	var name string
	var foreign bool
	err := l.conn.QueryRow(ctx, `
		WITH RECURSIVE tree (oid) AS (SELECT $1::oid UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
		SELECT oid::regclass::text, relkind = 'f' FROM tree JOIN pg_class USING (oid)
		WHERE relkind = 'f' OR (relkind = 'r' AND relpersistence <> 'p') ORDER BY 1 LIMIT 1`, l.table.oid).Scan(&name, &foreign)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil
	} else if err != nil {
		return err
	}
	fault := fmt.Sprintf("the partition %[1]s is unlogged, so its inserts are not in the WAL: run ALTER TABLE %[1]s SET LOGGED, or use --mode poll", name)
	if foreign {
		fault = fmt.Sprintf("the partition %s is a foreign table, so its inserts are not in the WAL: detach it, or use --mode poll", name)
	}
	if l.established {
		return l.gap("%s", fault)
	}
	return refuse("%s", fault)
}

func (l *link) inspectColumns(ctx context.Context) error {
	type attribute struct {
		typeName, generated, equalsSchema string
		unique                            bool
	}
	attributes := map[string]attribute{}
	var name string
	var a attribute
	rows, _ := l.conn.Query(ctx, `
		SELECT attname, format_type(atttypid, -1), attgenerated::text,
		       EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisunique AND indkey[0] = attnum AND indnkeyatts = 1),
		       coalesce((SELECT min(oprnamespace::regnamespace::text) FROM pg_opclass
		                 JOIN pg_amop ON amopfamily = opcfamily AND amoplefttype = opcintype AND amoprighttype = opcintype
		                 JOIN pg_operator o ON o.oid = amopopr
		                 WHERE opcdefault AND opcintype = atttypid AND oprname = '='), 'pg_catalog')
		FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped`, l.table.oid)
	_, err := pgx.ForEachRow(rows, []any{&name, &a.typeName, &a.generated, &a.unique, &a.equalsSchema}, func() error {
		attributes[name] = a
		return nil
	})
	if err != nil {
		return err
	}
	missing := func(name, flag string) error {
		return refuse("table %s has no column %q: set %s to one of %s",
			l.table.name, name, flag, strings.Join(slices.Sorted(maps.Keys(attributes)), ", "))
	}
	flags := []string{"--id-column", "--aggregate-column", "--type-column", "--payload-column", "--meta-column"}
	for i, name := range l.settings.mappedNames() {
		switch a, found := attributes[name]; {
		case !found:
			return missing(name, flags[i])
		case a.generated == "v":
			return refuse("column %q is virtual, so inserts do not carry it: set %s to another", name, flags[i])
		case a.generated != "" && l.settings.Mode == modeWAL:
			return refuse("column %q is generated, so replication does not carry it: set %s to another, or use --mode poll", name, flags[i])
		}
	}
	for _, name := range l.settings.BackfillOrder {
		if _, found := attributes[name]; !found {
			return missing(name, "--backfill-order")
		}
	}
	id := attributes[l.settings.IDColumn]
	l.table.idType, l.table.idUnique, l.table.idEqualsSchema = id.typeName, id.unique, id.equalsSchema
	return nil
}
