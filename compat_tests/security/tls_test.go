package security_test

import (
	"crypto/tls"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
)

const (
	sslRequest = "\x00\x00\x00\x08\x04\xd2\x16\x2f"
	startup    = "\x00\x00\x00\x21\x00\x03\x00\x00user\x00alice\x00database\x00app\x00\x00"
	encrypted  = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
)

// open sends data on a new socket.
func open(t *testing.T, addr, data string) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", addr)
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	check(t, conn.SetDeadline(time.Now().Add(pgtest.Patience)))
	_, err = io.WriteString(conn, data)
	check(t, err)
	return conn
}

func expectAccepted(t *testing.T, conn net.Conn) {
	t.Helper()
	var answer [1]byte
	if _, err := io.ReadFull(conn, answer[:]); err != nil || answer[0] != 'S' {
		t.Fatalf("the answer to SSLRequest is %q, %v", answer, err)
	}
}

// expectFatal checks that the first message is this error, and also the last.
func expectFatal(t *testing.T, conn net.Conn, want string) {
	t.Helper()
	frontend := pgproto3.NewFrontend(conn, conn)
	message, err := frontend.Receive()
	refusal, refused := message.(*pgproto3.ErrorResponse)
	if !refused || refusal.Severity != "FATAL" || !strings.HasPrefix(refusal.Code+" "+refusal.Message, want) {
		t.Fatalf("got %+v, %v; want %s", message, err, want)
	}
	if message, err = frontend.Receive(); err == nil || pgconn.Timeout(err) {
		t.Fatalf("after the error: %+v, %v", message, err)
	}
}

// intercept ends a client's direct TLS with certificate, and passes what it says on to addr.
func intercept(t *testing.T, certificate testcert.Certificate, authority *testcert.Authority, addr string) string {
	front, back := certificate.ServerConfig(), authority.ClientConfig()
	front.NextProtos, back.NextProtos = []string{"postgresql"}, []string{"postgresql"}
	return link.Options{Front: front, Back: back}.New(t, addr).Addr
}

