// Package sockets opens the listening sockets, and hands them over to a successor.
//
// Two processes that set SO_REUSEPORT share a port, and the kernel gives each
// new connection to one of them. Closing one's socket resets the connections
// that wait in its queue. So the process that leaves first has its socket drop
// SYN packets, which the clients send again and the other process then gets;
// it accepts what is queued, and only then closes.
package sockets

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// handshakeTime is how long a TCP handshake that has begun is given to reach the accept queue.
const handshakeTime = 250 * time.Millisecond

// probes are needed because listeners are silent for hours: nothing else finds those whose machine has gone.
var probes = net.KeepAliveConfig{Enable: true, Idle: time.Minute, Interval: 10 * time.Second, Count: 6}

// option is an argument of setsockopt.
type option struct{ level, name, value int }

// Listener is a listening socket that can be withdrawn. Accept returns plain TCP or Unix connections.
type Listener struct {
	net.Listener
	addr      net.Addr
	release   func() error // closes the socket, once
	withdrawn atomic.Bool
	closing   sync.Once
	closed    chan struct{}
}

// Resolve reads host:port, where the host * or none means every interface.
func Resolve(address string) (*net.TCPAddr, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, fmt.Errorf("%q is not an address such as 127.0.0.1:6432, [::1]:6432 or *:6432", address)
	}
	return net.ResolveTCPAddr("tcp", strings.TrimPrefix(address, "*"))
}

// ListenTCP listens on address; if shared, beside another process that does the same.
func ListenTCP(ctx context.Context, address *net.TCPAddr, shared bool) (*Listener, error) {
	config, options := keepAlive()
	if shared {
		options = append(options, option{unix.SOL_SOCKET, unix.SO_REUSEPORT, 1})
	}
	// A multipath socket, Go's default, takes no packet filter.
	config.SetMultipathTCP(false)
	config.Control = func(_, _ string, raw syscall.RawConn) error {
		return control(raw, func(fd int) (err error) {
			for _, o := range options {
				err = errors.Join(err, unix.SetsockoptInt(fd, o.level, o.name, o.value))
			}
			return err
		})
	}
	socket, err := config.Listen(ctx, "tcp", address.String())
	if err != nil {
		return nil, err
	}
	return newListener(socket, socket.Addr(), socket.Close), nil
}

func newListener(socket net.Listener, addr net.Addr, release func() error) *Listener {
	return &Listener{Listener: socket, addr: addr, release: sync.OnceValue(release), closed: make(chan struct{})}
}

// Addr is the address at which clients reach the socket.
func (l *Listener) Addr() net.Addr { return l.addr }

// Accept blocks after Withdraw until Close, so that the server above carries on with the clients it has.
func (l *Listener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil && l.withdrawn.Load() {
		<-l.closed
	}
	return conn, err
}

// Close may be called more than once.
func (l *Listener) Close() error {
	l.closing.Do(func() { close(l.closed) })
	return l.release()
}

// Withdraw leaves new connections to the successor. Someone must keep calling Accept meanwhile.
func (l *Listener) Withdraw(ctx context.Context) error {
	var err error
	tcp, isTCP := l.Listener.(*net.TCPListener)
	if isTCP {
		err = dropNewConnections(tcp)
	}
	for wait := handshakeTime; err == nil; wait = 5 * time.Millisecond {
		select {
		case <-ctx.Done():
			err = ctx.Err()
		case <-time.After(wait):
		}
		if !isTCP || queued(tcp) == 0 {
			break
		}
	}
	l.withdrawn.Store(true)
	return errors.Join(err, l.release())
}

func control(raw syscall.RawConn, use func(fd int) error) error {
	var failed error
	err := raw.Control(func(fd uintptr) { failed = use(int(fd)) })
	return errors.Join(err, failed)
}

// DescriptorLimit is how many files the process may have open. The Go runtime
// has raised the soft limit to the hard one before main runs.
func DescriptorLimit() (uint64, error) {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return limit.Cur, err
}
