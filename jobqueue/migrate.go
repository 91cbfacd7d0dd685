package jobqueue

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
)

// A released migration never changes: its successor does the changing.
//
//go:embed migrations/*.sql
var migrationFiles embed.FS

// lockClass is the first half of the schema's advisory lock keys, which 001_tables.sql lists.
const lockClass = "1885825124"

// Beginner starts transactions: a *pgx.Conn or a *pgxpool.Pool.
type Beginner interface {
	BeginTx(ctx context.Context, options pgx.TxOptions) (pgx.Tx, error)
}

// Migrate installs or upgrades the schema pgherald in one transaction, and returns
// its version before and after; 0 is no schema. Any number of processes may call it
// at once. It refuses a schema that is newer than this package.
func Migrate(ctx context.Context, db Beginner) (from, to int, err error) {
	steps, err := migrations()
	if err != nil {
		return 0, 0, err
	}
	latest := len(steps)
	// READ COMMITTED, to see what the previous holder of the lock did.
	err = pgx.BeginTxFunc(ctx, db, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "SET LOCAL search_path = pg_catalog, pg_temp; SELECT pg_advisory_xact_lock("+lockClass+", 1)"); err != nil {
			return err
		}
		if from, err = installedVersion(ctx, tx); err != nil {
			return err
		}
		if from > latest {
			return fmt.Errorf("the schema is at version %d, newer than version %d of this release: upgrade pgherald", from, latest)
		}
		if from == 0 {
			if err := createSchema(ctx, tx); err != nil {
				return err
			}
		}
		for i := from; i < latest; i++ {
			record := ";\nINSERT INTO pgherald.migrations (version) VALUES (" + strconv.Itoa(i+1) + ")"
			if _, err := tx.Exec(ctx, steps[i]+record); err != nil {
				return fmt.Errorf("version %d: %w", i+1, err)
			}
		}
		return nil
	})
	if err != nil {
		return from, from, fmt.Errorf("migrate the schema pgherald: %w", err)
	}
	return from, latest, nil
}

// createSchema accepts an empty schema made beforehand, for a role that may not create one.
func createSchema(ctx context.Context, tx pgx.Tx) error {
	_, err := tx.Exec(ctx, `
		DO $$ BEGIN
			IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'pgherald') THEN CREATE SCHEMA pgherald; END IF;
		END $$;
		CREATE TABLE pgherald.migrations (version int PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());
		GRANT SELECT ON pgherald.migrations TO PUBLIC`)
	return err
}

// migrations returns the scripts; the first leads to version 1.
func migrations() ([]string, error) {
	entries, err := migrationFiles.ReadDir("migrations")
	if err != nil {
		return nil, err
	}
	steps := make([]string, len(entries))
	for i, entry := range entries {
		if !strings.HasPrefix(entry.Name(), fmt.Sprintf("%03d_", i+1)) {
			return nil, fmt.Errorf("migration %s is out of sequence", entry.Name())
		}
		script, err := migrationFiles.ReadFile("migrations/" + entry.Name())
		if err != nil {
			return nil, err
		}
		steps[i] = string(script)
	}
	return steps, nil
}

func installedVersion(ctx context.Context, db DB) (version int, err error) {
	var installed bool
	err = db.QueryRow(ctx, `
		SELECT EXISTS (SELECT FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
		               WHERE n.nspname = 'pgherald' AND c.relname = 'migrations' AND c.relkind = 'r')`).Scan(&installed)
	if err == nil && installed {
		err = db.QueryRow(ctx, "SELECT coalesce(max(version), 0) FROM pgherald.migrations").Scan(&version)
	}
	return version, err
}

// ErrNoSchema means that the database lacks the schema pgherald, or has an older one than this package needs.
var ErrNoSchema = errors.New("the schema pgherald is missing or out of date: run `pgherald migrate`")

// CheckSchema returns [ErrNoSchema] unless [Migrate] has been run. It accepts a
// newer schema, so that processes of the previous release survive an upgrade.
func CheckSchema(ctx context.Context, db DB) error {
	steps, err := migrations()
	if err != nil {
		return err
	}
	version, err := installedVersion(ctx, db)
	switch {
	case err != nil:
		return fmt.Errorf("read the version of the schema pgherald: %w", err)
	case version == 0:
		return ErrNoSchema
	case version < len(steps):
		return fmt.Errorf("%w (found version %d, need %d)", ErrNoSchema, version, len(steps))
	}
	return nil
}
