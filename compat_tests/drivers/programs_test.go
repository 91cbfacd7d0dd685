package drivers_test

import (
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestPsql(t *testing.T) {
	p := newPool(t)
	numbers := regexp.MustCompile(`(PID|lo_import) \d+`)
	session := func(p pool) string {
		return numbers.ReplaceAllString(p.runPostgres("psql", "-X", "-a", "-f", "testdata/session.psql"), "$1")
	}
	want := session(p.bypass())
	equal(t, strings.Count(want, "Asynchronous notification"), 2)
	equal(t, session(p), want)
}

func TestPgbench(t *testing.T) {
	p := newPool(t)
	p.runPostgres("pgbench", "-i", "-q")
	for _, mode := range []string{"simple", "extended", "prepared"} {
		for _, script := range []string{"select-only", "tpcb-like"} {
			// A thread each: pgbench prepares with a blocking call, which would stop the thread's other clients in mid-transaction.
			output := p.runPostgres("pgbench", "-n", "-c", "16", "-j", "16", "-t", "20", "-M", mode, "-b", script)
			if !strings.Contains(output, "processed: 320/320") {
				t.Fatalf("%s, %s:\n%s", mode, script, output)
			}
		}
	}
	equal(t, p.runPostgres("psql", "-XAtc", `SELECT count(*), sum(delta) = ALL (VALUES ((SELECT sum(abalance) FROM pgbench_accounts)),
		((SELECT sum(tbalance) FROM pgbench_tellers)), ((SELECT sum(bbalance) FROM pgbench_branches))) FROM pgbench_history`), "960|t\n")
}

// With one thread, a client that prepares while the others hold every backend stops them all unless Parse needs none.
func TestPgbenchPreparedOnOneThread(t *testing.T) {
	p := newPool(t)
	p.runPostgres("pgbench", "-i", "-q")
	for _, script := range []string{"select-only", "tpcb-like"} {
		if output := p.runPostgres("pgbench", "-n", "-c", "16", "-t", "10", "-M", "prepared", "-b", script); !strings.Contains(output, "processed: 160/160") {
			t.Fatalf("%s:\n%s", script, output)
		}
	}
}

func TestDumpAndRestore(t *testing.T) {
	source := newPool(t)
	pgtest.Exec(t, source.dsn(), `
		CREATE SCHEMA shop;
		CREATE TYPE shop.size AS ENUM ('small', 'large');
		CREATE TABLE shop.item(id serial PRIMARY KEY, name text UNIQUE, size shop.size, added timestamptz);
		CREATE TABLE sale(item int REFERENCES shop.item, note jsonb);
		CREATE FUNCTION shop.ring() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN NOTIFY sales; RETURN NULL; END$$;
		CREATE FUNCTION shop.total() RETURNS bigint LANGUAGE sql BEGIN ATOMIC SELECT count(*) FROM sale; END;
		CREATE TRIGGER ring AFTER INSERT ON sale EXECUTE FUNCTION shop.ring();
		INSERT INTO shop.item(name, size, added) SELECT 'é' || i, 'large', '2020-02-01' FROM generate_series(1, 2000) i;
		INSERT INTO sale SELECT id, to_jsonb(name) FROM shop.item;
		CREATE MATERIALIZED VIEW sizes AS SELECT size, count(*) FROM shop.item GROUP BY 1;
		SELECT lo_from_bytea(100000, convert_to(repeat('large object', 10000), 'UTF8'))`)
	randomKey := regexp.MustCompile(`(?m)^\\(un)?restrict .*$`)
	dump := func(p pool) string { return randomKey.ReplaceAllString(p.runPostgres("pg_dump"), "") }
	want := dump(source.bypass())
	if dump(source) != want {
		t.Error("the dump differs from one taken without the proxy")
	}

	archive := filepath.Join(t.TempDir(), "archive")
	source.runPostgres("pg_dump", "-Fd", "-j", "2", "-f", archive)
	for _, how := range []string{"--jobs=2", "--single-transaction"} {
		target := source
		target.database = pgtest.Database(t, pgtest.Shared(t))
		target.runPostgres("pg_restore", "--exit-on-error", how, "-d", target.database, archive)
		if dump(target.bypass()) != want {
			t.Errorf("restored with %s, the database differs", how)
		}
	}
}
