package compat_test

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/conversation"
	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/proxy"
)

func TestCasesUnderStandardIsolation(t *testing.T) {
	t.Parallel()
	playCases(t, func(t *testing.T, stage *conversation.Stage) string {
		return rig.Start(t, dsn(stage.Postgres, "postgres"), standard(poolOfFour())).Addr
	}, "testdata/statements.cases", "testdata/session.cases", "testdata/functions.cases", "testdata/answers.cases", "testdata/residue.cases")
}

func standard(settings proxy.Settings) proxy.Settings {
	settings.Pool.Isolation = "standard"
	return settings
}

// hiddenEffects makes hide() run text that no scanner can see.
const hiddenEffects = `CREATE TABLE script(line text);
	INSERT INTO script VALUES ('SET app.tenant = 7'), ('SET work_mem = ''5MB'''), ('CREATE TEMP TABLE t()'), ('SELECT pg_advisory_lock(1)'),
		('DECLARE c CURSOR WITH HOLD FOR SELECT 1'), ('LISTEN secret'), ('PREPARE mine AS SELECT 1'), ('SET ROLE other');
	CREATE FUNCTION hide() RETURNS void LANGUAGE plpgsql AS $$DECLARE l text; BEGIN FOR l IN TABLE script LOOP EXECUTE l; END LOOP; END$$`

func expectNothingUnasked(c rig.Client) {
	c.T.Helper()
	if seen := c.Run("PREPARE mine AS SELECT 2; DEALLOCATE mine; NOTIFY secret; " + unaskedState).Only("DA"); len(seen) > 0 {
		c.T.Errorf("another client has left %v", seen)
	}
}

func (s scene) awaitIsolation(c rig.Client, want string) {
	s.T.Helper()
	pgtest.Eventually(s.T, "the pool is "+want, func() bool {
		c.Run("SELECT 1")
		return s.Report().Pools[0].Isolation == want
	})
}

func TestBothIsolationsHoldAgainstComputedSQL(t *testing.T) {
	t.Parallel()
	for _, isolation := range []string{"strict", "standard"} {
		s := newScene(t, proxy.Settings{Pool: proxy.PoolSettings{Size: 1}, Roles: map[string]proxy.PoolSettings{"postgres": {Isolation: isolation}}})
		s.Direct.Run(hiddenEffects + "; DELETE FROM script WHERE line ~ 'TEMP|lock|CURSOR|PREPARE'") // which would pin the backend
		first, next := s.connect(), s.connect()
		s.awaitIsolation(first, isolation)
		first.Run("SELECT hide()")
		expectNothingUnasked(next)
	}
}

// A client that loses its state is no fault here: only one that finds another's.
func TestIsolationRestsOnNeitherScannerNorCatalog(t *testing.T) {
	t.Parallel()
	stage := conversation.Stage{Postgres: postgres(t), Database: pgtest.Database(t, pgtest.Shared(t)), Patience: rig.Patience}
	pgtest.Exec(t, dsn(stage.Postgres, stage.Database), conversation.RandomSchema+"; CREATE SEQUENCE drawn; GRANT ALL ON drawn TO public")
	settings := poolOfFour()
	settings.Pool.Size += 2
	addr := rig.Layout{Blind: true}.Start(t, dsn(stage.Postgres, "postgres"), settings).Addr
	stage.BeforeStep = intruder(t, addr, stage.Database)
	// A statement is cached on every other backend, so that both kinds of scrub are tried.
	cases := []conversation.Case{{Lines: []string{
		"a: SELECT nextval('drawn')", "a: SET app.tenant = 7; SET ROLE other", "a parse s: SELECT 1", "a sync", "a: SELECT nextval('drawn')",
		"a: CREATE TEMP TABLE t(); SELECT pg_advisory_lock(1); DECLARE c CURSOR WITH HOLD FOR SELECT 1; SET app.tenant = 7; SET ROLE other", "a: SELECT 1",
	}}}
	for seed := *firstSeed; seed < *firstSeed+*runs/4; seed++ {
		cases = append(cases, conversation.Random(seed, []string{"savepoints", "errors", "settings", "roles", "pins", "extended", "statements", "answers"}))
	}
	for _, c := range cases {
		if err := stage.Rehearse(c, addr); err != nil {
			t.Fatalf("\n%s\n%v", c, err)
		}
	}
}

func TestAScrubKeepsPreparedStatements(t *testing.T) {
	t.Parallel()
	var parses atomic.Int32
	s := newSceneVia(t, link.Options{Requests: func(frame []byte) []byte {
		if frame[0] == 'P' && bytes.Contains(frame, []byte("'kept'")) {
			parses.Add(1)
		}
		return frame
	}}.New(t, postgres(t)).Addr, poolOf(1))
	first, next := s.connect(), s.connect()
	first.Replies(&pgproto3.Parse{Name: "s", Query: "SELECT 'kept'"}, &pgproto3.Sync{})
	for range 5 {
		next.Run("SELECT 1")
		if reply := first.Replies(&pgproto3.Bind{PreparedStatement: "s"}, &pgproto3.Execute{}, &pgproto3.Sync{}); !slices.Equal(reply.Column(), []string{"kept"}) {
			t.Fatalf("got %v", reply)
		}
	}
	if parses.Load() != 1 {
		t.Errorf("the statement was parsed %d times", parses.Load())
	}
}

