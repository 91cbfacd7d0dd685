package link

import (
	"net"
	"sync"
	"testing"
)

// Serve is for a test's own server. It calls handle for each connection, on a goroutine of its own.
// When the test ends, it closes the listener and waits for those calls.
func Serve(t testing.TB, listener net.Listener, handle func(net.Conn)) {
	var running sync.WaitGroup
	running.Go(func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() { handle(conn) })
		}
	})
	t.Cleanup(func() {
		if err := listener.Close(); err != nil {
			t.Error(err)
		}
		running.Wait()
	})
}
