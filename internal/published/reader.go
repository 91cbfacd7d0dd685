package published

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/scheduler"
)

const (
	queryTimeout = 30 * time.Second
	// readerLinger is how long a connection outlives its last query. Feeds that keep up then hold no backend.
	readerLinger = time.Second
	// roomInterval is how often a reader looks for room while the pages are past their bound.
	roomInterval = 20 * time.Millisecond

	// A page ends with the message that reaches pageBytes.
	pageBytes = 64 << 10
	pageRows  = 256
)

// batchPlaces is, for each kind of question, how many distinct places end a query.
var batchPlaces = [questionKinds]int{check: 2000, pageRead: 500}

// reader answers the questions about one database. It exists while there are some.
type reader struct {
	*History
	database string
	asked    chan struct{}
	queues   [questionKinds][]*question // guarded by mu

	conn    *pgx.Conn // may be nil
	backoff scheduler.Backoff
}

func (r *reader) run() {
	defer func() { scheduler.Close(r.conn) }()
	for r.ctx.Err() == nil {
		served, pause := false, readerLinger
		for kind := range questionKinds {
			if kind == pageRead && r.waits(pageRead) && !r.pages.makeRoom() {
				pause = roomInterval
			} else if batch := r.take(kind); len(batch) > 0 {
				served = true
				r.serve(batch)
			}
		}
		if served {
			continue
		}
		select {
		case <-r.asked:
		case <-r.ctx.Done():
		case <-time.After(pause):
			if r.retire() {
				return
			}
		}
	}
}

func (r *reader) waits(kind questionKind) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.queues[kind]) > 0
}

// retire leaves the database to a new reader, unless a question waits.
func (r *reader) retire() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, queue := range r.queues {
		if len(queue) > 0 {
			return false
		}
	}
	delete(r.readers, r.database)
	return true
}

// take returns the oldest questions of a kind, as many as make one query.
func (r *reader) take(kind questionKind) (batch []*question) {
	r.mu.Lock()
	defer r.mu.Unlock()
	queue, distinct := r.queues[kind], map[place]struct{}{}
	for len(queue) > 0 && (len(batch) == 0 || len(distinct) < batchPlaces[kind]) {
		q := queue[0]
		queue[0], queue = nil, queue[1:]
		if q.ctx.Err() != nil {
			continue
		}
		batch = append(batch, q)
		for _, at := range q.places {
			distinct[at] = struct{}{}
		}
	}
	r.queues[kind] = queue
	return batch
}

func (r *reader) serve(batch []*question) {
	err := r.answer(batch)
	if IsBadData(err) && len(batch) > 1 {
		// Text that cannot be converted must fail only those who asked for it.
		r.serve(batch[:len(batch)/2])
		r.serve(batch[len(batch)/2:])
		return
	}
	var cutOff []*question
	for _, q := range batch {
		if err == nil && q.wasCutOff() {
			cutOff = append(cutOff, q)
			continue
		}
		q.err = err
		close(q.done)
	}
	if len(cutOff) > 0 {
		r.mu.Lock()
		r.queues[pageRead] = slices.Concat(cutOff, r.queues[pageRead])
		r.mu.Unlock()
	}
	if err != nil && !Lasting(err) {
		scheduler.Close(r.conn)
		r.conn = nil
		r.backoff.Sleep(r.ctx)
	}
}

// wasCutOff reports whether the query had returned its most bytes before this page.
func (q *question) wasCutOff() bool {
	return q.kind == pageRead && q.loan == nil && q.answers[0].fault == "" && q.answers[0].after < q.answers[0].last
}

func (r *reader) answer(batch []*question) error {
	ctx, cancel := context.WithTimeout(r.ctx, queryTimeout)
	defer cancel()
	if r.conn == nil || r.conn.IsClosed() {
		if err := r.open(ctx); err != nil {
			return err
		}
	}
	if batch[0].kind == conversion {
		return batch[0].run(ctx, r.conn)
	}
	var places []place
	indexes := map[place]int{}
	for _, q := range batch {
		for _, at := range q.places {
			if _, seen := indexes[at]; !seen {
				indexes[at] = len(places)
				places = append(places, at)
			}
		}
	}
	answers, payloads, err := r.query(ctx, places, batch[0].kind)
	if err != nil {
		return err
	}
	for _, q := range batch {
		q.answers = make([]answer, len(q.places))
		for i, at := range q.places {
			q.answers[i] = answers[indexes[at]]
		}
		if page := payloads[indexes[q.places[0]]]; len(page) > 0 {
			q.loan = r.pages.lend(pageKey{r.database, q.places[0].channel, q.answers[0].epoch, q.answers[0].after, len(page)}, page)
		}
	}
	return nil
}

func (r *reader) query(ctx context.Context, places []place, kind questionKind) (answers []answer, payloads [][][]byte, err error) {
	channels, epochs, afters := make([]string, len(places)), make([]*int64, len(places)), make([]int64, len(places))
	for i := range places {
		channels[i], afters[i] = places[i].channel, places[i].after
		if places[i].epoch != noEpoch {
			epochs[i] = &places[i].epoch
		}
	}
	size := 0
	if kind == pageRead {
		size = pageBytes
	}
	rows, _ := r.conn.Query(ctx, // rows carries the error
		`SELECT reader - 1, epoch, sequencer, coalesce(fault, ''), after, pruned, last, pos IS NOT NULL, payload
		FROM pgherald._read_pages($1, $2, $3, $4, $5)`, channels, epochs, afters, pageRows, size)
	answers, payloads = make([]answer, len(places)), make([][][]byte, len(places))
	var (
		index     int
		row       = answer{converted: needsConversion(r.conn)}
		isMessage bool
		payload   []byte
	)
	columns := []any{&index, &row.epoch, &row.sequencer, &row.fault, &row.after, &row.pruned, &row.last, &isMessage, &payload}
	_, err = pgx.ForEachRow(rows, columns, func() error {
		if index < 0 || index >= len(places) {
			return fmt.Errorf("_read_pages answered reader %d of %d", index+1, len(places))
		}
		answers[index] = row
		if isMessage {
			payloads[index] = append(payloads[index], payload)
		}
		return nil
	})
	return answers, payloads, err
}

func (r *reader) open(ctx context.Context) error {
	config := r.connect(r.database)
	config.RuntimeParams["application_name"] = "pgherald history"
	config.RuntimeParams["search_path"] = "pg_catalog, pg_temp" // The database's owner can set another default.
	config.RuntimeParams["client_encoding"] = "SQL_ASCII"       // No conversion, and no check of bytes that nobody has checked.
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return err
	}
	if needsConversion(conn) {
		if _, err := conn.Exec(ctx, "SET client_encoding = 'UTF8'"); err != nil {
			scheduler.Close(conn)
			return err
		}
	}
	r.conn = conn
	return nil
}
