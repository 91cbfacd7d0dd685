// Package handshake has the blocking I/O of a login, on either side of the
// proxy. It buffers nothing, because the socket changes hands afterwards and
// bytes read ahead would be lost.
package handshake

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
)

// ErrLength is the cause when a message's length word is out of bounds.
var ErrLength = errors.New("invalid message length")

// Run calls talk, and interrupts its I/O on conn if ctx ends. It then returns
// the context's error, and leaves conn without a deadline so that the peer can be told.
func Run(ctx context.Context, conn net.Conn, talk func() error) error {
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(interrupted)
		_ = conn.SetDeadline(time.Unix(1, 0)) // fails only if conn is closed, which interrupts too
	})
	err := talk()
	if stop() {
		return err
	}
	<-interrupted
	_ = conn.SetDeadline(time.Time{})
	return ctx.Err()
}

// Serve is Run for a client's connection: a timeout becomes Postgres's error for one.
func Serve(ctx context.Context, conn net.Conn, talk func() error) error {
	err := Run(ctx, conn, talk)
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		timeout := &pgconn.PgError{Severity: "FATAL", Code: "57014", Message: "canceling authentication due to timeout"}
		return fmt.Errorf("%w: %w", timeout, ctx.Err())
	}
	return err
}

// ReadMessage reads one message whose length word is at most limit. With
// ErrLength, kind is valid. A peer that leaves between messages gives io.EOF.
func ReadMessage(r io.Reader, limit int) (kind byte, body []byte, err error) {
	var header [5]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return 0, nil, err
	}
	length := int(int32(binary.BigEndian.Uint32(header[1:])))
	if length < 4 || length > limit {
		return header[0], nil, fmt.Errorf("%w %d for message type %q: it must be between 4 and %d", ErrLength, length, header[0], limit)
	}
	body = make([]byte, length-4)
	if _, err := io.ReadFull(r, body); err != nil {
		return 0, nil, err
	}
	return header[0], body, nil
}

// The codes that open an Authentication message.
const (
	AuthOK           = 0
	AuthCleartext    = 3
	AuthMD5          = 5
	AuthSASL         = 10
	AuthSASLContinue = 11
	AuthSASLFinal    = 12
)
