package sqlscan

import (
	"fmt"
	"math"
	"runtime"
	"strings"
	"testing"
)

func TestWhichTextsHaveAnEffect(t *testing.T) {
	for _, c := range []struct {
		effect  Effects
		yes, no []string
	}{
		{ComputesSQL, []string{
			`DO $$BEGIN EXECUTE q; END$$`, `DO $$BEGIN FOR r IN EXECUTE q LOOP END LOOP; END$$`, `DO $$BEGIN EXECUTE function; END$$`,
			`DO $$BEGIN DO 'BEGIN EXECUTE q; END'; END$$`, `DO LANGUAGE plperl 'x'`, `DO 'x' LANGUAGE plperl`, "DO 'BEGIN EXE'\n'CUTE q; END'",
			`DO E'BEGIN \x45XECUTE q; END'`, `SELECT query_to_xml(q, true, true, '')`, `SELECT * FROM ts_stat(q)`, `SELECT U&"\0066"()`,
			`SELECT ts_rewrite(a, b); CREATE FUNCTION f() RETURNS int RETURN 1`,
		}, []string{
			`EXECUTE p`, `DO 'BEGIN END' LANGUAGE plpgsql`, `DO LANGUAGE 'plpgsql' 'BEGIN END'`, `DO $$BEGIN RAISE 'cannot execute this'; END$$`,
			`DO $$BEGIN GRANT EXECUTE ON FUNCTION f TO x; REVOKE EXECUTE, USAGE ON FUNCTION f FROM x; END$$`, `SELECT U&'\0066'`,
			`DO $$BEGIN CREATE TRIGGER t AFTER INSERT ON t EXECUTE FUNCTION f(); PERFORM t.execute FROM t; END$$`,
			`CREATE FUNCTION f() RETURNS int LANGUAGE plpgsql AS 'BEGIN EXECUTE q; END'`, `CREATE FUNCTION f() RETURNS xml RETURN query_to_xml(q)`,
		}},
		{RunsUnread, []string{`REFRESH MATERIALIZED VIEW v`, `DO $$BEGIN REFRESH MATERIALIZED VIEW v; END$$`}, []string{`SELECT refresh FROM t`}},
		{SetsPath, []string{
			`SET search_path = a`, `SET LOCAL SCHEMA 'a'`, `RESET ROLE`, `RESET ALL`, `SET LOCAL SESSION AUTHORIZATION a`, `SET ROLE a`,
			`SELECT set_config('Search_Path', $1, true)`, `DO $$BEGIN PERFORM set_config(k, v, true); END$$`,
		}, []string{`SET work_mem = 1`, `UPDATE t SET role = 1`, `DO $$BEGIN PERFORM set_config('app.' || k, v, true); END$$`}},
		{SetsIdentity, []string{`SET LOCAL a.b = 1`, `SET LOCAL ROLE a`, `SELECT set_config('role', $1, true)`, `SELECT set_config(k, v, true)`},
			[]string{`SET a.b = 1`, `SET ROLE a`, `SET LOCAL work_mem = 1`, `SELECT set_config('search_path', '', true)`}},
		{CreatesIfMissing, []string{
			`CREATE SCHEMA IF NOT EXISTS s`, `CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS i ON t (a)`, `CREATE TABLE IF NOT EXISTS temp ()`,
			`DO $$BEGIN CREATE TABLE IF NOT EXISTS t (); END$$`,
		}, []string{`CREATE TEMP TABLE IF NOT EXISTS t ()`, `CREATE TABLE IF NOT EXISTS pg_temp.t ()`, `CREATE TABLE t ()`, `DROP TABLE IF EXISTS t`}},
		{SetsDialect, []string{`SET LOCAL lc_time = 'C'`, `SET XML OPTION DOCUMENT`, `RESET TIME ZONE`, `SELECT set_config('array_nulls', 'off', true)`},
			[]string{`SET LOCAL work_mem = 1`}},
		{SetsTempBuffers, []string{`SET LOCAL temp_buffers = 100`, `SELECT set_config('temp_buffers', '100', true)`}, []string{`SHOW temp_buffers`}},
	} {
		for _, sql := range c.yes {
			if !scan(sql).Effects.Has(c.effect) {
				t.Errorf("%s lacks %b", sql, c.effect)
			}
		}
		for _, sql := range c.no {
			if scan(sql).Effects.Has(c.effect) {
				t.Errorf("%s has %b", sql, c.effect)
			}
		}
	}
	if found := scan(`SET LOCAL ROLE a; SET LOCAL a.b = 1; SET LOCAL search_path = a; SET LOCAL temp_buffers = 100`); len(found.Statements) > 0 {
		t.Errorf("SET LOCAL is listed: %+v", found.Statements)
	}
}

