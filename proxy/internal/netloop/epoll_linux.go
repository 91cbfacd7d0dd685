package netloop

import (
	"cmp"
	"errors"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// roundSize is the most events that a round takes from each epoll.
const roundSize = 128

// epollLoop is level-triggered, so that one read per event is enough and no socket starves another.
//
// Sockets that wait for room have an epoll of their own, which is a member of the first. Refilling one
// costs as much as many requests, so a round takes only a few: a request must not queue behind them all.
type epollLoop struct {
	epoll, writers, stopper int
	patience                uintptr // in ms

	mu      sync.Mutex
	sockets []*Socket // by descriptor
}

func nativePoller(running *sync.WaitGroup) (poller, error) {
	epoll, errEpoll := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	writers, errWriters := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	stopper, errStopper := unix.Eventfd(0, unix.EFD_CLOEXEC)
	l := &epollLoop{epoll: epoll, writers: writers, stopper: stopper}
	err := errors.Join(os.NewSyscallError("epoll_create1", cmp.Or(errEpoll, errWriters)), os.NewSyscallError("eventfd", errStopper))
	if err == nil {
		err = errors.Join(new(member).set(epoll, stopper, unix.EPOLLIN, true), new(member).set(epoll, writers, unix.EPOLLIN, true))
	}
	if err != nil {
		l.close()
		return nil, err
	}
	l.sockets = make([]*Socket, max(writers, stopper)+1)
	if runtime.GOMAXPROCS(0) > 1 {
		l.patience = 1
	}
	running.Go(l.run)
	return l, nil
}

func (l *epollLoop) stop() { _, _ = unix.Write(l.stopper, []byte{1, 0, 0, 0, 0, 0, 0, 0}) }

func (l *epollLoop) close() {
	_, _, _ = unix.Close(l.epoll), unix.Close(l.writers), unix.Close(l.stopper)
}

func (l *epollLoop) run() {
	defer l.close()
	var (
		events [2 * roundSize]unix.EpollEvent
		ready  [len(events)]*Socket
		buffer = make([]byte, readSize)
	)
	for {
		n := l.wait(events[:roundSize])
		// As many writers as readers, so that neither kind starves. A full round may have left out their epoll.
		if n == roundSize || slices.ContainsFunc(events[:n], func(e unix.EpollEvent) bool { return int(e.Fd) == l.writers }) {
			n += pollRaw(l.writers, events[n:2*n], 0)
		}
		l.mu.Lock()
		for i, event := range events[:n] {
			ready[i] = l.sockets[event.Fd]
		}
		l.mu.Unlock()
		for i, event := range events[:n] {
			if int(event.Fd) == l.stopper {
				return
			}
			s := ready[i]
			// An event can be meant for a closed socket whose descriptor one that has not started has reused.
			if s == nil || !s.started.Load() {
				ready[i] = nil
				continue
			}
			if event.Events&(unix.EPOLLOUT|unix.EPOLLERR|unix.EPOLLHUP) != 0 {
				s.writable()
			}
			if event.Events&(unix.EPOLLIN|unix.EPOLLERR|unix.EPOLLHUP) != 0 {
				s.readable(buffer)
			}
		}
		for i, s := range ready[:n] {
			if ready[i] = nil; s != nil {
				s.handler.Respond()
			}
		}
	}
}

// wait first blocks behind the scheduler's back. Telling it would hand the
// processor to another thread and take it back, for every message of a busy loop.
func (l *epollLoop) wait(events []unix.EpollEvent) int {
	if n := pollRaw(l.epoll, events, l.patience); n > 0 {
		return n
	}
	count, _ := unix.EpollWait(l.epoll, events, -1) // only a signal can make it fail
	return max(count, 0)
}

func pollRaw(epoll int, events []unix.EpollEvent, milliseconds uintptr) int {
	n, _, errno := syscall.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epoll), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), milliseconds, 0, 0)
	if errno != 0 {
		return 0
	}
	return int(n)
}

func (l *epollLoop) add(s *Socket) (watch, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sockets = append(l.sockets, make([]*Socket, max(0, s.fd+1-len(l.sockets)))...)
	l.sockets[s.fd] = s
	return &epollWatch{loop: l, fd: s.fd}, nil
}

type epollWatch struct {
	loop           *epollLoop
	fd             int
	reader, writer member
}

func (w *epollWatch) want(read, write bool) error {
	return cmp.Or(w.reader.set(w.loop.epoll, w.fd, unix.EPOLLIN, read), w.writer.set(w.loop.writers, w.fd, unix.EPOLLOUT, write))
}

// member says whether a descriptor is in an epoll. One that wants nothing must leave, since a hang-up
// is reported whatever the mask, and would spin the loop.
type member bool

func (m *member) set(epoll, fd int, event uint32, wanted bool) error {
	if bool(*m) == wanted {
		return nil
	}
	operation := unix.EPOLL_CTL_DEL
	if wanted {
		operation = unix.EPOLL_CTL_ADD
	}
	if err := unix.EpollCtl(epoll, operation, fd, &unix.EpollEvent{Events: event, Fd: int32(fd)}); err != nil {
		return os.NewSyscallError("epoll_ctl", err)
	}
	*m = member(wanted)
	return nil
}

func (w *epollWatch) close() {
	_ = w.want(false, false) // a forked child may hold the descriptor, and then closing would not remove it
	w.loop.mu.Lock()
	w.loop.sockets[w.fd] = nil
	w.loop.mu.Unlock()
	_ = unix.Close(w.fd)
}

// read and write cannot block, so they need not tell the scheduler. They use
// the socket calls, which skip the file layer's checks.

func read(fd int, buffer []byte) (int, error) { return transfer(unix.SYS_RECVFROM, fd, buffer, 0) }

func write(fd int, data []byte) (int, error) {
	return transfer(unix.SYS_SENDTO, fd, data, unix.MSG_NOSIGNAL)
}

func transfer(call uintptr, fd int, data []byte, flags uintptr) (int, error) {
	n, _, errno := syscall.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data)), flags, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