func TestTLS(t *testing.T) {
	authority, stranger := testcert.NewAuthority(t), testcert.NewAuthority(t)
	postgres := startPostgres(t, localpg.Options{
		Settings: map[string]string{"ssl": "on"}, Files: authority.Issue(t, "localhost").PostgresFiles(),
		HBA: "local all postgres trust\nhost all postgres 127.0.0.1/32 trust\nhostssl all all 127.0.0.1/32 scram-sha-256\n",
	})
	run(t, postgres, manualSQL(t, 1))
	verified := "host=localhost sslmode=verify-full channel_binding=require sslrootcert=" + authority.CertFile
	own, dir := authority.Issue(t), socketDir(t)
	offer := []string{"--client-tls-cert-file", own.CertFile, "--client-tls-key-file", own.KeyFile}
	proxy := serve(t, serviceDSN(postgres, verified), append(offer, "--client-tls-sslmode", "require", "--unix-socket-dir", dir)...)
	alice := dsn(proxy.Addr, "alice", verified)

	t.Run("verified and bound on both sides", func(t *testing.T) {
		for _, dsn := range []string{alice, alice + " sslnegotiation=direct", alice + " max_protocol_version=3.2"} {
			if got := ask(t, dsn, encrypted); got != "true" {
				t.Errorf("%s: %s", dsn, got)
			}
			expectDelivery(t, dsn, dsn)
		}
		expectLogin(t, alice+" password=wrong", "refused: 28P01")
	})

	t.Run("psql", func(t *testing.T) {
		dsns := []string{alice}
		if ask(t, alice, "current_setting('server_version_num')::int >= 170000") == "true" {
			dsns = append(dsns, alice+" sslnegotiation=direct")
		}
		for _, dsn := range dsns {
			if got := psql(t, postgres, dsn, "LISTEN a; NOTIFY a, 'hi'", `\conninfo`); !strings.Contains(got, `payload "hi"`) || !strings.Contains(got, "TLSv1.3") {
				t.Errorf("%s: %s", dsn, got)
			}
		}
	})

	t.Run("values of many records, both ways", func(t *testing.T) {
		sent := strings.Repeat("0123456789", 800_000)
		var got string
		if check(t, pgtest.Connect(t, alice).QueryRow(patient(t), "SELECT $1::text", sent).Scan(&got)); got != sent {
			t.Errorf("%d bytes came back", len(got))
		}
	})

	t.Run("a query in the record of the last response", func(t *testing.T) {
		password := serve(t, serviceDSN(postgres, verified), append(offer, "--auth", "password")...)
		config := authority.ClientConfig()
		config.NextProtos = []string{"postgresql"}
		conn := tls.Client(open(t, password.Addr, ""), config)
		frontend := pgproto3.NewFrontend(conn, conn)
		frontend.Send(&pgproto3.StartupMessage{ProtocolVersion: 3 << 16, Parameters: map[string]string{"user": "alice", "database": "app"}})
		frontend.Send(&pgproto3.PasswordMessage{Password: secret + "-of-users"})
		frontend.Send(&pgproto3.Query{String: "SELECT session_user"})
		check(t, frontend.Flush())
		for {
			message, err := frontend.Receive()
			check(t, err)
			if row, found := message.(*pgproto3.DataRow); found && string(row.Values[0]) == "alice" {
				return
			}
		}
	})

	t.Run("cancel", func(t *testing.T) {
		conn := pgtest.Connect(t, alice)
		result := make(chan string, 1)
		go func() { result <- value(t, conn, "pg_sleep(100)") }()
		pgtest.Eventually(t, "the query runs", func() bool {
			return ask(t, postgres.DSN("postgres"), "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'") == "1"
		})
		check(t, conn.PgConn().CancelRequest(patient(t)))
		if got := <-result; !strings.HasPrefix(got, "failed: 57014") {
			t.Error(got)
		}
	})

	t.Run("required over TCP only", func(t *testing.T) {
		expectFatal(t, open(t, proxy.Addr, startup), "28000") // before any request for a password
		expectLogin(t, dsn(proxy.Addr, "alice", "sslmode=allow"), "alice")
		expectLogin(t, dsn(proxy.Addr, "alice", "host="+dir), "alice")
	})

	t.Run("optional, or not offered", func(t *testing.T) {
		optional := serve(t, serviceDSN(postgres, verified), offer...)
		expectLogin(t, dsn(optional.Addr, "alice"), "alice")
		expectLogin(t, dsn(optional.Addr, "alice", verified), "alice")
		plain := serve(t, serviceDSN(postgres, verified))
		expectLogin(t, dsn(plain.Addr, "alice", "sslmode=prefer"), "alice")
		if got := psql(t, postgres, dsn(plain.Addr, "alice", "sslmode=require"), "SELECT 1"); !strings.Contains(got, "server does not support SSL") {
			t.Error(got)
		}
	})

	t.Run("bytes ahead of the handshake", func(t *testing.T) {
		conn := open(t, proxy.Addr, sslRequest+startup)
		expectAccepted(t, conn)
		expectFatal(t, tls.Client(conn, authority.ClientConfig()), "08P01 received unencrypted data after SSL request")
	})

	t.Run("direct without ALPN", func(t *testing.T) {
		expectFatal(t, tls.Client(open(t, proxy.Addr, ""), authority.ClientConfig()), "08P01 received direct SSL connection request without ALPN")
	})

	t.Run("a login through another certificate", func(t *testing.T) {
		const unverified = "sslmode=require sslnegotiation=direct"
		expectLogin(t, dsn(intercept(t, stranger.Issue(t), authority, proxy.Addr), "alice", unverified, "channel_binding=disable"), "alice")
		expectLogin(t, dsn(intercept(t, stranger.Issue(t), authority, proxy.Addr), "alice", unverified), "refused: 28000 FATAL SCRAM channel binding check failed")
	})

	t.Run("a Postgres that cannot be verified", func(t *testing.T) {
		for settings, want := range map[string]string{"sslrootcert=" + stranger.CertFile: "unknown authority", "host=127.0.0.1": "cannot validate certificate"} {
			got := ask(t, dsn(serve(t, serviceDSN(postgres, verified, settings)).Addr, "alice"), "1")
			if !strings.HasPrefix(got, "refused: 08006") || !strings.Contains(got, want) {
				t.Errorf("%s: %s", settings, got)
			}
		}
	})
}

func TestBadStartupPacketsGetAnError(t *testing.T) {
	postgres := pgtest.Shared(t)
	proxy := serve(t, postgres.DSN("postgres"), "--client-login-timeout", "2s")
	silent, stalled := open(t, proxy.Addr, ""), open(t, proxy.Addr, startup[:10])
	for packet, want := range map[string]string{
		"\x7f\xff\xff\xff": "08P01 invalid length of startup packet",
		"\x00\x00\x27\x15" + strings.Repeat("x", 10001): "08P01 invalid length of startup packet",
		"GET /" + secret + " HTTP/1.1\r\n\r\n":          "08P01 invalid length of startup packet",
		"\x00\x00\x00\x09\x00\x03\x00\x00\x00":          "28000 no PostgreSQL user name",
		"\x00\x00\x00\x09\x00\x04\x00\x00\x00":          "0A000 unsupported frontend protocol 4.0",
		"\x00\x00\x00\x0c\x00\x03\x00\x00user":          "08P01 invalid startup packet layout",
	} {
		expectFatal(t, open(t, proxy.Addr, packet), want)
	}
	expectFatal(t, silent, "57014")
	expectFatal(t, stalled, "57014")
}
