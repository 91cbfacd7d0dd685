package catalog

import (
	"fmt"
	"strings"
)

// Objects with ids below 16384 are initdb's.

// sessionSQL has names and sources come as the server's own bytes. Printing a view or an SQL body locks its tables,
// for which the reader must not queue behind a migration. Plans are made once, perhaps while the catalogs are
// small, so they are held to indexes. It ends with the fields of builtins.
const sessionSQL = `SET search_path = pg_catalog; SET client_encoding = SQL_ASCII; SET standard_conforming_strings = on; SET jit = off;
	SET application_name = 'pgherald catalog'; SET lock_timeout = '400ms'; SET statement_timeout = 0;
	SET default_transaction_isolation = 'read committed'; SET plan_cache_mode = force_generic_plan; SET max_parallel_workers_per_gather = 0;
	SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
	SELECT (SELECT 'plpgsql ' || coalesce(string_agg(DISTINCT lower(split_part(name, '.', 1)), ' '), '')
			FROM pg_settings WHERE name LIKE '%.%'),
		(SELECT string_agg(typname, ' ') FROM pg_type WHERE oid<16384 AND typnamespace='pg_catalog'::regnamespace),
		(SELECT string_agg(proname, ' ') FROM pg_proc WHERE oid<16384 AND provolatile<>'i')`

const (
	// callsBuiltin matches the tree of a call on which Postgres records no dependency: of currval, setseed, set_config,
	// lastval, an advisory lock function, query_to_xml and its family, pg_listening_channels, ts_rewrite or ts_stat.
	callsBuiltin = `::text~':funcid (1575|1599|2078|2559|288[0-9]|289[0-2]|292[3-9]|293[0-8]|3035|368[459]|3690) '`

	// usedNames is a hash of the names that printing the object o would show. They change without its row.
	usedNames = `(SELECT hashtext(string_agg(CASE refclassid WHEN 'pg_proc'::regclass THEN refobjid::regproc::text
		WHEN 'pg_class'::regclass THEN refobjid::regclass::text END, ' ')) FROM pg_depend WHERE classid=o.tableoid AND objid=o.oid)`

	// sqlLanguage is the id of that language. Testing for it first spares Postgres from unpacking the rows of other functions.
	sqlLanguage = "14"

	// wantedIDs starts a FROM list that looks up each id in the argument.
	wantedIDs = ` FROM unnest($1::oid[]) wanted JOIN `
)

// classQuery says how to read one class of objects.
type classQuery struct {
	rows  string // the FROM and WHERE clauses for all of them, as o
	names string // a hash of the names that are fetched with o, and are not in its row
	fetch string // returns the columns that newObject reads, for an array of ids
}

var classQueries = [classCount]classQuery{
	// A function of a row can be called as if it were a column. An aggregate's source is a call of each of its functions.
	functionClass: {
		rows:  `pg_proc o WHERE oid>=16384`,
		names: `CASE WHEN prokind='a' OR prolang=` + sqlLanguage + ` AND prosqlbody IS NOT NULL THEN ` + usedNames + ` END`,
		fetch: `SELECT o.oid, proname, left(CASE
				WHEN prokind='a' THEN (SELECT concat('SELECT ', string_agg(format('%s()', f), ', ')) FROM pg_aggregate,
					unnest(ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn]) f
					WHERE aggfnoid=o.oid AND f::oid<>0)
				WHEN prosqlbody IS NOT NULL THEN pg_get_function_sqlbody(o.oid)
				WHEN lanname IN ('sql','plpgsql') THEN prosrc ELSE '' END, ` + fmt.Sprint(maxSource+1) + `),
			CASE WHEN pronargs-pronargdefaults<=1 AND (SELECT typtype='c' FROM pg_type WHERE oid=proargtypes[0])
				THEN 'named' ELSE 'called' END,
			CASE prokind WHEN 'a' THEN 'aggregate' ELSE lanname END, provolatile='i', array_to_string(proconfig, E'\n'),
			proargdefaults::text~':funcformat [03]|SQLVALUEFUNCTION',
			pronamespace IS NOT DISTINCT FROM to_regnamespace('pgherald')` + wantedIDs + `pg_proc o ON o.oid=wanted
			JOIN pg_language l ON l.oid=prolang`,
	},
	// Views, rules and policies are printed only if they have an effect by themselves. The rest is up to links.
	ruleClass: {
		rows:  `pg_rewrite o WHERE oid>=16384`,
		names: `hashtext(ev_class::regclass::text)`,
		fetch: `SELECT o.oid, relname, CASE WHEN relkind='m' OR NOT (ev_action::text||ev_qual::text)` + callsBuiltin + ` THEN ''
				WHEN ev_type='1' THEN pg_get_viewdef(c.oid) ELSE 'SELECT '||pg_get_ruledef(o.oid) END,
			CASE ev_type WHEN '1' THEN 'named' ELSE 'written' END` + wantedIDs + `pg_rewrite o ON o.oid=wanted
			JOIN pg_class c ON c.oid=ev_class`,
	},
	policyClass: {
		rows:  `pg_policy o`,
		names: `hashtext(polrelid::regclass::text)`,
		fetch: `SELECT o.oid, relname,
			CASE WHEN polqual` + callsBuiltin + ` THEN 'SELECT '||pg_get_expr(polqual, c.oid)||';' ELSE '' END ||
			CASE WHEN polwithcheck` + callsBuiltin + ` THEN 'SELECT '||pg_get_expr(polwithcheck, c.oid) ELSE '' END,
			'named'::text, concat(polqual, polwithcheck)` + wantedIDs + `pg_policy o ON o.oid=wanted JOIN pg_class c ON c.oid=polrelid`,
	},
	operatorClass: {
		rows:  `pg_operator o WHERE oid>=16384`,
		names: `hashtext(oprcode::text)`,
		fetch: `SELECT o.oid, oprname, format('SELECT %s()', oprcode), 'called'::text` + wantedIDs + `pg_operator o ON o.oid=wanted`,
	},
	castClass: {
		rows:  `pg_cast o WHERE oid>=16384 AND castfunc<>0`,
		names: `hashtext(castfunc::regproc::text)`,
		fetch: `SELECT o.oid, 'cast'::text, format('SELECT %s()', castfunc::regproc), 'called'::text` +
			wantedIDs + `pg_cast o ON o.oid=wanted`,
	},
	domainCheckClass: {
		rows:  `pg_constraint o WHERE contypid>=16384 AND contype='c'`,
		names: usedNames,
		fetch: `SELECT o.oid, conname, 'SELECT '||pg_get_expr(conbin, 0), 'called'::text` + wantedIDs + `pg_constraint o ON o.oid=wanted`,
	},
}

