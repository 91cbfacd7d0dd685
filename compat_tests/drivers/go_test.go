package drivers_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/lib/pq"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestPgx(t *testing.T) {
	p := newPool(t)
	ctx := p.context()
	listeners := make([]*pgx.Conn, 8)
	for i := range listeners {
		listeners[i] = pgtest.Connect(t, p.dsn()+"&max_protocol_version=3.2")
		_, err := listeners[i].Exec(ctx, "LISTEN done")
		must(t, err)
	}
	pgtest.Exec(t, p.dsn(), "CREATE TABLE item(mode text, n int, added date DEFAULT '2020-02-01')")

	for _, mode := range []string{"cache_statement", "cache_describe", "describe_exec", "exec", "simple_protocol"} {
		db, err := pgxpool.New(ctx, p.dsn()+"&pool_max_conns=8&default_query_exec_mode="+mode)
		must(t, err)
		t.Cleanup(db.Close)
		var workers sync.WaitGroup
		for range 8 {
			workers.Go(func() {
				for range 3 {
					if err := pgxWork(ctx, db, mode); err != nil {
						t.Errorf("%s: %v", mode, err)
					}
				}
			})
		}
		workers.Wait()
		var count int
		var added time.Time
		must(t, db.QueryRow(ctx, "SELECT count(*), max(added), pg_notify('done', $1) FROM item WHERE mode = $1", mode).Scan(&count, &added, nil))
		equal(t, count, 8*3*4)
		equal(t, added.Format(time.DateOnly), "2020-02-01")
		for _, listener := range listeners {
			notification, err := listener.WaitForNotification(ctx)
			must(t, err)
			equal(t, notification.Payload, mode)
			must(t, listener.Ping(ctx))
		}
	}

	sleeper := listeners[0]
	result := make(chan error, 1)
	go func() {
		_, err := sleeper.Exec(ctx, "SELECT pg_sleep(600)")
		result <- err
	}()
	watcher := pgtest.Connect(t, p.bypass().dsn())
	pgtest.Eventually(t, "the query runs", func() (running bool) {
		must(t, watcher.QueryRow(ctx, "SELECT count(*) > 0 FROM pg_stat_activity WHERE query = 'SELECT pg_sleep(600)' AND datname = $1", p.database).Scan(&running))
		return running
	})
	must(t, sleeper.PgConn().CancelRequest(ctx))
	if err := <-result; sqlState(err) != "57014" {
		t.Fatalf("the cancelled query gave %v", err)
	}
}

// pgxWork adds four rows.
func pgxWork(ctx context.Context, db *pgxpool.Pool, mode string) error {
	const insert = "INSERT INTO item VALUES ($1, $2)"
	err := pgx.BeginTxFunc(ctx, db, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}, func(tx pgx.Tx) error {
		nested := pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, "INSERT INTO item VALUES ($1, 1 / $2)", mode, 0)
			return err
		})
		if sqlState(nested) != "22012" {
			return errors.Join(errors.New("the savepoint did not fail on its division"), nested)
		}
		_, err := tx.Exec(ctx, insert, mode, 1)
		return err
	})
	var batch pgx.Batch
	batch.Queue(insert, mode, 2)
	batch.Queue(insert, mode, 3)
	_, copyErr := db.CopyFrom(ctx, pgx.Identifier{"item"}, []string{"mode", "n"}, pgx.CopyFromRows([][]any{{mode, 4}}))
	return errors.Join(err, copyErr, db.SendBatch(ctx, &batch).Close())
}

func sqlState(err error) string {
	if cause, ok := errors.AsType[*pgconn.PgError](err); ok {
		return cause.Code
	}
	return ""
}

func TestLibPQ(t *testing.T) {
	p := newPool(t)
	ctx := p.context()
	listeners := make([]*pq.Listener, 8)
	for i := range listeners {
		listeners[i] = pq.NewListener(p.dsn(), 10*time.Millisecond, time.Second, nil)
		defer func() { must(t, listeners[i].Close()) }()
		must(t, listeners[i].Listen("Items"))
		must(t, listeners[i].Listen("dropped"))
		must(t, listeners[i].Unlisten("dropped"))
		must(t, listeners[i].Ping())
	}
	db, err := sql.Open("postgres", p.dsn())
	must(t, err)
	defer func() { must(t, db.Close()) }()
	_, err = db.ExecContext(ctx, "CREATE TABLE item(n int)")
	must(t, err)
	announce, err := db.PrepareContext(ctx, "SELECT pg_notify('dropped', ''), pg_notify('Items', (sum(n) + $1)::text) FROM item")
	must(t, err)

	for round := 1; round <= 10; round++ {
		tx, err := db.BeginTx(ctx, nil)
		must(t, err)
		rows, err := tx.PrepareContext(ctx, "COPY item(n) FROM STDIN")
		must(t, err)
		_, err = rows.ExecContext(ctx, 10)
		must(t, errors.Join(err, rows.Close(), tx.Commit()))
		_, err = announce.ExecContext(ctx, 1)
		must(t, err)
		for _, listener := range listeners {
			select {
			case notification := <-listener.Notify:
				if notification == nil {
					t.Fatal("the listener had to reconnect")
				}
				equal(t, notification.Extra, fmt.Sprint(10*round+1))
			case <-ctx.Done():
				t.Fatal("no notification")
			}
		}
	}
}
