package published

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/jackc/pgx/v5"
)

// noEpoch stands for a bare position, which cannot be checked.
const noEpoch = -1

// HistoryOptions configure a History.
type HistoryOptions struct {
	// Connect is asked at each connection, since the primary may move.
	Connect func(database string) *pgx.ConnConfig
	// Limit bounds the bytes of all pages. One query of each database, about 5 MiB, may pass it.
	Limit func() int64
	// Account is told of each change in those bytes.
	Account func(change int64)
}

// History reads what pgherald.publish has kept, for any number of feeds and databases.
type History struct {
	connect func(database string) *pgx.ConnConfig
	pages   lender
	ctx     context.Context // ends at Close
	stop    context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex // also guards the readers' queues
	readers map[string]*reader
}

// NewHistory does no I/O. The History must be closed.
func NewHistory(options HistoryOptions) *History {
	h := &History{connect: options.Connect, readers: map[string]*reader{}}
	h.pages = lender{limit: options.Limit, account: options.Account, shared: map[pageKey]*page{}, loans: map[*loan]struct{}{}}
	h.ctx, h.stop = context.WithCancel(context.Background())
	return h
}

// Close fails every question, and waits for the connections to end.
func (h *History) Close() {
	h.mu.Lock()
	h.stop()
	h.mu.Unlock()
	h.running.Wait()
}

// QueryError is a failure to get an answer from Postgres, as opposed to a Sink's error.
type QueryError struct{ error }

func (e QueryError) Unwrap() error { return e.error }

// place is where a feed stands in one channel.
type place struct {
	channel      string
	epoch, after int64
}

// answer is what _read_pages says of a place.
type answer struct {
	epoch, after, pruned, last int64
	sequencer                  uint32
	fault                      string
	converted                  bool // the database's encoding is not UTF-8
}

type questionKind int

const (
	conversion questionKind = iota
	check
	pageRead
	questionKinds
)

// question waits in a reader's queue. The reader fills in the rest, and then closes done.
type question struct {
	ctx    context.Context // the asker's
	kind   questionKind
	places []place
	run    func(context.Context, *pgx.Conn) error // of a conversion
	done   chan struct{}

	answers []answer
	loan    *loan
	err     error
}

// ask may leave a loan behind when ctx ends. It is recalled like any other.
func (h *History) ask(ctx context.Context, database string, q *question) error {
	q.ctx, q.done = ctx, make(chan struct{})
	h.enqueue(database, q)
	select {
	case <-q.done:
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-h.ctx.Done():
		return QueryError{errors.New("pgherald is shutting down")}
	}
	if q.err != nil {
		return QueryError{fmt.Errorf("read the history of channels: %w", q.err)}
	}
	return nil
}

func (h *History) enqueue(database string, q *question) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ctx.Err() != nil {
		return
	}
	r := h.readers[database]
	if r == nil {
		r = &reader{History: h, database: database, asked: make(chan struct{}, 1)}
		h.readers[database] = r
		h.running.Go(r.run)
	}
	r.queues[q.kind] = append(r.queues[q.kind], q)
	select {
	case r.asked <- struct{}{}:
	default:
	}
}

func (h *History) check(ctx context.Context, database string, places []place) ([]answer, error) {
	q := &question{kind: check, places: places}
	if err := h.ask(ctx, database, q); err != nil {
		return nil, err
	}
	return q.answers, nil
}

// read lends the messages that follow a place. The loan is nil if there are none.
func (h *History) read(ctx context.Context, database string, at place) (answer, *loan, error) {
	q := &question{kind: pageRead, places: []place{at}}
	if err := h.ask(ctx, database, q); err != nil {
		return answer{}, nil, err
	}
	return q.answers[0], q.loan, nil
}

// Convert has Postgres turn texts from UTF-8 into the database's encoding, or back. It returns nil
// if the database needs no conversion. It runs none of the schema's code, so it suits any database.
func (h *History) Convert(ctx context.Context, database string, texts [][]byte, toUTF8 bool) ([][]byte, error) {
	var converted [][]byte
	q := &question{kind: conversion, run: func(ctx context.Context, conn *pgx.Conn) error {
		if !needsConversion(conn) {
			return nil
		}
		from, to := "UTF8", conn.PgConn().ParameterStatus("server_encoding")
		if toUTF8 {
			from, to = to, from
		}
		const convertAll = "SELECT array_agg(convert(text, $2, $3) ORDER BY n) FROM unnest($1::bytea[]) WITH ORDINALITY texts(text, n)"
		return conn.QueryRow(ctx, convertAll, texts, from, to).Scan(&converted)
	}}
	if err := h.ask(ctx, database, q); err != nil {
		return nil, err
	}
	return converted, nil
}

func needsConversion(conn *pgx.Conn) bool {
	encoding := conn.PgConn().ParameterStatus("server_encoding")
	return encoding != "UTF8" && encoding != "SQL_ASCII"
}
