// Package gateway_test runs hubs and gateways as processes, breaks them and the
// links between them, and checks that each listener got the whole sequence or was told.
package gateway_test

import (
	"flag"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// lossDeadline is the time within which a listener is promised to learn of a loss.
const lossDeadline = 15 * time.Second

func TestMain(m *testing.M) {
	// Most tests wait for a timeout and need no core meanwhile. The command line overrides this.
	_ = flag.Set("test.parallel", "5")
	pgtest.Main(m)
}

// scene is a database, and a client that numbers the notifications it sends there on the channel "a".
type scene struct {
	t        *testing.T
	upstream string
	database string
	direct   client
	sent     int
}

func newScene(t *testing.T) *scene {
	t.Helper()
	t.Parallel()
	server := pgtest.Shared(t)
	s := &scene{t: t, upstream: server.DSN("postgres"), database: pgtest.Database(t, server)}
	s.direct = s.connect(server.Addr())
	return s
}

func (s *scene) hub(args ...string) *cmdtest.Process {
	s.t.Helper()
	return cmdtest.Serve(s.t, s.upstream, append([]string{"--grpc-listen", pgtest.FreeAddr(s.t)}, args...)...)
}

func (s *scene) gateway(hubs string, args ...string) *cmdtest.Process {
	s.t.Helper()
	return cmdtest.Start(s.t, append([]string{
		"gateway", "--hub", hubs, "--upstream", s.upstream, "--listen", "127.0.0.1:0", "--auth", "trust",
	}, args...)...)
}

// publish sends the next count numbers, padded to size bytes.
func (s *scene) publish(count, size int) {
	s.t.Helper()
	s.direct.run(fmt.Sprintf("SELECT count(pg_notify('a', rpad(i::text, %d))) FROM generate_series(%d, %d) i", size, s.sent+1, s.sent+count))
	s.sent += count
}

func (s *scene) awaitListenConnections(count int) {
	s.t.Helper()
	pgtest.Eventually(s.t, fmt.Sprint("Postgres has ", count, " LISTEN connections"), func() bool {
		return s.direct.run(`SELECT count(*) FROM pg_stat_activity
			WHERE datname = current_database() AND application_name = 'pgherald listener'`).Column()[0] == strconv.Itoa(count)
	})
}

type client struct {
	*rawclient.Client
	t *testing.T
}

func (s *scene) connect(addr string, parameters ...string) client {
	s.t.Helper()
	c, err := rawclient.Connect(addr, s.database, pgtest.Patience, parameters...)
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(c.Close)
	return client{c, s.t}
}

func (c client) run(sql string) rawclient.Messages {
	c.t.Helper()
	reply := c.Query(sql)
	if err := reply.Err(); err != nil {
		c.t.Fatalf("%s: %v", sql, err)
	}
	return reply
}

// cannotListen requires that LISTEN fails with these words, and that queries go on.
func (c client) cannotListen(words string) {
	c.t.Helper()
	reports := c.Query("LISTEN a").Only("E")
	if len(reports) != 1 || reports[0].Severity != "ERROR" || reports[0].Code != "08006" || !strings.Contains(reports[0].Text, words) {
		c.t.Fatalf("LISTEN gave %v, want ERROR 08006 with %q", reports, words)
	}
	c.run("SELECT 1")
}

// listener fails the test at any number but the one that is due.
type listener struct {
	client
	scene *scene
	heard int
}

func (s *scene) listen(p *cmdtest.Process, onLoss string) *listener {
	s.t.Helper()
	l := &listener{s.connect(p.Addr, "pgherald.on_loss", onLoss), s, s.sent}
	l.run("LISTEN a")
	return l
}

// follow reads the sequence until it has all that was published, if toTheEnd, or until another message comes.
func (l *listener) follow(toTheEnd bool) (other rawclient.Message) {
	l.t.Helper()
	for !toTheEnd || l.heard < l.scene.sent {
		m := l.Receive()
		if m.Kind != 'A' {
			return m
		}
		if l.heard++; strings.TrimSpace(m.Payload) != strconv.Itoa(l.heard) {
			l.t.Fatalf("got %.20q in the place of %d, untold", m.Payload, l.heard)
		}
	}
	return other
}

func (l *listener) hearsAll() {
	l.t.Helper()
	if m := l.follow(true); m.Kind != 0 {
		l.t.Fatalf("after %d of %d came %v", l.heard, l.scene.sent, m)
	}
}

func (l *listener) isTold(severity, reason string) {
	l.t.Helper()
	if m := l.follow(false); m.Severity != severity || m.Code != "08006" || !strings.Contains(m.Text, reason) {
		l.t.Fatalf("got %v, want %s 08006 with %q", m, severity, reason)
	}
}

func (l *listener) isClosed() {
	l.t.Helper()
	l.isTold("FATAL", "hub_lost")
	if m := l.Receive(); m.Kind != rawclient.Closed {
		l.t.Fatalf("after FATAL came %v", m)
	}
}

// recovers requires the warning that ends a gap, and the whole sequence from there on.
func (l *listener) recovers() {
	l.t.Helper()
	l.isTold("WARNING", "gap_ended")
	l.heard = l.scene.sent
	l.scene.publish(100, 10)
	l.hearsAll()
}
