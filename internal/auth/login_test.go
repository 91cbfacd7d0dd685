package auth

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/internal/auth/handshake"
	"github.com/pgherald/pgherald/internal/auth/scram"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/wire"
)

// compareLogins tries every kind of role and database, directly and through d.
func compareLogins(t *testing.T, postgres *localpg.Server, d *door) {
	t.Helper()
	compare := func(user, password, database string) string {
		got, want := logIn(d.addr, user, password, database, ""), logIn(postgres.Addr(), user, password, database, "")
		if got != want {
			t.Errorf("%q with %q in %q\n got %s\nwant %s", user, password, database, got, want)
		}
		return got
	}
	for _, user := range []string{"alice", "Alice", `O'Hara "é"`, "absent", "\xff", "grouped", "expired", "limited", "passwordless", "legacy"} {
		if compare(user, "pw", "postgres") == "ok" {
			d.expectBackend(t, user)
		}
		compare(user, "wrong", "absent")
	}
	for _, database := range []string{"absent", "\xff", "private", "crowded", "broken", "template0"} {
		for _, user := range []string{"alice", "member", "boss", "grouped"} {
			compare(user, "pw", database)
		}
	}
	d.expect(t, "alice", "pw", consoleDatabase, "ok")
	d.expect(t, "grouped", "pw", consoleDatabase, "28000")
}

// converse logs in as user with these responses, in which @ stands for the
// server's nonce, and describes what the server says.
func converse(t *testing.T, addr, user string, responses ...string) (text string) {
	t.Helper()
	conn := must(net.Dial("tcp", addr))
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(pgtest.Patience))
	must(conn.Write(must((&pgproto3.StartupMessage{ProtocolVersion: 3 << 16, Parameters: map[string]string{"user": user}}).Encode(nil))))
	var nonce string
	for {
		kind, body, err := handshake.ReadMessage(conn, 1<<20)
		if err != nil {
			t.Fatal(err)
		}
		var refusal pgproto3.ErrorResponse
		if kind == 'E' && refusal.Decode(body) == nil {
			return text + refusal.Code + " " + refusal.Message
		}
		request := string(body)
		if rest, found := strings.CutPrefix(request[4:], "r="); found {
			nonce, request, _ = strings.Cut(rest, ",")
		}
		if text += request + "; "; len(responses) == 0 {
			return text
		}
		must(conn.Write(wire.Append(nil, responses[0][0], strings.Replace(responses[0][1:], "@", nonce, 1))))
		responses = responses[1:]
	}
}

func initial(message string) string {
	return "pSCRAM-SHA-256\x00" + string(binary.BigEndian.AppendUint32(nil, uint32(len(message)))) + message
}

var (
	hello      = initial("n,,n=,r=abc")
	wrongProof = ",p=" + strings.Repeat("A", 43) + "="
)