func TestAHarmlessExecuteCostsOneRoundTripAndNoScan(t *testing.T) {
	t.Parallel()
	var queries, scans atomic.Int32
	s := newSceneVia(t, link.Options{Requests: func(frame []byte) []byte {
		if frame[0] == 'Q' && bytes.Contains(frame, []byte("SHOW statement_timeout")) {
			queries.Add(1)
		}
		if bytes.Contains(frame, []byte("pg_show_all_settings")) {
			scans.Add(1)
		}
		return frame
	}}.New(t, postgres(t)).Addr, poolOf(1))
	s.Direct.Run(`CREATE TABLE t(i int); CREATE TABLE audit(i int);
		CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN EXECUTE format('INSERT INTO %I VALUES (1)', TG_ARGV[0]); RETURN NEW; END$$;
		CREATE TRIGGER note AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION note('audit')`)
	c := s.connect("application_name", "shop", "options", "-c work_mem=9MB -c app.tenant=7 -c statement_timeout=50s")
	c.Run("SET search_path = public, x; SET TimeZone = 'Asia/Tokyo'")
	queries.Store(0)
	scans.Store(0)
	c.Run("INSERT INTO t VALUES (1)")
	if queries.Load() != 1 || scans.Load() != 0 {
		t.Errorf("%d read-backs and %d scans", queries.Load(), scans.Load())
	}
}

func TestASeedOrAConnectionMadeByComputedSQLStaysWithItsClient(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	s.Direct.Run("CREATE FUNCTION run(sql text) RETURNS void LANGUAGE plpgsql AS $$BEGIN EXECUTE sql; END$$")
	s.Direct.Run("SELECT setseed(0.5)")
	known := s.Direct.Value("SELECT random()")
	first, second := s.connect(), s.connect()
	first.Run("SELECT run('SELECT set' || 'seed(0.5)')")
	if got := second.Value("SELECT random()"); got == known {
		t.Errorf("the next client has drawn %s, as the seed says", got)
	}

	first.Run("CREATE EXTENSION dblink")
	first.Run(`SELECT run(format('SELECT dblink_' || 'connect(''mine'', %L)',
		'host=127.0.0.1 user=postgres dbname=postgres port=' || current_setting('port')))`)
	if got := second.Value("SELECT coalesce(dblink_get_connections(), '{}')"); got != "{}" {
		t.Errorf("the next client has the connections %s", got)
	}
}

// The language stands for PL/Python and its like, whose global variables only the end of the process clears.
func TestABackendThatHasRunAnotherLanguageServesNoOtherClient(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	s.Direct.Run(`CREATE LANGUAGE other HANDLER plpgsql_call_handler INLINE plpgsql_inline_handler;
		CREATE FUNCTION in_other() RETURNS trigger LANGUAGE other AS 'BEGIN RETURN NEW; END';
		CREATE TABLE watched(n int); CREATE TRIGGER t BEFORE INSERT ON watched FOR EACH ROW EXECUTE FUNCTION in_other();
		CREATE FUNCTION run(sql text) RETURNS void LANGUAGE plpgsql AS $$BEGIN EXECUTE sql; END$$`)
	const backend = "SELECT pg_backend_pid() + 0"
	for sql, shared := range map[string]bool{
		"SELECT count(*) FROM watched":                     true,
		"INSERT INTO watched VALUES (1)":                   false,
		"DO LANGUAGE other 'BEGIN END'":                    false,
		"SELECT run('INSERT INTO wat' || 'ched SELECT 1')": false,
	} {
		first, second := s.connect(), s.connect()
		before := first.Value(backend)
		first.Run(sql)
		if own := first.Value(backend); own != before {
			t.Errorf("%s: its client has moved from %s to %s", sql, before, own)
		}
		if next := second.Value(backend); (next == before) != shared {
			t.Errorf("%s: it ran on %s, and the next client has %s", sql, before, next)
		}
	}
}

func TestTenantsWhoseFunctionsNeedNoImprintShareBackends(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(4))
	s.Direct.Run(`DO $$BEGIN FOR i IN 1..200 LOOP EXECUTE format('CREATE SCHEMA t%s CREATE TABLE person(n int)', i); END LOOP; END$$;
		CREATE FUNCTION people() RETURNS bigint LANGUAGE plpgsql AS $$DECLARE n bigint; BEGIN SELECT count(*) INTO n FROM person; RETURN n; END$$`)
	backends := map[string]bool{}
	for tenant := range 200 {
		c := s.connect()
		c.Run(fmt.Sprintf("SET search_path = t%d, public", tenant+1))
		backends[c.Value("SELECT pg_backend_pid() + people()")] = true
		c.Close()
	}
	if len(backends) != 1 {
		t.Errorf("200 tenants in turn have used %d backends", len(backends))
	}
}

