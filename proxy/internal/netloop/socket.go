package netloop

import (
	"crypto/tls"
	"errors"
	"io"
	"math"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pgherald/pgherald/proxy/internal/bytepool"
	"github.com/pgherald/pgherald/wire"
)

// unsentLimit caps what the kernel accepts beyond the peer's window. It bounds
// kernel memory per stalled peer, and lifting it makes room for last words.
const unsentLimit = 128 << 10

// ScarceRead is how much is read at a time while memory is scarce.
const ScarceRead = 4 << 10

// Handler receives a socket's events, with no lock of this package held. It must not block.
type Handler interface {
	// Received passes bytes that are valid until it returns.
	Received(data []byte)
	// Respond follows Received, after the other ready sockets have had theirs.
	// A write wakes the peer, which often takes the processor and its caches, so
	// writing here rather than in Received lets the reading of a round run hot.
	Respond()
	// Drained reports that the backlog has shrunk, or that writing has failed.
	Drained()
	// Ended reports, once, that nothing more will be received.
	Ended(err error)
}

// Socket is a connection that never blocks. Its methods are safe from any
// goroutine, except that Write must not race with itself.
type Socket struct {
	// Memory, if set before Start, says when to read in small pieces.
	Memory interface{ IsScarce() bool }

	group    *Group
	handler  Handler
	tls      *tls.Conn
	original net.Conn // until Start
	budget   int      // bytes that TLS may still read in this event; the reader's alone
	started  atomic.Bool
	pending  atomic.Int64 // the backlog's length

	mu       sync.Mutex // guards the rest, and keeps fd from being closed during a system call
	fd       int
	watch    watch // nil once closed
	backlog  bytepool.Queue
	writeErr error
	paused   bool
	corked   bool
	ended    bool
	linger   *time.Timer // set once Shutdown was called
}

// Start begins the callbacks. It may make the first one itself.
func (s *Socket) Start() {
	// Closing the original takes the socket out of the runtime's poller; the duplicate keeps it open.
	// That has waited until now so as not to delay a greeting.
	_ = s.original.Close()
	s.original = nil
	if s.tls != nil {
		// The handshake may have read ahead, and no event will announce those bytes.
		buffer := buffers.Get().(*[readSize]byte)
		s.decrypt(buffer[:], 0)
		buffers.Put(buffer)
		s.handler.Respond()
	}
	s.mu.Lock()
	if s.watch != nil && s.linger == nil {
		s.limitUnsent(unsentLimit)
	}
	s.started.Store(true)
	err := s.updateWatch()
	s.mu.Unlock()
	if err != nil {
		s.end(err)
		s.handler.Respond()
	}
}

// Write sends data or adds it to the backlog. It fails once the peer is gone.
func (s *Socket) Write(data []byte) error {
	if s.tls == nil {
		return s.send(data)
	}
	if len(data) > wire.MaxRecord {
		s.cork(true) // one system call for all of its records
		defer s.cork(false)
	}
	_, err := wire.WithSmallRecords(s.tls).Write(data)
	return err
}

func (s *Socket) cork(corked bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.corked = corked
	if !corked && s.watch != nil {
		s.flush()
	}
}

// Buffered returns the memory that the backlog takes.
func (s *Socket) Buffered() int {
	if s.Backlog() == 0 {
		return 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.backlog.Cap()
}

// Backlog returns how many written bytes the kernel has yet to accept.
func (s *Socket) Backlog() int { return int(s.pending.Load()) }

// Pause stops or resumes reading. One more Received may follow it.
func (s *Socket) Pause(paused bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.paused = paused
	s.updateWatchOrBreak()
}

// Shutdown closes the socket once the peer has had the backlog and hung up, or
// after linger. What arrives meanwhile is dropped: closing a socket with unread
// input would reset the connection and lose our last words.
func (s *Socket) Shutdown(linger time.Duration) {
	if s.tls != nil {
		_ = s.tls.CloseWrite() // a courtesy
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.watch == nil || s.linger != nil {
		return
	}
	s.group.hurry.Store(s, nil)
	s.linger, s.paused = time.AfterFunc(linger, s.Close), false
	s.limitUnsent(math.MaxInt32)
	s.flush()
}

// Sever hangs up on the peer, and has the handler told as if the peer had.
func (s *Socket) Sever() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.watch != nil {
		_ = unix.Shutdown(s.fd, unix.SHUT_RDWR) // fails only if the connection has ended already
	}
}

// Close closes the socket at once.
func (s *Socket) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.close()
}

func (s *Socket) close() {
	if s.watch == nil {
		return
	}
	s.watch.close()
	s.watch, s.ended = nil, true
	s.breakWrites(net.ErrClosed)
	if s.linger != nil {
		s.linger.Stop()
		s.group.hurry.Delete(s)
	}
	s.group.open.Done()
}

