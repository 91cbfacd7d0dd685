package channels

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/notification"
	"github.com/pgherald/pgherald/internal/published"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/internal/utf8sql"
	"github.com/pgherald/pgherald/jobqueue"
)

// These stand in the place of a position.
const (
	Latest int64 = published.Latest // only what is published once the loop has begun to listen
	Oldest int64 = published.Oldest // whatever is still kept
)

var (
	// ErrPruned means that retention has removed messages that the subscriber has not had.
	ErrPruned = published.ErrPruned
	// ErrAhead means that the subscriber has had messages that the database has not: it was restored, or failed over.
	ErrAhead = published.ErrAhead

	errStopped = errors.New("the loop has ended")
)

// Notify is pg_notify without the commit lock. The payload has at most 7,999 bytes, and is not kept.
func Notify(ctx context.Context, db jobqueue.DB, channel, payload string) error {
	if err := utf8sql.QueryRow(ctx, db, "SELECT pgherald.notify($1, $2)", channel, payload).Scan(nil); err != nil {
		return fmt.Errorf("notify: %w", err)
	}
	return nil
}

// Publish sends a message of at most 1 MiB, which is numbered and kept once db's transaction has committed.
func Publish(ctx context.Context, db jobqueue.DB, channel, payload string) error {
	if err := utf8sql.QueryRow(ctx, db, "SELECT pgherald.publish($1, $2)", channel, payload).Scan(nil); err != nil {
		return fmt.Errorf("publish: %w", err)
	}
	return nil
}

// Message is one call of [Publish].
type Message struct {
	Position int64 // counts from 1 in each channel, without holes
	Payload  string
	Cursor   string // resumes after this message
}

// Client subscribes to channels. It is safe for concurrent use.
type Client struct {
	// Logger gets connection trouble. Default: slog.Default().
	Logger *slog.Logger

	pool *pgxpool.Pool
}

// New returns a client that reads history through pool. Each subscription listens on a connection
// of its own with the pool's configuration, which through pgherald holds no backend.
func New(pool *pgxpool.Pool) *Client { return &Client{pool: pool} }

// Start says where [Client.Follow] begins. The zero value is the channel's beginning.
type Start struct {
	// Cursor comes from a [Message], from OnStart, or from pgherald.cursor in SQL.
	Cursor string
	// Position applies if Cursor is empty: that of the last message that the caller has had, [Latest] or [Oldest].
	Position int64
	// OnStart, if set, gets the first cursor before any message. Its error ends the subscription.
	OnStart func(cursor string) error
}

// Follow yields each message after the start, once and in order. It outlasts any outage. An error is
// the last thing that it yields: [ErrPruned], [ErrAhead], a refusal such as a missing grant, or that of ctx.
func (c *Client) Follow(ctx context.Context, channel string, start Start) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		s := &subscription{pool: c.pool, channel: channel, start: start, deliver: func(message Message) error {
			if ctx.Err() == nil && !yield(message, nil) {
				return errStopped
			}
			return ctx.Err()
		}}
		if err := c.run(ctx, s); !errors.Is(err, errStopped) {
			yield(Message{}, fmt.Errorf("subscribe to %q: %w", channel, err))
		}
	}
}

// Subscribe is [Client.Follow] from a position. Unlike a cursor, a position cannot
// tell that the database went back before the call, once the channel has passed it again.
func (c *Client) Subscribe(ctx context.Context, channel string, after int64) iter.Seq2[Message, error] {
	return c.Follow(ctx, channel, Start{Position: after})
}

func (c *Client) run(ctx context.Context, s *subscription) error {
	if err := notification.CheckChannel(s.channel); err != nil {
		return err
	}
	if s.start.Position < Oldest {
		return fmt.Errorf("the position must be 0 or more, Latest or Oldest, got %d", s.start.Position)
	}
	var backoff scheduler.Backoff
	for {
		err := s.follow(ctx)
		if errors.Is(err, errStopped) || errors.As(err, &startError{}) || published.Lasting(err) {
			return err
		}
		if ctx.Err() == nil {
			cmp.Or(c.Logger, slog.Default()).Warn("subscriber will reconnect", "channel", s.channel, "error", err)
		}
		if !backoff.Sleep(ctx) {
			return ctx.Err()
		}
	}
}
