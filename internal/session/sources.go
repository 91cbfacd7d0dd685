package session

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/pgherald/pgherald/internal/session/sqlscan"
)

// These queries find the code that a name in a client's query can run. Objects with ids below 16384 are initdb's.
const (
	// suspects narrows down, in Postgres, the sources that are worth scanning here.
	suspects = `\m(set_config|set_limit|(un)?listen|pg_listening_channels|pg_(try_)?advisory_(un)?lock\w*|temp|temporary|pg_temp|setseed|` +
		`dblink_connect\w*|pg_backup_start|pg_replication_origin_session_setup|deallocate|prepare|hold|load|currval|lastval)\M|` +
		`(^|[;'$]|\m(begin|then|else|loop)|\*/|--[^\n]*\n)\s*(re)?set\M`

	functionSources = `SELECT proname AS name, CASE WHEN prosrc='' THEN pg_catalog.pg_get_functiondef(oid) ELSE prosrc END AS source, 'called' AS use
		FROM pg_catalog.pg_proc WHERE oid>=16384 AND prolang IN (SELECT oid FROM pg_catalog.pg_language WHERE lanname IN ('sql','plpgsql'))`

	// callsBuiltin matches the tree of a call of set_config or an advisory lock, on which Postgres records no dependency.
	callsBuiltin = `::pg_catalog.text~':funcid (2078|288[0-9]|289[0-2]) '`

	expressionSources = `SELECT c.relname, pg_catalog.pg_get_viewdef(c.oid), 'named' FROM pg_catalog.pg_rewrite r
		JOIN pg_catalog.pg_class c ON c.oid=r.ev_class AND c.relkind='v' WHERE r.oid>=16384 AND r.ev_action` + callsBuiltin + `
		UNION ALL SELECT c.relname, 'SELECT '||pg_catalog.pg_get_expr(e.tree, c.oid), 'named' FROM pg_catalog.pg_policy p
		JOIN pg_catalog.pg_class c ON c.oid=p.polrelid, LATERAL (VALUES (p.polqual), (p.polwithcheck)) e(tree) WHERE e.tree` + callsBuiltin

	// targets has what bears the names in wanted. A relation runs code when it is read if it is a view or has policies.
	targets = `SELECT tableoid AS class, oid, proname AS name, true AS runs FROM pg_catalog.pg_proc WHERE proname IN (TABLE wanted)
		UNION ALL SELECT tableoid, oid, relname, relkind='v' OR oid IN (SELECT polrelid FROM pg_catalog.pg_policy)
		FROM pg_catalog.pg_class WHERE relname IN (TABLE wanted)`

	// callLinks makes up a call for each relation of which a part uses a target.
	callLinks = `SELECT o.relation, pg_catalog.format('SELECT %I()', t.name) AS source, o.use FROM target t
		JOIN pg_catalog.pg_depend d ON d.refclassid=t.class AND d.refobjid=t.oid AND t.runs JOIN (
			SELECT tableoid, oid, tgrelid AS relation, 'written' AS use FROM pg_catalog.pg_trigger WHERE NOT tgisinternal
			UNION ALL SELECT tableoid, oid, adrelid, 'written' FROM pg_catalog.pg_attrdef
			UNION ALL SELECT tableoid, oid, conrelid, 'written' FROM pg_catalog.pg_constraint WHERE contype='c'
			UNION ALL SELECT tableoid, oid, polrelid, 'named' FROM pg_catalog.pg_policy
			UNION ALL SELECT tableoid, oid, ev_class, 'named' FROM pg_catalog.pg_rewrite
		) o ON o.tableoid=d.classid AND o.oid=d.objid AND o.relation<>t.oid`

	// writeLinks makes up a write for each relation whose writes reach a target: through a
	// foreign key's action, a partition or child, a view or a rule.
	writeLinks = `SELECT o.relation, pg_catalog.format('UPDATE %I', t.name), 'written' FROM target t JOIN (
			SELECT confrelid AS relation, conrelid AS reached FROM pg_catalog.pg_constraint WHERE confdeltype IN ('c','n','d') OR confupdtype IN ('c','n','d')
			UNION ALL SELECT inhparent, inhrelid FROM pg_catalog.pg_inherits
		) o ON o.reached=t.oid AND t.class='pg_catalog.pg_class'::pg_catalog.regclass
		UNION ALL SELECT r.ev_class, pg_catalog.format('UPDATE %I', t.name), 'written' FROM target t
		JOIN pg_catalog.pg_depend d ON d.refclassid=t.class AND d.refobjid=t.oid AND t.class='pg_catalog.pg_class'::pg_catalog.regclass
		JOIN pg_catalog.pg_rewrite r ON r.tableoid=d.classid AND r.oid=d.objid AND r.ev_class<>t.oid`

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

// suspectsQuery finds the code that has an effect by itself, or calls a function of an extension that the scanner knows.
func suspectsQuery() string {
	return sourcesQuery(functionSources+" UNION ALL "+expressionSources, suspects, []string{"dblink_connect", "dblink_connect_u", "set_limit"})
}

// usersQuery finds the code that may use one of the names.
func usersQuery(names []string) string {
	quoted := make([]string, len(names))
	for i, name := range names {
		quoted[i] = regexp.QuoteMeta(name)
	}
	return sourcesQuery(functionSources, "("+strings.Join(quoted, "|")+`)(?!\w)`, names)
}

// sourcesQuery returns a name, a source and a use for the sources that match pattern, and for the links to the names.
func sourcesQuery(sources, pattern string, names []string) string {
	values := make([]string, len(names))
	for i, name := range names {
		values[i] = textValue(name)
	}
	return "WITH wanted AS (SELECT pg_catalog.unnest(ARRAY[" + strings.Join(values, ",") + "])::pg_catalog.name), target AS MATERIALIZED (" + targets + ")" +
		" SELECT " + hexOf("name::pg_catalog.text") + "," + hexOf("pg_catalog.left(source,"+strconv.Itoa(maxSource)+")") + ",use FROM (" +
		"SELECT * FROM (" + sources + " OFFSET 0) f WHERE source~*" + textValue(pattern) +
		" UNION ALL SELECT DISTINCT c.relname, source, use FROM (" + callLinks + " UNION ALL " + writeLinks + ") l" +
		" JOIN pg_catalog.pg_class c ON c.oid=l.relation AND c.relkind IN ('r','p','v','f') WHERE EXISTS (TABLE target)) s LIMIT " + strconv.Itoa(maxFunctions)
}

// fingerprintQuery returns a query whose result changes when the list may have.
// While no code has an effect, it does not matter which relations run it.
func fingerprintQuery(known *catalog) string {
	versions := codeVersions
	if known == nil || len(known.functions) > 0 {
		versions += " UNION ALL " + relationVersions
	}
	return "SELECT pg_catalog.sum(pg_catalog.hashtext(oid::pg_catalog.text||' '||version)) FROM (" + versions + ") o WHERE oid>=16384"
}