func (s *Socket) send(data []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.writeErr == nil && s.corked {
		s.backlog.Append(data)
		return nil
	}
	if s.writeErr == nil && s.backlog.Len() == 0 {
		data = data[s.write(data):]
	}
	if s.writeErr == nil && len(data) > 0 {
		s.backlog.Append(data)
		s.pending.Store(int64(s.backlog.Len()))
		s.updateWatchOrBreak()
	}
	return s.writeErr
}

func (s *Socket) write(data []byte) int {
	n, err := write(s.fd, data)
	if err == nil {
		return n
	}
	if !wouldBlock(err) {
		s.breakWrites(os.NewSyscallError("write", err))
	}
	return 0
}

func (s *Socket) breakWrites(err error) {
	s.writeErr = err
	s.backlog.Reset()
	s.pending.Store(0)
}

func (s *Socket) flush() {
	if s.backlog.Len() > 0 {
		s.backlog.Discard(s.write(s.backlog.Bytes()))
		s.pending.Store(int64(s.backlog.Len()))
	}
	if s.linger != nil && s.backlog.Len() == 0 && (s.ended || unix.Shutdown(s.fd, unix.SHUT_WR) != nil) {
		s.close()
	}
	s.updateWatchOrBreak()
}

func (s *Socket) updateWatch() error {
	if s.watch == nil || !s.started.Load() {
		return nil
	}
	return s.watch.want(!s.paused && !s.ended, s.backlog.Len() > 0)
}

// updateWatchOrBreak hangs up if the kernel has no room for the watch, so that the peer does not wait for ever.
func (s *Socket) updateWatchOrBreak() {
	if err := s.updateWatch(); err != nil {
		s.breakWrites(err)
		_ = unix.Shutdown(s.fd, unix.SHUT_RDWR)
	}
}

func (s *Socket) limitUnsent(bytes int) {
	_ = unix.SetsockoptInt(s.fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, bytes) // Unix sockets have no such option
}

// writable is called by the poller.
func (s *Socket) writable() {
	s.mu.Lock()
	before, owned := s.backlog.Len(), s.linger == nil
	if before > 0 {
		s.flush()
	}
	shrunk := s.backlog.Len() < before
	s.mu.Unlock()
	if shrunk && owned {
		s.handler.Drained()
	}
}

// readable is called by the poller, one call at a time.
func (s *Socket) readable(buffer []byte) {
	size := readSize
	if s.Memory != nil && s.Memory.IsScarce() {
		size = ScarceRead
	}
	if s.tls != nil {
		s.decrypt(buffer, size)
		return
	}
	n, err := s.read(buffer[:size])
	if n > 0 {
		s.handler.Received(buffer[:n])
	} else if !errors.Is(err, errWouldBlock) {
		s.end(err)
	}
}

// decrypt goes on until TLS holds no whole record, as no event would announce it.
func (s *Socket) decrypt(buffer []byte, budget int) {
	s.budget = budget
	for filled := 0; ; {
		n, err := s.tls.Read(buffer[filled:])
		if filled += n; filled > 0 && (err != nil || filled == len(buffer)) {
			s.handler.Received(buffer[:filled])
			filled = 0
		}
		if err != nil {
			if !errors.Is(err, errWouldBlock) {
				s.end(err)
			}
			return
		}
	}
}

func (s *Socket) readForTLS(buffer []byte) (int, error) {
	if s.budget <= 0 {
		return 0, errWouldBlock
	}
	n, err := s.read(buffer)
	if s.budget -= n; n < len(buffer) {
		s.budget = 0
	}
	return n, err
}

func (s *Socket) read(buffer []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		return 0, errWouldBlock
	}
	n, err := read(s.fd, buffer)
	switch {
	case err != nil && !wouldBlock(err):
		return 0, os.NewSyscallError("read", err)
	case err == nil && n == 0:
		return 0, io.EOF
	case err != nil || s.linger != nil:
		return 0, errWouldBlock
	}
	return n, nil
}

func (s *Socket) end(err error) {
	s.mu.Lock()
	tell := !s.ended && s.linger == nil
	s.ended = true
	if s.linger != nil {
		s.flush()
	}
	s.updateWatchOrBreak()
	s.mu.Unlock()
	if tell {
		s.handler.Ended(err)
	}
}

func wouldBlock(err error) bool { return errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR) }

// errWouldBlock is temporary, which tells crypto/tls to keep its state and let us try again.
var errWouldBlock error = wouldBlockError{}

type wouldBlockError struct{}

func (wouldBlockError) Error() string   { return "no data yet" }
func (wouldBlockError) Timeout() bool   { return true }
func (wouldBlockError) Temporary() bool { return true }
