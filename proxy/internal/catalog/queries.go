package catalog

// sessionSQL has names and sources come as the server's own bytes. Printing a view or an
// SQL body locks its tables, for which the reader must not queue behind a migration.
// It ends with the prefixes of the settings of extensions.
const sessionSQL = `SET search_path = pg_catalog; SET client_encoding = SQL_ASCII; SET standard_conforming_strings = on; SET jit = off;
	SET application_name = 'pgherald catalog'; SET lock_timeout = '400ms'; SET statement_timeout = 0; SET default_transaction_isolation = 'read committed';
	SELECT 'plpgsql ' || coalesce(string_agg(DISTINCT lower(split_part(name, '.', 1)), ' '), '') FROM pg_settings WHERE name LIKE '%.%'`

// anyCode stands for a source that is too long to scan.
const anyCode = "DO ''; SELECT set_config(x, x, false)"

// Objects with ids below 16384 are initdb's.
const (
	// fingerprintSQL has a result that changes when that of codeSQL may have.
	fingerprintSQL = `SELECT count(*)||' '||coalesce(sum(hashtextextended(version, 0)), 0) FROM (
		SELECT oid||' '||xmin AS version FROM pg_proc WHERE oid>=16384
		UNION ALL SELECT oid||' '||xmin||ev_class::regclass FROM pg_rewrite WHERE oid>=16384
		UNION ALL SELECT oid||' '||xmin||polrelid::regclass FROM pg_policy) o`

	// callsBuiltin matches the tree of a call on which Postgres records no dependency: of currval,
	// setseed, set_config, lastval, an advisory lock function or pg_listening_channels.
	callsBuiltin = `::text~':funcid (1575|1599|2078|2559|288[0-9]|289[0-2]|3035) '`

	// codeSQL returns a name, a source and a use for each function, and for the views, rules and policies that have an
	// effect by themselves. A function of a row can be called as if it were a column. One that claims to be
	// immutable is run by the planner, so what it reads of the session stays in the plan.
	codeSQL = `WITH code AS (SELECT *, CASE WHEN prosrc='' THEN pg_get_function_sqlbody(oid) ELSE prosrc END AS body
			FROM pg_proc WHERE oid>=16384 AND prolang IN (SELECT oid FROM pg_language WHERE lanname IN ('sql','plpgsql')))
		SELECT proname, CASE WHEN proconfig::text~'search_path=pg_temp' THEN 'pg_temp;' ELSE '' END||body,
			CASE WHEN pronargs-pronargdefaults<=1 AND (SELECT typtype='c' FROM pg_type WHERE oid=proargtypes[0]) THEN 'named' ELSE 'called' END FROM code
		UNION ALL SELECT proname, '', 'planned' FROM code WHERE provolatile='i' AND body~*'current_setting|current_user|current_role|session_user'
		UNION ALL SELECT c.relname, CASE ev_type WHEN '1' THEN pg_get_viewdef(c.oid) ELSE 'SELECT '||pg_get_ruledef(r.oid) END,
			CASE ev_type WHEN '1' THEN 'named' ELSE 'written' END FROM pg_rewrite r
		JOIN pg_class c ON c.oid=r.ev_class AND c.relkind<>'m' WHERE r.oid>=16384 AND (r.ev_action::text||r.ev_qual::text)` + callsBuiltin + `
		UNION ALL SELECT c.relname, 'SELECT '||pg_get_expr(e.tree, c.oid), 'named' FROM pg_policy p
		JOIN pg_class c ON c.oid=p.polrelid, LATERAL (VALUES (p.polqual), (p.polwithcheck)) e(tree) WHERE e.tree` + callsBuiltin
)

// linksSQL makes up a source for each relation, aggregate and function with a default that leads
// to one of the names. Each step is a look-up in an index, so that the cost does not grow with the number of tables.
func linksSQL(names string) string {
	// A relation runs code when it is read if it is a view or has policies.
	return `WITH target AS MATERIALIZED (
		SELECT t.* FROM unnest(` + names + `::name[]) n, LATERAL (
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
		// Writes to the relation reach the target: through a view or a rule, a foreign key's action, TRUNCATE CASCADE, or as a partition or child.
		`UNION ALL SELECT (SELECT ev_class FROM pg_rewrite WHERE oid=objid), oid, format('UPDATE %I', name), 'written'
		FROM part WHERE class='pg_class'::regclass AND classid='pg_rewrite'::regclass
		UNION ALL SELECT relation, t.oid, format('UPDATE %I', t.name), 'written' FROM target t, LATERAL (
			SELECT confrelid AS relation FROM pg_constraint WHERE conrelid=t.oid AND (confdeltype IN ('c','n','d') OR confupdtype IN ('c','n','d')
				OR contype='f' AND (SELECT true FROM pg_trigger WHERE tgrelid=t.oid AND tgtype&32<>0 LIMIT 1))
			UNION ALL SELECT inhparent FROM pg_inherits WHERE inhrelid=t.oid OFFSET 0) o WHERE t.class='pg_class'::regclass
	)
	SELECT c.relname, source, use FROM link, LATERAL (SELECT relname FROM pg_class WHERE oid=relation AND relkind IN ('r','p','v','f') OFFSET 0) c
	WHERE relation<>target
	UNION SELECT (SELECT proname FROM pg_proc WHERE oid=objid), format('SELECT %I()', name), 'called'
	FROM part WHERE class='pg_proc'::regclass AND classid=class
	UNION SELECT '` + LoginTrigger + `', format('SELECT %I()', t.name), 'called' FROM pg_event_trigger e JOIN target t ON t.oid=e.evtfoid WHERE evtevent='login'
	ORDER BY 1, 2, 3`
}
