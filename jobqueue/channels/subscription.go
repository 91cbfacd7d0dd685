package channels

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgherald/pgherald/internal/published"
	"github.com/pgherald/pgherald/internal/scheduler"
	"github.com/pgherald/pgherald/internal/utf8sql"
)

const (
	connectTimeout = 10 * time.Second
	queryTimeout   = 30 * time.Second
	// maxWaiting bounds the notifications, of under 8,000 bytes each, that wait for a slow loop. Beyond it, history serves.
	maxWaiting = 4096
)

// subscription is a place in one channel. After an error it goes on from where it was.
type subscription struct {
	pool    *pgxpool.Pool
	channel string
	start   Start
	deliver func(Message) error

	// These come from the latest read.
	stem      string // of the cursors; empty before the first read
	sequencer uint32 // the only process whose notifications are believed
	position  int64
}

// inbox holds what a connection has heard since the latest read of history began.
type inbox struct {
	filled chan struct{}

	mu       sync.Mutex
	waiting  []*pgconn.Notification
	mustRead bool
}

// add takes a notification, or with nil a reason to read history.
func (in *inbox) add(n *pgconn.Notification) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if n == nil || len(in.waiting) == maxWaiting {
		in.mustRead = true
	} else {
		in.waiting = append(in.waiting, n)
	}
	select {
	case in.filled <- struct{}{}:
	default:
	}
}

// take returns the next notification, or nil. A read covers those that wait, so it drops them.
func (in *inbox) take() (next *pgconn.Notification, mustRead bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.mustRead || len(in.waiting) == 0 {
		mustRead = in.mustRead
		in.waiting, in.mustRead = nil, false
		return nil, mustRead
	}
	next = in.waiting[0]
	in.waiting = in.waiting[1:]
	return next, false
}

// follow works on one connection until that fails. The connection is read all the
// time, since a listener that does not read keeps Postgres from emptying its queue.
func (s *subscription) follow(ctx context.Context) error {
	in := &inbox{filled: make(chan struct{}, 1), mustRead: true}
	conn, err := s.listen(ctx, in)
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

	for err == nil {
		switch next, mustRead := in.take(); {
		case mustRead:
			err = s.read(ctx, in)
		case next != nil:
			err = s.notified(next, in)
		default:
			select {
			case <-in.filled:
			case <-listening.Done():
				err = context.Cause(listening)
			}
		}
	}
	return err
}

func (s *subscription) listen(ctx context.Context, in *inbox) (*pgx.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	conn, err := scheduler.ConnectBeside(ctx, s.pool, func(config *pgx.ConnConfig) {
		config.OnNotification = func(_ *pgconn.PgConn, n *pgconn.Notification) {
			switch n.Channel { // the pool's AfterConnect may listen on others
			case published.EpochChannel:
				in.add(nil)
			case s.channel:
				in.add(n)
			}
		}
		// With on_loss = "warn", pgherald tells of a loss by a warning.
		config.OnNotice = func(_ *pgconn.PgConn, notice *pgconn.Notice) {
			if notice.Code == "08006" || notice.Code == "54000" {
				in.add(nil)
			}
		}
	})
	if err != nil {
		return nil, err
	}
	if _, err := conn.Exec(ctx, "LISTEN "+published.EpochChannel+"; LISTEN "+pgx.Identifier{s.channel}.Sanitize()); err != nil {
		scheduler.Close(conn)
		return nil, err
	}
	return conn, nil
}

func (s *subscription) notified(n *pgconn.Notification, in *inbox) error {
	announced := published.ParseAnnouncement([]byte(n.Payload))
	if n.PID == s.sequencer && announced.Whole && announced.Position == s.position+1 {
		return s.advance(string(announced.Payload))
	}
	if announced.Position > s.position {
		in.add(nil)
	}
	return nil
}

func (s *subscription) cursor() string { return s.stem + strconv.FormatInt(s.position, 10) }

func (s *subscription) advance(payload string) error {
	s.position++
	return s.deliver(Message{Position: s.position, Payload: payload, Cursor: s.cursor()})
}

// pageRow is a row of _read_page, whose first has no payload.
type pageRow struct {
	Stem        string
	Sequencer   int32
	After, Last int64
	Payload     *string
}

// read checks the place, and delivers one page of history.
func (s *subscription) read(ctx context.Context, in *inbox) error {
	isFirst, cursor := s.stem == "", s.start.Cursor
	if !isFirst {
		cursor = s.cursor()
	}
	page, err := s.query(ctx, cursor)
	if err != nil {
		return err
	}
	head := page[0]
	s.stem, s.sequencer, s.position = head.Stem, uint32(head.Sequencer), head.After
	if isFirst && s.start.OnStart != nil {
		if err := s.start.OnStart(s.cursor()); err != nil {
			return startError{err}
		}
	}
	for _, row := range page[1:] {
		if err := s.advance(*row.Payload); err != nil {
			return err
		}
	}
	if s.position < head.Last {
		in.add(nil)
	}
	return nil
}

func (s *subscription) query(ctx context.Context, cursor string) ([]pageRow, error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	rows, _ := utf8sql.Query(ctx, s.pool, // rows carries the error
		"SELECT stem, sequencer, after, last, "+utf8sql.Column("payload")+" FROM pgherald._read_page($1, nullif($2, ''), $3)",
		s.channel, cursor, s.start.Position)
	page, err := pgx.CollectRows(rows, utf8sql.RowTo[pageRow])
	refusal, refused := errors.AsType[*pgconn.PgError](err)
	switch {
	case refused && refusal.Code == "PH003":
		return nil, fmt.Errorf("%w: %s", ErrPruned, refusal.Message)
	case refused && refusal.Code == "PH004":
		return nil, fmt.Errorf("%w: %s", ErrAhead, refusal.Message)
	case err != nil:
		return nil, fmt.Errorf("read history: %w", err)
	}
	return page, nil
}

// startError is the caller's own, so no retry cures it.
type startError struct{ error }

func (e startError) Unwrap() error { return e.error }