func TestWhatASummaryKeeps(t *testing.T) {
	functions := Functions{}
	functions.Learn("f", []byte(`BEGIN SET LOCAL ROLE a; SET LOCAL TIME ZONE 0; CREATE SCHEMA IF NOT EXISTS s; EXECUTE q; END`))
	functions.Learn("g", []byte(`BEGIN SET LOCAL a.b = 1; PERFORM nextval('s'); END`))
	found := scanIn(Dialect{}, functions, `SELECT f()`)
	if found.Effects&^DefinesFunctions != SetsPath|SetsDialect|ComputesSQL || functions["g"] != nil {
		t.Errorf("effects %b, and g is %+v", found.Effects, functions["g"])
	}
}

func TestCountsAreNoEffects(t *testing.T) {
	var s Scanner
	s.Reset(Dialect{}, nil)
	s.Write([]byte(`BEGIN; SET TRANSACTION READ ONLY; SET LOCAL work_mem = 1; SHOW a; SHOW b; SELECT pg_advisory_xact_lock(1)`))
	if r := s.End(); r.Effects != AsksForLock || len(r.Statements) > 0 || !r.Waits || r.Shows != 2 || r.Configures != 3 {
		t.Errorf("got %+v", r)
	}
	s.Reset(Dialect{}, nil)
	if r := s.End(); r.Waits || r.Shows != 0 || r.Configures != 0 {
		t.Errorf("after Reset: %+v", r)
	}
	for sql, waits := range map[string]bool{
		`DO $$BEGIN PERFORM pg_advisory_lock_shared(1); END$$`:                true,
		`SELECT pg_try_advisory_xact_lock(1)`:                                 false,
		`CREATE FUNCTION f() RETURNS void AS 'SELECT pg_advisory_lock(1)'`:    false,
		`CREATE FUNCTION f() RETURNS void RETURN pg_advisory_xact_lock(1, 2)`: false,
	} {
		if scan(sql).Waits != waits {
			t.Errorf("%s: Waits is not %v", sql, waits)
		}
	}
}

func TestColumnsThatAreTheProcessID(t *testing.T) {
	const all = math.MaxUint64
	for sql, want := range map[string][2]uint64{
		`SELECT @`: {1, 0},
		`select distinct pg_catalog.@::pg_catalog.text pid, f(1, 2), @ AS from`:         {5, 0},
		`SELECT DISTINCT ON (a, b) @::numeric(10, 0), CAST(@ AS text) FROM t`:           {3, 0},
		`WITH a AS (SELECT @, 1), b AS (SELECT 2) SELECT ALL count(*), 1.*2, @ FROM a`:  {4, 0},
		`SELECT a IS DISTINCT FROM b, mode() WITHIN GROUP (ORDER BY a), t.from, @`:      {8, 0},
		`SELECT ARRAY[1, 2], @ UNION SELECT @, 1 ORDER BY 1, 2`:                         {3, 0},
		`SELECT @, t.*, @, 1 FROM t`:                                                    {1, 2},
		`SELECT (t.*), @ FROM t`:                                                        {0, 1},
		`SELECT *, @, (f()).* FROM t`:                                                   {all, 0},
		`SELECT ` + strings.Repeat("1, ", 63) + `@`:                                     {1 << 63, 0},
		`SELECT ` + strings.Repeat("1, ", 64) + `@`:                                     {all, 0},
		`SELECT *, @` + strings.Repeat(", 1", 64):                                       {all, 0},
		`SELECT pid FROM a WHERE pid <> @ ORDER BY 1, @`:                                {},
		`SELECT (SELECT @), @ + 1, 1 + @, @ IS NULL, @ ISNULL, own.@, f(@), (1, @), -@`: {},
		`SELECT @ INTO t`: {},
		`WITH a AS (SELECT 1) INSERT INTO t SELECT @`: {},
		`EXPLAIN SELECT @`:                            {},
		`DO $$BEGIN SELECT @; END$$`:                  {},
	} {
		var got [2]uint64
		for _, statement := range scan(strings.ReplaceAll(sql, "@", "pg_backend_pid()")).Statements {
			if statement.Kind == ProcessID {
				got = [2]uint64{statement.Left, statement.Right}
			}
		}
		if got != want {
			t.Errorf("%s: got %b, want %b", sql, got, want)
		}
	}
}

