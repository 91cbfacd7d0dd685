package netloop

import (
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

var buffers = sync.Pool{New: func() any { return new([readSize]byte) }}

// goroutinePoller runs a goroutine for each direction in which a socket waits.
type goroutinePoller struct{ running *sync.WaitGroup }

func (p *goroutinePoller) stop() {}

func (p *goroutinePoller) add(s *Socket) (watch, error) {
	file := os.NewFile(uintptr(s.fd), "socket")
	raw, err := file.SyscallConn()
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return &goroutineWatch{running: p.running, socket: s, file: file, raw: raw}, nil
}

type goroutineWatch struct {
	running     *sync.WaitGroup
	socket      *Socket
	file        *os.File
	raw         syscall.RawConn
	read, write direction
}

type direction struct {
	wanted  atomic.Bool
	watched bool // a goroutine runs; guarded by the socket's lock
}

func (w *goroutineWatch) want(read, write bool) error {
	if w.read.want(read) {
		w.running.Go(func() { w.serve(&w.read, w.raw.Read, unix.POLLIN, w.readable) })
	}
	if w.write.want(write) {
		w.running.Go(func() { w.serve(&w.write, w.raw.Write, unix.POLLOUT, w.socket.writable) })
	}
	return nil
}

// want reports whether a goroutine must be started.
func (d *direction) want(wanted bool) bool {
	d.wanted.Store(wanted)
	start := wanted && !d.watched
	d.watched = d.watched || wanted
	return start
}

func (w *goroutineWatch) serve(d *direction, await func(func(uintptr) bool) error, event int16, act func()) {
	probe := []unix.PollFd{{Events: event}}
	ready := func(fd uintptr) bool {
		probe[0].Fd = int32(fd)
		n, err := unix.Poll(probe, 0)
		return n > 0 || err != nil
	}
	for w.stillWanted(d) && await(ready) == nil {
		if d.wanted.Load() {
			act()
		}
	}
}

func (w *goroutineWatch) stillWanted(d *direction) bool {
	w.socket.mu.Lock()
	defer w.socket.mu.Unlock()
	d.watched = d.wanted.Load()
	return d.watched
}

func (w *goroutineWatch) readable() {
	buffer := buffers.Get().(*[readSize]byte)
	defer buffers.Put(buffer)
	w.socket.readable(buffer[:])
	w.socket.handler.Respond()
}

func (w *goroutineWatch) close() { _ = w.file.Close() }
