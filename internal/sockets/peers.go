package sockets

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"net"
	"os"
	"sync"
	"time"
)

const (
	// maxPeers bounds the processes that share a port and can reach each other.
	maxPeers       = 16
	maxPeerMessage = 1024
	peerTimeout    = 10 * time.Second
)

// Peers lets the processes that share a port pass each other a short message: a
// cancel request reaches whichever accepts new connections, not the one that has the client.
//
// Each listens on one of a few abstract Unix sockets. Like the port, those belong
// to the network namespace and vanish with their process. They have no
// permissions, so both ends check the other's account. Only Linux has them.
type Peers struct {
	prefix   string
	own      int
	listener net.Listener
}

// JoinPeers joins the processes that give the same name.
func JoinPeers(name string) (*Peers, error) {
	if !hasAbstractSockets {
		return nil, errors.ErrUnsupported
	}
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(name)) // a hash does not fail
	p := &Peers{prefix: fmt.Sprintf("@pgherald/%d/%x/", os.Geteuid(), hash.Sum64())}
	var err error
	for p.own = range maxPeers {
		if p.listener, err = net.Listen("unix", p.address(p.own)); err == nil {
			return p, nil
		}
	}
	return nil, err
}

func (p *Peers) address(number int) string { return fmt.Sprint(p.prefix, number) }

// Serve answers the others until ctx ends. Handle reports whether the message was for this process.
func (p *Peers) Serve(ctx context.Context, handle func(context.Context, []byte) bool) error {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	defer context.AfterFunc(ctx, func() { _ = p.listener.Close() })()
	for ctx.Err() == nil {
		conn, err := p.listener.Accept()
		if err != nil {
			time.Sleep(10 * time.Millisecond) // descriptors have run out, or ctx has ended
			continue
		}
		handlers.Go(func() {
			defer guard(ctx, conn)()
			if !sameAccount(conn) {
				return
			}
			if message, err := io.ReadAll(io.LimitReader(conn, maxPeerMessage)); err == nil && handle(ctx, message) {
				_, _ = conn.Write([]byte{1}) // without it the sender merely asks the others too
			}
		})
	}
	return nil
}

// Send offers the message to the others in turn, and reports whether one has taken it.
func (p *Peers) Send(ctx context.Context, message []byte) bool {
	for number := range maxPeers {
		if number != p.own && offer(ctx, p.address(number), message) {
			return true
		}
	}
	return false
}

func offer(ctx context.Context, address string, message []byte) bool {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", address)
	if err != nil {
		return false
	}
	defer guard(ctx, conn)()
	if !sameAccount(conn) {
		return false
	}
	if _, err := conn.Write(message); err != nil || conn.(*net.UnixConn).CloseWrite() != nil {
		return false
	}
	n, _ := conn.Read(make([]byte, 1))
	return n == 1
}

// guard bounds an exchange, and returns what closes it.
func guard(ctx context.Context, conn net.Conn) (end func()) {
	ctx, cancel := context.WithTimeout(ctx, peerTimeout)
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	return cancel
}
