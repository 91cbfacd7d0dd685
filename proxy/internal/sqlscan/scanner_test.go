package sqlscan

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func scanIn(dialect Dialect, functions Functions, pieces ...string) *Result {
	var s Scanner
	s.Reset(dialect, functions)
	for _, piece := range pieces {
		s.Write([]byte(piece))
	}
	return s.End().Clone()
}

func scan(sql string) *Result { return scanIn(Dialect{}, nil, sql) }

func TestStatements(t *testing.T) {
	type want struct {
		kind  Kind
		name  string
		exact bool
	}
	for sql, want := range map[string]want{
		`LISTEN MiXed`:                          {Listen, "mixed", true},
		`/* a /* b */ */ listen/**/"A ""b""" ;`: {Listen, `A "b"`, true},
		`LISTEN Ärger$1`:                        {Listen, "Ärger$1", true},
		`LISTEN update`:                         {Listen, "update", true},
		`LISTEN select`:                         {Listen, "select", false},
		`LISTEN a.b`:                            {Listen, "a", false},
		`LISTEN U&"d\0061"`:                     {Listen, `d\0061`, false},
		`LISTEN ` + strings.Repeat("c", 64):     {Listen, strings.Repeat("c", 63), false},
		`UNLISTEN*`:                             {UnlistenAll, "", true},
		`UNLISTEN "*"`:                          {Unlisten, "*", true},
		`END WORK AND CHAIN`:                    {Commit, "", false},
		`ABORT`:                                 {Rollback, "", false},
		`ROLLBACK WORK TO SAVEPOINT s`:          {RollbackTo, "s", true},
		`ROLLBACK TO savepoint`:                 {RollbackTo, "savepoint", true},
		`RELEASE SAVEPOINT "S"`:                 {Release, "S", true},
		`PREPARE TRANSACTION 'x'`:               {PrepareTransaction, "", false},
		`PREPARE transaction AS SELECT 1`:       {Prepare, "transaction", true},
		`DEALLOCATE PREPARE ALL`:                {DeallocateAll, "", false},
		`DEALLOCATE prepare`:                    {Deallocate, "prepare", true},
		`SET SESSION App.Tenant TO 1`:           {Set, "app.tenant", true},
		`SELECT pg_catalog.pg_try_advisory_lock(f(1), 2) AS got`: {Lock, "", true},
		`select set_config('App.x', f(1), false)`:                {SetConfig, "app.x", true},
		`SET local.x = 1`:              {Set, "local.x", true},
		`RESET TIME ZONE`:              {Reset, "timezone", true},
		`RESET "App".Tenant`:           {Reset, "app.tenant", true},
		`SET SESSION NAMES`:            {SetDefault, "client_encoding", true},
		`SET LOCAL work_mem = DEFAULT`: {SetDefault, "work_mem", true},
		`SET TIME ZONE LOCAL`:          {SetDefault, "timezone", true},
	} {
		found := scan(sql).Statements
		if len(found) != 1 || found[0].Kind != want.kind || found[0].Name != want.name || found[0].Exact != want.exact {
			t.Errorf("%s: got %+v, want %+v", sql, found, want)
		}
	}
}

