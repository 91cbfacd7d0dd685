// Package gateway_test runs hubs and gateways as processes, breaks them and the
// links between them, and checks that each listener got the whole sequence or was told.
package gateway_test

import (
	"flag"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) {
	// Most tests wait for a timeout and need no core meanwhile. The command line overrides this.
	_ = flag.Set("test.parallel", "5")
	pgtest.Main(m)
}

// fleet starts hubs and gateways, and numbers the notifications that it sends them on the channel "a".
type fleet struct {
	rig.Scene
	upstream string
	sent     int
}

func newFleet(t *testing.T) *fleet {
	t.Helper()
	t.Parallel()
	return &fleet{Scene: rig.NewScene(t), upstream: pgtest.Shared(t).DSN("postgres")}
}

func (f *fleet) hub(args ...string) *cmdtest.Process {
	f.T.Helper()
	return cmdtest.Serve(f.T, f.upstream, append([]string{"--grpc-listen", pgtest.FreeAddr(f.T)}, args...)...)
}

func (f *fleet) gateway(hubs string, args ...string) *cmdtest.Process {
	f.T.Helper()
	return cmdtest.Start(f.T, append([]string{
		"gateway", "--hub", hubs, "--upstream", f.upstream, "--listen", "127.0.0.1:0", "--auth", "trust",
	}, args...)...)
}

// publish sends the next count numbers, padded to size bytes.
func (f *fleet) publish(count, size int) {
	f.T.Helper()
	f.Direct.Run(fmt.Sprintf("SELECT count(pg_notify('a', rpad(i::text, %d))) FROM generate_series(%d, %d) i", size, f.sent+1, f.sent+count))
	f.sent += count
}

func (f *fleet) awaitListenConnections(count int) {
	f.T.Helper()
	f.Direct.Until(`SELECT count(*) FROM pg_stat_activity
		WHERE datname = current_database() AND application_name = 'pgherald listener'`, strconv.Itoa(count))
}

// cannotListen requires that LISTEN fails with these words, and that queries go on.
func cannotListen(c rig.Client, words string) {
	c.T.Helper()
	reports := c.Query("LISTEN a").Only("E")
	if len(reports) != 1 || reports[0].Severity != "ERROR" || reports[0].Code != "08006" || !strings.Contains(reports[0].Text, words) {
		c.T.Fatalf("LISTEN gave %v, want ERROR 08006 with %q", reports, words)
	}
	c.Run("SELECT 1")
}

// listener fails the test at any number but the one that is due.
type listener struct {
	rig.Client
	fleet *fleet
	heard int
}

func (f *fleet) listen(p *cmdtest.Process, onLoss string) *listener {
	f.T.Helper()
	l := &listener{f.ConnectTo(p.Addr, "pgherald.on_loss", onLoss), f, f.sent}
	l.Run("LISTEN a")
	return l
}

// follow reads the sequence until it has all that was published, if toTheEnd, or until another message comes.
func (l *listener) follow(toTheEnd bool) (other rawclient.Message) {
	l.T.Helper()
	for !toTheEnd || l.heard < l.fleet.sent {
		m := l.Receive()
		if m.Kind != 'A' {
			return m
		}
		if l.heard++; strings.TrimSpace(m.Payload) != strconv.Itoa(l.heard) {
			l.T.Fatalf("got %.20q in the place of %d, untold", m.Payload, l.heard)
		}
	}
	return other
}

func (l *listener) hearsAll() {
	l.T.Helper()
	if m := l.follow(true); m.Kind != 0 {
		l.T.Fatalf("after %d of %d came %v", l.heard, l.fleet.sent, m)
	}
}

func (l *listener) isTold(severity, reason string) {
	l.T.Helper()
	if m := l.follow(false); m.Severity != severity || m.Code != "08006" || !strings.Contains(m.Text, reason) {
		l.T.Fatalf("got %v, want %s 08006 with %q", m, severity, reason)
	}
}

func (l *listener) isClosed() {
	l.T.Helper()
	l.isTold("FATAL", "hub_lost")
	if m := l.Receive(); m.Kind != rawclient.Closed {
		l.T.Fatalf("after FATAL came %v", m)
	}
}

// recovers requires the warning that ends a gap, and the whole sequence from there on.
func (l *listener) recovers() {
	l.T.Helper()
	l.isTold("WARNING", "gap_ended")
	l.heard = l.fleet.sent
	l.fleet.publish(100, 10)
	l.hearsAll()
}
