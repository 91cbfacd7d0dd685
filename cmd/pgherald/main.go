// Pgherald is a Postgres pooler through which LISTEN/NOTIFY keeps working.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/alecthomas/kong"
)

// subcommands is filled by the file of each subcommand.
var subcommands []kong.Option

type commandLine struct {
	Version versionCommand `cmd:"" help:"Print the version."`
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	parsed := kong.Parse(&commandLine{}, append(subcommands,
		kong.Name("pgherald"),
		kong.Description("A Postgres pooler through which LISTEN/NOTIFY keeps working."),
		kong.DefaultEnvars("PGHERALD"),
		kong.BindTo(ctx, (*context.Context)(nil)))...)
	parsed.FatalIfErrorf(parsed.Run())
}
