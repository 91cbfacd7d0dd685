package wire_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/internal/auth/handshake"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/wire"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

const v30 = 3 << 16

var (
	sslRequest = packet(80877103, "")
	gssRequest = packet(80877104, "")
	plainLogin = startup(v30, "user", "postgres")
)

func packet(code uint32, body string) string {
	head := binary.BigEndian.AppendUint32(nil, uint32(8+len(body)))
	return string(binary.BigEndian.AppendUint32(head, code)) + body
}

func startup(version uint32, pairs ...string) string {
	return packet(version, strings.Join(append(pairs, "\x00"), "\x00"))
}

// memoryConn plays input and records what is written.
type memoryConn struct {
	net.Conn
	input  io.Reader
	output bytes.Buffer
}

func (c *memoryConn) Read(p []byte) (int, error)  { return c.input.Read(p) }
func (c *memoryConn) Write(p []byte) (int, error) { return c.output.Write(p) }
func (c *memoryConn) Close() error                { return nil }
func (c *memoryConn) LocalAddr() net.Addr         { return &net.TCPAddr{} }

func negotiate(input string) (*wire.Startup, error) {
	_, result, err := wire.Negotiate(context.Background(), &memoryConn{input: strings.NewReader(input)}, nil)
	return result, err
}

type outcome struct {
	conn net.Conn
	err  error
}

// serveOne negotiates with one client, and ends with the error or ReadyForQuery.
func serveOne(t *testing.T, network, address string, config *tls.Config) (net.Conn, <-chan outcome) {
	t.Helper()
	listener, err := net.Listen(network, address)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = listener.Close() }()
	client := dial(t, network, listener.Addr().String())
	raw, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	result := make(chan outcome, 1)
	go func() {
		conn, _, err := wire.Negotiate(t.Context(), raw, config)
		reply := wire.Append(nil, 'Z', "I")
		if err != nil {
			reply = wire.AppendError(nil, "FATAL", err)
		}
		_, _ = conn.Write(reply)
		result <- outcome{conn, err}
		_, _ = io.Copy(io.Discard, raw) // unread input would turn the close into a reset
		_ = raw.Close()
	}()
	return client, result
}

func serve(t *testing.T, config *tls.Config) net.Conn {
	t.Helper()
	client, _ := serveOne(t, "tcp", "127.0.0.1:0", config)
	return client
}

func dial(t *testing.T, network, address string) net.Conn {
	t.Helper()
	conn, err := net.Dial(network, address)
	if err != nil {
		t.Fatal(err)
	}
	_ = conn.SetDeadline(time.Now().Add(pgtest.Patience))
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func send(t *testing.T, conn net.Conn, data string) {
	t.Helper()
	if _, err := io.WriteString(conn, data); err != nil {
		t.Fatal(err)
	}
}

// request sends a request for encryption and checks the one-byte answer.
func request(t *testing.T, conn net.Conn, data string, want byte) {
	t.Helper()
	send(t, conn, data)
	var answer [1]byte
	if _, err := io.ReadFull(conn, answer[:]); err != nil || answer[0] != want {
		t.Fatalf("answer %q, %v; want %q", answer, err, want)
	}
}

// replies describes what a server says up to ReadyForQuery or an error.
func replies(conn net.Conn) string {
	var text string
	for {
		kind, body, err := handshake.ReadMessage(conn, 1<<20)
		switch {
		case err != nil:
			return text + "closed"
		case kind == 'Z':
			return text + "ready"
		case kind == 'v':
			text += fmt.Sprintf("version %d.%d, %d unknown %q; ", body[1], body[3], body[7], body[8:])
		case kind == 'D':
			text += fmt.Sprintf("row %q; ", body)
		case kind == 'E':
			var response pgproto3.ErrorResponse
			_ = response.Decode(body)
			return strings.TrimSpace(text + response.Code + " " + response.Message + " " + response.Hint)
		}
	}
}

func postgresMajor(t *testing.T) (major int) {
	t.Helper()
	conn := pgtest.Connect(t, pgtest.Shared(t).DSN("postgres"))
	if err := conn.QueryRow(t.Context(), "SELECT current_setting('server_version_num')::int / 10000").Scan(&major); err != nil {
		t.Fatal(err)
	}
	return major
}
