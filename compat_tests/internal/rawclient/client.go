// Package rawclient speaks the Postgres protocol message by message. It is
// built on pgproto3/v2, which shares no code with the proxy, so that a mistake
// in one codec cannot hide behind the same mistake in the other.
package rawclient

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgproto3/v2"
)

// Protocol versions, as in a start-up packet.
const (
	Version30 = 3 << 16
	Version32 = 3<<16 | 2
)

// CancelRequestCode stands in place of the version in a cancel request.
const CancelRequestCode = 80877102

// Client is one connection. Only Close may be called concurrently.
type Client struct {
	Conn     net.Conn
	Reader   *bufio.Reader // for tests that stream a message past the decoder
	Patience time.Duration // bounds each read and write
	Key      []byte        // the body of BackendKeyData
	Status   byte          // of the last ReadyForQuery

	frontend *pgproto3.Frontend
	outbox   []byte
	ledger   ledger
}

// Dial connects and sends nothing.
func Dial(addr string, patience time.Duration) (*Client, error) {
	conn, err := net.DialTimeout("tcp", addr, patience)
	if err != nil {
		return nil, err
	}
	c := &Client{Conn: conn, Reader: bufio.NewReader(conn), Patience: patience}
	c.frontend = pgproto3.NewFrontend(chunks{c.Reader}, nil)
	return c, nil
}

// Connect logs in as the role postgres.
func Connect(addr, database string, patience time.Duration, parameters ...string) (*Client, error) {
	c, err := Dial(addr, patience)
	if err != nil {
		return nil, err
	}
	if err := c.Start(Version30, append([]string{"user", "postgres", "database", database}, parameters...)...).Err(); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// StartupPacket encodes names and values in the order given, which a map would lose.
func StartupPacket(version uint32, parameters ...string) []byte {
	body := binary.BigEndian.AppendUint32(nil, version)
	for _, text := range parameters {
		body = append(append(body, text...), 0)
	}
	return withLength(nil, append(body, 0))
}

// Start sends a start-up packet and returns the reply.
func (c *Client) Start(version uint32, parameters ...string) Messages {
	c.QueueBytes(StartupPacket(version, parameters...))
	c.ledger.sent('S')
	return c.Replies()
}

// Close closes the socket without a Terminate.
func (c *Client) Close() { _ = c.Conn.Close() }

// ProcessID is the one that the server announced.
func (c *Client) ProcessID() uint32 {
	if len(c.Key) < 4 {
		return 0
	}
	return binary.BigEndian.Uint32(c.Key)
}

// Settled reports whether the server owes nothing and a Sync would change nothing.
func (c *Client) Settled() bool {
	return len(c.ledger.owed) == 0 && !c.ledger.unsynced && len(c.outbox) == 0
}

// Queue adds messages to the next write.
func (c *Client) Queue(messages ...pgproto3.FrontendMessage) {
	for _, message := range messages {
		encoded, err := message.Encode(nil)
		if err != nil {
			panic(err) // only a test's own message of over 1 GB
		}
		c.QueueFrame(encoded[0], encoded[5:])
	}
}

// QueueFrame adds a message whose body need not be well formed.
func (c *Client) QueueFrame(kind byte, body []byte) {
	c.outbox = withLength(append(c.outbox, kind), body)
	c.ledger.sent(kind)
}

// QueueBytes adds bytes for which no reply is awaited.
func (c *Client) QueueBytes(data []byte) { c.outbox = append(c.outbox, data...) }

// Send queues messages and writes all that is queued. A failed write shows as Closed at the next read.
func (c *Client) Send(messages ...pgproto3.FrontendMessage) {
	c.Queue(messages...)
	c.write(c.outbox)
	c.outbox = nil
}

func (c *Client) write(data []byte) {
	if len(data) > 0 {
		_ = c.Conn.SetWriteDeadline(time.Now().Add(c.Patience))
		_, _ = c.Conn.Write(data)
	}
}

// Query sends a simple query and returns the reply.
func (c *Client) Query(sql string) Messages { return c.Replies(&pgproto3.Query{String: sql}) }

// Replies sends like Send, then reads until the server owes nothing or asks for COPY data.
func (c *Client) Replies(messages ...pgproto3.FrontendMessage) Messages {
	c.Queue(messages...)
	if data := c.outbox; len(data) > 16<<10 {
		// The replies to a long pipeline can fill the socket before all of it is written.
		var writer sync.WaitGroup
		defer writer.Wait()
		c.outbox = nil
		writer.Go(func() { c.write(data) })
	}
	c.Send()
	return c.readWhile(func(Messages) bool { return c.ledger.waiting() })
}

// Next reads count messages, or fewer if the connection ends.
func (c *Client) Next(count int) Messages {
	return c.readWhile(func(seen Messages) bool { return len(seen) < count })
}

// Rest sends what is queued and reads to the end of the connection.
func (c *Client) Rest() Messages {
	c.Send()
	return c.readWhile(func(Messages) bool { return true })
}

func (c *Client) readWhile(more func(Messages) bool) (seen Messages) {
	for more(seen) {
		m := c.Receive()
		if seen = append(seen, m); m.Last() {
			break
		}
	}
	return seen
}

// Receive reads one message.
func (c *Client) Receive() Message {
	_ = c.Conn.SetReadDeadline(time.Now().Add(c.Patience))
	m, err := c.decode()
	var broken *net.OpError
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return Message{Kind: Silent, Text: "(no reply)"}
	case errors.Is(err, io.EOF), errors.As(err, &broken):
		return Message{Kind: Closed, Text: "(closed)"}
	case err != nil:
		return Message{Kind: Closed, Text: fmt.Sprintf("(unreadable: %v)", err)}
	}
	if c.ledger.received(m.Kind); m.Kind == 'Z' {
		c.ledger.ready(c.Status)
	}
	return m
}

