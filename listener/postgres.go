package listener

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/internal/notification"
	"github.com/pgherald/pgherald/wire"
)

const (
	silenceTimeout = 10 * time.Second
	// readBufferSize is also the limit on a message. Notifications are under 33 kB at any block size.
	readBufferSize = 64 << 10
)

// SQL_ASCII turns conversion off, so that no payload can fail it. The timeouts
// are those that a role or database may have set, where this version has them.
const prepareSession = `SET client_encoding = 'SQL_ASCII'; SET application_name = 'pgherald listener';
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
		return newPostgresLink(socket), nil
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
}

func newPostgresLink(socket net.Conn) *postgresLink {
	return &postgresLink{socket: socket, in: bufio.NewReaderSize(socket, readBufferSize)}
}

func (p *postgresLink) Send(listen, unlisten []string) error {
	message := wire.Append(nil, 'S')
	if len(listen)+len(unlisten) > 0 {
		message = wire.Append(nil, 'Q', statements("UNLISTEN", unlisten), statements("LISTEN", listen), "\x00")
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
	for {
		frame, err := p.next(sink)
		if err != nil {
			return nil, err
		}
		switch frame[0] {
		case 'A':
			if _, ok := notification.Parse(frame); !ok {
				return nil, errors.New("malformed notification from Postgres")
			}
			sink.Notification(frame)
		case 'E':
			var response pgproto3.ErrorResponse
			if err := response.Decode(frame[wire.HeaderSize:]); err != nil {
				return nil, fmt.Errorf("malformed error from Postgres: %w", err)
			}
			cause := pgconn.ErrorResponseToPgError(&response)
			if cause.SeverityUnlocalized != "ERROR" {
				return nil, cause
			}
			cause.Position = 0 // It points into a query that the caller never saw.
			refusal = cause
		case 'Z':
			return refusal, nil
		}
	}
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
	if p.in.Buffered() < size {
		sink.Flush()
		if err := p.socket.SetReadDeadline(time.Now().Add(silenceTimeout)); err != nil {
			return nil, err
		}
	}
	data, err := p.in.Peek(size)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, fmt.Errorf("no answer from Postgres for %v", silenceTimeout)
	}
	return data, err
}

func (p *postgresLink) Close() {
	// Terminate only spares Postgres's log a complaint, so it is not waited for.
	_ = p.socket.SetWriteDeadline(time.Now().Add(100 * time.Millisecond))
	_, _ = p.socket.Write(wire.Append(nil, 'X'))
	_ = p.socket.Close()
}
