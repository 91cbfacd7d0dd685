package jobqueue

import (
	"compress/gzip"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/jobschema"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// releases are the versions of the schema that have been released. testdata has pg_dump's script of each, as its release installed it.
var releases = []int{7, 9}

// installRelease installs a released schema, with its own functions and views.
func (f *fixture) installRelease(version int) {
	f.Helper()
	file, err := os.Open(fmt.Sprintf("testdata/schema-%d.sql.gz", version))
	f.OK(err)
	defer func() { _ = file.Close() }()
	unzipped, err := gzip.NewReader(file)
	f.OK(err)
	script, err := io.ReadAll(unzipped)
	f.OK(err)
	pgtest.Exec(f, f.dsn, string(script))
}

// role creates a role, and connects as it.
func (f *fixture) role(suffix string) (string, *fixture) {
	name := f.Text("SELECT current_database()") + suffix
	f.Exec("CREATE ROLE " + name + " LOGIN")
	return name, fixtureAt(f.T, f.dsn+"&user="+name)
}

// dump returns pg_dump's script, without the commands for psql.
func (f *fixture) dump(options ...string) string {
	f.Helper()
	bin, err := localpg.FindBin()
	f.OK(err)
	program := filepath.Join(bin, "pg_dump")
	script, err := exec.CommandContext(f.Context(), program, append(options, "--dbname", f.dsn)...).Output()
	f.OK(err)
	return regexp.MustCompile(`(?m)^\\.*$`).ReplaceAllString(string(script), "")
}

func TestMigrationsAreInSequence(t *testing.T) {
	for i, step := range migrations()[1:] {
		if step.version != 7+i {
			t.Errorf("migration %d is out of sequence", step.version)
		}
	}
}

func TestReleasedMigrationsStillMakeTheTablesOfTheirRelease(t *testing.T) {
	t.Parallel()
	for _, version := range releases {
		released, made := emptyFixture(t), emptyFixture(t)
		released.installRelease(version)
		script := "CREATE SCHEMA pgherald;"
		for _, step := range migrations() {
			if step.version <= version {
				script += step.script
			}
		}
		pgtest.Exec(t, made.dsn, script)
		tables := func(f *fixture) string {
			// Views change the order in which pg_dump prints tables.
			objects := strings.Split(f.dump("--schema-only", "--no-acl", "--table", "pgherald._*", "--table", "pgherald.relay*"), "\n\n")
			slices.Sort(objects)
			return strings.Join(strings.Fields(strings.Join(objects, " ")), " ")
		}
		if tables(released) != tables(made) {
			t.Errorf("a migration up to %d makes other tables than it did", version)
		}
	}
}

func TestEveryFunctionAndViewIsDefinedInTheSQLDirectory(t *testing.T) {
	f := newFixture(t)
	defined := []string{"_version"}
	for _, match := range regexp.MustCompile(`(?m)^CREATE OR REPLACE \w+ pgherald\.(\w+)`).FindAllStringSubmatch(strings.Join(definitions(), "\n"), -1) {
		defined = append(defined, match[1])
	}
	slices.Sort(defined)
	f.Expect(strings.Join(defined, " "), `SELECT string_agg(name, ' ' ORDER BY name) FROM (
		SELECT proname FROM pg_proc WHERE pronamespace = 'pgherald'::regnamespace UNION ALL
		SELECT relname FROM pg_class WHERE relnamespace = 'pgherald'::regnamespace AND relkind = 'v') objects(name)`)
	f.Expect("0", "SELECT count(*) FROM ("+jobschema.OpenFunctionsSQL+") open")
}

func TestAnUpgradedSchemaEqualsAFreshOne(t *testing.T) { forEachRelease(t, compareUpgradeWithInstall) }

func forEachRelease(t *testing.T, test func(t *testing.T, version int)) {
	t.Parallel()
	for _, version := range releases {
		t.Run(fmt.Sprint("version ", version), func(t *testing.T) { test(t, version) })
	}
}

func compareUpgradeWithInstall(t *testing.T, version int) {
	old, fresh := emptyFixture(t), emptyFixture(t)
	owner, asOwner := old.role("_owner")
	app, _ := old.role("_app")
	producer, _ := old.role("_producer")
	chosen := "GRANT EXECUTE ON FUNCTION pgherald.enqueue TO " + producer + " WITH GRANT OPTION; GRANT EXECUTE ON FUNCTION pgherald.claim TO PUBLIC"
	for _, f := range []*fixture{old, fresh} {
		f.Exec("GRANT CREATE ON DATABASE " + f.Text("SELECT current_database()") + " TO " + owner)
	}

	asOwner.installRelease(version)
	asOwner.Exec(strings.ReplaceAll(`GRANT USAGE ON SCHEMA pgherald TO app; GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA pgherald TO app;
		REVOKE EXECUTE ON FUNCTION pgherald._relay_capture FROM app; `, "app", app) + chosen)
	asOwner.Exec(asOwner.Text("SELECT format('GRANT SELECT ON %s TO %I', string_agg('pgherald.' || viewname, ', '), $1::text) FROM pg_views WHERE schemaname = 'pgherald'", app))
	old.migrated() // by an administrator
	fixtureAt(t, fresh.dsn+"&user="+owner).migrated().Exec("SELECT pgherald.grant_access('" + app + "');" + chosen)

	if old.dump("--schema-only", "--no-acl") != fresh.dump("--schema-only", "--no-acl") {
		t.Error("the definitions or the owners differ")
	}
	const grantsSQL = `SELECT string_agg(name || ' ' || item, E'\n' ORDER BY name, item::text) FROM (
		SELECT proname, proacl FROM pg_proc WHERE pronamespace = 'pgherald'::regnamespace AND prosecdef UNION ALL
		SELECT relname, relacl FROM pg_class WHERE relnamespace = 'pgherald'::regnamespace) objects(name, acl), unnest(acl) item`
	old.Expect(fresh.Text(grantsSQL), grantsSQL)
}

func TestWhatAReleaseStoredComesThroughWhole(t *testing.T) { forEachRelease(t, upgradeWithData) }

func upgradeWithData(t *testing.T, version int) {
	f := emptyFixture(t)
	f.installRelease(version)
	f.Exec(`SELECT pgherald.enqueue('q', 'k', jsonb_build_object('n', i), key => CASE WHEN i > 4 THEN 'a' END, dedupe_key => i::text) FROM generate_series(1, 6) i;
		SELECT pgherald.claim('q', 10, '1 hour');
		SELECT pgherald.complete(1, 1), pgherald.give_up(2, 1, 'e'), pgherald.cancel(3), pgherald.extend(4, 1, '2 hours');
		SELECT pgherald.schedule('s', '@yearly', 'q', 'k'), pgherald.once('c', 'm'), pgherald.pause('p'), pgherald.configure('retry_max', '5s');
		INSERT INTO pgherald.relays (name, source, mode, destination, lsn) VALUES ('r', 'pg_class', 'wal', 'jobs', '1/2')`)
	const storedSQL = `SELECT concat_ws(E'\n',
		(SELECT array_agg((id, queue, kind, args, key, status, attempt, max_attempts, priority, errors, created_at, run_at, finished_at) ORDER BY id) FROM pgherald.jobs),
		(SELECT array_agg((name, cron, time_zone, next_at)) FROM pgherald.schedules), (SELECT array_agg((name, lsn, epoch)) FROM pgherald.relays),
		pgherald.once('c', 'm'), pgherald.enqueue('q', 'k', dedupe_key => '1'), pgherald._setting('retry_max', 'q'), (TABLE pgherald._paused))`
	before := f.Text(storedSQL)

	// What a worker of that release sends, prepared before the upgrade.
	worker := pgtest.Connect(t, f.dsn)
	work := func(done, want string) {
		t.Helper()
		var got string
		_, err := worker.Exec(t.Context(), "SELECT * FROM pgherald._end_attempts($1, $2, $3, $4, $5)", "{}", "{}", "{}", "{}", "{}")
		f.OK(err)
		f.OK(worker.QueryRow(t.Context(), "SELECT count(*)::text FROM pgherald._extend_many($1, $2, '1 hour')", done, "{1,1}").Scan(&got))
		if done != "{}" && got != "0" {
			t.Fatalf("%s leases were lost", got)
		}
		f.OK(worker.QueryRow(t.Context(), "SELECT coalesce(string_agg(id || kind, ' '), '') FROM pgherald._exchange('q', $1, $2, 5, '1 hour', true)", done, "{1,1}").Scan(&got))
		if got != want {
			t.Fatalf("claimed %q, want %q", got, want)
		}
	}
	work("{}", "")
	f.migrated().Expect(before, storedSQL)
	work("{4,5}", "6k")
	f.Expect("3", "SELECT count(*) FROM pgherald.jobs WHERE status = 'completed'")
}

func TestTheFeaturesOfVersion9GoOnAfterAnUpgrade(t *testing.T) {
	t.Parallel()
	f := emptyFixture(t)
	f.installRelease(9)
	f.Exec(`SELECT pgherald.enqueue('q', 'deleted');
		SELECT pgherald.complete(id, attempt), pgherald.delete_job(id) FROM pgherald.claim('q', 1);
		SELECT pgherald.enqueue('q', 'running', unique_key => 'u'), pgherald.limit_queue('q', max_running => 2);
		SELECT pgherald.progress(id, attempt, '50') FROM pgherald.claim('q', 1, '1 hour', 'w');
		SELECT pgherald.enqueue('q', 'twin', unique_key => 'u'), pgherald.enqueue('q', 'dependent', key => 'a', after => '{2}');
		SELECT pgherald.enqueue('q', 'keyed', key => 'a', unique_key => 'v'), pgherald.publish('c', 'm');
		SELECT pgherald._sequence()`)
	const storedSQL = `SELECT concat_ws(' ', (SELECT array_agg((id, kind, status, worker, progress, unique_key, after) ORDER BY id) FROM pgherald.jobs),
		(SELECT array_agg(l) FROM pgherald.limits l), (SELECT array_agg((pos, payload)) FROM pgherald.history('c')))`
	before := f.Text(storedSQL)
	f.migrated().Expect(before, storedSQL)

	f.Expect("3 5", "SELECT pgherald.enqueue('q', 'k', unique_key => 'u') || ' ' || pgherald.enqueue('q', 'k', unique_key => 'v')")
	f.claims()
	f.Exec("SELECT pgherald.complete(2, 1, '7')")
	late := f.add(Spec{After: AllOf(1), Priority: 1})
	f.claims(3, 4)
	f.Expect("(2,completed,7)", "SELECT pgherald.results_of(4)")
	f.complete(3)
	f.complete(4)
	f.claims(5, late)
}

func TestMigrateRepairsSequencesThatAMoveLeftBehind(t *testing.T) {
	f := newFixture(t)
	f.Expect("NULL", `SELECT string_agg(relname, ' ') FROM pg_class c WHERE relnamespace = 'pgherald'::regnamespace AND relkind = 'r'
		AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)`)
	f.OK(LimitQueue(t.Context(), f.pool, "q", Limits{MaxRunning: 1}))
	first := f.add(Spec{Key: "a"})
	second, third, removed := f.add(Spec{After: AllOf(first)}), f.add(Spec{Priority: 1}), f.add(Spec{})
	f.Exec("SELECT pgherald.delete_job($1), pgherald.publish('c', 'm')", removed)
	f.Exec("SELECT setval(oid, 1, false) FROM pg_class WHERE relnamespace = 'pgherald'::regnamespace AND relkind = 'S'")
	f.claims(first)
	f.complete(first)
	const laggingSQL = "SELECT string_agg(name, ' ' ORDER BY name) FROM pgherald._lagging_sequences()"
	f.Expect("pgherald._job_ids pgherald._message_ids pgherald._waits_used", laggingSQL)

	f.migrated().Expect("NULL", laggingSQL)
	f.claims(second)
	f.complete(second)
	f.claims(third)
	f.Expect("true", "SELECT pgherald.enqueue('q', 'k') > $1", removed)
	f.Exec("SELECT pgherald.publish('c', 'm')")
}

func TestARestoreWithoutDataOrGrantsIsRepaired(t *testing.T) {
	for name, install := range map[string]func(*fixture){
		"version 7": func(f *fixture) { f.installRelease(7) },
		"latest":    func(f *fixture) { f.migrated() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			source, f := emptyFixture(t), emptyFixture(t)
			install(source)
			pgtest.Exec(t, f.dsn, source.dump("--schema-only", "--no-acl"))
			app, asApp := f.role("_app")
			f.Exec("GRANT USAGE ON SCHEMA pgherald TO " + app + "; GRANT EXECUTE ON FUNCTION pgherald.pause TO " + app)
			const allowedSQL = "SELECT string_agg(proname, ' ') FROM pg_proc WHERE pronamespace = 'pgherald'::regnamespace AND prosecdef AND has_function_privilege(oid, 'EXECUTE')"
			asApp.Exec("SELECT pgherald.enqueue('q', 'k')")
			f.migrated()
			asApp.Expect("pause", allowedSQL)
			asApp.migrated() // nothing is left to do, so it takes no rights

			f.Exec(f.Text("SELECT 'TRUNCATE ' || string_agg('pgherald.' || tablename, ', ') FROM pg_tables WHERE schemaname = 'pgherald'"))
			f.OK(CheckSchema(t.Context(), asApp.pool))
			f.claims(f.add(Spec{Key: "a"}))
			if from, to, err := Migrate(t.Context(), f.pool); err != nil || from != to {
				t.Fatalf("from %d to %d: %v", from, to, err)
			}
		})
	}
}
