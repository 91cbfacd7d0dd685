// Package jobtrust decides where the service role may run what it finds in a database.
//
// Whoever can change the schema pgherald chooses the code that its callers run, with the callers'
// rights. So every connection that uses the schema is checked as it opens, before its first
// statement. Only a role with the service role's rights can undo what the check has found, for
// instance by giving the schema away. So no transaction begins on a check that is over a second old.
package jobtrust

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// All stands for every database in job_databases.
const All = "*"

// NoSchemaCode is the SQLSTATE of a Refusal for a database in which a role with fewer rights could yet create the schema.
const NoSchemaCode = "3F000"

// Refusal is why a connection was closed. Its message has the line to add to the configuration.
type Refusal struct{ *pgconn.PgError }

func (r Refusal) Error() string { return r.Message }
func (r Refusal) Unwrap() error { return r.PgError }

// Policy is job_databases applied to one service role.
type Policy struct {
	// Connect returns a configuration of the caller's own for a database, where "" is that of upstream.
	Connect func(database string) *pgx.ConnConfig
	Named   []string
}

func databaseOf(config *pgx.ConnConfig) string { return cmp.Or(config.Database, config.User) }

func (p Policy) names(database string) bool {
	return slices.Contains(p.Named, database) || slices.Contains(p.Named, All)
}

// Includes reports whether a database is looked at at all. A list that is not empty leaves out the others, except that of upstream.
func (p Policy) Includes(database string) bool {
	return len(p.Named) == 0 || p.names(database) || database == databaseOf(p.Connect(""))
}

// Config returns a configuration whose connections fail with a Refusal where the schema pgherald is not to be run.
func (p Policy) Config(database string) *pgx.ConnConfig { return p.ConfigForTable(database, "") }

// ConfigForTable is Config for a caller that also runs the triggers and casts of a table, unless that is "".
func (p Policy) ConfigForTable(database, table string) *pgx.ConnConfig {
	config := p.Connect(database)
	database = databaseOf(config)
	if p.names(database) {
		return config
	}
	earlier := config.AfterConnect
	config.AfterConnect = func(ctx context.Context, conn *pgconn.PgConn) error {
		if earlier != nil {
			if err := earlier(ctx, conn); err != nil {
				return err
			}
		}
		oid, err := findTable(ctx, conn, table) // once, since the caller may change search_path
		if err != nil {
			return err
		}
		v := &verdict{check: func(ctx context.Context) error { return p.check(ctx, conn, database, oid) }}
		conn.CustomData()[verdictKey] = v
		return v.renew(ctx)
	}
	config.Tracer = rechecker{}
	return config
}

