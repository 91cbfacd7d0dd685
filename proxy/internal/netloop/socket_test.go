package netloop

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// echo sends back what it gets, and stops reading while it has a backlog.
type echo struct {
	mu      sync.Mutex
	socket  *Socket
	pending []byte
	largest int
	ended   chan error
}

func (e *echo) Received(data []byte) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.pending = append(e.pending, data...)
}

func (e *echo) Respond() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.pending) > 0 {
		_ = e.socket.Write(e.pending)
	}
	e.pending, e.largest = nil, max(e.largest, e.socket.Backlog())
	e.socket.Pause(e.socket.Backlog() > 0)
}

func (e *echo) Drained()        { e.Respond() }
func (e *echo) Ended(err error) { e.ended <- err }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// everyWay runs a test on both pollers, with and without TLS. The peer has already sent "early".
func everyWay(t *testing.T, test func(t *testing.T, peer net.Conn, e *echo)) {
	for name, way := range map[string]struct {
		portable string
		secure   bool
	}{"native": {"", false}, "native TLS": {"", true}, "portable": {"1", false}, "portable TLS": {"1", true}} {
		t.Run(name, func(t *testing.T) {
			t.Setenv(PortableVariable, way.portable)
			group, err := NewGroup(2)
			check(t, err)
			defer group.Close()
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			check(t, err)
			peer, err := net.Dial("tcp", listener.Addr().String())
			check(t, err)
			defer func() { _ = peer.Close() }()
			conn, err := listener.Accept()
			check(t, errors.Join(err, listener.Close(), peer.SetDeadline(time.Now().Add(pgtest.Patience))))
			if conn = Wrap(conn); way.secure {
				authority := testcert.NewAuthority(t)
				config := authority.ClientConfig()
				config.ServerName = "localhost"
				conn, peer = tls.Server(conn, authority.Issue(t, "localhost").ServerConfig()), tls.Client(peer, config)
			}
			go func() { _, _ = peer.Write([]byte("xearly")) }()
			_, err = io.ReadFull(conn, make([]byte, 1))
			check(t, err)

			e := &echo{ended: make(chan error, 1)}
			e.socket, err = group.Adopt(conn, e)
			check(t, err)
			defer e.socket.Close()
			e.socket.Start()
			early := make([]byte, 5)
			if _, err = io.ReadFull(peer, early); err != nil || string(early) != "early" {
				t.Fatalf("got %q, %v", early, err)
			}
			test(t, peer, e)
		})
	}
}

func TestBytesPassInOrderThroughABoundedBacklog(t *testing.T) {
	everyWay(t, func(t *testing.T, peer net.Conn, e *echo) {
		sent := make([]byte, 16<<20)
		_, _ = rand.Read(sent)
		go func() { _, _ = peer.Write(sent) }()
		pgtest.Eventually(t, "the socket is full", func() bool { return e.socket.Backlog() > 0 })
		received := make([]byte, len(sent))
		_, err := io.ReadFull(peer, received)
		check(t, errors.Join(err, peer.Close()))
		if ended := <-e.ended; !bytes.Equal(sent, received) || !errors.Is(ended, io.EOF) {
			t.Fatalf("equal = %v, ended with %v", bytes.Equal(sent, received), ended)
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.largest > 4*readSize {
			t.Errorf("the backlog reached %d bytes", e.largest)
		}
	})
}

func TestShutdownDeliversLastWordsDespiteUnreadInput(t *testing.T) {
	everyWay(t, func(t *testing.T, peer net.Conn, e *echo) {
		words := bytes.Repeat([]byte("last words"), 1<<20)
		e.mu.Lock()
		check(t, e.socket.Write(words))
		e.socket.Shutdown(pgtest.Patience)
		e.mu.Unlock()
		_, err := peer.Write([]byte("never read"))
		check(t, err)
		if received, err := io.ReadAll(peer); err != nil || !bytes.Equal(received, words) {
			t.Fatalf("got %d of %d bytes, %v", len(received), len(words), err)
		}
	})
}
