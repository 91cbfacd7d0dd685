package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/sockets"
	"github.com/pgherald/pgherald/jobqueue"
)

const anyLoopbackPort = "127.0.0.1:0"

type devCommand struct {
	Listen     []string `placeholder:"ADDR" help:"A loopback address. By default 127.0.0.1:6432, or a free port if that is taken."`
	HTTPListen string   `default:"127.0.0.1:0" placeholder:"ADDR" help:"Where the web console is served. By default, a free port."`

	EventsListen    string `default:"127.0.0.1:0" placeholder:"ADDR" help:"Where the stream for browsers is served. By default, a free port."`
	EventsJWTSecret string `name:"events-jwt-secret" secret:"" placeholder:"TEXT" help:"The secret of its tokens. By default, a new one that is printed."`
}

func (c *devCommand) Run(ctx context.Context, log *slog.Logger, invoked *invocation) (err error) {
	for _, address := range append([]string{c.HTTPListen, c.EventsListen}, c.Listen...) {
		if resolved, err := sockets.Resolve(address); err != nil {
			return settingsError{err}
		} else if isRemote(resolved) {
			return settingsError{fmt.Errorf("dev asks for no password, so it listens on loopback only, not on %s", address)}
		}
	}
	// Whatever ends this process must leave it the time to clean up: a closed terminal or pipe, and a second Ctrl-C.
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGHUP)
	defer stop()
	signal.Notify(make(chan os.Signal, 1), os.Interrupt, syscall.SIGTERM, syscall.SIGPIPE)

	postgres, err := localpg.Start(ctx, localpg.Options{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, postgres.Close()) }()
	if err := installJobSchema(ctx, postgres.DSN("postgres")); err != nil {
		return err
	}

	if len(c.Listen) == 0 {
		c.Listen = []string{ifFree(net.JoinHostPort("127.0.0.1", strconv.Itoa(defaultPort)))}
	}
	var newSecret string
	if c.EventsJWTSecret == "" {
		newSecret = rand.Text() + rand.Text()
	}
	args := []string{
		"serve", "--config=" + invoked.Config, "--log-level", invoked.LogLevel, "--upstream", postgres.DSN("postgres"),
		"--auth", "trust", "--http-listen", c.HTTPListen, "--drain-timeout", "2s",
		"--events-listen", c.EventsListen, "--events-jwt-secret=" + cmp.Or(newSecret, c.EventsJWTSecret), "--events-origins", "*",
	}
	for _, address := range c.Listen {
		args = append(args, "--listen", address)
	}
	if invoked, err = parse(args); err != nil {
		return settingsError{err}
	}
	s, err := newServer(invoked, log, nil)
	if err != nil {
		return err
	}
	s.dev, s.onReady = true, func() { printWhatToTry(s, postgres, newSecret) }
	return s.run(ctx)
}

func installJobSchema(ctx context.Context, dsn string) error {
	conn, err := pgx.Connect(ctx, dsn)
	if err != nil {
		return err
	}
	_, _, err = jobqueue.Migrate(ctx, conn)
	return errors.Join(err, conn.Close(ctx))
}

// ifFree returns address, or one that stands for a free port.
func ifFree(address string) string {
	if probe, err := net.Listen("tcp", address); err != nil || probe.Close() != nil {
		return anyLoopbackPort
	}
	return address
}

func printWhatToTry(s *server, postgres *localpg.Server, newSecret string) {
	psql := "psql"
	if _, err := exec.LookPath(psql); err != nil {
		psql = filepath.Join(postgres.Bin, psql)
	}
	address := s.ports.clients[0].Addr().(*net.TCPAddr)
	psql = fmt.Sprintf("%s -h %s -p %d -U postgres", psql, address.IP, address.Port)
	sign := "pgherald channels token --database postgres news"
	if newSecret != "" {
		sign += " --events-jwt-secret " + newSecret
	}
	fmt.Printf(`
pgherald is running in front of a throwaway Postgres. Try:

    %[1]s -c "LISTEN a; NOTIFY a, 'hi';"
    %[1]s -c "SELECT pgherald.enqueue('mail', 'welcome');"
    %[1]s -c "SELECT pgherald.publish('news', 'hello');"

  DSN            postgres://postgres@%[2]s/postgres?sslmode=disable
  Web console    http://%[3]s/
  Live channel   http://%[5]s/?channel=news
  A token for it %[6]s
  Admin console  %[1]s pgherald
  Postgres       %[4]s

Ctrl-C stops both and deletes the data.
`, psql, address, s.ports.http.Addr(), postgres.DSN("postgres"), s.ports.events.Addr(), sign)
}
