package catalog

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/jobqueue"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// database has a mirror that reads only when the test does.
type database struct {
	*testing.T
	dsn    string
	conn   *pgconn.PgConn
	mirror *mirror
}

func newDatabase(t *testing.T) *database {
	dsn := pgtest.Shared(t).DSN(pgtest.Database(t, pgtest.Shared(t)))
	d := &database{T: t, dsn: dsn, conn: pgtest.Connect(t, dsn).PgConn(), mirror: &mirror{}}
	t.Cleanup(d.mirror.conn.close)
	return d
}

func (d *database) connect(ctx context.Context) (*pgconn.PgConn, error) {
	return pgconn.Connect(ctx, d.dsn)
}

func (d *database) try(sql string) error {
	_, err := d.conn.Exec(d.Context(), sql).ReadAll()
	return err
}

// after runs sql, and reads.
func (d *database) after(sql string) View {
	d.Helper()
	if err := d.try(sql); err != nil {
		d.Fatalf("%s: %v", sql, err)
	}
	view, err := d.mirror.read(d.Context(), d.connect)
	if err != nil {
		d.Fatalf("after %s: %v", sql, err)
	}
	return view
}

const emptySchema = "DROP SCHEMA public CASCADE; CREATE SCHEMA public;"

func TestCodeThatIsNotReadIsListed(t *testing.T) {
	view := newDatabase(t).after(`
		CREATE FUNCTION in_c() RETURNS float8 LANGUAGE internal AS 'drandom'; CREATE TABLE by_c(f float8 DEFAULT in_c());
		CREATE FUNCTION fixed(text) RETURNS text LANGUAGE internal IMMUTABLE AS 'lower';
		CREATE LANGUAGE other HANDLER plpgsql_call_handler; CREATE FUNCTION in_other() RETURNS int LANGUAGE other AS '';
		CREATE FUNCTION zoned() RETURNS int LANGUAGE sql SET TimeZone = 'UTC' SET search_path = public AS 'SELECT 1';
		CREATE FUNCTION tuned() RETURNS int LANGUAGE sql SET work_mem = '1MB' SET search_path = public AS 'SELECT 1';
		CREATE VIEW by_xml AS SELECT query_to_xml('', true, true, ''); CREATE VIEW by_stat AS SELECT * FROM ts_stat('')`)
	got := map[string]sqlscan.Effects{}
	for name, summary := range view.Functions {
		got[name] = summary.Effects
	}
	want := map[string]sqlscan.Effects{
		"in_c": sqlscan.RunsUnread, "by_c": sqlscan.RunsUnread, "zoned": sqlscan.SetsDialect,
		"in_other": sqlscan.ComputesSQL, "by_xml": sqlscan.ComputesSQL, "by_stat": sqlscan.ComputesSQL,
	}
	if !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestCodeThatRunsWithoutBeingNamed(t *testing.T) {
	r, dsn := startOnPostgres(t)
	const define = `CREATE OR REPLACE FUNCTION f(int, int) RETURNS int LANGUAGE plpgsql AS 'BEGIN %[1]s RETURN 0; END';
		CREATE OR REPLACE FUNCTION f(date) RETURNS int LANGUAGE plpgsql AS 'BEGIN %[1]s RETURN 0; END';
		CREATE OR REPLACE FUNCTION f() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN %[1]s END';`
	for _, way := range []string{
		`CREATE OPERATOR ### (FUNCTION = f, LEFTARG = int, RIGHTARG = int)`,
		`CREATE CAST (date AS int) WITH FUNCTION f(date)`,
		`CREATE DOMAIN d AS int CHECK (f(VALUE, 1) = 0)`,
		`CREATE DOMAIN d AS int DEFAULT f(1, 1)`,
		`CREATE OPERATOR CLASS c FOR TYPE int USING btree AS OPERATOR 1 <, FUNCTION 1 f(int, int)`,
		`CREATE EVENT TRIGGER e ON ddl_command_end EXECUTE FUNCTION f()`,
	} {
		pgtest.Exec(t, dsn, emptySchema+fmt.Sprintf(define, "")+way)
		harmless := await(r)
		pgtest.Exec(t, dsn, fmt.Sprintf(define, "SET a.b = 1;"))
		if view := await(r); harmless.Untraceable || !view.Untraceable || view.Edition == harmless.Edition {
			t.Errorf("%s: %+v, and then %+v", way, harmless, view)
		}
	}
	pgtest.Exec(t, dsn, emptySchema+`CREATE DOMAIN d AS text CHECK (set_config('a.b', VALUE, false) = '')`)
	if !await(r).Untraceable {
		t.Error("a domain that calls set_config itself is missed")
	}
}

func TestPlansArePrivateUnlessAllIsKnownToBePure(t *testing.T) {
	d := newDatabase(t)
	const helpers = emptySchema + `SET check_function_bodies = off; CREATE TABLE t(a text);
		CREATE FUNCTION tenant(text) RETURNS text LANGUAGE sql STABLE AS $$SELECT current_setting('a.b')$$;
		CREATE FUNCTION indirect() RETURNS text STABLE RETURN tenant('');
		CREATE FUNCTION defaulted(a text DEFAULT current_user) RETURNS text LANGUAGE sql STABLE AS 'SELECT a';
		CREATE FUNCTION twice(a text, n bigint DEFAULT 2) RETURNS text LANGUAGE sql AS 'SELECT twice(a || a)';
		CREATE FUNCTION step(text, text) RETURNS text LANGUAGE sql AS 'SELECT indirect()';
		CREATE AGGREGATE gather(text) (SFUNC = step, STYPE = text);
		CREATE FUNCTION in_c() RETURNS float8 LANGUAGE internal AS 'drandom';
		CREATE FUNCTION fixed(text) RETURNS text LANGUAGE internal IMMUTABLE AS 'lower';
		CREATE OPERATOR ### (FUNCTION = tenant, RIGHTARG = text); CREATE DOMAIN short AS text CHECK (length(VALUE) < 9);`
	d.after(helpers)
	define := func(expression string) string {
		return "CREATE OR REPLACE FUNCTION f(x text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$BEGIN RETURN " + expression + "; END$$"
	}
	for expression, private := range map[string]bool{
		`twice(fixed(lower(x)))`: false,
		`format('%s', to_char(x::date, 'Y'), extract(year FROM x::date), x::numeric(9, 2))`:           false,
		`trim(BOTH FROM x) IS DISTINCT FROM substring(x FROM 2)`:                                      false,
		`(SELECT string_agg(a, b) FROM unnest(x) WITH ORDINALITY u(a, n), (VALUES (1), (x)) v(b))`:    false,
		`(WITH RECURSIVE r(n) AS (SELECT 1 UNION SELECT n FROM r), s AS (SELECT 1) SELECT FROM r, s)`: false,

		`indirect()`: true, `defaulted()`: true, `in_c()`: true, `### x`: true, `(x).tenant`: true, `(SELECT gather(x))`: true,
		`current_user`: true, `user`: true, `current_schema`: true, `now()`: true, `'today'::date`: true, `x::regclass`: true,
		`pg_catalog."current_setting"(x)`: true, `inet_client_addr()`: true, `1; EXECUTE x`: true,
		`a FROM t`: true, `(TABLE t)`: true, `(SELECT a FROM unnest(x) WITH ORDINALITY u, public.t)`: true,
		`(SELECT a FROM (t JOIN unnest(x) ON true))`: true, `(WITH t AS (SELECT a FROM t) SELECT a FROM t)`: true,
		`(WITH t AS (SELECT 1) SELECT 1) || (SELECT a FROM t)`: true, `trim((SELECT a FROM t))`: true,
	} {
		if got := d.after(define(expression)).PrivatePlans; got != private {
			t.Errorf("%s: PrivatePlans is %v", expression, got)
		}
	}
	for _, sql := range []string{
		`CREATE DOMAIN own AS text CHECK (VALUE = indirect())`,
		`CREATE FUNCTION conv(date) RETURNS int STABLE RETURN indirect()::int; CREATE CAST (date AS int) WITH FUNCTION conv AS IMPLICIT`,
		`CREATE OPERATOR = (FUNCTION = step, LEFTARG = text, RIGHTARG = text)`,
		`CREATE LANGUAGE other HANDLER plpgsql_call_handler; CREATE FUNCTION g() RETURNS int LANGUAGE other IMMUTABLE AS ''`,
	} {
		if d.after(helpers+define("x")).PrivatePlans || !d.after(sql).PrivatePlans {
			t.Errorf("%s does not make the difference", sql)
		}
	}
}

func TestTheJobSchemaSharesPlansAndBackends(t *testing.T) {
	d := newDatabase(t)
	if _, _, err := jobqueue.Migrate(t.Context(), pgtest.Connect(t, d.dsn)); err != nil {
		t.Fatal(err)
	}
	view := d.after("CREATE TABLE _jobs(); CREATE TABLE _schedules()")
	if view.PrivatePlans || view.PathMatters || view.Functions[unnamedCode] != nil {
		t.Errorf("got %+v", view)
	}
}

func TestTheTypesVersionFollowsDeclaredTypesAlone(t *testing.T) {
	d := newDatabase(t)
	view := d.after(`CREATE FUNCTION plain(p int) RETURNS void LANGUAGE plpgsql AS $$
		DECLARE a CONSTANT int := 1; b double precision; c p%TYPE; d record; e text[]; f ALIAS FOR p; g timestamp with time zone;
		h CURSOR (n numeric(9, 2)) FOR SELECT n, 1; BEGIN END$$`)
	tenants := d.after(`DO $$BEGIN FOR i IN 1..200 LOOP EXECUTE format('CREATE SCHEMA t%s CREATE TABLE text()', i); END LOOP; END$$`)
	if view.TypesVersion == 0 || tenants.TypesVersion != view.TypesVersion || tenants.DeclaresTypes || tenants.PathMatters {
		t.Fatalf("without declarations: %+v, and then %+v", view, tenants)
	}
	view = d.after(`CREATE TABLE price(amount numeric(9, 0), note text); CREATE TABLE t1."Row"(a int); CREATE TYPE pair AS (a int);
		CREATE DOMAIN code AS varchar(3); CREATE TYPE mood AS ENUM ('calm');
		CREATE FUNCTION f() RETURNS void LANGUAGE plpgsql AS $$DECLARE a price.amount%TYPE; b t1."Row"%ROWTYPE;
		BEGIN <<x>> DECLARE c CONSTANT pair[] := NULL; d NO SCROLL CURSOR (n int, m public.code) FOR SELECT 1; BEGIN END; END$$;
		CREATE FUNCTION g() RETURNS void LANGUAGE plpgsql SET search_path = public AS 'DECLARE m mood; BEGIN END'`)
	for _, c := range []struct {
		sql                  string
		changes, pathMatters bool
	}{
		{`CREATE TABLE other(a int); ALTER TABLE other ADD b int; CREATE TABLE t2."Row"(); DROP FUNCTION plain`, false, false},
		{`CREATE INDEX ON price(amount); TRUNCATE price; ANALYZE price; GRANT SELECT ON price TO PUBLIC`, false, false},
		{`CREATE TEMP TABLE pair(a text)`, false, false},
		{`ALTER TABLE price ALTER amount TYPE numeric(9, 2)`, true, false},
		{`ALTER TABLE price ALTER note TYPE text COLLATE "C"`, true, false},
		{`ALTER TABLE t1."Row" ADD b int`, true, false},
		{`ALTER TABLE t1."Row" RENAME a TO c`, true, false},
		{`ALTER TYPE public.pair ALTER ATTRIBUTE a TYPE text`, true, false},
		{`DROP DOMAIN code; CREATE DOMAIN code AS varchar(3)`, true, false},
		{`ALTER SCHEMA t1 RENAME TO was_t1; ALTER SCHEMA t2 RENAME TO t1`, true, false},
		{`CREATE TABLE t3.mood()`, true, false},
		{`CREATE TABLE t3.price()`, true, true},
		{`ALTER TABLE t3.price RENAME TO cost`, true, false},
	} {
		before := view.TypesVersion
		if err := d.try(c.sql); err != nil {
			t.Fatal(err)
		}
		if c.changes && d.mirror.hasSameTypes(t.Context()) {
			t.Errorf("%s: the short query misses it", c.sql)
		}
		view = d.after("")
		if (view.TypesVersion != before) != c.changes || view.PathMatters != c.pathMatters || !view.DeclaresTypes {
			t.Errorf("%s: version %d became %+v", c.sql, before, view)
		}
		if !d.mirror.hasSameTypes(t.Context()) {
			t.Errorf("%s: the short query disagrees with the read", c.sql)
		}
	}
}

func TestAwaitTypesSeesWhatCameBeforeIt(t *testing.T) {
	r, dsn := startOnPostgres(t)
	conn := pgtest.Connect(t, dsn)
	version := await(r).TypesVersion
	for _, sql := range []string{
		`CREATE TABLE t(a int); CREATE FUNCTION f() RETURNS void LANGUAGE plpgsql AS 'DECLARE r t; BEGIN END'`, ``, `ALTER TABLE t ADD b int`, ``,
	} {
		if _, err := conn.Exec(t.Context(), sql); err != nil {
			t.Fatal(err)
		}
		var logins sync.WaitGroup
		for range 50 {
			logins.Add(1)
			r.AwaitTypes(func() {
				defer logins.Done()
				if view := r.View(); (view.TypesVersion != version) != (sql != "") || !view.DeclaresTypes {
					t.Errorf("%q: version %d became %+v", sql, version, view)
				}
			})
		}
		logins.Wait()
		version = r.View().TypesVersion
	}
}

func TestSettingNamesAreReadWithoutALock(t *testing.T) {
	d := newDatabase(t)
	pgtest.Exec(t, d.dsn, `CREATE TABLE t(a text);
		CREATE POLICY p ON t USING (a = current_setting('App.Tenant')) WITH CHECK (a = current_setting('app.writer'::varchar, true));
		CREATE FUNCTION f() RETURNS text RETURN current_setting('jwt.claims.sub', true) || current_setting('work_mem');
		CREATE FUNCTION g(x text) RETURNS text LANGUAGE sql AS $$SELECT current_setting('app.tenant') || current_setting('app.a' || x)$$`)
	view := d.after("BEGIN; LOCK TABLE t")
	if want := []string{"app.tenant", "app.writer", "jwt.claims.sub"}; !slices.Equal(view.SettingNames, want) {
		t.Errorf("got %q", view.SettingNames)
	}
	view = d.after(`COMMIT; DO $$BEGIN FOR i IN 1..70 LOOP
		EXECUTE format('CREATE POLICY p%s ON t USING (a = current_setting(''x.y%1$s''))', i); END LOOP; END$$`)
	if len(view.SettingNames) != maxSettingNames || !slices.IsSorted(view.SettingNames) {
		t.Errorf("got %q", view.SettingNames)
	}
}

// The read waits for a lock while it prints an object, and the holder of that lock drops it.
func TestADropDuringAReadIsReadAgain(t *testing.T) {
	for object, locked := range map[string]string{
		`CREATE VIEW v AS SELECT pg_try_advisory_lock(a) FROM t`:   "v",
		`CREATE FUNCTION f() RETURNS int RETURN (SELECT a FROM t)`: "t",
		`CREATE POLICY p ON t USING (pg_try_advisory_lock(a))`:     "t",
	} {
		d := newDatabase(t)
		watcher := pgtest.Connect(t, d.dsn)
		var log strings.Builder
		r := start(t, d.connect)
		r.options.Log = slog.New(slog.NewTextHandler(&log, nil))
		if _, err := r.mirror.read(t.Context(), d.connect); err != nil {
			t.Fatal(err)
		}
		// However slow the machine is, the read must not give up before the DROP.
		if _, err := r.mirror.conn.pg.Exec(t.Context(), "SET lock_timeout = 0").ReadAll(); err != nil {
			t.Fatal(err)
		}
		if err := d.try("CREATE TABLE t(a int); " + object + "; COMMIT; BEGIN; LOCK TABLE " + locked); err != nil {
			t.Fatal(err)
		}
		var reading sync.WaitGroup
		reading.Go(func() { r.refresh(t.Context()) })
		pgtest.Eventually(t, "the read waits", func() (waits bool) {
			const waitsSQL = "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND relation = $1::regclass)"
			return watcher.QueryRow(t.Context(), waitsSQL, locked).Scan(&waits) == nil && waits
		})
		if err := d.try("DROP TABLE t CASCADE; COMMIT"); err != nil {
			t.Fatal(err)
		}
		reading.Wait()
		r.mirror.conn.close()
		if view := r.Peek(); view.State != Complete || len(view.Functions) > 0 || log.Len() > 0 {
			t.Errorf("%s: %+v, and the log has %q", object, view, log.String())
		}
	}
}

func TestOnlyWhatHasChangedIsFetched(t *testing.T) {
	d := newDatabase(t)
	d.after(`DO $$BEGIN FOR i IN 1..50 LOOP EXECUTE format('CREATE FUNCTION f%s() RETURNS int RETURN 1', i); END LOOP; END$$`)
	before := maps.Clone(d.mirror.objects.classes[functionClass].byID)
	d.after(`CREATE OR REPLACE FUNCTION f7() RETURNS int RETURN 2; CREATE TABLE t()`)
	var fetched []string
	for id, function := range d.mirror.objects.classes[functionClass].byID {
		if function != before[id] {
			fetched = append(fetched, function.name)
		}
	}
	if !slices.Equal(fetched, []string{"f7"}) {
		t.Errorf("fetched %q", fetched)
	}
}

func TestALongListStillFollowsItsLinks(t *testing.T) {
	d := newDatabase(t)
	d.after(fmt.Sprintf(`CREATE TABLE t(a float8); DO $$BEGIN FOR i IN 0..%d LOOP
		EXECUTE format('CREATE FUNCTION c%%s() RETURNS float8 LANGUAGE internal AS ''drandom''', i); END LOOP; END$$`, manyNames))
	for _, c := range [][2]string{
		{`ALTER TABLE t ALTER a SET DEFAULT c1()`, "t"}, {``, "t"}, {`ALTER TABLE t RENAME TO u`, "u"}, {`ALTER TABLE u ALTER a DROP DEFAULT`, ""},
	} {
		functions := d.after(c[0]).Functions
		if (functions["t"] != nil) != (c[1] == "t") || (functions["u"] != nil) != (c[1] == "u") || d.mirror.links.digest == "" {
			t.Errorf("%q: t is %v and u is %v", c[0], functions["t"], functions["u"])
		}
	}
}

// In these, <F>, <T>, <V> and <N> stand for a function, a table, a view and a digit, each drawn at random.
var randomDDL = []string{
	`CREATE OR REPLACE FUNCTION <F>(int) RETURNS int LANGUAGE sql AS 'SELECT 1'`,
	`CREATE OR REPLACE FUNCTION <F>(int) RETURNS int LANGUAGE sql AS 'SELECT <F>(1)'`,
	`CREATE OR REPLACE FUNCTION <F>(int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT <F>(1)'`,
	`CREATE OR REPLACE FUNCTION <F>(int) RETURNS int RETURN <F>(1) + (SELECT a FROM <V>)`,
	`CREATE OR REPLACE FUNCTION <F>(int) RETURNS int RETURN <F>(current_setting('read.s<N>')::int)`,
	`CREATE OR REPLACE FUNCTION <F>(int) RETURNS int LANGUAGE plpgsql AS 'BEGIN SET app.s<N> = 1; END'`,
	`CREATE OR REPLACE FUNCTION <F>(int) RETURNS int LANGUAGE plpgsql AS 'DECLARE r <T>; BEGIN DELETE FROM <T>; END'`,
	`CREATE OR REPLACE FUNCTION <F>(int) RETURNS int LANGUAGE internal AS 'int4abs'`,
	`ALTER FUNCTION <F> RENAME TO <F>`, `ALTER FUNCTION <F> SET TimeZone = 'UTC'`, `DROP FUNCTION <F> CASCADE`,
	`CREATE TABLE <T>(a int PRIMARY KEY)`, `CREATE TABLE <T>(a int REFERENCES <T> ON DELETE CASCADE)`, `CREATE TABLE other.<T>()`,
	`ALTER TABLE <T> ALTER a SET DEFAULT <F>(1)`, `ALTER TABLE <T> ALTER a DROP DEFAULT`, `ALTER TABLE <T> INHERIT <T>`,
	`ALTER TABLE <T> RENAME TO <T>`, `DROP TABLE <T> CASCADE`, `DROP TABLE other.<T>`,
	`CREATE POLICY p<N> ON <T> USING (<F>(1) = 1 AND pg_try_advisory_lock(1))`,
	`CREATE POLICY p<N> ON <T> USING (current_setting('read.p<N>') = '')`, `DROP POLICY p<N> ON <T>`,
	`CREATE OR REPLACE VIEW <V> AS SELECT <F>(1) a`, `CREATE OR REPLACE VIEW <V> AS SELECT a FROM <T>`,
	`CREATE OR REPLACE VIEW <V> AS SELECT <F>(set_config('app.v', '', false)::int) a`, `ALTER VIEW <V> RENAME TO <V>`, `DROP VIEW <V> CASCADE`,
	`CREATE OPERATOR ### (FUNCTION = <F>, RIGHTARG = int)`, `DROP OPERATOR ### (NONE, int)`,
	`CREATE DOMAIN d AS int CHECK (<F>(VALUE) = 1)`, `DROP DOMAIN d`,
}

func TestReadingTheChangesEqualsReadingEverything(t *testing.T) {
	d := newDatabase(t)
	d.after("CREATE SCHEMA other; SET check_function_bodies = off; SET synchronous_commit = off")
	random := rand.New(rand.NewPCG(20, 1))
	listed := 0
	for step := range 200 {
		var done []string
		for wanted := 1 + random.IntN(3); len(done) < wanted; {
			sql := randomDDL[random.IntN(len(randomDDL))]
			for _, mark := range [][2]string{{"<F>", "f"}, {"<T>", "t"}, {"<V>", "v"}, {"<N>", ""}} {
				for strings.Contains(sql, mark[0]) {
					sql = strings.Replace(sql, mark[0], fmt.Sprint(mark[1], random.IntN(5)), 1)
				}
			}
			if d.try(sql) == nil {
				done = append(done, sql)
			}
		}
		got := d.after("")
		fresh := mirror{conn: d.mirror.conn, builtins: d.mirror.builtins}
		want, err := fresh.read(t.Context(), d.connect)
		want.TypesVersion = got.TypesVersion
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("step %d, %q: %v\n got %+v\nwant %+v", step, done, err, got, want)
		}
		listed += len(got.Functions)
	}
	if listed < 200 {
		t.Errorf("the series has listed only %d names", listed)
	}
}
