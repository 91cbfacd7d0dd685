package jobqueue

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestConcurrentMigrationsInstallOnce(t *testing.T) {
	t.Parallel()
	f := emptyFixture(t)
	f = fixtureAt(t, f.dsn+"&default_transaction_isolation=serializable")
	if err := CheckSchema(t.Context(), f.pool); !errors.Is(err, ErrNoSchema) {
		t.Fatal(err)
	}
	installed := make(chan bool)
	for range 6 {
		go func() {
			from, _, err := Migrate(t.Context(), f.pool)
			if err != nil {
				t.Error(err)
			}
			installed <- from == 0
		}()
	}
	installs := 0
	for range 6 {
		if receive(t, installed) {
			installs++
		}
	}
	if installs != 1 {
		t.Fatalf("%d installations", installs)
	}
	f.OK(CheckSchema(t.Context(), f.pool))
}

func TestMigrateUpgradesAndRefusesANewerSchema(t *testing.T) {
	t.Parallel()
	f := emptyFixture(t)
	f.installRelease(7)
	f.Expect("1", "SELECT pgherald.enqueue('q', 'k', key => 'a')")
	if err := CheckSchema(t.Context(), f.pool); !errors.Is(err, ErrNoSchema) {
		t.Fatal(err)
	}

	f.Exec("CREATE VIEW pgherald.limits AS SELECT 'in the way'")
	if _, _, err := Migrate(t.Context(), f.pool); err == nil {
		t.Fatal("the conflict went unnoticed")
	}
	f.Expect("NULL", "SELECT to_regproc('pgherald.find_jobs')")
	f.Exec("DROP VIEW pgherald.limits")

	if from, to, err := Migrate(t.Context(), f.pool); err != nil || from != 7 || to != latestVersion() {
		t.Fatalf("from %d to %d: %v", from, to, err)
	}
	f.claims(1)

	f.Exec("INSERT INTO pgherald.migrations VALUES (999)")
	if _, _, err := Migrate(t.Context(), f.pool); err == nil || !strings.Contains(err.Error(), "version 999, newer") {
		t.Fatal(err)
	}
	f.OK(CheckSchema(t.Context(), f.pool))
}

func TestOrdinaryRolesNeedOnlyTheDocumentedGrants(t *testing.T) {
	t.Parallel()
	root := emptyFixture(t)
	database := root.Text("SELECT current_database()")
	role := func(suffix string) (string, *fixture) {
		name := database + suffix
		pgtest.Exec(t, root.dsn, "CREATE ROLE "+name+" LOGIN")
		return name, fixtureAt(t, root.dsn+"&user="+name)
	}
	ownerName, owner := role("_owner")
	appName, app := role("_app")
	root.Exec("CREATE SCHEMA pgherald AUTHORIZATION " + ownerName)
	owner.migrated()

	owner.Exec("GRANT USAGE ON SCHEMA pgherald TO " + appName)
	app.Refuses("42501", "enqueue", "SELECT pgherald.enqueue('q', 'k')")
	denied := app.worker(WorkerConfig{})
	Handle(denied, "k", func(context.Context, *Job[any]) error { return nil })
	if err := denied.Run(t.Context()); sqlState(err) != "42501" {
		t.Fatalf("a worker without rights: %v", err)
	}

	owner.Exec("GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA pgherald TO " + appName + "; GRANT SELECT ON pgherald.jobs, pgherald.schedules TO " + appName)
	owner.Exec("REVOKE EXECUTE ON FUNCTION pgherald._relay_capture FROM " + appName)
	app.Expect("false", "SELECT has_function_privilege('pgherald._relay_capture()', 'EXECUTE')")
	app.Refuses("42501", "_heads", "DELETE FROM pgherald._heads")
	_, err := Schedule(t.Context(), app.pool, Periodic{Name: "p", Cron: "@every 1s", Job: Spec{Queue: "q", Kind: "k", Key: "a"}})
	app.OK(err)
	w := app.worker(WorkerConfig{})
	Handle(w, "k", func(context.Context, *Job[any]) error { return nil })
	app.background(w.Run)
	app.Await("completed", statusSQL, 1)
}

func TestTheSchemaWorksUnderAPublicationOfAllTables(t *testing.T) {
	f := newFixture(t)
	f.Exec("CREATE PUBLICATION everything FOR ALL TABLES")
	id := f.add(Spec{Key: "a"})
	f.claims(id)
	f.complete(id)
	f.Exec("SELECT pgherald._tick(), pgherald._prune()")
	// Postgres checks for a replica identity before it looks for rows.
	f.Exec(f.Text(`SELECT string_agg(format('DELETE FROM pgherald.%I', tablename), ';') FROM pg_tables WHERE schemaname = 'pgherald'`))
}
