// Package rig sets up what the compatibility tests share: a proxy inside the
// test's process, where the leak check sees it, and a faulty link.
package rig

import (
	"context"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/proxy"
)

// Proxy trusts every role, on a free loopback port.
type Proxy struct {
	*proxy.Server
	Addr string
	Stop func() // also happens when the test ends
	log  logBuffer
}

// Start runs a proxy in front of the server at dsn. A test that fails shows its log.
func Start(t testing.TB, dsn string, settings proxy.Settings) *Proxy {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	p := &Proxy{}
	log := slog.New(slog.NewTextHandler(&p.log, nil))
	postgres, err := upstream.New(dsn)
	must(err)
	authenticator, err := auth.New(auth.Config{Upstream: postgres, Log: log, Mode: auth.Trust})
	must(err)
	router := fanout.New(fanout.Postgres(postgres.ConnectService), fanout.Options{Log: log})
	p.Server, err = proxy.New(proxy.Options{Upstream: postgres, Auth: authenticator, Notifications: router, Log: log}, settings)
	must(err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	p.Addr = listener.Addr().String()

	stopRouter := background(t, router.Run)
	stopServer := background(t, func(ctx context.Context) error { return p.Run(ctx, listener) })
	stopped := false
	p.Stop = sync.OnceFunc(func() {
		stopServer()
		stopRouter()
		authenticator.Close()
		stopped = true
	})
	t.Cleanup(func() {
		if text := p.Log(); t.Failed() && !stopped && text != "" {
			t.Logf("the end of the proxy's log:\n%s", text[max(0, len(text)-2000):])
		}
		p.Stop()
	})
	return p
}

// Log returns what the proxy has logged so far.
func (p *Proxy) Log() string {
	p.log.mu.Lock()
	defer p.log.mu.Unlock()
	return p.log.text.String()
}

func background(t testing.TB, run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error)
	go func() { result <- run(ctx) }()
	return func() {
		cancel()
		if err := <-result; err != nil {
			t.Errorf("run: %v", err)
		}
	}
}

type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(line)
}
