package main

import (
	"context"
	"fmt"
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
	Upstream string `required:"" secret:"" placeholder:"DSN" help:"The database, and the role that will own the schema."`
}

func (c *migrateCommand) Run(ctx context.Context) error {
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
	return err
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
