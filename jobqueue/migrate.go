package jobqueue

import (
	"context"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/jobschema"
)

// What a released migration does to tables and data never changes: its successor does the changing. Versions 2 to 6
// only made functions, and have no file. sql/common.sql has the rules for sql/.
//
//go:embed migrations/*.sql sql/*.sql
var schemaFiles embed.FS

//go:embed migrate.sql
var migrateTemplate string

// lockClass is the first half of the schema's advisory lock keys, which sql/common.sql lists.
const lockClass = "1885825124"

// Beginner starts transactions: a *pgx.Conn or a *pgxpool.Pool.
type Beginner interface {
	BeginTx(ctx context.Context, options pgx.TxOptions) (pgx.Tx, error)
}

// Migrate installs or upgrades the schema pgherald in one transaction, and returns
// its version before and after; 0 is no schema. Any number of processes may call it
// at once. It refuses a schema that is newer than this package.
func Migrate(ctx context.Context, db Beginner) (from, to int, err error) {
	// READ COMMITTED, to see what the previous holder of the lock did.
	err = pgx.BeginTxFunc(ctx, db, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "SET LOCAL search_path = pg_catalog, pg_temp; SELECT pg_advisory_xact_lock("+lockClass+", 1)"); err != nil {
			return err
		}
		if from, err = installedVersion(ctx, tx); err != nil {
			return err
		}
		_, err := tx.Exec(ctx, MigrationSQL())
		return err
	})
	if err != nil {
		return from, from, fmt.Errorf("migrate the schema pgherald: %w", err)
	}
	return from, latestVersion(), nil
}

// MigrationSQL returns what [Migrate] runs, for a migration tool of your own. It is one
// statement, which installs the schema or upgrades it from any version, and is safe to repeat.
func MigrationSQL() string {
	var scripts strings.Builder
	for _, step := range migrations() {
		fmt.Fprintf(&scripts, "IF installed < %d THEN EXECUTE $script$\n%s$script$; END IF;\n\n", step.version, step.script)
	}
	all := strings.Join(definitions(), "\n")
	fmt.Fprintf(&scripts, "EXECUTE $script$\n%s$script$;\n", all)
	return strings.NewReplacer(
		"{{latest}}", strconv.Itoa(latestVersion()),
		"{{digest}}", fmt.Sprintf("%.8x", sha256.Sum256([]byte(all))),
		"{{version}}", jobschema.VersionSQL,
		"{{open}}", jobschema.OpenFunctionsSQL,
		"{{scripts}}", scripts.String(),
	).Replace(migrateTemplate)
}

// migration is a script that makes or changes tables, and the version that it leads to.
type migration struct {
	version int
	script  string
}

var migrations = sync.OnceValue(func() (steps []migration) {
	entries, _ := schemaFiles.ReadDir("migrations") // embedded, so it is there
	for _, entry := range entries {
		script, _ := schemaFiles.ReadFile("migrations/" + entry.Name())
		version, _ := strconv.Atoi(entry.Name()[:3]) // a test checks the names
		steps = append(steps, migration{version, string(script)})
	}
	return steps
})

func latestVersion() int { return migrations()[len(migrations())-1].version }

// definitions returns the scripts that make the functions and views: common.sql, and then the others by name.
var definitions = sync.OnceValue(func() (scripts []string) {
	entries, _ := schemaFiles.ReadDir("sql") // embedded, so it is there
	for _, entry := range entries {
		script, _ := schemaFiles.ReadFile("sql/" + entry.Name())
		at := len(scripts)
		if entry.Name() == "common.sql" {
			at = 0
		}
		scripts = slices.Insert(scripts, at, string(script))
	}
	return scripts
})

func installedVersion(ctx context.Context, db DB) (version int, err error) {
	var installed bool
	err = db.QueryRow(ctx, `
		SELECT EXISTS (SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
		               WHERE n.nspname = 'pgherald' AND c.relname = 'migrations' AND c.relkind = 'r')`).Scan(&installed)
	if err == nil && installed {
		err = db.QueryRow(ctx, jobschema.VersionSQL).Scan(&version)
	}
	return version, err
}

// ErrNoSchema means that the database lacks the schema pgherald, or has an older one than this package needs.
var ErrNoSchema = errors.New("the schema pgherald is missing or out of date: run `pgherald migrate`")

// CheckSchema returns [ErrNoSchema] unless [Migrate] has been run. It accepts a
// newer schema, so that processes of the previous release survive an upgrade.
func CheckSchema(ctx context.Context, db DB) error {
	version, err := installedVersion(ctx, db)
	switch {
	case err != nil:
		return fmt.Errorf("read the version of the schema pgherald: %w", err)
	case version == 0:
		return ErrNoSchema
	case version < latestVersion():
		return fmt.Errorf("%w (found version %d, need %d)", ErrNoSchema, version, latestVersion())
	}
	return nil
}
