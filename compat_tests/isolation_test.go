package compat_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/compat_tests/internal/conversation"
	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/proxy"
)

func TestCasesUnderStrictIsolation(t *testing.T) {
	t.Parallel()
	playCases(t, func(t *testing.T, stage *conversation.Stage) string {
		settings := poolOfFour()
		settings.Pool.Isolation = "strict"
		return rig.Start(t, dsn(stage.Postgres, "postgres"), settings).Addr
	}, "testdata/statements.cases", "testdata/session.cases")
}

// hiddenEffects makes hide() run text that no scanner can see.
const hiddenEffects = `CREATE TABLE script(line text);
	INSERT INTO script VALUES ('SET app.tenant = 7'), ('SET work_mem = ''5MB'''), ('CREATE TEMP TABLE t()'), ('SELECT pg_advisory_lock(1)'),
		('DECLARE c CURSOR WITH HOLD FOR SELECT 1'), ('LISTEN secret'), ('PREPARE mine AS SELECT 1'), ('SET ROLE other');
	CREATE FUNCTION hide() RETURNS void LANGUAGE plpgsql AS $$DECLARE l text; BEGIN FOR l IN TABLE script LOOP EXECUTE l; END LOOP; END$$`

func (c client) expectNothingUnasked() {
	c.t.Helper()
	if seen := c.run("PREPARE mine AS SELECT 2; DEALLOCATE mine; NOTIFY secret; " + unaskedState).Only("DA"); len(seen) > 0 {
		c.t.Errorf("another client has left %v", seen)
	}
}

func (s scene) awaitIsolation(c client, want string) {
	s.t.Helper()
	pgtest.Eventually(s.t, "the pool is "+want, func() bool {
		c.run("SELECT 1")
		return s.Report().Pools[0].Isolation == want
	})
}

func TestStrictIsolationHoldsAgainstComputedSQL(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{Pool: proxy.PoolSettings{Size: 1}, Roles: map[string]proxy.PoolSettings{"postgres": {Isolation: "strict"}}})
	s.direct.run(hiddenEffects)
	first, next := s.connect(), s.connect()
	first.run("SELECT hide()")
	next.expectNothingUnasked()
	s.awaitIsolation(next, "strict")
}

func TestAnotherClientsTimeoutNeverHitsTheGuard(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{Pool: proxy.PoolSettings{Size: 1, Isolation: "strict"}})
	s.direct.run(`CREATE TABLE once(i int PRIMARY KEY);
		CREATE FUNCTION hide() RETURNS void LANGUAGE plpgsql AS $$BEGIN EXECUTE 'CREATE TE' || 'MP TABLE t()'; EXECUTE 'S' || 'ET statement_timeout = 1'; END$$`)
	first, next := s.connect(), s.connect()
	for i := range 40 {
		first.run("SELECT hide()")
		next.run(fmt.Sprintf("INSERT INTO once VALUES (%d)", i))
	}
	s.direct.expect("SELECT count(*) FROM once", "40")
}

func TestAPoolIsStrictWhileItsCatalogCannotBeRead(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	s.direct.run(hiddenEffects + `; CREATE FUNCTION become() RETURNS text LANGUAGE sql AS $$SELECT set_config('app.tenant', '7', false)$$`)
	first, next := s.connect(), s.connect()
	first.run("SELECT 1 FROM pg_class, pg_locks, pg_settings, pg_cursors LIMIT 1")
	keeper := connect(t, postgres(t), s.database)
	keeper.run("BEGIN; LOCK pg_catalog.pg_policy")
	s.awaitIsolation(first, "unsure")
	first.run("SELECT become(), hide()")
	next.expectNothingUnasked()
	pgtest.Eventually(t, "the cause is logged", func() bool { return strings.Contains(s.Log(), "lock timeout") })

	keeper.run("COMMIT")
	s.awaitIsolation(first, "standard")
	first.run("SELECT become()")
	next.expectNothingUnasked()
	first.expect("SHOW app.tenant", "7")
}

func TestACancelDoesNotCutTheCatalogShort(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	s.direct.run(`CREATE FUNCTION become() RETURNS text LANGUAGE sql AS $$SELECT set_config('app.tenant', '7', false)$$`)
	first, next := s.connect(), s.connect()
	keeper := connect(t, postgres(t), s.database)
	keeper.run("BEGIN; LOCK pg_catalog.pg_policy")
	first.Send(query("SELECT pg_sleep(60)"))
	s.direct.until(waitersAt("pg_policy"), "1")
	if err := rawclient.Cancel(s.Addr, first.Key, *patience); err != nil {
		t.Fatal(err)
	}
	requireReport(t, first.Replies(), "ERROR", "57014")
	keeper.run("COMMIT")
	first.run("SELECT become()")
	next.expectNothingUnasked()
}

func TestBackendsAreScrubbedWhenAFunctionTurnsOutToHaveAnEffect(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(1))
	first, next := s.connect(), s.connect()
	s.awaitIsolation(first, "standard")
	s.direct.run(`CREATE FUNCTION become() RETURNS text LANGUAGE sql AS $$SELECT set_config('app.tenant', '7', false)$$`)
	first.run("SELECT become()")
	// This waits for the catalog, in a pool of its own.
	s.connect("user", "other").run("CREATE TEMP TABLE t(); CREATE OR REPLACE FUNCTION pg_temp.f() RETURNS int RETURN 1")
	next.expectNothingUnasked()
}

func (c client) greeting(name string) string {
	for _, m := range c.login("postgres").Only("S") {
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
	server, direct := rig.Start(t, dsn(standby.Addr(), "postgres"), poolOf(1)), connect(t, standby.Addr(), "postgres")
	awaitGreeting := func(name, want string) {
		t.Helper()
		pgtest.Eventually(t, fmt.Sprintf("a client is greeted with %s = %s", name, want), func() bool {
			c := dial(t, server.Addr)
			defer c.Close()
			return c.greeting(name) == want
		})
	}
	awaitGreeting("in_hot_standby", "on")
	direct.run("ALTER SYSTEM SET DateStyle = 'German, DMY'")
	direct.run("SELECT pg_reload_conf()")
	awaitGreeting("DateStyle", "German, DMY")
	direct.run("SELECT pg_promote()")
	awaitGreeting("in_hot_standby", "off")
}
