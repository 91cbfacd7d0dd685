package rig

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	toxiproxy "github.com/Shopify/toxiproxy/v2"
	"github.com/rs/zerolog"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"go.uber.org/goleak"
)

// LinkLeaks are the goroutines that toxiproxy itself can leave behind when a link ends with bytes
// in hand: the stage that nothing drains any more, and the reader that feeds it.
var LinkLeaks = []goleak.Option{
	goleak.IgnoreTopFunction("github.com/Shopify/toxiproxy/v2/toxics.(*NoopToxic).Pipe"),
	goleak.IgnoreTopFunction("github.com/Shopify/toxiproxy/v2/stream.(*ChanWriter).Write"),
}

// Link is a network path that a test can spoil.
type Link struct {
	Addr  string
	t     testing.TB
	proxy *toxiproxy.Proxy
}

// NewLink forwards a free loopback port to addr until the test ends.
func NewLink(t testing.TB, addr string) *Link {
	t.Helper()
	server := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop())
	proxy := toxiproxy.NewProxy(server, "link", pgtest.FreeAddr(t), addr)
	if err := proxy.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(proxy.Stop)
	return &Link{Addr: proxy.Listen, t: t, proxy: proxy}
}

// DelayRequests holds what travels to the server.
func (l *Link) DelayRequests(delay time.Duration) {
	l.add("latency", "upstream", fmt.Sprintf(`{"latency": %d}`, delay.Milliseconds()))
}

// DelayReplies holds what travels from the server.
func (l *Link) DelayReplies(delay time.Duration) {
	l.add("latency", "downstream", fmt.Sprintf(`{"latency": %d}`, delay.Milliseconds()))
}

// BlackHole discards all bytes in both directions, and closes nothing.
func (l *Link) BlackHole() {
	l.add("timeout", "upstream", `{"timeout": 0}`)
	l.add("timeout", "downstream", `{"timeout": 0}`)
}

// SwitchTo closes the connections, and leads new ones to another server.
func (l *Link) SwitchTo(addr string) {
	if err := l.proxy.Update(&toxiproxy.Proxy{Listen: l.proxy.Listen, Upstream: addr, Enabled: true}); err != nil {
		l.t.Errorf("switch to %s: %v", addr, err)
	}
}

// Heal releases delayed bytes, and closes the connections that lost some.
func (l *Link) Heal() { l.proxy.Toxics.ResetToxics(context.Background()) }

func (l *Link) add(kind, direction, attributes string) {
	toxic := fmt.Sprintf(`{"type": %q, "stream": %q, "attributes": %s}`, kind, direction, attributes)
	if _, err := l.proxy.Toxics.AddToxicJson(strings.NewReader(toxic)); err != nil {
		l.t.Errorf("add %s: %v", toxic, err)
	}
}
