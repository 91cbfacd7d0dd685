package jobtrust

import (
	"cmp"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestWhoseCodeMayRun(t *testing.T) {
	dsn := pgtest.Shared(t).DSN(pgtest.Database(t, pgtest.Shared(t)))
	base, err := pgx.ParseConfig(dsn)
	if err != nil {
		t.Fatal(err)
	}
	pgtest.Exec(t, dsn, "CREATE ROLE tenant; CREATE ROLE service LOGIN; CREATE ROLE deputy IN ROLE service")
	const theirs = "ALTER SCHEMA pgherald OWNER TO tenant"
	for _, c := range []struct {
		sql, role, table, named, refusal string
		elsewhere                        bool
	}{
		{},
		{sql: "GRANT USAGE ON SCHEMA pgherald TO tenant; GRANT SELECT, INSERT ON pgherald.t TO PUBLIC"},
		{sql: theirs, refusal: "tenant owns the schema"},
		{sql: theirs, named: "*"},
		{sql: theirs, named: base.Database},
		{sql: theirs, named: "a", refusal: `job_databases = ["a", "` + base.Database + `"]`},
		{sql: theirs, role: "service"},
		{sql: theirs, role: "service", elsewhere: true, refusal: "tenant owns the schema"},
		{role: "service", elsewhere: true},
		{sql: "ALTER SCHEMA pgherald OWNER TO deputy", role: "service", elsewhere: true},
		{sql: "ALTER FUNCTION pgherald.f OWNER TO tenant", refusal: "owns a function"},
		{sql: "ALTER TABLE pgherald.t OWNER TO tenant", refusal: "owns pgherald.t"},
		{sql: "GRANT CREATE ON SCHEMA pgherald TO PUBLIC", refusal: "PUBLIC may create"},
		{sql: "GRANT TRIGGER ON pgherald.t TO tenant", refusal: "has TRIGGER"},
		{table: "outbox"},
		{table: "a.b.c.d"},
		{sql: "ALTER TABLE outbox OWNER TO tenant"},
		{sql: "ALTER TABLE outbox OWNER TO tenant", table: "outbox", refusal: "owns public.outbox"},
		{sql: "DROP SCHEMA pgherald CASCADE"},
		{sql: "DROP SCHEMA pgherald CASCADE; ALTER DATABASE " + base.Database + " OWNER TO tenant", refusal: "could create"},
		{sql: theirs + "; ALTER DATABASE " + base.Database + " SET role = tenant", refusal: "tenant owns the schema"},
	} {
		pgtest.Exec(t, dsn, `DROP SCHEMA IF EXISTS pgherald CASCADE; DROP TABLE IF EXISTS outbox; CREATE TABLE outbox ();
			CREATE SCHEMA pgherald CREATE TABLE t (); CREATE FUNCTION pgherald.f() RETURNS int RETURN 1;`+c.sql)
		policy := Policy{Named: strings.Fields(c.named), Connect: func(database string) *pgx.ConnConfig {
			config := base.Copy()
			config.User = cmp.Or(c.role, base.User)
			if database == "" && c.elsewhere {
				config.Database = "postgres"
			}
			return config
		}}
		conn, err := pgx.ConnectConfig(t.Context(), policy.ConfigForTable(base.Database, c.table))
		if err == nil {
			err = conn.Close(t.Context())
		}
		refused := errors.As(err, new(Refusal)) && strings.Contains(err.Error(), c.refusal)
		if c.refusal == "" && err != nil || c.refusal != "" && !refused {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

func TestAnOpenConnectionIsCheckedAgain(t *testing.T) {
	dsn := pgtest.Shared(t).DSN(pgtest.Database(t, pgtest.Shared(t)))
	base, err := pgx.ParseConfig(dsn)
	if err != nil {
		t.Fatal(err)
	}
	heir := "heir_" + base.Database
	pgtest.Exec(t, dsn, "CREATE ROLE "+heir+"; CREATE SCHEMA pgherald; CREATE TABLE outbox (); CREATE SEQUENCE calls")
	policy := Policy{Connect: func(string) *pgx.ConnConfig { return base.Copy() }}
	const call = "SELECT nextval('public.calls')"
	for name, use := range map[string]func(*pgx.Conn) error{
		"query": func(conn *pgx.Conn) error { return conn.QueryRow(t.Context(), call).Scan(nil) },
		"batch": func(conn *pgx.Conn) error {
			var batch pgx.Batch
			batch.Queue(call)
			return conn.SendBatch(t.Context(), &batch).Close()
		},
	} {
		for _, object := range []string{"SCHEMA pgherald", "TABLE outbox"} {
			conn, err := pgx.ConnectConfig(t.Context(), policy.ConfigForTable(base.Database, "outbox"))
			if err != nil {
				t.Fatal(err)
			}
			age := func() { verdictOf(conn.PgConn()).checked = time.Now().Add(-checkLasts) }
			age()
			if err := use(conn); err != nil {
				t.Fatal(err)
			}
			pgtest.Exec(t, dsn, "ALTER SEQUENCE calls RESTART; ALTER "+object+" OWNER TO "+heir)
			age()
			if err := use(conn); err == nil || !conn.IsClosed() {
				t.Errorf("a %s after the %s changed hands: %v", name, object, err)
			}
			pgtest.Exec(t, dsn, "DO $$BEGIN ASSERT NOT (SELECT is_called FROM calls); END$$; ALTER "+object+" OWNER TO postgres")
		}
	}
}