// authorsSQL finds a role that could supply code and cannot become the service role. It takes a table's OID,
// or 0. The session's user counts, since the database's owner can set another role as the default.
const authorsSQL = `SET LOCAL search_path = pg_catalog, pg_temp;
WITH schema AS (SELECT oid, nspowner, nspacl FROM pg_namespace WHERE nspname = 'pgherald'),
database AS (SELECT datdba, datacl FROM pg_database WHERE datname = current_database()),
followed AS (
	WITH RECURSIVE tree (oid) AS (SELECT %[1]d::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
	SELECT oid FROM tree),
relations AS (
	SELECT oid, relowner, relacl, relnamespace, oid::regclass::text AS name FROM pg_class
	WHERE relnamespace = (SELECT oid FROM schema) OR oid IN (SELECT oid FROM followed)),
authors (rank, role, what) AS (
	SELECT 1, nspowner, 'owns the schema pgherald' FROM schema
	UNION ALL SELECT 2, grantee, 'may create objects in the schema pgherald' FROM schema, aclexplode(nspacl) WHERE privilege_type = 'CREATE'
	UNION ALL SELECT 2, proowner, 'owns a function of the schema pgherald' FROM pg_proc WHERE pronamespace = (SELECT oid FROM schema)
	UNION ALL SELECT 2, oprowner, 'owns an operator of the schema pgherald' FROM pg_operator WHERE oprnamespace = (SELECT oid FROM schema)
	UNION ALL SELECT 2, relowner, 'owns ' || name FROM relations
	UNION ALL SELECT 3, typowner, 'owns a type of the schema pgherald' FROM pg_type WHERE typnamespace = (SELECT oid FROM schema)
	UNION ALL SELECT 3, grantee, 'has ' || privilege_type || ' on ' || name FROM relations, aclexplode(relacl)
		WHERE privilege_type IN ('TRIGGER', 'REFERENCES')
	UNION ALL SELECT 3, proowner, 'owns the function of a trigger on ' || name
		FROM relations r JOIN pg_trigger ON tgrelid = r.oid JOIN pg_proc p ON p.oid = tgfoid
	UNION ALL SELECT 3, CASE WHEN nspowner = 'pg_database_owner'::regrole THEN datdba ELSE nspowner END, 'owns the schema of ' || name
		FROM relations JOIN pg_namespace n ON n.oid = relnamespace, database
	UNION ALL SELECT 4, grantee, 'could create the schema pgherald, which is missing'
		FROM database, aclexplode(acldefault('d', datdba) || datacl) WHERE privilege_type = 'CREATE' AND NOT EXISTS (SELECT FROM schema))
SELECT CASE role WHEN 0 THEN 'PUBLIC' ELSE 'the role ' || role::regrole END || ' ' || what, session_user, rank = 4,
       EXISTS (SELECT FROM pg_roles WHERE rolsuper AND pg_has_role(session_user, oid, 'MEMBER'))
FROM authors
WHERE role = 0 OR NOT pg_has_role(role, session_user, CASE WHEN current_setting('server_version_num')::int < 160000 THEN 'MEMBER' ELSE 'SET' END)
ORDER BY rank, 1 LIMIT 1`

// check uses the simple protocol, the only one that a replication connection has.
func (p Policy) check(ctx context.Context, conn *pgconn.PgConn, database string, table uint64) error {
	results, err := conn.Exec(ctx, fmt.Sprintf(authorsSQL, table)).ReadAll()
	if err != nil {
		return fmt.Errorf("find who owns the schema pgherald: %w", err)
	}
	rows := results[len(results)-1].Rows
	if len(rows) == 0 {
		return nil
	}
	author, service := rows[0][0], rows[0][1]
	missing, superuser := string(rows[0][2]) == "t", string(rows[0][3]) == "t"
	if !superuser && database == databaseOf(p.Connect("")) {
		return nil
	}
	refusal := &pgconn.PgError{Severity: "ERROR", Code: "42501"}
	otherwise := ""
	if missing {
		refusal.Code, otherwise = NoSchemaCode, " Or run pgherald migrate as the service role."
	}
	refusal.Message = fmt.Sprintf("in the database %q %s, so its code would run with the rights of the service role %q. "+
		"If you trust it that far, set %s, with every other database that has jobs or channels, and restart.%s",
		database, author, service, p.lineWith(database), otherwise)
	return Refusal{refusal}
}

// findTable returns 0 for a name that leads nowhere, which the caller's own look-up then explains.
func findTable(ctx context.Context, conn *pgconn.PgConn, table string) (uint64, error) {
	if table == "" {
		return 0, nil
	}
	name := fmt.Sprintf("pg_catalog.convert_from(pg_catalog.decode('%x', 'hex'), 'UTF8')", table)
	results, err := conn.Exec(ctx, "SELECT COALESCE(pg_catalog.to_regclass("+name+")::pg_catalog.oid, '0')").ReadAll()
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused && slices.Contains([]string{"0A", "22", "42"}, refusal.Code[:2]) {
		return 0, nil
	}
	if err != nil {
		return 0, fmt.Errorf("find the table %s: %w", table, err)
	}
	return strconv.ParseUint(string(results[0].Rows[0][0]), 10, 32)
}

func (p Policy) lineWith(database string) string {
	var quoted []string
	for _, name := range append(slices.Clone(p.Named), database) {
		quoted = append(quoted, strconv.Quote(name))
	}
	return "job_databases = [" + strings.Join(quoted, ", ") + "]"
}
