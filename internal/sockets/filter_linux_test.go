package sockets_test

import (
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/pgherald/pgherald/internal/sockets"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestWithdrawingResetsNoConnection(t *testing.T) {
	old := must(sockets.ListenTCP(t.Context(), must(sockets.Resolve("127.0.0.1:0")), true))
	answer(t, old, "old")
	answer(t, must(sockets.ListenTCP(t.Context(), old.Addr().(*net.TCPAddr), true)), "new")

	var served atomic.Int64
	var withdrawn atomic.Bool
	var clients sync.WaitGroup
	for range 32 {
		clients.Go(func() {
			for last := false; !last; served.Add(1) {
				last = withdrawn.Load()
				if got, err := greeting(old.Addr()); err != nil || got == "" || last && got != "new" {
					t.Errorf("got %q, %v", got, err)
				}
			}
		})
	}
	pgtest.Eventually(t, "clients are served", func() bool { return served.Load() > 100 })
	if err := old.Withdraw(t.Context()); err != nil {
		t.Error(err)
	}
	withdrawn.Store(true)
	clients.Wait()
}
