package compat_test

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
	"github.com/pgherald/pgherald/proxy"
)

// recordMeter notes the largest TLS record that is read through it.
type recordMeter struct {
	net.Conn
	seen []byte
}

func (m *recordMeter) Read(p []byte) (int, error) {
	n, err := m.Conn.Read(p)
	m.seen = append(m.seen, p[:n]...)
	return n, err
}

func (m *recordMeter) largest() (largest int) {
	for rest := m.seen[1:]; len(rest) >= 5; { // after the answer to SSLRequest
		size := int(binary.BigEndian.Uint16(rest[3:]))
		largest, rest = max(largest, size), rest[min(len(rest), 5+size):]
	}
	return largest
}

// connectTLS sends prefix before anything else.
func (s scene) connectTLS(prefix, parameters string) (*pgconn.PgConn, *recordMeter) {
	s.T.Helper()
	config, err := pgconn.ParseConfig(fmt.Sprintf("postgres://postgres@%s/%s?sslmode=require&%s", s.Addr, s.Database, parameters))
	if err != nil {
		s.T.Fatal(err)
	}
	meter := &recordMeter{}
	config.DialFunc = func(ctx context.Context, network, address string) (_ net.Conn, err error) {
		if meter.Conn, err = new(net.Dialer).DialContext(ctx, network, address); err == nil {
			_, err = io.WriteString(meter.Conn, prefix)
		}
		return meter, err
	}
	conn, err := pgconn.ConnectConfig(s.T.Context(), config)
	if err != nil {
		s.T.Fatal(err)
	}
	s.T.Cleanup(func() { _ = meter.Close() })
	return conn, meter
}

func serverTLS(t *testing.T) *tls.Config {
	return testcert.NewAuthority(t).Issue(t, "localhost").ServerConfig()
}

func TestTLSRecordsAreNoLargerThanThoseOfPostgres(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{TLS: serverTLS(t)})
	for _, parameters := range []string{"", "options=-c%20log_disconnections%3Doff"} {
		conn, meter := s.connectTLS("", parameters)
		results, err := conn.Exec(t.Context(), "SELECT repeat('x', 3000) FROM generate_series(1, 500)").ReadAll()
		const overhead = 17 // the content's type, and the tag
		if err != nil || len(results[0].Rows) != 500 || meter.largest() != 8192+overhead {
			t.Errorf("with %q: %v, and a record of %d bytes", parameters, err, meter.largest())
		}
	}
}

func TestAProxyHeaderCountsOnlyFromItsNetworks(t *testing.T) {
	t.Parallel()
	const (
		version1 = "PROXY TCP4 192.0.2.7 192.0.2.1 4711 6432\r\n"
		version2 = "\r\n\r\n\x00\r\nQUIT\n"
	)
	s := newScene(t, proxy.Settings{TLS: serverTLS(t), ProxyNetworks: []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")}})
	for header, want := range map[string]string{
		version1: "192.0.2.7:4711",
		"PROXY TCP6 2001:db8::7 2001:db8::1 4712 6432\r\n":                                            "[2001:db8::7]:4712",
		version2 + "\x21\x11\x00\x10\xc0\x00\x02\x08\xc0\x00\x02\x01\x12\x69\x19\x20\x04\x00\x01\x00": "192.0.2.8:4713",
		version2 + "\x20\x00\x00\x00":                                                                 "127.0.0.1:", // a health check
		"PROXY UNKNOWN\r\n":                                                                           "127.0.0.1:",
	} {
		conn, _ := s.connectTLS(header, "")
		for _, c := range s.Clients() {
			if c.ProcessID == conn.PID() && strings.HasPrefix(c.Addr, want) {
				want = ""
			}
		}
		if want != "" {
			t.Errorf("after %q the clients are %+v", header, s.Clients())
		}
	}
	requireReport(t, rig.Dial(t, s.Addr).Login(s.Database), "FATAL", "08P01", "PROXY header is required")
	malformed := rig.Dial(t, s.Addr)
	malformed.QueueBytes([]byte("PROXY TCP4 nonsense\r\n"))
	requireReport(t, malformed.Login(s.Database), "FATAL", "08P01", "invalid PROXY header")

	elsewhere := newScene(t, proxy.Settings{ProxyNetworks: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}})
	elsewhere.connect().Run("SELECT 1")
	forger := rig.Dial(t, elsewhere.Addr)
	forger.QueueBytes([]byte(version1))
	requireReport(t, forger.Login(elsewhere.Database), "FATAL", "08P01")
}

func TestClientsAreLimitedByRoleAndByDatabase(t *testing.T) {
	t.Parallel()
	s := newScene(t, proxy.Settings{Pool: proxy.PoolSettings{MaxDatabaseClients: 3}, Roles: map[string]proxy.PoolSettings{"other": {MaxRoleClients: 1}}})
	first := s.connect("user", "other")
	requireReport(t, rig.Dial(t, s.Addr).Login(s.Database, "user", "other"), "FATAL", "53300", "max_user_client_connections")
	s.connect()
	s.connect("options", "-c log_disconnections=off")
	requireReport(t, rig.Dial(t, s.Addr).Login(s.Database), "FATAL", "53300", "max_db_client_connections")
	rig.Connect(t, s.Addr, "postgres")
	first.Close()
	pgtest.Eventually(t, "its place is free again", func() bool {
		c := rig.Dial(t, s.Addr)
		defer c.Close()
		return c.Login(s.Database, "user", "other").Err() == nil
	})
}

// A close may come late, but none before its turn.
func TestADrainSpreadsItsCloses(t *testing.T) {
	t.Parallel()
	const count, period = 20, 3 * time.Second
	s := newScene(t, poolOf(1))
	var listeners []rig.Client
	for range count {
		listeners = append(listeners, s.connect())
		listeners[len(listeners)-1].Run("LISTEN x")
	}
	began, closed := time.Now(), make([]time.Duration, count)
	var reading sync.WaitGroup
	for i, c := range listeners {
		reading.Go(func() {
			if seen := c.Rest().Only("E"); len(seen) == 1 && seen[0].Code == "57P01" {
				closed[i] = time.Since(began)
			}
		})
	}
	s.Dismiss(t.Context(), period)
	reading.Wait()
	slices.Sort(closed)
	for i, after := range closed {
		if after == 0 || after < period*time.Duration(i)/count {
			t.Fatalf("closed after %v", closed)
		}
	}
}
