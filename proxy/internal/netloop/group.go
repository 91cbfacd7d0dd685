package netloop

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// PortableVariable names the environment variable that, if set, selects the
// goroutine poller on Linux too, so that it can be tested there.
const PortableVariable = "PGHERALD_PORTABLE_IO"

const readSize = 64 << 10

// poller tells sockets when they are ready.
type poller interface {
	// add takes over the socket's descriptor.
	add(s *Socket) (watch, error)
	stop()
}

// watch is one socket's place in a poller. Its methods are called with the socket's lock held.
type watch interface {
	want(read, write bool) error
	close()
}

// Group owns the goroutines that watch its sockets.
type Group struct {
	pollers []poller
	next    atomic.Uint32
	running sync.WaitGroup
	open    sync.WaitGroup
	hurry   sync.Map // sockets that linger
}

// NewGroup starts the given number of event loops.
func NewGroup(loops int) (*Group, error) {
	g := &Group{}
	for range loops {
		var p poller = &goroutinePoller{running: &g.running}
		if os.Getenv(PortableVariable) == "" {
			var err error
			if p, err = nativePoller(&g.running); err != nil {
				g.Close()
				return nil, err
			}
		}
		g.pollers = append(g.pollers, p)
	}
	return g, nil
}

// Close ends the group once each of its sockets has been closed by its owner.
func (g *Group) Close() {
	g.hurry.Range(func(s, _ any) bool {
		s.(*Socket).Close()
		return true
	})
	g.open.Wait()
	for _, p := range g.pollers {
		p.stop()
	}
	g.running.Wait()
}

// Conn is a connection that blocks as usual until a Group adopts it.
type Conn struct {
	net.Conn
	socket *Socket
}

// Wrap prepares a TCP or Unix connection for adoption. TLS goes on top of the result.
func Wrap(conn net.Conn) net.Conn { return &Conn{Conn: conn} }

func (c *Conn) Read(p []byte) (int, error) {
	if c.socket == nil {
		return c.Conn.Read(p)
	}
	return c.socket.readForTLS(p)
}

func (c *Conn) Write(p []byte) (int, error) {
	if c.socket == nil {
		return c.Conn.Write(p)
	}
	return len(p), c.socket.send(p)
}

// Adopt takes over conn, which is a result of Wrap or TLS on top of one. On
// success conn must not be used again, and Socket.Start must follow. No callback comes before that.
func (g *Group) Adopt(conn net.Conn, handler Handler) (*Socket, error) {
	s := &Socket{group: g, handler: handler}
	s.tls, _ = conn.(*tls.Conn)
	for {
		outer, ok := conn.(interface{ NetConn() net.Conn })
		if !ok {
			break
		}
		conn = outer.NetConn()
	}
	wrapped, ok := conn.(*Conn)
	if !ok {
		return nil, errors.New("netloop: the connection was not wrapped")
	}
	var err error
	if s.fd, err = duplicate(wrapped.Conn); err != nil {
		return nil, err
	}
	if s.watch, err = g.pollers[int(g.next.Add(1))%len(g.pollers)].add(s); err != nil {
		return nil, err
	}
	g.open.Add(1)
	wrapped.socket, s.original = s, wrapped.Conn
	return s, nil
}

func duplicate(conn net.Conn) (fd int, err error) {
	socket, ok := conn.(syscall.Conn)
	if !ok {
		return 0, fmt.Errorf("netloop: a %T has no descriptor", conn)
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	if closed := raw.Control(func(original uintptr) { fd, err = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0) }); closed != nil {
		return 0, closed
	}
	return fd, os.NewSyscallError("dup", err)
}
