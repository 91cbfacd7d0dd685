// Pgherald is a Postgres pooler through which LISTEN/NOTIFY keeps working.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/pgherald/pgherald/cmd/internal/config"
)

// subcommands is filled by the files of the subcommands that never parse the command line again.
var subcommands []kong.Option

type commandLine struct {
	Config    string `placeholder:"FILE" help:"A TOML file in which every flag is a key. Flags win over the environment, and both over the file."`
	LogLevel  string `default:"info" enum:"debug,info,warn,error" reload:"" help:"The least level that is logged: ${enum}."`
	LogFormat string `default:"text" enum:"text,json" help:"The format of the log on standard error: ${enum}."`

	Dev     devCommand     `cmd:"" help:"Run a throwaway Postgres and the proxy, and print what to try."`
	Serve   serveCommand   `cmd:"" help:"Run the proxy."`
	Gateway gatewayCommand `cmd:"" help:"Run the proxy, with notifications from a hub."`
	Doctor  doctorCommand  `cmd:"" help:"Check the settings of serve and their upstream, and say what to fix."`
	Version versionCommand `cmd:"" help:"Print the version."`
}

// invocation is one reading of the arguments, the environment and the configuration file.
type invocation struct {
	commandLine
	args   []string
	parsed *kong.Context
}

// logLevel outlives an invocation, because a reload changes it.
var logLevel slog.LevelVar

func main() {
	args := os.Args[1:]
	if len(args) == 0 {
		args = []string{"--help"}
	}
	invoked, err := parse(args)
	if err != nil {
		exit(settingsError{err})
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal then ends a command that hangs
	log := invoked.newLogger()
	slog.SetDefault(log)
	invoked.parsed.BindTo(ctx, (*context.Context)(nil))
	if err := invoked.parsed.Run(log, invoked); err != nil {
		exit(err)
	}
}

func parse(args []string) (*invocation, error) {
	invoked := &invocation{args: args}
	var err error
	invoked.parsed, err = config.Parse(&invoked.commandLine, args, append([]kong.Option{
		kong.Name("pgherald"),
		proxyDefaults(),
		kong.Description("A Postgres pooler through which LISTEN/NOTIFY keeps working."),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, NoExpandSubcommands: true}),
	}, subcommands...)...)
	return invoked, err
}

func (c *commandLine) newLogger() *slog.Logger {
	c.applyLogLevel()
	options := &slog.HandlerOptions{Level: &logLevel}
	if c.LogFormat == "json" {
		return slog.New(slog.NewJSONHandler(os.Stderr, options))
	}
	return slog.New(slog.NewTextHandler(os.Stderr, options))
}

func (c *commandLine) applyLogLevel() {
	_ = logLevel.UnmarshalText([]byte(c.LogLevel)) // the flag admits only names that slog knows
}

// settingsError is a fault that starting again would not cure.
type settingsError struct{ error }

func exit(err error) {
	fmt.Fprintln(os.Stderr, "pgherald: error:", err)
	if _, inSettings := errors.AsType[settingsError](err); inSettings {
		os.Exit(2)
	}
	os.Exit(1)
}
