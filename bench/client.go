package main

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"time"

	"github.com/pgherald/pgherald/wire"
)

// patience is the silence after which a benchmark gives up.
const patience = 30 * time.Second

// client is as light as can be, since thousands of them share the processors with what they measure.
type client struct {
	net.Conn
	reader *bufio.Reader
}

func dial(ctx context.Context, port int) (*client, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address(port))
	if err != nil {
		return nil, err
	}
	c := &client{conn, bufio.NewReaderSize(conn, 16<<10)}
	// A start-up packet is a message without its type byte.
	if err := c.exchange(wire.Append(nil, 0, "\x00\x03\x00\x00user\x00postgres\x00database\x00postgres\x00\x00")[1:]); err != nil {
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
		return 0, nil, fmt.Errorf("server error: %q", frame[wire.HeaderSize:])
	}
	_, err = c.reader.Discard(size)
	return kind, frame[wire.HeaderSize:], err
}