func TestEffects(t *testing.T) {
	for sql, want := range map[string]struct {
		effects  Effects
		settings []string
	}{
		`SELECT temp, hold, listen FROM weather`:                       {},
		`UPDATE t SET a = 'set_config(x, 1, false)'`:                   {},
		`SET LOCAL app.x = 1; SET TRANSACTION READ ONLY`:               {SetsIdentity, nil},
		`SELECT set_config($1, $2, true)`:                              {SetsIdentity | SetsPath | SetsDialect, nil},
		`COMMIT PREPARED 'x'`:                                          {},
		`SELECT pg_advisory_xact_lock(1)`:                              {AsksForLock, nil},
		`SELECT set_config('a.b', '', true::pg_catalog.bool)`:          {SetsIdentity, nil},
		`SELECT set_config('a.b', '', true::bool AND false)`:           {SetsCustom, []string{"a.b"}},
		`SELECT set_config('a.b', '', 't'::bool IS NULL)`:              {SetsCustom, []string{"a.b"}},
		`SELECT set_config('a.b'::text COLLATE x, '', false)`:          {SetsBuiltin | SetsUnknown, nil},
		`INSERT INTO temp VALUES (1)`:                                  {},
		`SELECT pg_create_logical_replication_slot('s', 'p', true)`:    {Pins, nil},
		`SET SESSION AUTHORIZATION x`:                                  {SetsBuiltin | SetsPath, nil},
		`SELECT pg_advisory_lock(1), 2`:                                {Locks | AsksForLock, nil},
		`SELECT pg_try_advisory_lock(1) IS NULL`:                       {Locks | AsksForLock, nil},
		`SELECT pg_advisory_lock(i) FROM t`:                            {Locks | AsksForLock, nil},
		`SELECT (pg_advisory_unlock(1))`:                               {Unpins, nil},
		`SELECT own.pg_advisory_unlock(1)`:                             {Unpins, nil},
		`SELECT pg_advisory_unlock(pg_try_advisory_lock(1)::int) AS a`: {Locks | AsksForLock, nil},
		`SELECT set_config('a.b', '', false) AS a WHERE x`:             {SetsCustom, []string{"a.b"}},
		`SELECT set_config('a.b', '', $1)`:                             {SetsCustom, []string{"a.b"}},
		`SELECT set_config('a.b'::text, f(1, 2), false), 1`:            {SetsCustom, []string{"a.b"}},
		`SELECT set_config('a.b', set_config('c.d','',f), true)`:       {SetsCustom | SetsIdentity, []string{"c.d"}},
		`SELECT set_config('a.' || x, '', false)`:                      {SetsBuiltin | SetsUnknown, nil},
		`UPDATE pg_settings SET setting = ''`:                          {SetsBuiltin, nil},
		`SELECT 1 INTO TEMP t`:                                         {Pins | Creates, nil},
		`CREATE TABLE pg_temp.t()`:                                     {Pins | Creates | DefinesFunctions | Alters, nil},
		`DECLARE c CURSOR WITH HOLD FOR SELECT 1`:                      {Pins, nil},
		`LOAD 'x'`:        {Taints, nil},
		`DROP DATABASE x`: {Unpins | Alters | NeedsDatabaseAlone, nil},
		`DO $$BEGIN IF x THEN SET a.b = 1; END IF; END$$`:          {AnyCode | SetsCustom, []string{"a.b"}},
		`DO 'BEGIN EXECUTE format(''LISTEN %I'', x); END'`:         {AnyCode | ComputesSQL | ListensOpaquely, nil},
		`DO $$BEGIN EXECUTE format('SET a.b_%s = 1', x); END$$`:    {AnyCode | ComputesSQL | SetsUnknown, nil},
		`DO $$BEGIN EXECUTE 'UPDATE t ' || 'SET ' || x; END$$`:     {AnyCode | ComputesSQL, nil},
		`CREATE FUNCTION f() RETURNS int AS 'LISTEN x' LANGUAGE c`: {Creates | DefinesFunctions | Alters | ListensOpaquely, nil},
	} {
		if found := scan(sql); found.Effects != want.effects || !slices.Equal(found.Settings, want.settings) {
			t.Errorf("%s: got %b %v, want %b %v", sql, found.Effects, found.Settings, want.effects, want.settings)
		}
	}
}

func TestFunctionsPassTheirEffectsToCallers(t *testing.T) {
	functions := Functions{}
	if !functions.Learn("inner_one", []byte(`BEGIN PERFORM set_config('app.tenant', x, false); END`)) ||
		!functions.Learn("outer_one", []byte(`SELECT s."inner_one" (1)`)) ||
		functions.Learn("outer_one", []byte(`SELECT inner_one(2)`)) || functions.Learn("harmless", []byte(`UPDATE t SET a = 1`)) {
		t.Fatalf("learned %v", functions)
	}
	if found := scanIn(Dialect{}, functions, `SELECT OUTER_ONE()`); !slices.Equal(found.Settings, []string{"app.tenant"}) {
		t.Errorf("got %+v", found)
	}
}

func TestDialectDecidesWhereAStringEnds(t *testing.T) {
	for _, c := range []struct {
		dialect Dialect
		sql     string
		listens bool
	}{
		{Dialect{}, `SELECT '\'; LISTEN x --'`, true},
		{Dialect{BackslashQuotes: true}, `SELECT '\'; LISTEN x --'`, false},
		{Dialect{Encoding: "SJIS"}, "SELECT E'\x95\\'; LISTEN x --'", true},
		{Dialect{Encoding: "LATIN1"}, "SELECT E'\x95\\'; LISTEN x --'", false},
	} {
		if listens := len(scanIn(c.dialect, nil, c.sql).Statements) > 0; listens != c.listens {
			t.Errorf("%+v %q: listens = %v", c.dialect, c.sql, listens)
		}
	}
}

