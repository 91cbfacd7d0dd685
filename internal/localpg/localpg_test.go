package localpg_test

import (
	"os"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestServerSurvivesACrashAndLeavesNothingBehind(t *testing.T) {
	server := pgtest.Start(t, localpg.Options{})
	pgtest.Exec(t, server.DSN("postgres"), "CREATE TABLE t AS SELECT current_setting('wal_level') AS level")
	server.Crash()
	if err := server.Restart(t.Context()); err != nil {
		t.Fatal(err)
	}
	var level string
	if err := pgtest.Connect(t, server.DSN("postgres")).QueryRow(t.Context(), "TABLE t").Scan(&level); err != nil || level != "logical" {
		t.Fatalf("wal_level = %q, %v", level, err)
	}
	if err := server.Close(); err != nil {
		t.Fatal(err)
	}
	if _, err := os.Stat(server.Dir); !os.IsNotExist(err) {
		t.Fatalf("the directory is still there: %v", err)
	}
}

func TestAWrongInstallationIsNamed(t *testing.T) {
	t.Setenv(localpg.BinVariable, t.TempDir())
	if _, err := localpg.FindBin(); err == nil || !strings.Contains(err.Error(), localpg.BinVariable) {
		t.Fatalf("got %v", err)
	}
}