func TestAnotherClientsTimeoutNeverHitsTheGuard(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{Pool: proxy.PoolSettings{Size: 1}})
	s.Direct.Run(`CREATE TABLE once(i int PRIMARY KEY);
		CREATE FUNCTION hide() RETURNS void LANGUAGE plpgsql AS $$BEGIN EXECUTE 'S' || 'ET statement_timeout = 1'; END$$`)
	first, next := s.connect(), s.connect()
	for i := range 40 {
		first.Run("SELECT hide()")
		next.Run(fmt.Sprintf("INSERT INTO once VALUES (%d)", i))
	}
	s.Direct.Expect("SELECT count(*) FROM once", "40")
}

func TestAPoolIsStrictWhileItsCatalogCannotBeRead(t *testing.T) {
	t.Parallel()
	s := newScene(t, standard(poolOf(1)))
	s.Direct.Run(hiddenEffects + `; CREATE FUNCTION become() RETURNS text LANGUAGE sql AS $$SELECT set_config('app.tenant', '7', false)$$`)
	first, next := s.connect(), s.connect()
	first.Run("SELECT 1 FROM pg_class, pg_locks, pg_settings, pg_cursors LIMIT 1")
	keeper := rig.Connect(t, postgres(t), s.Database)
	keeper.Run("BEGIN; LOCK pg_catalog.pg_policy")
	s.awaitIsolation(first, "unsure")
	first.Run("SELECT become(), hide()")
	first.Close()
	first = s.connect()
	expectNothingUnasked(next)
	pgtest.Eventually(t, "the cause is logged", func() bool { return strings.Contains(s.Log(), "lock timeout") })

	keeper.Run("COMMIT")
	s.awaitIsolation(first, "standard")
	first.Run("SELECT become()")
	expectNothingUnasked(next)
	first.Expect("SHOW app.tenant", "7")
}

func TestACancelDoesNotCutTheCatalogShort(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	s.Direct.Run(`CREATE FUNCTION become() RETURNS text LANGUAGE sql AS $$SELECT set_config('app.tenant', '7', false)$$`)
	first, next := s.connect(), s.connect()
	keeper := rig.Connect(t, postgres(t), s.Database)
	keeper.Run("BEGIN; LOCK pg_catalog.pg_policy")
	first.Send(query("SELECT pg_sleep(60)"))
	s.Direct.Until(waitersAt("pg_policy"), "1")
	if err := rawclient.Cancel(s.Addr, first.Key, rig.Patience); err != nil {
		t.Fatal(err)
	}
	requireReport(t, first.Replies(), "ERROR", "57014")
	keeper.Run("COMMIT")
	first.Run("SELECT become()")
	expectNothingUnasked(next)
}

func TestBackendsAreScrubbedWhenAFunctionTurnsOutToHaveAnEffect(t *testing.T) {
	t.Parallel()
	s := newScene(t, standard(poolOf(1)))
	first, next := s.connect(), s.connect()
	s.awaitIsolation(first, "standard")
	s.Direct.Run(`CREATE FUNCTION become() RETURNS text LANGUAGE sql AS $$SELECT set_config('app.tenant', '7', false)$$`)
	first.Run("SELECT become()")
	// This waits for the catalog, in a pool of its own.
	s.connect("user", "other").Run("CREATE TEMP TABLE t(); CREATE OR REPLACE FUNCTION pg_temp.f() RETURNS int RETURN 1")
	expectNothingUnasked(next)
}

func greeting(c rig.Client, name string) string {
	for _, m := range c.Login("postgres").Only("S") {
		if value, found := strings.CutPrefix(m.Text, "ParameterStatus "+name+"="); found {
			return strings.Trim(value, `"`)
		}
	}
	return ""
}

func TestAGreetingFollowsAReloadAndAPromotion(t *testing.T) {
	t.Parallel()
	primary := pgtest.Start(t, localpg.Options{})
	standby := pgtest.Start(t, localpg.Options{StandbyOf: primary})
	server, direct := rig.Start(t, dsn(standby.Addr(), "postgres"), poolOf(1)), rig.Connect(t, standby.Addr(), "postgres")
	awaitGreeting := func(name, want string) {
		t.Helper()
		pgtest.Eventually(t, fmt.Sprintf("a client is greeted with %s = %s", name, want), func() bool {
			c := rig.Dial(t, server.Addr)
			defer c.Close()
			return greeting(c, name) == want
		})
	}
	awaitGreeting("in_hot_standby", "on")
	direct.Run("ALTER SYSTEM SET DateStyle = 'German, DMY'")
	direct.Run("SELECT pg_reload_conf()")
	awaitGreeting("DateStyle", "German, DMY")
	direct.Run("SELECT pg_promote()")
	awaitGreeting("in_hot_standby", "off")
}
