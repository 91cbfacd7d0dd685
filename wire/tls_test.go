package wire_test

import (
	"crypto/tls"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
	"github.com/pgherald/pgherald/wire"
)

func TestSSLRequestIsAnsweredAsPostgresDoes(t *testing.T) {
	authority := testcert.NewAuthority(t)
	certificate := authority.Issue(t)
	secured := pgtest.Start(t, localpg.Options{Settings: map[string]string{"ssl": "on"}, Files: certificate.PostgresFiles()})
	const pipelined = "08P01 received unencrypted data after SSL request"
	for _, c := range []struct {
		name        string
		answer      byte
		first, then string
		want        string
	}{
		{"accepted", 'S', sslRequest, plainLogin, "ready"},
		{"declined", 'N', sslRequest, plainLogin, "ready"},
		{"packet pipelined", 'S', sslRequest + plainLogin, "", pipelined},
		{"one byte pipelined", 'S', sslRequest + "x", "", pipelined},
		{"pipelined and declined", 'N', sslRequest + plainLogin, "", pipelined},
		{"twice", 'S', sslRequest, sslRequest, "0A000 unsupported frontend protocol 1234.5679"},
		{"twice, declined", 'N', sslRequest, sslRequest, "0A000 unsupported frontend protocol 1234.5679"},
		{"GSSAPI inside TLS", 'S', sslRequest, gssRequest, "0A000 unsupported frontend protocol 1234.5680"},
	} {
		t.Run(c.name, func(t *testing.T) {
			config, postgres := certificate.ServerConfig(), secured
			if c.answer == 'N' {
				config, postgres = nil, pgtest.Shared(t)
			}
			servers := map[string]net.Conn{"we": serve(t, config)}
			// From version 17 on, Postgres feeds such bytes to the handshake, which fails without a message.
			if c.want != pipelined || c.answer == 'N' || postgresMajor(t) < 17 {
				servers["Postgres"] = dial(t, "tcp", postgres.Addr())
			}
			for name, conn := range servers {
				request(t, conn, c.first, c.answer)
				if c.answer == 'S' {
					conn = tls.Client(conn, authority.ClientConfig())
				}
				send(t, conn, c.then)
				if got := replies(conn); !strings.HasPrefix(got, c.want) {
					t.Errorf("%s: got %s, want %s", name, got, c.want)
				}
			}
		})
	}
}

func TestBytesBetweenTheAnswerAndTheHandshakeAreRefused(t *testing.T) {
	conn, result := serveOne(t, "tcp", "127.0.0.1:0", testcert.NewAuthority(t).Issue(t).ServerConfig())
	request(t, conn, sslRequest, 'S')
	send(t, conn, plainLogin)
	if err := (<-result).err; err == nil || !strings.Contains(err.Error(), "could not accept SSL connection") {
		t.Fatal(err)
	}
}

func TestGSSAPIIsDeclined(t *testing.T) {
	authority := testcert.NewAuthority(t)
	conn := serve(t, authority.Issue(t).ServerConfig())
	request(t, conn, gssRequest, 'N')
	request(t, conn, sslRequest, 'S')
	conn = tls.Client(conn, authority.ClientConfig())
	send(t, conn, plainLogin)
	if got := replies(conn); got != "ready" {
		t.Error(got)
	}

	conn = serve(t, nil)
	request(t, conn, gssRequest+plainLogin, 'N')
	if got := replies(conn); got != "08P01 received unencrypted data after GSSAPI encryption request" {
		t.Error(got)
	}
}

func TestDirectTLS(t *testing.T) {
	authority := testcert.NewAuthority(t)
	server := authority.Issue(t).ServerConfig()
	for _, c := range []struct {
		protocols []string
		server    *tls.Config
		want      string
	}{
		{[]string{"postgresql"}, server, ""},
		{nil, server, "without ALPN"},
		{[]string{"h2"}, server, "unsupported application protocols"},
		{[]string{"postgresql"}, nil, "SSL is not offered"},
	} {
		raw, result := serveOne(t, "tcp", "127.0.0.1:0", c.server)
		config := authority.ClientConfig()
		config.NextProtos = c.protocols
		conn := tls.Client(raw, config)
		if c.want == "" {
			request(t, conn, sslRequest, 'N')
		}
		_, _ = conn.Write([]byte(plainLogin))
		if err := (<-result).err; (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q: got %v, want %q", c.protocols, err, c.want)
		}
	}
}

func TestAUnixSocketDeclinesTLS(t *testing.T) {
	dir, err := os.MkdirTemp("", "wire") // t.TempDir is too long for a socket on macOS
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	conn, result := serveOne(t, "unix", filepath.Join(dir, "s"), testcert.NewAuthority(t).Issue(t).ServerConfig())
	request(t, conn, sslRequest, 'N')
	send(t, conn, plainLogin)
	if got := <-result; got.err != nil || wire.ServerCertificate(got.conn) != nil {
		t.Fatal(got)
	}
}

func TestServerCertificateIsTheOnePresented(t *testing.T) {
	authority := testcert.NewAuthority(t)
	right, other := authority.Issue(t), authority.Issue(t, "other")
	for name, server := range map[string]*tls.Config{
		"one":     right.ServerConfig(),
		"by name": {Certificates: []tls.Certificate{other.TLS, right.TLS}},
		"no leaf": {Certificates: []tls.Certificate{{Certificate: right.TLS.Certificate, PrivateKey: right.TLS.PrivateKey}}},
		"GetCertificate": {Certificates: []tls.Certificate{other.TLS},
			GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return &right.TLS, nil }},
		"GetConfigForClient": {GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return right.ServerConfig(), nil }},
	} {
		client := authority.ClientConfig()
		client.ClientSessionCache = tls.NewLRUClientSessionCache(1)
		for range 2 { // the second would resume if it could
			conn, result := serveOne(t, "tcp", "127.0.0.1:0", server)
			request(t, conn, sslRequest, 'S')
			conn = tls.Client(conn, client)
			send(t, conn, plainLogin)
			if got := replies(conn); got != "ready" || !right.TLS.Leaf.Equal(wire.ServerCertificate((<-result).conn)) {
				t.Errorf("%s: %s, or the wrong certificate", name, got)
			}
		}
	}
}
