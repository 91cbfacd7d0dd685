package outbox

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pglogrepl"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"golang.org/x/sync/errgroup"
)

// idleStoreBytes of other tables' WAL are worth a checkpoint without waiting for the timer.
const idleStoreBytes = 4 << 20

// stream is a running replication connection. One goroutine reads and decodes, one
// delivers, and one reports to the server, which so hears from us while the others wait.
type stream struct {
	sender *sender
	socket net.Conn
	reader *pgproto3.Frontend

	mu   sync.Mutex
	next batch // grows while the batch before it is delivered

	ready  chan struct{} // next should be delivered
	taken  chan struct{} // next has room again
	moved  chan struct{} // stored should be reported
	stored atomic.Uint64 // the checkpoint's LSN, and all that the server is ever told
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// startStream returns a connection on which the server has begun to send.
func (w *walSource) startStream(ctx context.Context) (_ *pgconn.HijackedConn, err error) {
	conn, err := w.connectReplication(ctx)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			hangUp(conn)
		}
	}()
	ctx, cancel := context.WithTimeout(ctx, statementLimit)
	defer cancel()
	err = pglogrepl.StartReplication(ctx, conn, w.slot, w.checkpoint.lsn, pglogrepl.StartReplicationOptions{
		PluginArgs: []string{"proto_version '1'", fmt.Sprintf("publication_names '%s'", objectName(w.settings.Name)),
			fmt.Sprintf("messages '%t'", w.table.partitioned)},
	})
	if err != nil {
		return nil, fmt.Errorf("start replication: %w", err)
	}
	// Postgres silently starts later than asked if the slot is ahead. Now that we hold it, it cannot move.
	if err := w.use(ctx, w.verify); err != nil {
		return nil, err
	}
	return conn.Hijack()
}

func (w *walSource) run(ctx context.Context, to *sender) error {
	if err := w.use(ctx, w.enableFailover); err != nil {
		return fmt.Errorf("make the replication slot a failover slot: %w", err)
	}
	if err := to.drainPending(ctx); err != nil { // a backfill
		return err
	}
	hijacked, err := w.startStream(ctx)
	if err != nil {
		return err
	}
	st := &stream{
		sender: to, socket: hijacked.Conn, reader: hijacked.Frontend, next: batch{end: w.checkpoint},
		ready: make(chan struct{}, 1), taken: make(chan struct{}, 1), moved: make(chan struct{}, 1),
	}
	st.stored.Store(uint64(w.checkpoint.lsn))
	decoder := newDecoder(w.settings, w.table.oid, w.checkpoint)
	w.enter(stateRelaying)

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return st.read(ctx, decoder) })
	group.Go(func() error { return st.deliver(ctx) })
	group.Go(func() error { return st.report(ctx) })
	group.Go(func() error {
		<-ctx.Done()
		return st.socket.Close()
	})
	if err = group.Wait(); errors.Is(err, errDiverged) {
		return w.gap("%v", err)
	}
	return err
}

func (st *stream) read(ctx context.Context, decoder *decoder) error {
	for {
		if st.reader.ReadBufferLen() == 0 {
			// Each report asks for an answer, so a living server is never this quiet.
			if err := st.socket.SetReadDeadline(time.Now().Add(statementLimit)); err != nil {
				return err
			}
		}
		message, err := st.reader.Receive()
		if err != nil {
			return fmt.Errorf("read the WAL: %w", err)
		}
		switch m := message.(type) {
		case *pgproto3.CopyData:
			err = st.handle(ctx, decoder, m.Data)
		case *pgproto3.ErrorResponse:
			err = pgconn.ErrorResponseToPgError(m)
		case *pgproto3.CopyDone, *pgproto3.CommandComplete:
			err = errors.New("the server ended the stream")
		}
		if err != nil {
			return fmt.Errorf("read the WAL: %w", err)
		}
	}
}

func (st *stream) handle(ctx context.Context, decoder *decoder, data []byte) error {
	if len(data) == 0 {
		return errors.New("empty replication message")
	}
	switch data[0] {
	case pglogrepl.XLogDataByteID:
		xlog, err := pglogrepl.ParseXLogData(data[1:])
		if err != nil {
			return err
		}
		if due, err := decoder.decode(xlog); err != nil || !due {
			return err
		}
		return st.add(ctx, decoder.take())
	case pglogrepl.PrimaryKeepaliveMessageByteID:
		keepalive, err := pglogrepl.ParsePrimaryKeepaliveMessage(data[1:])
		if err != nil {
			return err
		}
		if decoder.keepalive(keepalive.ServerWALEnd) {
			err = st.add(ctx, decoder.take())
		}
		if keepalive.ReplyRequested {
			// A server that shuts down asks until all is confirmed. Trying to store
			// the position fails then, and we hang up instead of keeping it waiting.
			signal(st.ready)
			signal(st.moved)
		}
		return err
	}
	return nil
}

// add appends a piece to the next batch, and waits while that is full.
func (st *stream) add(ctx context.Context, piece batch) error {
	st.mu.Lock()
	if len(st.next.events) == 0 {
		st.next = piece
	} else {
		st.next.events = append(st.next.events, piece.events...)
		st.next.xids = append(st.next.xids, piece.xids...)
		st.next.bytes += piece.bytes
		st.next.end = piece.end
	}
	full := st.next.full()
	st.mu.Unlock()

	// Storing a position writes WAL, which advances the position: so not every advance is stored.
	if len(piece.events) > 0 || uint64(piece.end.lsn) >= st.stored.Load()+idleStoreBytes {
		signal(st.ready)
	}
	for full {
		select {
		case <-st.taken:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		st.mu.Lock()
		full = st.next.full()
		st.mu.Unlock()
	}
	return nil
}

func (st *stream) deliver(ctx context.Context) error {
	idle := time.NewTicker(st.sender.pacing.idleStore)
	defer idle.Stop()
	for {
		select {
		case <-st.ready:
		case <-idle.C:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		st.mu.Lock()
		b := st.next
		st.next = batch{end: b.end}
		st.mu.Unlock()
		signal(st.taken)

		if b.end == st.sender.checkpoint {
			continue
		}
		if err := st.sender.deliver(ctx, &b); err != nil {
			return err
		}
		// Under a steady load the heartbeat's reports are enough.
		if previous := st.stored.Swap(uint64(b.end.lsn)); len(b.events) == 0 || uint64(b.end.lsn) >= previous+idleStoreBytes {
			signal(st.moved)
		}
	}
}

func (st *stream) report(ctx context.Context) error {
	tick := time.NewTicker(st.sender.pacing.heartbeat)
	defer tick.Stop()
	for answer := true; ; {
		if _, err := st.socket.Write(statusUpdate(st.stored.Load(), answer)); err != nil {
			return fmt.Errorf("report the checkpoint: %w", err)
		}
		select {
		case <-tick.C:
			answer = true
		case <-st.moved:
			answer = false
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// statusUpdate encodes a standby status update. pglogrepl's own needs a
// connection that nobody is reading from.
func statusUpdate(lsn uint64, answer bool) []byte {
	const length = 4 + 1 + 4*8 + 1
	message := []byte{'d', 0, 0, 0, length, pglogrepl.StandbyStatusUpdateByteID}
	for range 3 { // written, flushed, applied
		message = binary.BigEndian.AppendUint64(message, lsn)
	}
	clock := time.Since(time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC))
	message = binary.BigEndian.AppendUint64(message, uint64(clock.Microseconds()))
	if answer {
		return append(message, 1)
	}
	return append(message, 0)
}