// Postgres's command tags say where it saw statements, and pg_listening_channels() which names.
func TestAgainstPostgres(t *testing.T) {
	server := pgtest.Shared(t)
	conn := pgtest.Connect(t, server.DSN(pgtest.Database(t, server))).PgConn()
	decoys := []string{`'; LISTEN no'`, `E'\'; LISTEN no; \\'`, `'it''s;'`, `$$;'$$`, `$a$ $$; $a $b$ LISTEN no;$a$`, "E'a'\n'\\'; LISTEN no'",
		`1 AS "; LISTEN ""no"`, `U&'\0061;'`, `x'1f'`, `1 AS a$$`, `2-/*;*/-1`, `4/2`, `(SELECT 1 AS end)`, `CASE WHEN true THEN 1 END`}
	gap := rapid.SampledFrom([]string{" ", "\n\t", "/* ; /* ' */ \" */", "--;'\n", " /***/ "})
	accepted := rapid.Custom(func(t *rapid.T) string {
		space := gap.Draw(t, "gap")
		return rapid.SampledFrom([]string{
			"SELECT" + space + rapid.SampledFrom(decoys).Draw(t, "decoy"),
			"liSten" + space + rapid.SampledFrom([]string{"a", "B", `"C;"`, `"d""d"`, "é", "e", "u", "x$"}).Draw(t, "name"),
			"",
			"CREATE OR REPLACE FUNCTION f() RETURNS int BEGIN" + space + "ATOMIC SELECT CASE WHEN true THEN 1 END AS end; SELECT 2; END",
			"CREATE TABLE IF NOT EXISTS t(); CREATE OR REPLACE RULE r AS ON INSERT TO t DO (NOTIFY a; NOTIFY b)",
		}).Draw(t, "statement") + space
	})
	ctx := t.Context()
	for seed := range 500 {
		sql := strings.Join(rapid.SliceOfN(accepted, 1, 6).Example(seed), ";") + ";SELECT 1"
		results, err := conn.Exec(ctx, sql).ReadAll()
		if err != nil {
			t.Fatalf("%s: %v", sql, err)
		}
		channels, err := conn.Exec(ctx, "SELECT pg_listening_channels(); UNLISTEN *").ReadAll()
		if err != nil {
			t.Fatal(err)
		}
		var want, got []string
		for i, result := range results {
			if result.CommandTag.String() == "LISTEN" {
				want = append(want, fmt.Sprint(i))
			}
		}
		for _, row := range channels[0].Rows {
			want = append(want, string(row[0]))
		}
		found := scan(sql)
		for _, statement := range found.Statements {
			got = append(got, fmt.Sprint(statement.Index), statement.Name)
		}
		slices.Sort(want)
		if slices.Sort(got); found.Count != len(results) || !slices.Equal(slices.Compact(got), want) {
			t.Fatalf("%s\nscanner: %d statements, %q\nPostgres: %d statements, %q", sql, found.Count, got, len(results), want)
		}
	}
}

const ordinary = "SELECT abalance, 'x' FROM pgbench_accounts WHERE aid = $1; UPDATE t SET a = 1"

func TestAnOrdinaryQueryAllocatesNothing(t *testing.T) {
	var s Scanner
	text := []byte(ordinary)
	if allocations := testing.AllocsPerRun(100, func() {
		s.Reset(Dialect{}, nil)
		s.Write(text)
		s.End()
	}); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func BenchmarkOrdinaryQuery(b *testing.B) {
	var s Scanner
	text := []byte(ordinary)
	for b.Loop() {
		s.Reset(Dialect{}, nil)
		s.Write(text)
		s.End()
	}
}

// However the text is cut, and whatever was scanned before, the result is the same and its offsets lie within the text.
func FuzzScanner(f *testing.F) {
	for _, sql := range []string{ordinary, `LISTEN U&"a"; DO $x$BEGIN EXECUTE 'SET a.b=1'; END$x$`, `SELECT pg_listening_channels(), set_config($1, E'\'', false) /* */`,
		`SELECT *, pg_backend_pid()::text AS p; SELECT pg_terminate_backend('1073741825'::int, 5) done`} {
		f.Add(sql, uint8(3), uint8(0))
	}
	f.Fuzz(func(t *testing.T, sql string, size, flags uint8) {
		dialect := Dialect{BackslashQuotes: flags&1 != 0, Encoding: []string{"UTF8", "SJIS"}[flags>>1&1]}
		whole := scanIn(dialect, nil, sql)
		var used Scanner
		used.Reset(dialect, nil)
		used.Write([]byte(sql[len(sql)/2:]))
		used.Reset(dialect, nil)
		for piece := range slices.Chunk([]byte(sql), int(size)+1) {
			used.Write(piece)
		}
		if cut := used.End().Clone(); !reflect.DeepEqual(whole, cut) {
			t.Fatalf("whole: %+v\nin pieces: %+v", whole, cut)
		}
		for _, statement := range whole.Statements {
			if statement.Start >= statement.End || statement.End > len(sql) || statement.Index >= whole.Count {
				t.Fatalf("%+v", statement)
			}
		}
		end := 0
		for _, call := range whole.Calls {
			if call.Start < end || call.Start >= call.End || call.End > len(sql) {
				t.Fatalf("%+v", whole.Calls)
			}
			end = call.End
		}
	})
}
