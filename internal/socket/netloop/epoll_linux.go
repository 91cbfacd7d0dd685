package netloop

import (
	"os"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// epollLoop is level-triggered, so that one read per event is enough and no socket starves another.
type epollLoop struct {
	epoll, stopper int
	patience       uintptr // in ms

	mu      sync.Mutex
	sockets []*Socket // by descriptor
}

func nativePoller(running *sync.WaitGroup) (poller, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	stopper, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err == nil {
		err = unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, stopper, &unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(stopper)})
	}
	if err != nil {
		_, _ = unix.Close(epoll), unix.Close(stopper)
		return nil, os.NewSyscallError("eventfd", err)
	}
	l := &epollLoop{epoll: epoll, stopper: stopper, sockets: make([]*Socket, stopper+1)}
	if runtime.GOMAXPROCS(0) > 1 {
		l.patience = 1
	}
	running.Go(l.run)
	return l, nil
}

func (l *epollLoop) stop() { _, _ = unix.Write(l.stopper, []byte{1, 0, 0, 0, 0, 0, 0, 0}) }

func (l *epollLoop) run() {
	defer func() { _, _ = unix.Close(l.epoll), unix.Close(l.stopper) }()
	var (
		events [128]unix.EpollEvent
		ready  [len(events)]*Socket
		buffer = make([]byte, readSize)
	)
	for {
		n := l.wait(events[:])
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
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(l.epoll), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), l.patience, 0, 0)
	if errno == 0 && n > 0 {
		return int(n)
	}
	count, _ := unix.EpollWait(l.epoll, events, -1) // only a signal can make it fail
	return max(count, 0)
}

func (l *epollLoop) add(s *Socket) (watch, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sockets = append(l.sockets, make([]*Socket, max(0, s.fd+1-len(l.sockets)))...)
	l.sockets[s.fd] = s
	return &epollWatch{loop: l, fd: int32(s.fd)}, nil
}

type epollWatch struct {
	loop   *epollLoop
	fd     int32
	events uint32
}

func (w *epollWatch) want(read, write bool) error {
	events, operation := uint32(0), unix.EPOLL_CTL_MOD
	if read {
		events |= unix.EPOLLIN
	}
	if write {
		events |= unix.EPOLLOUT
	}
	switch {
	case events == w.events:
		return nil
	case events == 0: // a hang-up is reported whatever the mask, and would spin the loop
		operation = unix.EPOLL_CTL_DEL
	case w.events == 0:
		operation = unix.EPOLL_CTL_ADD
	}
	if err := unix.EpollCtl(w.loop.epoll, operation, int(w.fd), &unix.EpollEvent{Events: events, Fd: w.fd}); err != nil {
		return os.NewSyscallError("epoll_ctl", err)
	}
	w.events = events
	return nil
}

func (w *epollWatch) close() {
	_ = w.want(false, false) // a forked child may hold the descriptor, and then closing would not remove it
	w.loop.mu.Lock()
	w.loop.sockets[w.fd] = nil
	w.loop.mu.Unlock()
	_ = unix.Close(int(w.fd))
}

// read and write cannot block, so they need not tell the scheduler. They use
// the socket calls, which skip the file layer's checks.

func read(fd int, buffer []byte) (int, error) { return transfer(unix.SYS_RECVFROM, fd, buffer, 0) }

func write(fd int, data []byte) (int, error) {
	return transfer(unix.SYS_SENDTO, fd, data, unix.MSG_NOSIGNAL)
}

func transfer(call uintptr, fd int, data []byte, flags uintptr) (int, error) {
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(data))), uintptr(len(data)), flags, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