func TestSCRAM(t *testing.T) {
	postgres := startPostgres(t, "scram-sha-256")
	config := Config{Upstream: serviceRole(postgres, "herald")}
	d := openDoor(t, config, nil)

	t.Run("logins are judged as by Postgres", func(t *testing.T) { compareLogins(t, postgres, d) })

	t.Run("bad messages are judged as by Postgres", func(t *testing.T) {
		for _, responses := range [][]string{
			{"Qselect"}, {"p"}, {"ppw\x00"}, {"pSCRAM-SHA-256-PLUS\x00"}, {"pSCRAM-SHA-256\x00"}, {hello + "x"}, {hello[:len(hello)-1]},
			{"pSCRAM-SHA-256\x00\xff\xff\xff\xfe"}, {"pSCRAM-SHA-256\x00\xff\xff\xff\xff", "pn,,n=,r=abc"},
			{initial("")}, {initial("n")}, {initial("x,,n=,r=a")}, {initial("y,,n=,r=a")}, {initial("n,a=b,n=,r=a")}, {initial("n,x,n=,r=a")},
			{initial("n,,m=x,n=,r=a")}, {initial("n,,r=a")}, {initial("n,,n=")}, {initial("n,,n=,r=a b")}, {initial("n,,n=,r=a\x00")},
			{initial("n,,n=,r=a,x=y")}, {initial("n,,n=,r=a,1")}, {initial("p=tls-server-end-point,,n=,r=a")},
			{hello, "X"}, {hello, "p"}, {hello, "pc=biws,r=@"}, {hello, "pc=biws,r=@" + wrongProof}, {hello, "pc=biws,r=@,x=y" + wrongProof},
			{hello, "pc=eSws,r=@" + wrongProof}, {hello, "pc=biws,r=abc" + wrongProof}, {hello, "pc=biws,r=@,p=AAAA"}, {hello, "pc=biws,r=@" + wrongProof + ",x=y"},
			{initial("n,,n=,r=" + strings.Repeat("a", 2000))},
		} {
			if got, want := converse(t, d.addr, "alice", responses...), converse(t, postgres.Addr(), "alice", responses...); got != want {
				t.Errorf("%.80q\n got %q\nwant %q", responses, got, want)
			}
		}
	})

	t.Run("an unknown role looks real", func(t *testing.T) {
		salt := func(user string) string {
			return regexp.MustCompile(`s=.{22}==,i=4096`).FindString(converse(t, d.addr, user, hello))
		}
		if first := salt("absent"); first == "" || first != salt("absent") || first == salt("absent2") || salt("alice") == "" {
			t.Errorf("salt %q", first)
		}
	})

	t.Run("the log gets the reason", func(t *testing.T) {
		for user, reason := range map[string]string{"absent": "does not exist", "expired": "has expired", "legacy": "MD5", "passwordless": "no password", "alice": "does not match"} {
			d.expect(t, user, "wrong", "postgres", "28P01")
			if _, err := d.last(); !strings.Contains(err.Error(), reason) {
				t.Errorf("%s: %v", user, err)
			}
		}
	})

	t.Run("channel binding", func(t *testing.T) {
		secure := openDoor(t, config, testcert.NewAuthority(t).Issue(t).ServerConfig())
		for _, settings := range []string{"channel_binding=require", "channel_binding=disable", "channel_binding=require&sslnegotiation=direct"} {
			if got := logIn(secure.addr, "alice", "pw", "postgres", "sslmode=require&"+settings); got != "ok" {
				t.Errorf("%s: %s", settings, got)
			}
			secure.expectBackend(t, "alice")
		}
	})

	t.Run("catalog", func(t *testing.T) { testCatalog(t, postgres) })
	t.Run("user file", func(t *testing.T) { testUserFile(t, postgres) })
}

func TestPassword(t *testing.T) {
	postgres := startPostgres(t, "password")
	d := openDoor(t, Config{Upstream: serviceRole(postgres, "blind"), Mode: Password}, nil)
	compareLogins(t, postgres, d)
	d.expect(t, "alice", "wrong", consoleDatabase, "28P01")
	for _, response := range []string{"Qselect", "p", "p\x00", "ppw", "pp\x00w\x00"} {
		if got, want := converse(t, d.addr, "alice", response), converse(t, postgres.Addr(), "alice", response); got != want {
			t.Errorf("%q\n got %q\nwant %q", response, got, want)
		}
	}

	t.Run("a change counts at once", func(t *testing.T) {
		pgtest.Exec(t, postgres.DSN("postgres"), "ALTER ROLE alice PASSWORD 'new'")
		d.expect(t, "alice", "pw", "postgres", "28P01")
		d.expect(t, "alice", "new", "postgres", "ok")
	})

	t.Run("a role at its connection limit can still share the pool", func(t *testing.T) {
		pgtest.Exec(t, postgres.DSN("postgres"), "CREATE USER single PASSWORD 'pw' CONNECTION LIMIT 1")
		pgtest.Connect(t, "postgres://single:pw@"+postgres.Addr()+"/postgres")
		d.expect(t, "single", "pw", "postgres", "ok")
	})

	t.Run("trust in pg_hba.conf does not let any password in", func(t *testing.T) {
		d.expect(t, "trusted", "wrong", "postgres", "28000 cannot check the password")
		sighted := openDoor(t, Config{Upstream: serviceRole(postgres, "herald"), Mode: Password}, nil)
		sighted.expect(t, "trusted", "wrong", "postgres", "28P01")
		sighted.expect(t, "postgres", "any", "postgres", "28P01")
		sighted.expect(t, "trusted", "pw", "postgres", "ok")
	})

	t.Run("a remote client without TLS is not asked", func(t *testing.T) {
		client := &playedClient{from: net.IPv4(192, 0, 2, 1)}
		if _, err := d.Authenticate(t.Context(), client, "alice", "postgres"); !strings.HasPrefix(told(err), "28000 password authentication requires an SSL") || client.sent != "" {
			t.Errorf("%v, after %q", err, client.sent)
		}
	})
}

