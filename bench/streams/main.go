// Streams measures the stream for browsers beside a server on centrifugal/centrifuge: the memory of an idle
// stream, the time from a publish to its last delivery, a crowd that reconnects at once, and the rate of
// messages over very many channels. Both servers get the notifications of the same pgherald.publish.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/bench/internal/throwaway"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/jobqueue"
)

var (
	only     = flag.String("only", "delivery,reconnect,channels", "the benchmarks to run")
	streams  = flag.Int("streams", 10_000, "streams in delivery and reconnect")
	distinct = flag.Int("channels", 50_000, "the most distinct channels in channels, a multiple of 1000")
	rounds   = flag.Int("rounds", 4, "turns for each contender")
	binary   = flag.String("pgherald", "", "the program to measure (default: built from this tree)")
)

type lab struct {
	postgres *localpg.Server
	conn     *pgx.Conn
	turns    int // each has channels of its own
}

func main() {
	if len(os.Args) > 1 && os.Args[1] == peerCommand {
		fmt.Fprintln(os.Stderr, "streams: centrifuge:", servePeer(os.Args[2:]))
		os.Exit(1)
	}
	throwaway.Main("streams", nil, checkFlags, run)
}

func checkFlags() error {
	if *streams < 1 || *rounds < 1 || *distinct < 1000 || *distinct%1000 != 0 {
		return errors.New("-streams and -rounds must be at least 1, and -channels a multiple of 1000")
	}
	return nil
}

func run(ctx context.Context, server *localpg.Server) (err error) {
	if *binary == "" {
		*binary, err = throwaway.Build(ctx, server.Dir)
		if err != nil {
			return err
		}
	}
	l := &lab{postgres: server}
	if l.conn, err = pgx.Connect(ctx, server.DSN("postgres")); err != nil {
		return err
	}
	defer scheduler.Close(l.conn)
	if _, _, err := jobqueue.Migrate(ctx, l.conn); err != nil {
		return err
	}
	return throwaway.Benchmarks{"delivery": l.delivery, "reconnect": l.reconnect, "channels": l.manyChannels}.Run(ctx, *only)
}

// newChannels returns names that have had no message.
func (l *lab) newChannels(count int) []string {
	l.turns++
	names := make([]string, count)
	for i := range names {
		names[i] = fmt.Sprintf("user:%d:%d", l.turns, i)
	}
	return names
}

// publish sends each channel its messages from first to last, in one transaction. A payload is 64 bytes that end in # and its position.
func (l *lab) publish(ctx context.Context, channels []string, first, last int) error {
	_, err := l.conn.Exec(ctx, `SELECT count(pgherald.publish(channel, lpad('#' || n, 64, 'x')))
		FROM (SELECT * FROM generate_series($2::int, $3::int) n, unnest($1::text[]) channel ORDER BY n) messages`, channels, first, last)
	return err
}
