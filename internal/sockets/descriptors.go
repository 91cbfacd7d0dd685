package sockets

import (
	"context"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Descriptors counts the connections that all ports of a process have accepted, so that
// together they leave descriptors for Postgres. Each port may go over the limit by one.
type Descriptors struct {
	log    *slog.Logger
	limit  atomic.Int64
	taken  atomic.Int64
	warned atomic.Int64 // when, in Unix seconds
}

// NewDescriptors returns a count that has no room until SetLimit.
func NewDescriptors(log *slog.Logger) *Descriptors { return &Descriptors{log: log} }

// SetLimit closes no connection.
func (d *Descriptors) SetLimit(limit int) { d.limit.Store(int64(limit)) }

// Limit is how many connections the ports may have together.
func (d *Descriptors) Limit() int { return int(d.limit.Load()) }

// Accept leaves new connections in the kernel's queue while there is no descriptor for them, or until ctx ends.
// The caller must call Release when it has closed the connection.
func (d *Descriptors) Accept(ctx context.Context, from net.Listener) (net.Conn, error) {
	return d.accept(ctx, from, 0)
}

// Release gives back the descriptor of a connection from Accept.
func (d *Descriptors) Release() { d.taken.Add(-1) }

func (d *Descriptors) accept(ctx context.Context, from net.Listener, overdraft int) (net.Conn, error) {
	for ctx.Err() == nil && d.taken.Load() >= d.limit.Load()+int64(overdraft) {
		d.warn()
		time.Sleep(10 * time.Millisecond)
	}
	conn, err := from.Accept()
	if err == nil {
		d.taken.Add(1)
	}
	return conn, err
}

func (d *Descriptors) warn() {
	last := d.warned.Load()
	if time.Since(time.Unix(last, 0)) > time.Minute && d.warned.CompareAndSwap(last, time.Now().Unix()) {
		d.log.Warn("new connections wait for a descriptor; raise the limit with ulimit -n or LimitNOFILE", "connections", d.taken.Load())
	}
}

// Count returns a listener whose connections release their descriptors by themselves.
// It goes on accepting until the limit is exceeded by overdraft.
func (d *Descriptors) Count(listener net.Listener, overdraft int) net.Listener {
	counted := &countedListener{Listener: listener, descriptors: d, overdraft: overdraft}
	counted.open, counted.stop = context.WithCancel(context.Background())
	return counted
}

type countedListener struct {
	net.Listener
	descriptors *Descriptors
	overdraft   int
	open        context.Context
	stop        context.CancelFunc
}

func (l *countedListener) Accept() (net.Conn, error) {
	conn, err := l.descriptors.accept(l.open, l.Listener, l.overdraft)
	if err != nil {
		return nil, err
	}
	return &countedConn{Conn: conn, descriptors: l.descriptors}, nil
}

func (l *countedListener) Close() error {
	defer l.stop()
	return l.Listener.Close()
}

type countedConn struct {
	net.Conn
	descriptors *Descriptors
	released    sync.Once
}

func (c *countedConn) Close() error {
	defer c.released.Do(c.descriptors.Release)
	return c.Conn.Close()
}
