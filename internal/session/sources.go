package session

import "github.com/pgherald/pgherald/internal/sqlscan"

// These queries find the code that a name in a client's query can run. Objects with ids below 16384 are initdb's.
const (
	// suspects narrows down, in Postgres, the sources that are worth scanning here.
	suspects = `\m(set_config|set_limit|(un)?listen|pg_listening_channels|pg_(try_)?advisory_(un)?lock\w*|temp|temporary|pg_temp|setseed|` +
		`dblink_connect\w*|pg_backup_start|pg_replication_origin_session_setup|deallocate|prepare|hold|load|currval|lastval)\M|` +
		`(^|[;'$]|\m(begin|then|else|loop)|\*/|--[^\n]*\n)\s*(re)?set\M`

	// sources has a name, a source and a use for each function, and for each thing that a relation runs.
	sources = functionSources + " UNION ALL " + expressionSources + " UNION ALL " + dependencySources + " UNION ALL " + cascadeSources

	functionSources = `SELECT proname AS name, CASE WHEN prosrc='' THEN pg_catalog.pg_get_functiondef(oid) ELSE prosrc END AS source, 'called' AS use
		FROM pg_catalog.pg_proc WHERE oid>=16384 AND prolang IN (SELECT oid FROM pg_catalog.pg_language WHERE lanname IN ('sql','plpgsql'))`

	// callsBuiltin matches the tree of a call of set_config or an advisory lock, on which Postgres records no dependency.
	callsBuiltin = `::pg_catalog.text~':funcid (2078|288[0-9]|289[0-2]) '`

	expressionSources = `SELECT c.relname, pg_catalog.pg_get_viewdef(c.oid), 'named' FROM pg_catalog.pg_rewrite r
		JOIN pg_catalog.pg_class c ON c.oid=r.ev_class AND c.relkind='v' WHERE r.oid>=16384 AND r.ev_action` + callsBuiltin + `
		UNION ALL SELECT c.relname, 'SELECT '||pg_catalog.pg_get_expr(e.tree, c.oid), 'named' FROM pg_catalog.pg_policy p
		JOIN pg_catalog.pg_class c ON c.oid=p.polrelid, LATERAL (VALUES (p.polqual), (p.polwithcheck)) e(tree) WHERE e.tree` + callsBuiltin

	// dependencySources makes up a call of each function, view or table with policies that a part of a relation uses.
	dependencySources = `SELECT DISTINCT c.relname, pg_catalog.format('SELECT %I()', coalesce(p.proname, v.relname)), o.use FROM (
			SELECT tableoid, oid, tgrelid AS relation, 'written' AS use FROM pg_catalog.pg_trigger WHERE NOT tgisinternal
			UNION ALL SELECT tableoid, oid, adrelid, 'written' FROM pg_catalog.pg_attrdef
			UNION ALL SELECT tableoid, oid, conrelid, 'written' FROM pg_catalog.pg_constraint WHERE contype='c'
			UNION ALL SELECT tableoid, oid, polrelid, 'named' FROM pg_catalog.pg_policy
			UNION ALL SELECT tableoid, oid, ev_class, 'named' FROM pg_catalog.pg_rewrite WHERE oid>=16384) o
		JOIN pg_catalog.pg_class c ON c.oid=o.relation AND c.relkind<>'m'
		JOIN pg_catalog.pg_depend d ON d.classid=o.tableoid AND d.objid=o.oid
		LEFT JOIN pg_catalog.pg_proc p ON p.tableoid=d.refclassid AND p.oid=d.refobjid
		LEFT JOIN pg_catalog.pg_class v ON v.tableoid=d.refclassid AND v.oid=d.refobjid AND v.oid<>c.oid
			AND (v.relkind='v' OR v.oid IN (SELECT polrelid FROM pg_catalog.pg_policy))
		WHERE coalesce(p.proname, v.relname) IS NOT NULL`

	// cascadeSources makes up a write to each table that a write to another reaches: through a
	// foreign key's action, a partition or child, or a view or rule.
	cascadeSources = `SELECT c.relname, pg_catalog.format('UPDATE %I', t.relname), 'written' FROM (
			SELECT confrelid AS relation, conrelid AS target FROM pg_catalog.pg_constraint WHERE confdeltype IN ('c','n','d') OR confupdtype IN ('c','n','d')
			UNION SELECT inhparent, inhrelid FROM pg_catalog.pg_inherits
			UNION SELECT r.ev_class, d.refobjid FROM pg_catalog.pg_rewrite r JOIN pg_catalog.pg_depend d ON d.classid=r.tableoid AND d.objid=r.oid
				WHERE r.oid>=16384 AND d.refclassid='pg_catalog.pg_class'::pg_catalog.regclass) o
		JOIN pg_catalog.pg_class c ON c.oid=o.relation AND c.relkind IN ('r','p','v','f')
		JOIN pg_catalog.pg_class t ON t.oid=o.target AND t.oid<>c.oid`

	codeVersions = `SELECT oid, xmin::pg_catalog.text AS version FROM pg_catalog.pg_proc
		UNION ALL SELECT oid, xmin::pg_catalog.text FROM pg_catalog.pg_rewrite UNION ALL SELECT oid, xmin::pg_catalog.text FROM pg_catalog.pg_policy`

	// A relation counts by its name, since TRUNCATE gives its row a new version.
	relationVersions = `SELECT oid, xmin::pg_catalog.text FROM pg_catalog.pg_trigger WHERE NOT tgisinternal
		UNION ALL SELECT oid, xmin::pg_catalog.text FROM pg_catalog.pg_attrdef
		UNION ALL SELECT oid, xmin::pg_catalog.text FROM pg_catalog.pg_constraint WHERE contype IN ('c','f')
		UNION ALL SELECT inhrelid, xmin::pg_catalog.text FROM pg_catalog.pg_inherits
		UNION ALL SELECT oid, relname::pg_catalog.text FROM pg_catalog.pg_class WHERE relkind IN ('r','p','v','f') AND relpersistence<>'t'`
)

var uses = map[string]sqlscan.Use{"called": sqlscan.Called, "written": sqlscan.Written, "named": sqlscan.Named}

// fingerprintOf returns a query whose result changes when the list may have.
// While no code has an effect, it does not matter which relations run it.
func fingerprintOf(known sqlscan.Functions) string {
	versions := codeVersions
	if len(known) > 0 {
		versions += " UNION ALL " + relationVersions
	}
	return "SELECT pg_catalog.sum(pg_catalog.hashtext(oid::pg_catalog.text||' '||version)) FROM (" + versions + ") o WHERE oid>=16384"
}
