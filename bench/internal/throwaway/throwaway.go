// Package throwaway runs a benchmark on a Postgres of its own.
package throwaway

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/signal"
	"time"

	"github.com/pgherald/pgherald/internal/localpg"
)

// Main parses the flags, has check judge them, and gives measure a server with these further settings,
// for an hour at most. It exits if any of that fails.
func Main(name string, settings map[string]string, check func() error, measure func(context.Context, *localpg.Server) error) {
	flag.Parse()
	err := check()
	if err == nil {
		err = run(settings, measure)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
		os.Exit(1)
	}
}

func run(settings map[string]string, measure func(context.Context, *localpg.Server) error) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, time.Hour)
	defer cancel()
	all := map[string]string{"shared_buffers": "1GB", "max_wal_size": "8GB"}
	maps.Copy(all, settings)
	server, err := localpg.Start(ctx, localpg.Options{Settings: all})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	return measure(ctx, server)
}
