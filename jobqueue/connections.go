package jobqueue

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/scheduler"
)

const (
	// pgherald finds a backend for a client whose application_name ends like this, however full the pool is.
	workerSuffix = "pgherald-worker"
	// maxShared bounds the connections for the attempts' progress, steps and waits.
	maxShared = 4
)

func nameAsWorker(config *pgx.ConnConfig) {
	config.RuntimeParams["application_name"] = strings.TrimSpace(config.RuntimeParams["application_name"] + " " + workerSuffix)
}

// connect opens a connection for claims, outcomes or heartbeats.
func (w *Worker) connect(ctx context.Context, notified pgconn.NotificationHandler) (*pgx.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	return scheduler.ConnectBeside(ctx, w.pool, func(config *pgx.ConnConfig) {
		config.OnNotification = notified
		nameAsWorker(config)
	})
}

// connectScheduler leaves the proxy's lane to the leases, since a scheduler's steps may be long.
func (w *Worker) connectScheduler(ctx context.Context, notified pgconn.NotificationHandler) (*pgx.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	return scheduler.ConnectBeside(ctx, w.pool, func(config *pgx.ConnConfig) { config.OnNotification = notified })
}

// openShared sets w.shared. It makes no connection before one is needed.
func (w *Worker) openShared(ctx context.Context) (closeShared func(), err error) {
	config := w.pool.Config()
	config.MaxConns, config.MinConns, config.MinIdleConns = maxShared, 0, 0
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, connectTimeout)
	usersHook := config.BeforeConnect
	config.BeforeConnect = func(ctx context.Context, config *pgx.ConnConfig) (err error) {
		if usersHook != nil {
			err = usersHook(ctx, config)
		}
		nameAsWorker(config)
		config.RuntimeParams["client_encoding"] = "UTF8"
		config.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsPrimary // the pool would keep one to a standby
		return err
	}
	shared, err := pgxpool.NewWithConfig(context.WithoutCancel(ctx), config)
	w.shared = shared
	return func() {
		closed := make(chan struct{})
		go func() { // it waits for a silent server, and for a handler that has outlived the worker
			defer close(closed)
			shared.Close()
		}()
		select {
		case <-closed:
		case <-time.After(time.Second):
		}
	}, err
}

// writeShared runs a statement that gives one row, at READ COMMITTED whatever the database's default. At SERIALIZABLE a step
// or a wait writes the job's head, and so aborts the handler's own transaction and the steps that run beside it.
func (a *attempt) writeShared(ctx context.Context, into []any, sql string, args ...any) error {
	return a.shared.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		err := scheduler.Transact(ctx, conn.Conn(), func(batch *pgx.Batch) {
			batch.Queue(sql, args...).QueryRow(func(row pgx.Row) error { return row.Scan(into...) })
		})
		if sqlState(err) != "" {
			_, _ = conn.Exec(ctx, "ROLLBACK") // or else the pool closes the connection
		}
		return err
	})
}

// transact runs work in a transaction from the application's pool. It waits for one for as long as ctx
// lasts: a full pool, a dead connection or one that leads to a standby must not cost the job an attempt.
func (w *Worker) transact(ctx context.Context, work func(pgx.Tx) error) error {
	var backoff scheduler.Backoff
	for {
		conn, err := w.pool.Acquire(ctx)
		if err == nil {
			var begun bool
			begun, err = transactOn(ctx, conn, work)
			if begun {
				return err
			}
		}
		if !backoff.Sleep(ctx) {
			return err
		}
		w.config.Logger.Warn("job worker will try again to begin a transaction", "error", err)
	}
}

func transactOn(ctx context.Context, conn *pgxpool.Conn, work func(pgx.Tx) error) (begun bool, err error) {
	defer conn.Release()
	err = pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{AccessMode: pgx.ReadWrite}, func(tx pgx.Tx) error {
		begun = true
		return work(tx)
	})
	if !begun {
		scheduler.Close(conn.Conn())
	}
	return begun, err
}
