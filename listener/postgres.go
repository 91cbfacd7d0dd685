package listener

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/internal/notification"
	"github.com/pgherald/pgherald/wire"
)

const (
	silenceTimeout = 10 * time.Second
	// silenceStep is the unit in which silence is counted, so that a process that was frozen does not take that time for it.
	silenceStep = silenceTimeout / 4
	// statementAllowance is added to the timeout for each LISTEN or UNLISTEN of the round under way.
	statementAllowance = 4 * time.Millisecond
	// readBufferSize is also the limit on a message. Notifications are under 33 kB at any block size.
	readBufferSize = 64 << 10
)

// SQL_ASCII turns conversion off, so that no payload can fail it. The timeouts
// are those that a role or database may have set, where this version has them.
const prepareSession = `SET client_encoding = 'SQL_ASCII'; SET application_name = 'pgherald listener'; SET synchronous_commit = off;
SELECT pg_catalog.set_config(name, '0', false) FROM pg_catalog.pg_settings
WHERE name IN ('statement_timeout', 'lock_timeout', 'idle_session_timeout', 'transaction_timeout')`

// Postgres returns a Dialer for a database. Channels and payloads are bytes in
// the database's encoding. The connection's application_name is "pgherald listener".
func Postgres(connect func(ctx context.Context, database string) (*pgconn.PgConn, error), database string) Dialer {
	return func(ctx context.Context) (Link, error) {
		conn, err := connect(ctx, database)
		if err != nil {
			return nil, err
		}
		socket, err := takeSocket(ctx, conn)
		if err != nil {
			_ = conn.Close(ctx) // The first error is the cause.
			return nil, err
		}
		return newPostgresLink(socket, conn.ParameterStatus("server_version")), nil
	}
}

func takeSocket(ctx context.Context, conn *pgconn.PgConn) (net.Conn, error) {
	if err := conn.Exec(ctx, prepareSession).Close(); err != nil {
		return nil, err
	}
	if err := conn.SyncConn(ctx); err != nil {
		return nil, err
	}
	hijacked, err := conn.Hijack()
	if err != nil {
		return nil, err
	}
	return hijacked.Conn, nil
}

type postgresLink struct {
	socket net.Conn
	in     *bufio.Reader
	marker marker
	// These tell Receive of the round under way.
	marked    atomic.Bool
	allowance atomic.Int64 // for its work, as a time.Duration
	// markerDue is set while only the marker is missing; Receive's only.
	markerDue bool
}

func newPostgresLink(socket net.Conn, serverVersion string) *postgresLink {
	return &postgresLink{socket: socket, in: bufio.NewReaderSize(socket, readBufferSize), marker: newMarker(serverVersion)}
}

// Send sends a query or a bare Sync, and perhaps the marker's query behind it.
func (p *postgresLink) Send(listen, unlisten []string) error {
	message := wire.Append(nil, 'S')
	if count := len(listen) + len(unlisten); count > 0 {
		message = wire.Append(nil, 'Q', statements("UNLISTEN", unlisten), statements("LISTEN", listen), "\x00")
		p.allowance.Store(int64(time.Duration(count) * statementAllowance))
	}
	if sql := p.marker.query(len(listen) > 0); sql != "" {
		message = wire.Append(message, 'Q', sql, "\x00")
		p.marked.Store(true)
	}
	_, err := p.socket.Write(message)
	return err
}

// statements quotes each channel. A name that no session can listen on becomes a
// statement that fails, since Postgres would cut it short and listen on another.
func statements(verb string, channels []string) string {
	var sql strings.Builder
	for _, channel := range channels {
		if notification.CheckChannel(channel) != nil {
			channel = ""
		}
		sql.WriteString(verb + ` "` + strings.ReplaceAll(channel, `"`, `""`) + `";`)
	}
	return sql.String()
}