// listSQL is a FROM item with arrays of the ids, row versions and hashes of names of all objects, and a digest of those.
func (q classQuery) listSQL() string {
	return `(SELECT *, concat('#', hash_array_extended(ids, 0), hash_array_extended(versions, 0), hash_array_extended(names, 0)) AS digest
		FROM (SELECT array_agg(oid) AS ids, array_agg(xmin) AS versions, array_agg(coalesce(` + q.names + `, 0)) AS names
		FROM ` + q.rows + `) l OFFSET 0) d`
}

// versionsSQL takes a digest for each class. For those that have another now it returns the class, that digest and the arrays.
var versionsSQL = func() string {
	var parts []string
	for class, q := range classQueries {
		parts = append(parts, fmt.Sprintf(`SELECT %d, digest, ids, versions, names FROM %s WHERE digest<>$%d`, class, q.listSQL(), class+1))
	}
	return strings.Join(parts, " UNION ALL ")
}()

// shapesSQL takes schemas and names. For each pair it returns its position, how many types it can mean, and a digest of those.
// The versions of their rows show even a change that was undone before the next read. CREATE INDEX, ANALYZE and TRUNCATE leave them alone.
const shapesSQL = `SELECT position::int, s.* FROM unnest($1::name[], $2::name[]) WITH ORDINALITY d(schema, name, position), LATERAL (
	SELECT count(*)::int, coalesce(sum(hashtextextended(concat_ws(' ', t.oid, t.xmin, nspname, (
		SELECT hash_array_extended(array_agg(xmin ORDER BY attnum), 0)
		FROM pg_attribute WHERE attrelid=typrelid AND attnum>0)), 0)), 0)::text
	FROM (SELECT oid, xmin, typrelid, typnamespace FROM pg_type WHERE typname=d.name AND d.schema=''
		UNION ALL SELECT oid, xmin, typrelid, typnamespace FROM pg_type
		WHERE typname=d.name AND typnamespace=(SELECT oid FROM pg_namespace WHERE nspname=d.schema)) t,
		LATERAL (SELECT nspname FROM pg_namespace WHERE oid=typnamespace OFFSET 0) n
	WHERE NOT starts_with(nspname, 'pg_temp_')) s`

// shapesAndFunctionsSQL adds the digest of the functions, at position 0.
var shapesAndFunctionsSQL = shapesSQL + ` UNION ALL SELECT 0, 0, digest FROM ` + classQueries[functionClass].listSQL()

// interpreterSQL tells whether a procedural language other than PL/pgSQL is installed.
const interpreterSQL = `SELECT EXISTS (SELECT FROM pg_language WHERE lanispl AND lanname<>'plpgsql')`

