// Package rig sets up what the compatibility tests share: a database for each test, clients whose
// surprises fail it, and a proxy inside the test's process, where the leak check sees it.
package rig

import (
	"context"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/internal/auth"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/proxy"
	"github.com/pgherald/pgherald/wire"
)

// Proxy trusts every role, on a free loopback port.
type Proxy struct {
	*proxy.Server
	Router *fanout.Router
	Addr   string
	Stop   func() // also happens when the test ends
	// HubLink is a gateway's path to its hub.
	HubLink *link.Link
	// Uplink is a gateway's client of its hub.
	Uplink  *fanout.Uplink
	log     logBuffer
	hubAddr string
}

// Layout says how a proxy gets its notifications.
type Layout struct {
	// Gateway has them come from a hub; with HubLink, by a path that can be spoilt.
	Gateway, HubLink bool
	// Hub makes the proxy a hub, which has clients of its own.
	Hub bool
	// HubOf, if set, makes it a gateway of the hub that this other proxy is or uses. It must be stopped first.
	HubOf *Proxy
	// ListenDSN, if set, is where they are listened for.
	ListenDSN string
	Fanout    fanout.Options
	// Blind switches the scanner and the catalog off.
	Blind bool
}

// Start runs a proxy in front of the server at dsn. A test that fails shows its log.
func Start(t testing.TB, dsn string, settings proxy.Settings) *Proxy {
	t.Helper()
	return Layout{}.Start(t, dsn, settings)
}

// Start is the function of that name for this layout.
func (l Layout) Start(t testing.TB, dsn string, settings proxy.Settings) *Proxy {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	listen := func() net.Listener {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		must(err)
		return listener
	}
	p := &Proxy{}
	log := slog.New(slog.NewTextHandler(&p.log, nil))
	postgres, err := upstream.New(dsn)
	must(err)
	source := postgres
	if l.ListenDSN != "" {
		source, err = upstream.New(l.ListenDSN)
		must(err)
	}
	authenticator, err := auth.New(auth.Config{Upstream: postgres, Log: log, Mode: auth.Trust})
	must(err)
	l.Fanout.Log = log
	p.Router = fanout.New(fanout.Postgres(source.ConnectService), l.Fanout)
	stops := []func(){authenticator.Close, background(t, p.Router.Run)}
	options := proxy.Options{Blind: l.Blind, Log: log}
	cluster := proxy.Cluster{Upstream: postgres, Auth: authenticator}
	// These are first called when p.Server is set.
	cancel := func(ctx context.Context, key []byte) bool { return p.Cancel(ctx, key) }
	signal := func(ctx context.Context, id uint32, signal wire.Signal) (string, bool) {
		return p.Signal(ctx, "", id, signal)
	}
	var parts []func(context.Context) error
	if l.HubOf != nil {
		p.hubAddr = l.HubOf.hubAddr
	} else if l.Gateway || l.Hub {
		hubOptions := fanout.HubOptions{Cluster: source.Cluster}
		if l.Hub {
			hubOptions.Cancel, hubOptions.Signal = cancel, signal
		}
		socket, hub := listen(), fanout.NewHub(p.Router, hubOptions)
		p.hubAddr = socket.Addr().String()
		options.ForwardCancel = func(ctx context.Context, key []byte) { hub.ForwardCancel(ctx, key) }
		cluster.ForwardSignal = hub.ForwardSignal("")
		parts = append(parts, func(ctx context.Context) error { return hub.Run(ctx, socket) })
	}
	if l.Gateway || l.HubOf != nil {
		addr := p.hubAddr
		if l.HubLink {
			p.HubLink = link.New(t, addr)
			addr = p.HubLink.Addr
		}
		p.Uplink, err = fanout.NewUplink(fanout.UplinkOptions{Hubs: []string{addr}, Cluster: postgres.Cluster, Signal: signal, Log: log})
		must(err)
		p.Router = fanout.New(p.Uplink.Source(), l.Fanout)
		options.ForwardCancel = func(ctx context.Context, key []byte) { p.Uplink.ForwardCancel(ctx, key) }
		cluster.ForwardSignal = p.Uplink.ForwardSignal
		parts = append(parts, p.Router.Run, func(ctx context.Context) error { return p.Uplink.Run(ctx, cancel) })
	}
	cluster.Notifications = p.Router
	options.Clusters = []proxy.Cluster{cluster}
	p.Server, err = proxy.New(options, settings)
	must(err)
	for _, part := range parts {
		stops = append(stops, background(t, part))
	}
	listener := listen()
	p.Addr = listener.Addr().String()
	stops = append(stops, background(t, func(ctx context.Context) error { return p.Run(ctx, listener) }))

	stopped := false
	p.Stop = sync.OnceFunc(func() {
		for _, stop := range slices.Backward(stops) {
			stop()
		}
		stopped = true
	})
	t.Cleanup(func() {
		if text := p.Log(); t.Failed() && !stopped && text != "" {
			t.Logf("the end of the proxy's log:\n%s", text[max(0, len(text)-2000):])
		}
		p.Stop()
	})
	// A gateway with a ListenDSN may be meant to refuse its hub.
	if p.Uplink != nil && l.ListenDSN == "" {
		pgtest.Eventually(t, "the gateway hears its hub", p.Uplink.Reachable)
	}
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