func TestTrust(t *testing.T) {
	postgres := startPostgres(t, "trust")
	d := openDoor(t, Config{Upstream: serviceRole(postgres, "blind"), Mode: Trust}, nil)
	compareLogins(t, postgres, d)
	if _, err := d.Authenticate(t.Context(), &playedClient{}, "alice", ""); err != nil {
		t.Errorf("physical replication: %v", err)
	}

	if err := d.Reload(Config{Mode: "ident"}); err == nil {
		t.Error("an unknown mode was accepted")
	}
	d.expect(t, "alice", "", "postgres", "ok")
	if err := d.Reload(Config{Mode: SCRAM}); err != nil {
		t.Fatal(err)
	}
	d.expect(t, "alice", "", "postgres", "08004")
}

// playedClient is in memory; from is only what it claims as its address.
type playedClient struct {
	net.Conn
	from  net.IP
	input strings.Reader
	sent  string
}

func (c *playedClient) Read(p []byte) (int, error)  { return c.input.Read(p) }
func (c *playedClient) Write(p []byte) (int, error) { c.sent += string(p); return len(p), nil }
func (c *playedClient) RemoteAddr() net.Addr        { return &net.TCPAddr{IP: c.from} }

func TestNothingIsReadBeyondTheResponse(t *testing.T) {
	client := &playedClient{from: net.IPv6loopback}
	client.input.Reset("p\x00\x00\x00\x07pw\x00next")
	if password, err := (&login{conn: client}).askPassword(handshake.AuthCleartext, ""); password != "pw" || client.input.Len() != len("next") {
		t.Fatal(password, err)
	}
}

func TestASilentClientTimesOut(t *testing.T) {
	a := must(New(Config{Upstream: must(upstream.New(pgtest.Shared(t).DSN("postgres")))}))
	defer a.Close()
	client, server := net.Pipe()
	defer func() { _ = client.Close() }()
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if _, err := a.Authenticate(ctx, server, "postgres", "postgres"); !strings.HasPrefix(told(err), "57014") {
		t.Fatal(err)
	}
}

func FuzzClientResponses(f *testing.F) {
	f.Add(string(wire.Append(wire.Append(nil, 'p', hello[1:]), 'p', "c=biws,r=abc"+wrongProof)))
	f.Add("p\x00\x00\x00\x07pw\x00")
	f.Fuzz(func(t *testing.T, input string) {
		client := &playedClient{from: net.IPv6loopback}
		l := login{conn: client}
		client.input.Reset(input)
		if password, err := l.askPassword(handshake.AuthCleartext, ""); err == nil && (password == "" || strings.Contains(password, "\x00")) {
			t.Fatalf("took the password %q", password)
		}
		client.input.Reset(input)
		_, err := l.exchangeSCRAM(&scram.Server{Verifier: scram.Verifier{Iterations: 1, Salt: "salt"}})
		if _, told := errors.AsType[*pgconn.PgError](err); !told && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Fatalf("SCRAM ended with %v", err)
		}
	})
}
