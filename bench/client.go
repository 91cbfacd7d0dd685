package main

import (
	"bufio"
	"context"
	"errors"
	"net"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/wire"
)

// patience is the silence after which a benchmark gives up.
const patience = 30 * time.Second

// client is as light as can be, since thousands of them share the processors with what they measure.
type client struct {
	net.Conn
	reader *bufio.Reader
}

// dial takes further start-up parameters as names and values in turn.
func dial(ctx context.Context, port int, parameters ...string) (*client, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address(port))
	if err != nil {
		return nil, err
	}
	c := &client{conn, bufio.NewReaderSize(conn, 16<<10)}
	parameters = append([]string{"user", "postgres", "database", "postgres"}, parameters...)
	// A start-up packet is a message without its type byte.
	if err := c.exchange(wire.Append(nil, 0, "\x00\x03\x00\x00", strings.Join(parameters, "\x00"), "\x00\x00")[1:]); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return c, nil
}

func (c *client) exec(sql string) error { return c.exchange(wire.Append(nil, 'Q', sql, "\x00")) }

func (c *client) exchange(request []byte) error {
	_ = c.SetDeadline(time.Now().Add(patience))
	defer func() { _ = c.SetDeadline(time.Time{}) }()
	if _, err := c.Write(request); err != nil {
		return err
	}
	for {
		if kind, _, err := c.next(); err != nil || kind == 'Z' {
			return err
		}
	}
}

// next returns a message whose body is valid until the next call.
func (c *client) next() (kind byte, body []byte, err error) {
	frame, err := c.reader.Peek(wire.HeaderSize)
	if err != nil {
		return 0, nil, err
	}
	kind, size := wire.Header(frame)
	if frame, err = c.reader.Peek(size); err != nil {
		return 0, nil, err
	}
	if kind == 'E' {
		return 0, nil, serverError(frame[wire.HeaderSize:])
	}
	_, err = c.reader.Discard(size)
	return kind, frame[wire.HeaderSize:], err
}

// serverError decodes an ErrorResponse or a NoticeResponse.
func serverError(body []byte) error {
	var response pgproto3.ErrorResponse
	if err := response.Decode(body); err != nil {
		return err
	}
	return pgconn.ErrorResponseToPgError(&response)
}

func isLimitExceeded(err error) bool {
	refusal, ok := errors.AsType[*pgconn.PgError](err)
	return ok && refusal.Code == "54000"
}

// crowd is clients that leave together.
type crowd []*client

// join adds clients, and returns them once each has run sql.
func (all *crowd) join(ctx context.Context, port, count int, sql string, parameters ...string) ([]*client, error) {
	for range count {
		c, err := dial(ctx, port, parameters...)
		if err != nil {
			return nil, err
		}
		*all = append(*all, c)
		if err := c.exec(sql); err != nil {
			return nil, err
		}
	}
	return (*all)[len(*all)-count:], nil
}

func (all *crowd) close() {
	for _, c := range *all {
		_ = c.Close()
	}
}
