//go:build drivers

package workers

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// relay is an address whose server can change, or fall silent.
type relay struct {
	addr   string
	target atomic.Pointer[string]
	// silent drops all that is sent, either way, and leaves the connections open.
	silent atomic.Bool

	mu    sync.Mutex
	conns []net.Conn
}

func newRelay(t *testing.T, target string) *relay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	r := &relay{addr: listener.Addr().String()}
	r.target.Store(&target)
	var accepting, copying sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		accepting.Wait()
		r.moveTo(target)
		copying.Wait()
	})
	accepting.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			r.connect(near, &copying)
		}
	})
	return r
}

func (r *relay) connect(near net.Conn, copying *sync.WaitGroup) {
	r.mu.Lock()
	defer r.mu.Unlock()
	far, err := net.Dial("tcp", *r.target.Load())
	if err != nil {
		_ = near.Close()
		return
	}
	r.conns = append(r.conns, near, far)
	copying.Go(func() { r.copy(far, near) })
	copying.Go(func() { r.copy(near, far) })
}

func (r *relay) copy(to net.Conn, from io.Reader) {
	buffer := make([]byte, 32<<10)
	for {
		n, err := from.Read(buffer)
		switch {
		case err != nil && r.silent.Load():
			return
		case err != nil:
			_ = to.Close()
			return
		case !r.silent.Load():
			_, _ = to.Write(buffer[:n]) // the other direction sees a failure
		}
	}
}

// moveTo ends the connections, and sends new ones to target.
func (r *relay) moveTo(target string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.target.Store(&target)
	for _, conn := range r.conns {
		_ = conn.Close()
	}
	r.conns = nil
}

// redirect sends new connections to target, and leaves the others where they are.
func (r *relay) redirect(target string) { r.target.Store(&target) }
