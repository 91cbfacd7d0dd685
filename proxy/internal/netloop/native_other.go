//go:build !linux

package netloop

import (
	"sync"

	"golang.org/x/sys/unix"
)

func nativePoller(running *sync.WaitGroup) (poller, error) {
	return &goroutinePoller{running: running}, nil
}

func read(fd int, buffer []byte) (int, error) { return unix.Read(fd, buffer) }
func write(fd int, data []byte) (int, error)  { return unix.Write(fd, data) }
