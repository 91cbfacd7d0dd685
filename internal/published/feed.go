// Package published turns the notifications of pgherald.publish, which may have gaps and
// may lack their payloads, into each message once and in order.
//
// A notification is "POSITION PAYLOAD" or "POSITION". If it is the next of its channel
// and has its payload, it is passed on, and Postgres is asked nothing. If it is further
// ahead, or bare, history fills in. Only the loss of the latest notifications cannot be
// seen by arithmetic: whoever has listened anew, or knows of a loss, calls CatchUp.
package published

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// The starts that are not positions.
const (
	Latest = -1 // after the channel's last message
	Oldest = -2 // before the oldest that is kept
)

const queryTimeout = 30 * time.Second

// The errors that no retry cures.
var (
	ErrPruned = errors.New("retention has removed messages after this position")
	ErrAhead  = errors.New("the database has gone back, through a restore or a failover")
)

// DB is a connection or a pool.
type DB interface {
	Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error)
}

// Message is one call of pgherald.publish.
type Message struct {
	Channel  string
	Position int64
	Payload  string
}

// Feed follows some channels, for one goroutine. After an error it goes on from where it was.
type Feed struct {
	DB        DB
	Positions map[string]int64 // by channel: that of the last message delivered, or Latest or Oldest
	// Deliver is never called during a query, so it may block. Its error is returned as it is.
	Deliver func(Message) error
}

// Check returns the channels' last positions, and puts them in the place of Latest.
// The caller must already listen.
func (f *Feed) Check(ctx context.Context) (last map[string]int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	last = make(map[string]int64, len(f.Positions))
	var channel string
	var position int64
	// The right to read history is checked now, and not at the first gap: Postgres does that even for a call that is never made.
	rows, err := f.DB.Query(ctx, `SELECT c, pgherald.last_position(c) FROM unnest($1::text[]) c
		UNION ALL SELECT payload, pos FROM pgherald.history('') WHERE cardinality($1) < (SELECT 0)`, slices.Collect(maps.Keys(f.Positions)))
	if err == nil {
		_, err = pgx.ForEachRow(rows, []any{&channel, &position}, func() error {
			last[channel] = position
			return nil
		})
	}
	if err != nil {
		return nil, fmt.Errorf("read the last positions: %w", err)
	}
	for channel, position := range f.Positions {
		if position > last[channel] {
			return nil, fmt.Errorf("%w: %q is at %d, not %d; was the database restored?", ErrAhead, channel, last[channel], position)
		}
		if position == Latest {
			f.Positions[channel] = last[channel]
		}
	}
	return last, nil
}

// CatchUp delivers at least the messages up to the positions that Check gave.
func (f *Feed) CatchUp(ctx context.Context, last map[string]int64) error {
	for _, channel := range slices.Sorted(maps.Keys(last)) {
		if err := f.readUntil(ctx, channel, last[channel]); err != nil {
			return err
		}
		if f.Positions[channel] == Oldest { // nothing is kept
			f.Positions[channel] = last[channel]
		}
	}
	return nil
}

// Notified delivers what a notification announces, and whatever is missing before it.
// It ignores one that does not start with a position.
func (f *Feed) Notified(ctx context.Context, channel, notification string) error {
	number, payload, hasPayload := strings.Cut(notification, " ")
	position, err := strconv.ParseUint(number, 10, 63)
	if err != nil {
		return nil
	}
	if hasPayload && int64(position) == f.Positions[channel]+1 {
		return f.deliver(Message{channel, int64(position), payload})
	}
	return f.readUntil(ctx, channel, int64(position))
}

func (f *Feed) readUntil(ctx context.Context, channel string, position int64) error {
	for max(f.Positions[channel], 0) < position {
		page, err := f.readPage(ctx, channel)
		if err != nil || len(page) == 0 {
			return err
		}
		for _, message := range page {
			if err := f.deliver(message); err != nil {
				return err
			}
		}
	}
	return nil
}

// readPage returns up to 1,000 messages and 4 MiB. Postgres does not fetch the payloads that are cut off.
func (f *Feed) readPage(ctx context.Context, channel string) (page []Message, err error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	var after *int64
	if position := f.Positions[channel]; position != Oldest {
		after = &position
	}
	rows, err := f.DB.Query(ctx, `SELECT pos, payload FROM (
			SELECT pos, payload, sum(octet_length(payload)) OVER (ORDER BY pos ROWS UNBOUNDED PRECEDING) AS bytes
			FROM pgherald.history($1, $2, 1000)) sized
		WHERE bytes <= 4194304 ORDER BY pos`, channel, after)
	if err == nil {
		page, err = pgx.CollectRows(rows, func(row pgx.CollectableRow) (Message, error) {
			message := Message{Channel: channel}
			err := row.Scan(&message.Position, &message.Payload)
			return message, err
		})
	}
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused && refusal.Code == "PH003" {
		return nil, fmt.Errorf("%w: %s", ErrPruned, refusal.Message)
	} else if err != nil {
		return nil, fmt.Errorf("read the history of %q: %w", channel, err)
	}
	return page, nil
}

func (f *Feed) deliver(message Message) error {
	f.Positions[message.Channel] = message.Position
	return f.Deliver(message)
}

// Lasting reports whether trying again would meet the same error.
func Lasting(err error) bool {
	if refusal, refused := errors.AsType[*pgconn.PgError](err); refused {
		// Not supported, bad data, login refused, no such database, no such schema, no such function or no right to it.
		return slices.Contains([]string{"0A", "22", "28", "3D", "3F", "42"}, refusal.Code[:min(2, len(refusal.Code))])
	}
	return errors.Is(err, ErrPruned) || errors.Is(err, ErrAhead)
}