// foldingSQL tells whether a domain, an index or a partition key calls an IMMUTABLE function that needs no argument, so that the call becomes its result.
const foldingSQL = `SELECT EXISTS (SELECT FROM pg_proc p JOIN pg_depend d ON d.refclassid=p.tableoid AND d.refobjid=p.oid
	WHERE p.oid>=16384 AND provolatile='i' AND pronargs=pronargdefaults AND (d.classid='pg_class'::regclass AND d.objsubid=0
		OR d.classid='pg_constraint'::regclass AND (SELECT contypid<>0 FROM pg_constraint WHERE oid=d.objid)))`

// dependenciesSQL has a result that changes when that of linksSQL may have, while the objects stay the same.
const dependenciesSQL = `SELECT concat_ws(' ', (SELECT hash_array_extended(array_agg(xmin), 0) FROM pg_depend),
	(SELECT hash_array_extended(array_agg(xmin), 0) FROM pg_class))`

// linksSQL makes up a source for each relation, aggregate, function with a default, event trigger, type and operator class that
// leads to one of the names. Each step is a look-up in an index, so that the cost does not grow with the number of tables.
// A relation runs code when it is read if it is a view or has policies.
const linksSQL = `WITH target AS MATERIALIZED (
		SELECT t.* FROM unnest($1::name[]) n, LATERAL (
			SELECT tableoid AS class, oid, proname AS name, true AS runs FROM pg_proc WHERE proname=n
			UNION ALL SELECT tableoid, oid, relname, relkind='v' OR (SELECT true FROM pg_policy WHERE polrelid=c.oid LIMIT 1)
			FROM pg_class c WHERE relname=n OFFSET 0) t
	), part AS MATERIALIZED (
		SELECT t.*, d.* FROM target t, LATERAL (SELECT classid, objid FROM pg_depend WHERE refclassid=t.class AND refobjid=t.oid OFFSET 0) d
	), link AS (` +
	// A part of the relation uses the target.
	`SELECT CASE classid
			WHEN 'pg_trigger'::regclass THEN (SELECT tgrelid FROM pg_trigger WHERE oid=objid AND NOT tgisinternal)
			WHEN 'pg_attrdef'::regclass THEN (SELECT adrelid FROM pg_attrdef WHERE oid=objid)
			WHEN 'pg_constraint'::regclass THEN (SELECT conrelid FROM pg_constraint WHERE oid=objid AND contype='c')
			WHEN 'pg_class'::regclass THEN (SELECT indrelid FROM pg_index WHERE indexrelid=objid)
			WHEN 'pg_policy'::regclass THEN (SELECT polrelid FROM pg_policy WHERE oid=objid)
			WHEN 'pg_rewrite'::regclass THEN (SELECT ev_class FROM pg_rewrite WHERE oid=objid) END AS relation,
			oid AS target, format('SELECT %I()', name) AS source,
			CASE WHEN classid IN ('pg_policy'::regclass, 'pg_rewrite'::regclass) THEN 'named' ELSE 'written' END AS use
		FROM part WHERE runs ` +
	// Writes to the relation reach the target: through a view or a rule, a foreign key's action,
	// TRUNCATE CASCADE, or as a partition or child.
	`UNION ALL SELECT (SELECT ev_class FROM pg_rewrite WHERE oid=objid), oid, format('UPDATE %I', name), 'written'
		FROM part WHERE class='pg_class'::regclass AND classid='pg_rewrite'::regclass
		UNION ALL SELECT relation, t.oid, format('UPDATE %I', t.name), 'written' FROM target t, LATERAL (
			SELECT confrelid AS relation FROM pg_constraint WHERE conrelid=t.oid
				AND (confdeltype IN ('c','n','d') OR confupdtype IN ('c','n','d')
				OR contype='f' AND (SELECT true FROM pg_trigger WHERE tgrelid=t.oid AND tgtype&32<>0 LIMIT 1))
			UNION ALL SELECT inhparent FROM pg_inherits WHERE inhrelid=t.oid OFFSET 0) o WHERE t.class='pg_class'::regclass
	)
	SELECT c.relname, source, use FROM link,
		LATERAL (SELECT relname FROM pg_class WHERE oid=relation AND relkind IN ('r','p','v','f') OFFSET 0) c
	WHERE relation<>target
	UNION SELECT (SELECT proname FROM pg_proc WHERE oid=objid), format('SELECT %I()', name), 'called'
	FROM part WHERE class='pg_proc'::regclass AND classid=class
	UNION SELECT CASE WHEN classid='pg_event_trigger'::regclass AND (SELECT evtevent='login' FROM pg_event_trigger WHERE oid=objid)
		THEN '` + LoginTrigger + `' ELSE '` + unnamedCode + `' END, format('SELECT %I()', name), 'called'
	FROM part WHERE class='pg_proc'::regclass AND classid IN ('pg_event_trigger'::regclass, 'pg_operator'::regclass,
		'pg_type'::regclass, 'pg_amproc'::regclass, 'pg_opclass'::regclass)`
