package jobqueue

import (
	"context"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/scheduler"
)

// A listener that hears nothing pings this often, and gives up on an answer after answerTimeout.
const (
	pingEvery     = 5 * time.Second
	answerTimeout = 10 * time.Second
)

// leases are the attempts from their claim until their result is stored.
type leases struct {
	mu   sync.Mutex
	held map[claim]*attempt
}

func (l *leases) add(attempts []*attempt) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, a := range attempts {
		l.held[a.claim] = a
	}
}

func (l *leases) remove(attempts []*attempt) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, a := range attempts {
		delete(l.held, a.claim)
	}
}

// lose stops extending a lease, and tells the handler. Needs mu.
func (l *leases) lose(a *attempt) {
	delete(l.held, a.claim)
	// Its own transaction may be what ended the lease, and it may have more to do.
	if !a.completedItself.Load() {
		a.cancel(ErrLeaseLost)
	}
}

// listen wakes the runners and extends the leases, until its connection fails.
func (w *Worker) listen(ctx context.Context) error {
	conn, err := w.connect(ctx, func(_ *pgconn.PgConn, n *pgconn.Notification) {
		if r := w.runners[n.Channel]; r != nil {
			r.ring()
		}
	})
	if err != nil {
		return err
	}
	defer scheduler.Close(conn)
	if err := w.subscribe(ctx, conn); err != nil {
		return err
	}
	for {
		if err := w.heartbeat(ctx, conn); err != nil {
			return err
		}
		for next := time.Now().Add(min(w.config.Lease/4, pingEvery)); time.Now().Before(next); {
			if err := scheduler.Await(ctx, conn, next); err != nil {
				return err
			}
		}
	}
}

func (w *Worker) subscribe(ctx context.Context, conn *pgx.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	for channel, r := range w.runners {
		// A pooler that needs polling would give the LISTEN, and its notifications, to other clients.
		if w.config.PollInterval == 0 {
			if _, err := conn.Exec(ctx, "LISTEN "+channel); err != nil {
				return err
			}
		}
		r.ring() // for whatever rang while nobody listened
	}
	return nil
}

// heartbeat extends the leases of which an eighth has passed, so that short jobs cost none.
func (w *Worker) heartbeat(ctx context.Context, conn *pgx.Conn) error {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	now := time.Now()
	var due []*attempt
	var ids []int64
	var numbers []int32
	w.leases.mu.Lock()
	for _, a := range w.leases.held {
		hung := w.config.Timeout > 0 && now.Sub(a.started) > w.config.Timeout
		if !hung && now.Sub(a.renewed) > w.config.Lease/8 {
			due, ids, numbers = append(due, a), append(ids, a.id), append(numbers, a.number)
		}
	}
	w.leases.mu.Unlock()
	if len(due) == 0 {
		return conn.Ping(ctx)
	}

	lost := map[claim]bool{}
	err := scheduler.Transact(ctx, conn, func(batch *pgx.Batch) {
		batch.Queue("SELECT * FROM pgherald._extend_many($1, $2, $3::bigint * interval '1 microsecond')",
			ids, numbers, w.config.Lease.Microseconds()).Query(collectClaims(lost))
	})
	if err != nil {
		return err
	}
	w.leases.mu.Lock()
	defer w.leases.mu.Unlock()
	for _, a := range due {
		if a.renewed = now; lost[a.claim] {
			w.leases.lose(a)
		}
	}
	return nil
}

// watchLeases stops the handlers whose leases could not be extended: by now their jobs may be running elsewhere.
func (w *Worker) watchLeases(ctx context.Context) {
	for wait := w.config.Lease; pause(ctx, wait); {
		wait = w.config.Lease
		w.leases.mu.Lock()
		for _, a := range w.leases.held {
			if left := w.config.Lease - time.Since(a.renewed); left > 0 {
				wait = min(wait, left)
			} else {
				w.leases.lose(a)
			}
		}
		w.leases.mu.Unlock()
		wait = min(wait, w.config.Lease/4) // a claim in flight counts its lease from when it was sent
	}
}

func collectClaims(into map[claim]bool) func(pgx.Rows) error {
	return func(rows pgx.Rows) error {
		var c claim
		_, err := pgx.ForEachRow(rows, []any{&c.id, &c.number}, func() error {
			into[c] = true
			return nil
		})
		return err
	}
}