func TestLoneSignals(t *testing.T) {
	for sql, want := range map[string]Statement{
		`SELECT pg_cancel_backend(1073741824)`:                             {Kind: CancelBackend, Target: 1 << 30},
		`SELECT pg_catalog.pg_cancel_backend(('1073741825'::int4)) AS "a"`: {Kind: CancelBackend, Target: 1<<30 + 1, Aliased: true},
		`SELECT * FROM pg_terminate_backend($2::int, 500) done;`:           {Kind: TerminateBackend, Parameter: 2, Aliased: true},
		`SELECT pg_terminate_backend(CAST($1 AS integer), $2)`:             {Kind: TerminateBackend, Parameter: 1},
		`SELECT pg_cancel_backend(1073741823)`:                             {},
		`SELECT pg_cancel_backend(5368709120)`:                             {},
		`SELECT pg_cancel_backend(1073741824 + 1)`:                         {},
		`SELECT pg_cancel_backend($1, 1)`:                                  {},
		`SELECT pg_cancel_backend($1)::text`:                               {},
		`SELECT pg_cancel_backend($1), 1`:                                  {},
		`SELECT pg_cancel_backend($1) WHERE false`:                         {},
		`SELECT pg_cancel_backend(pid) FROM pg_stat_activity`:              {},
		`SELECT own.pg_cancel_backend($1)`:                                 {},
		`DO $$BEGIN SELECT pg_cancel_backend(1073741824); END$$`:           {},
	} {
		var got Statement
		for _, s := range scan(sql).Statements {
			got = Statement{Kind: s.Kind, Target: s.Target, Parameter: s.Parameter, Aliased: s.Aliased}
		}
		if got != want {
			t.Errorf("%s: got %+v, want %+v", sql, got, want)
		}
	}
}

func TestExpandCarriesTheProcessIDAndNoSignal(t *testing.T) {
	prepared := map[string]*Result{"id": scan(`SELECT 1, pg_backend_pid()`), "via": scan(`EXECUTE id`), "stop": scan(`SELECT pg_cancel_backend($1)`)}
	found := scan(`EXECUTE id; EXECUTE stop(1); BEGIN; EXECUTE via`).Expand(func(name string) *Result { return prepared[name] })
	var got []string
	for _, s := range found.Statements {
		got = append(got, fmt.Sprint(s.Kind == ProcessID, s.Index, s.Left, s.AfterBegin, " ", s.Via))
	}
	if want := "true 0 2 false id; true 3 2 true id"; strings.Join(got, "; ") != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func repeated(format string, n int) string {
	var text strings.Builder
	for i := range n {
		text.WriteString(strings.ReplaceAll(format, "#", fmt.Sprint(i)))
	}
	return text.String()
}

func allocatedBy(work func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

// Copying a summary allocates, so the bytes show whether it is copied for each use.
func TestALargeSummaryIsCopiedOnce(t *testing.T) {
	for _, use := range []string{`DO 'BEGIN PERFORM big(); END';`, `CREATE FUNCTION f#() RETURNS int AS 'SELECT big()';`, `EXECUTE p#;`} {
		cost := func(n int) uint64 {
			functions := Functions{}
			functions.Learn("big", []byte(repeated(`SET a.b# = 1;`, n)))
			big, link, text := scanIn(Dialect{}, functions, `SELECT big()`), scan(`EXECUTE big`), repeated(use, n)
			return allocatedBy(func() {
				found := scanIn(Dialect{}, functions, text).Expand(func(name string) *Result {
					if name == "big" {
						return big
					}
					return link
				})
				if len(found.Settings) != n {
					t.Errorf("%s: %d settings of %d", use, len(found.Settings), n)
				}
			})
		}
		if small, large := cost(250), cost(2000); large > 16*small {
			t.Errorf("%s: 8 times the text takes %d bytes, against %d", use, large, small)
		}
	}
}

func TestLongListsAreIndexed(t *testing.T) {
	const n = 3000
	functions := Functions{}
	for i := range n {
		functions.Learn(fmt.Sprint("f", i), fmt.Appendf(nil, "SET a.b%d = 1", i))
	}
	var s Scanner
	s.Reset(Dialect{}, functions)
	s.Write([]byte("DO $$BEGIN " + strings.Repeat(repeated(`EXECUTE 'EXECUTE p#'; PERFORM f#();`, n), 2) + " END$$"))
	r := s.End()
	for _, length := range []int{len(r.Executes), len(r.indexes.executes), len(r.Settings), len(r.indexes.settings), len(r.indexes.callees)} {
		if length != n {
			t.Errorf("a list or its index has %d items of %d", length, n)
		}
	}
}
