package scheduler

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// ConnectBeside opens a connection outside the pool, with the pool's configuration and hooks. adjust has the last word.
func ConnectBeside(ctx context.Context, pool *pgxpool.Pool, adjust func(*pgx.ConnConfig)) (*pgx.Conn, error) {
	config := pool.Config()
	if config.BeforeConnect != nil {
		if err := config.BeforeConnect(ctx, config.ConnConfig); err != nil {
			return nil, err
		}
	}
	config.ConnConfig.RuntimeParams["client_encoding"] = "UTF8" // pgx would leave it to the database's default
	adjust(config.ConnConfig)
	conn, err := pgx.ConnectConfig(ctx, config.ConnConfig)
	if err != nil || config.AfterConnect == nil {
		return conn, err
	}
	if err := config.AfterConnect(ctx, conn); err != nil {
		Close(conn)
		return nil, err
	}
	return conn, nil
}

// Transact runs the statements in one round trip, at READ COMMITTED whatever the
// database's default. An error may leave the transaction open.
func Transact(ctx context.Context, conn *pgx.Conn, statements func(*pgx.Batch)) error {
	var batch pgx.Batch
	batch.Queue("BEGIN ISOLATION LEVEL READ COMMITTED")
	statements(&batch)
	batch.Queue("COMMIT")
	return conn.SendBatch(ctx, &batch).Close()
}

// Await returns after the connection's next notification, or at until.
func Await(ctx context.Context, conn *pgx.Conn, until time.Time) error {
	limited, cancel := context.WithDeadline(ctx, until)
	defer cancel()
	err := conn.PgConn().WaitForNotification(limited)
	if limited.Err() != nil && !conn.IsClosed() {
		return ctx.Err()
	}
	return err
}

// Close ends a connection, if there is one, and waits for pgx to be done with it.
func Close(conn *pgx.Conn) {
	if conn == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = conn.Close(ctx) // the socket is closed either way
	select {
	case <-conn.PgConn().CleanupDone():
	case <-ctx.Done():
	}
}

// Backoff spaces out reconnections. The zero value is ready to use.
type Backoff struct {
	delay time.Duration
	until time.Time
}

// Sleep waits longer each time, from 50 ms to 2 s, and starts over after a quiet
// spell. It reports whether ctx is still alive.
func (b *Backoff) Sleep(ctx context.Context) bool {
	if time.Since(b.until) > 5*time.Second {
		b.delay = 0
	}
	b.delay = min(max(2*b.delay, 50*time.Millisecond), 2*time.Second)
	b.until = time.Now().Add(b.delay)
	return sleep(ctx, b.delay/2+rand.N(b.delay/2))
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