func (c *Client) decode() (Message, error) {
	header, err := c.Reader.Peek(5)
	if err != nil {
		return Message{}, err
	}
	kind, size := header[0], 1+int(binary.BigEndian.Uint32(header[1:]))
	// pgproto3/v2 knows neither the long keys of protocol 3.2 nor NegotiateProtocolVersion.
	if (kind == 'K' || kind == 'v') && size >= 13 && size <= c.Reader.Size() {
		frame, err := chunks{c.Reader}.Next(size)
		if kind == 'v' {
			return Message{Kind: kind, Text: fmt.Sprintf("NegotiateProtocolVersion %q", frame[5:])}, err
		}
		c.Key = frame[5:]
		return Message{Kind: kind, Text: "BackendKeyData"}, err
	}
	decoded, err := c.frontend.Receive()
	if err != nil {
		return Message{}, err
	}
	if ready, ok := decoded.(*pgproto3.ReadyForQuery); ok {
		c.Status = ready.TxStatus
	}
	return describe(kind, decoded, c.ProcessID()), nil
}

// Cancel sends a cancel request and returns when the server has closed that connection.
func Cancel(addr string, key []byte, patience time.Duration) error {
	c, err := Dial(addr, patience)
	if err != nil {
		return err
	}
	defer c.Close()
	c.QueueBytes(withLength(nil, slices.Concat(binary.BigEndian.AppendUint32(nil, CancelRequestCode), key)))
	if reply := c.Rest(); reply[0].Kind != Closed {
		return fmt.Errorf("a cancel request was answered with %v", reply)
	}
	return nil
}

func withLength(dst, body []byte) []byte {
	return append(binary.BigEndian.AppendUint32(dst, uint32(len(body)+4)), body...)
}

type chunks struct{ reader io.Reader }

func (c chunks) Next(size int) ([]byte, error) {
	chunk := make([]byte, size)
	_, err := io.ReadFull(c.reader, chunk)
	return chunk, err
}
