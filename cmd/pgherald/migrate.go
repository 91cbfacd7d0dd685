package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/jobqueue"
)

func init() {
	subcommands = append(subcommands, kong.DynamicCommand("migrate", "Install or upgrade the job schema in a database.", "", &migrateCommand{}))
}

type migrateCommand struct {
	Upstream string   `secret:"" placeholder:"DSN" help:"The database, and the role that will own the schema. Required, except with --print-sql."`
	Grant    []string `placeholder:"ROLE" sep:"none" help:"Let this role enqueue, work, manage and schedule jobs. May be repeated."`
	PrintSQL bool     `name:"print-sql" help:"Print the SQL, for a migration tool of your own, and change nothing."`
}

func (c *migrateCommand) Run(ctx context.Context) error {
	if c.PrintSQL {
		_, err := fmt.Print(jobqueue.MigrationSQL(), c.grantSQL())
		return err
	}
	if c.Upstream == "" {
		return errors.New("missing flags: --upstream=DSN")
	}
	conn, err := connectJobDatabase(ctx, c.Upstream)
	if err != nil {
		return err
	}
	defer scheduler.Close(conn)
	from, to, err := jobqueue.Migrate(ctx, conn)
	switch {
	case err != nil:
	case from == to:
		_, err = fmt.Printf("The schema pgherald is up to date, at version %d.\n", to)
	case from == 0:
		_, err = fmt.Printf("Installed the schema pgherald, at version %d.\n", to)
	default:
		_, err = fmt.Printf("Upgraded the schema pgherald from version %d to %d.\n", from, to)
	}
	if err != nil || len(c.Grant) == 0 {
		return err
	}
	if _, err := conn.Exec(ctx, c.grantSQL()); err != nil {
		return fmt.Errorf("grant access: %w", err)
	}
	_, err = fmt.Printf("Granted access to %s.\n", strings.Join(c.Grant, ", "))
	return err
}

func (c *migrateCommand) grantSQL() string {
	var statements strings.Builder
	for _, role := range c.Grant {
		fmt.Fprintf(&statements, "SELECT pgherald.grant_access(E'%s');\n", strings.NewReplacer(`\`, `\\`, `'`, `''`).Replace(role))
	}
	return statements.String()
}

// connectJobDatabase reads dsn as serve does, so that of several hosts it reaches the primary.
func connectJobDatabase(ctx context.Context, dsn string) (*pgx.Conn, error) {
	server, err := upstream.New(dsn)
	if err != nil {
		return nil, err
	}
	config := server.ServiceConfig("")
	config.RuntimeParams["client_encoding"] = "UTF8"
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	return pgx.ConnectConfig(ctx, config)
}
