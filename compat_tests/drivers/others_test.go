//go:build drivers

package drivers_test

import (
	"cmp"
	"os"
	"testing"
)

// Each program checks its own results, and prints the version of its driver.

func TestRiver(t *testing.T) { t.Log(newPool(t).run("go", "run", "-C", "river", ".")) }

func TestNodePostgres(t *testing.T) { t.Log(newPool(t).run("node", "node/node-postgres.js")) }

func TestPostgresJS(t *testing.T) { t.Log(newPool(t).run("node", "node/postgres-js.js")) }

func TestPsycopg2(t *testing.T) { t.Log(newPool(t).run(python(), "python/with_psycopg2.py")) }

func TestPsycopg3(t *testing.T) { t.Log(newPool(t).run(python(), "python/with_psycopg3.py")) }

func TestAsyncpg(t *testing.T) { t.Log(newPool(t).run(python(), "python/with_asyncpg.py")) }

func TestJDBC(t *testing.T) {
	jar := cmp.Or(os.Getenv("PGHERALD_TEST_JDBC"), "/usr/share/java/postgresql.jar")
	t.Log(newPool(t).run("java", "-cp", jar, "java/Jdbc.java"))
}

// The system's Python is the one that sees the drivers from the package manager.
func python() string { return cmp.Or(os.Getenv("PGHERALD_TEST_PYTHON"), "/usr/bin/python3") }
