package channels

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/notification"
	"github.com/pgherald/pgherald/internal/published"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/jobqueue"
)

// [Client.Subscribe] takes these in the place of a position.
const (
	Latest int64 = published.Latest // only what is published once the loop has begun to listen
	Oldest int64 = published.Oldest // whatever is still kept
)

var (
	// ErrPruned means that retention has removed messages that the subscriber has not had.
	ErrPruned = published.ErrPruned
	// ErrAhead means that the position is beyond the channel's last, as after a restore from a backup.
	ErrAhead = published.ErrAhead

	errStopped = errors.New("the loop has ended")
)

const (
	connectTimeout = 10 * time.Second
	// maxWaiting bounds the notifications, of under 8,000 bytes each, that wait for a slow loop. Beyond it, history serves.
	maxWaiting = 4096
)

// Notify is pg_notify without the commit lock. The payload has at most 7,999 bytes, and is not kept.
func Notify(ctx context.Context, db jobqueue.DB, channel, payload string) error {
	if err := db.QueryRow(ctx, "SELECT pgherald.notify($1, $2)", channel, payload).Scan(nil); err != nil {
		return fmt.Errorf("notify: %w", err)
	}
	return nil
}

// Publish sends a message of at most 1 MiB, which is numbered and kept once db's transaction has committed.
func Publish(ctx context.Context, db jobqueue.DB, channel, payload string) error {
	if err := db.QueryRow(ctx, "SELECT pgherald.publish($1, $2)", channel, payload).Scan(nil); err != nil {
		return fmt.Errorf("publish: %w", err)
	}
	return nil
}

// Message is one call of [Publish].
type Message struct {
	Position int64 // counts from 1 in each channel, without holes
	Payload  string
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

// Subscribe yields each message after the given position, once and in order; 0 is the channel's
// beginning. It outlasts any outage. An error is the last thing that it yields: [ErrPruned],
// [ErrAhead], a refusal such as a missing grant, or that of ctx.
func (c *Client) Subscribe(ctx context.Context, channel string, after int64) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		if err := c.subscribe(ctx, channel, after, yield); !errors.Is(err, errStopped) {
			yield(Message{}, fmt.Errorf("subscribe to %q: %w", channel, err))
		}
	}
}

func (c *Client) subscribe(ctx context.Context, channel string, after int64, yield func(Message, error) bool) error {
	if err := notification.CheckChannel(channel); err != nil {
		return err
	}
	if after < Oldest {
		return fmt.Errorf("the position must be 0 or more, Latest or Oldest, got %d", after)
	}
	messages := &published.Feed{DB: c.pool, Positions: map[string]int64{channel: after}, Deliver: func(m published.Message) error {
		if ctx.Err() == nil && !yield(Message{m.Position, m.Payload}, nil) {
			return errStopped
		}
		return ctx.Err()
	}}
	var backoff scheduler.Backoff
	for {
		err := c.follow(ctx, channel, messages)
		if errors.Is(err, errStopped) || published.Lasting(err) {
			return err
		}
		if ctx.Err() == nil {
			cmp.Or(c.Logger, slog.Default()).Warn("subscriber will reconnect", "channel", channel, "error", err)
		}
		if !backoff.Sleep(ctx) {
			return ctx.Err()
		}
	}
}

// follow works on one connection until that fails. The connection is read all the
// time, since a listener that does not read keeps Postgres from emptying its queue.
func (c *Client) follow(ctx context.Context, channel string, messages *published.Feed) error {
	waiting, lost := make(chan string, maxWaiting), make(chan struct{}, 1)
	noteLoss := func() {
		select {
		case lost <- struct{}{}:
		default:
		}
	}
	conn, err := c.listen(ctx, channel, noteLoss, func(_ *pgconn.PgConn, n *pgconn.Notification) {
		if n.Channel != channel { // the pool's AfterConnect may listen too
			return
		}
		select {
		case waiting <- n.Payload:
		default:
			noteLoss()
		}
	})
	if err != nil {
		return err
	}
	defer scheduler.Close(conn)
	listening, end := context.WithCancelCause(ctx)
	var reader sync.WaitGroup
	defer reader.Wait()
	defer end(nil)
	reader.Go(func() {
		for listening.Err() == nil {
			if err := conn.PgConn().WaitForNotification(listening); err != nil {
				end(err)
			}
		}
	})

	for err = catchUp(ctx, messages); err == nil; {
		select {
		case payload := <-waiting:
			err = messages.Notified(ctx, channel, payload)
		case <-lost:
			err = catchUp(ctx, messages)
		case <-listening.Done():
			err = context.Cause(listening)
		}
	}
	return err
}

func catchUp(ctx context.Context, messages *published.Feed) error {
	last, err := messages.Check(ctx)
	if err != nil {
		return err
	}
	return messages.CatchUp(ctx, last)
}

func (c *Client) listen(ctx context.Context, channel string, lost func(), notified pgconn.NotificationHandler) (*pgx.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	conn, err := scheduler.ConnectBeside(ctx, c.pool, func(config *pgx.ConnConfig) {
		config.OnNotification = notified
		// With on_loss = "warn", pgherald tells of a loss by a warning.
		config.OnNotice = func(*pgconn.PgConn, *pgconn.Notice) { lost() }
	})
	if err != nil {
		return nil, err
	}
	if _, err := conn.Exec(ctx, "LISTEN "+pgx.Identifier{channel}.Sanitize()); err != nil {
		scheduler.Close(conn)
		return nil, err
	}
	return conn, nil
}
