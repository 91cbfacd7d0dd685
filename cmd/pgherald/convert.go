package main

import (
	"fmt"
	"os"

	"github.com/alecthomas/kong"

	"github.com/pgherald/pgherald/cmd/internal/config/pgbouncer"
	"github.com/pgherald/pgherald/internal/auth"
)

func init() {
	subcommands = append(subcommands, kong.DynamicCommand("convert", "Print the configuration that does what a pgbouncer.ini does.", "", &convertCommand{}))
}

type convertCommand struct {
	File   string `arg:"" placeholder:"pgbouncer.ini" help:"PgBouncer's file."`
	Server string `placeholder:"HOST:PORT" help:"Take only the databases of this server. Without it, each server becomes a cluster."`
}

func (c *convertCommand) Run() error {
	result, err := pgbouncer.Convert(c.File, pgbouncer.Options{Server: c.Server, Password: auth.UserPassword})
	if err != nil {
		return settingsError{err}
	}
	for _, warning := range result.Warnings {
		fmt.Fprintln(os.Stderr, "pgherald: check:", warning)
	}
	_, err = fmt.Print(result.TOML)
	return err
}