func (p *postgresLink) Receive(sink Sink) (refusal, err error) {
	heard := false
	if refusal, err = p.reply(sink, &heard); err != nil {
		return nil, err
	}
	if p.allowance.Store(0); !p.marked.Swap(false) {
		return refusal, nil
	}
	switch failure, err := p.reply(sink, &heard); {
	case err != nil:
		return nil, err
	case failure != nil && (refusal != nil || !p.marker.always):
		return refusal, nil
	case failure != nil:
		return nil, fmt.Errorf("cannot send the notification that serves as a barrier: %w", failure)
	}
	p.markerDue = true
	for !heard && err == nil {
		_, _, err = p.receive(sink, &heard)
	}
	p.markerDue = false
	return refusal, err
}

// reply reads up to a ReadyForQuery.
func (p *postgresLink) reply(sink Sink, heardMarker *bool) (refusal, err error) {
	for {
		kind, cause, err := p.receive(sink, heardMarker)
		if cause != nil {
			refusal = cause
		}
		if err != nil || kind == 'Z' {
			return refusal, err
		}
	}
}

// receive deals with one message.
func (p *postgresLink) receive(sink Sink, heardMarker *bool) (kind byte, refusal *pgconn.PgError, err error) {
	frame, err := p.next(sink)
	if err != nil {
		return 0, nil, err
	}
	switch frame[0] {
	case 'A':
		switch fields, ok := notification.Parse(frame); {
		case !ok:
			return 0, nil, errors.New("malformed notification from Postgres")
		case string(fields.Channel) == p.marker.channel:
			*heardMarker = true
		default:
			sink.Notification(frame)
		}
	case 'E':
		var response pgproto3.ErrorResponse
		if err := response.Decode(frame[wire.HeaderSize:]); err != nil {
			return 0, nil, fmt.Errorf("malformed error from Postgres: %w", err)
		}
		if refusal = pgconn.ErrorResponseToPgError(&response); refusal.SeverityUnlocalized != "ERROR" {
			return 0, nil, refusal
		}
		refusal.Position = 0 // It points into a query that the caller never saw.
	}
	return frame[0], refusal, nil
}

// next returns a message that is valid until the next call.
func (p *postgresLink) next(sink Sink) ([]byte, error) {
	header, err := p.peek(wire.HeaderSize, sink)
	if err != nil {
		return nil, err
	}
	kind, size := wire.Header(header)
	if size < wire.HeaderSize || size > readBufferSize {
		return nil, fmt.Errorf("invalid length %d of message %q from Postgres", size-1, kind)
	}
	frame, err := p.peek(size, sink)
	if err != nil {
		return nil, err
	}
	_, err = p.in.Discard(size)
	return frame, err
}

func (p *postgresLink) peek(size int, sink Sink) ([]byte, error) {
	if p.in.Buffered() >= size {
		return p.in.Peek(size)
	}
	sink.Flush()
	for silent := time.Duration(0); silent < p.patience(); silent += silenceStep {
		if err := p.socket.SetReadDeadline(time.Now().Add(silenceStep)); err != nil {
			return nil, err
		}
		if data, err := p.in.Peek(size); !errors.Is(err, os.ErrDeadlineExceeded) {
			return data, err
		}
	}
	if p.markerDue {
		return nil, errors.New("the connection answers, but notifications do not arrive: something in between drops them, as a pooler in transaction mode does")
	}
	return nil, fmt.Errorf("no answer from Postgres for %v", p.patience())
}

func (p *postgresLink) patience() time.Duration {
	if p.markerDue {
		return markerTimeout
	}
	return silenceTimeout + time.Duration(p.allowance.Load())
}

func (p *postgresLink) Close() {
	// Terminate only spares Postgres's log a complaint, so it is not waited for.
	_ = p.socket.SetWriteDeadline(time.Now().Add(100 * time.Millisecond))
	_, _ = p.socket.Write(wire.Append(nil, 'X'))
	_ = p.socket.Close()
}
