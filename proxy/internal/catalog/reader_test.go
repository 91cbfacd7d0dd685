package catalog

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func start(t *testing.T, connect func(context.Context) (*pgconn.PgConn, error)) *Reader {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	return NewReader(Options{Connect: connect, Log: slog.New(slog.DiscardHandler), Go: func(run func(context.Context)) {
		running.Go(func() { run(t.Context()) })
	}})
}

func startOnPostgres(t *testing.T) (r *Reader, dsn string) {
	dsn = pgtest.Shared(t).DSN(pgtest.Database(t, pgtest.Shared(t)))
	return start(t, func(ctx context.Context) (*pgconn.PgConn, error) { return pgconn.Connect(ctx, dsn) }), dsn
}

func await(r *Reader) *View {
	read := make(chan struct{})
	r.Await(func() { close(read) })
	<-read
	return r.View()
}

func TestEveryWayToAnEffectIsListed(t *testing.T) {
	r, dsn := startOnPostgres(t)
	pgtest.Exec(t, dsn, `
		CREATE FUNCTION harmless() RETURNS text RETURN set_config('a.b', '', true);
		CREATE FUNCTION setter() RETURNS text RETURN set_config('a.b', '', false);
		CREATE FUNCTION "Caller"() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM setter(); RETURN NULL; END';
		CREATE TABLE bystander(t text DEFAULT harmless()); CREATE TABLE by_default(t text DEFAULT setter());
		CREATE TABLE by_key(i int PRIMARY KEY); CREATE TABLE by_child(); CREATE TABLE by_trigger(i int REFERENCES by_key ON DELETE CASCADE) INHERITS (by_child);
		CREATE TRIGGER t AFTER DELETE ON by_trigger EXECUTE FUNCTION "Caller"();
		CREATE VIEW by_view AS SELECT pg_try_advisory_lock(1); CREATE VIEW by_inner_view AS TABLE by_view;
		CREATE TABLE by_policy(); CREATE POLICY p ON by_policy USING (setter() = '')`)
	want := []string{"Caller", "by_child", "by_default", "by_inner_view", "by_key", "by_policy", "by_trigger", "by_view", "setter"}
	if view := await(r); view.State != Complete || !slices.Equal(slices.Sorted(maps.Keys(view.Functions)), want) {
		t.Errorf("state %d with %q", view.State, slices.Sorted(maps.Keys(view.Functions)))
	}
}

func TestTheEditionChangesOnlyWithTheEffects(t *testing.T) {
	r, dsn := startOnPostgres(t)
	first := await(r)
	pgtest.Exec(t, dsn, "CREATE FUNCTION f() RETURNS void LANGUAGE sql AS ''; CREATE TABLE t()")
	r.Invalidate()
	if view := await(r); view.Edition != first.Edition || view.State != Complete {
		t.Errorf("harmless DDL has left %+v", view)
	}
	pgtest.Exec(t, dsn, "CREATE OR REPLACE FUNCTION f() RETURNS void LANGUAGE sql AS 'LISTEN x'")
	pgtest.Eventually(t, "the change is noticed unasked", func() bool { return r.View().Edition > first.Edition })
	r.Rest()
	pgtest.Eventually(t, "the reader rests", func() bool { return r.Peek().State == Resting })
	if view := await(r); view.Functions["f"] == nil || view.State != Complete {
		t.Errorf("after a rest: %+v", view)
	}
}

func TestAViewIsUnsureAfterDDLAndWithoutAConnection(t *testing.T) {
	proceed := make(chan struct{})
	r := start(t, func(context.Context) (*pgconn.PgConn, error) {
		<-proceed
		return nil, errors.New("refused")
	})
	r.view.Store(&View{State: Complete})
	if r.Invalidate(); r.View().State != Unsure {
		t.Error("it is trusted after DDL")
	}
	if close(proceed); await(r).State != Unsure {
		t.Error("it is trusted although it could not be read")
	}
}
