package upstream

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/internal/auth/scram"
	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/testkit/testcert"
	"github.com/pgherald/pgherald/wire"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

var superuser = Login{User: "postgres", Database: "postgres"}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connect(t *testing.T, server *Server, login Login) *Conn {
	t.Helper()
	conn, err := server.Connect(t.Context(), login)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// query returns the first value, or the SQLSTATE.
func query(conn net.Conn, sql string) (answer string) {
	_ = conn.SetDeadline(time.Now().Add(pgtest.Patience))
	frontend := pgproto3.NewFrontend(conn, conn)
	frontend.Send(&pgproto3.Query{String: sql})
	_ = frontend.Flush()
	for {
		message, err := frontend.Receive()
		switch message := message.(type) {
		case nil:
			return err.Error()
		case *pgproto3.DataRow:
			answer = string(message.Values[0])
		case *pgproto3.ErrorResponse:
			answer = message.Code
		case *pgproto3.ReadyForQuery:
			return answer
		}
	}
}

// told is what a client would be sent.
func told(err error) string {
	if refusal, found := errors.AsType[*pgconn.PgError](err); found {
		return refusal.Code + " " + refusal.Message
	}
	return fmt.Sprint(err)
}

func checkCancel(t *testing.T, postgres *localpg.Server, conn *Conn) {
	t.Helper()
	result := make(chan string, 1)
	go func() { result <- query(conn, "SELECT pg_sleep(100)") }()
	observer := connect(t, must(New(postgres.DSN("postgres"))), superuser)
	pgtest.Eventually(t, "the query runs", func() bool {
		return query(observer, fmt.Sprintf("SELECT wait_event FROM pg_stat_activity WHERE pid = %d", conn.ProcessID)) == "PgSleep"
	})
	if err := conn.Cancel(t.Context()); err != nil {
		t.Fatal(err)
	}
	if got := <-result; got != "57014" {
		t.Fatal(got)
	}
	_ = conn.Close()
	if err := conn.Cancel(t.Context()); err != nil {
		t.Fatalf("after Close: %v", err)
	}
}

func TestLoginsAndTLS(t *testing.T) {
	authority, stranger := testcert.NewAuthority(t), testcert.NewAuthority(t)
	files := authority.Issue(t, "localhost").PostgresFiles()
	files["root.crt"] = authority.CertPEM
	postgres := pgtest.Start(t, localpg.Options{
		Settings: map[string]string{"ssl": "on", "ssl_ca_file": "root.crt"}, Files: files,
		HBA: `local all all trust
host all postgres 127.0.0.1/32 trust
host all by_scram 127.0.0.1/32 scram-sha-256
host all by_md5 127.0.0.1/32 md5
host all by_text 127.0.0.1/32 password
hostssl all by_cert 127.0.0.1/32 cert
hostssl all only_tls 127.0.0.1/32 trust
hostnossl all never_tls 127.0.0.1/32 trust
`})
	pgtest.Exec(t, postgres.DSN("postgres"), `CREATE USER by_scram PASSWORD 'pw'; CREATE USER by_text PASSWORD 'pw';
		CREATE USER by_cert; CREATE USER only_tls; CREATE USER never_tls;
		SET password_encryption = md5; CREATE USER by_md5 PASSWORD 'pw'`)
	admin := connect(t, must(New(postgres.DSN("postgres"))), superuser)
	verifier := must(scram.ParseVerifier(query(admin, "SELECT rolpassword FROM pg_authid WHERE rolname = 'by_scram'")))
	keys := SCRAMKeys(must(scram.Derive("pw", verifier.Salt, verifier.Iterations)))
	client := authority.Issue(t, "by_cert")
	password, none := Password("pw"), Secret{}
	dsn := func(settings string) string {
		return fmt.Sprintf("host=127.0.0.1 port=%d user=postgres password=pw %s", postgres.Port, settings)
	}

	for _, c := range []struct {
		settings, user string
		secret         Secret
		want           string
	}{
		{"sslmode=disable", "by_scram", keys, "tls=false"},
		{"sslmode=disable", "by_scram", password, "tls=false"},
		{"sslmode=disable", "by_scram", Password("wrong"), `28P01 password authentication failed for user "by_scram"`},
		{"sslmode=disable", "by_scram", SCRAMKeys(must(scram.Derive("pw", "old salt", 4096))), "28P01"},
		{"sslmode=disable", "by_scram", none, "has no password"}, // the DSN's is not used
		{"sslmode=disable", "by_md5", password, "tls=false"},
		{"sslmode=disable", "by_md5", MD5Hash(md5Hex("pwby_md5")), "tls=false"},
		{"sslmode=disable", "by_md5", keys, "md5 authentication, and pgherald has no password"},
		{"sslmode=disable", "by_text", password, "tls=false"},
		{"sslmode=disable", "by_text", keys, "password authentication, and pgherald has no password"},
		{"sslmode=disable", "only_tls", none, "28000 no pg_hba.conf entry"},
		{"sslmode=allow", "postgres", none, "tls=false"},
		{"sslmode=allow", "only_tls", none, "tls=true"},
		{"sslmode=prefer", "by_scram", keys, "tls=true"},
		{"sslmode=prefer", "never_tls", none, "tls=false"},
		{"sslmode=require", "never_tls", none, "28000 no pg_hba.conf entry"},
		{"sslmode=require channel_binding=require", "by_scram", keys, "tls=true"},
		{"sslmode=require channel_binding=disable", "by_scram", keys, "tls=true"},
		{"sslmode=disable channel_binding=require", "by_scram", keys, "channel_binding=require"},
		{"sslmode=require channel_binding=require", "by_text", password, "channel_binding=require"},
		{"sslmode=require channel_binding=require", "postgres", password, "channel_binding=require"},
		{"require_auth=scram-sha-256", "by_scram", keys, "tls=true"},
		{"require_auth=scram-sha-256", "by_text", password, "does not allow"},
		{"require_auth=scram-sha-256", "postgres", none, "does not allow"},
		{"require_auth=!password,!none", "by_md5", password, "tls=true"},
		{"require_auth=!password,!md5", "by_md5", password, "does not allow"},
		{"sslmode=verify-ca sslrootcert=" + authority.CertFile, "by_scram", keys, "tls=true"},
		{"sslmode=verify-ca sslrootcert=" + stranger.CertFile, "by_scram", keys, "unknown authority"},
		{"sslmode=verify-full host=localhost sslrootcert=" + authority.CertFile, "by_scram", keys, "tls=true"},
		{"sslmode=verify-full sslrootcert=" + authority.CertFile, "by_scram", keys, "cannot validate certificate for 127.0.0.1"},
		{"sslmode=require sslcert=" + client.CertFile + " sslkey=" + client.KeyFile, "by_cert", none, "tls=true"},
		{"sslmode=allow sslcert=" + client.CertFile + " sslkey=" + client.KeyFile, "by_cert", none, "tls=true"},
		{"sslmode=require", "by_cert", none, "28000 connection requires a valid client certificate"},
		{"sslmode=require host=" + postgres.Dir, "by_scram", none, "tls=false"},
	} {
		conn, err := must(New(dsn(c.settings))).Connect(t.Context(), Login{User: c.user, Database: "postgres", Secret: c.secret})
		got := told(err)
		if err == nil {
			got = query(conn, "SELECT 'tls=' || ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid() AND session_user = '"+c.user+"'")
			_ = conn.Close()
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%s with %s: got %s, want %s", c.user, c.settings, got, c.want)
		}
	}

	t.Run("Wrap lies below TLS", func(t *testing.T) {
		type wrapped struct{ net.Conn }
		login := superuser
		login.Wrap = func(raw net.Conn) net.Conn { return wrapped{raw.(*net.TCPConn)} }
		_ = connect(t, must(New(dsn("sslmode=disable"))), login).Conn.(wrapped)
		_ = connect(t, must(New(dsn("sslmode=require"))), login).Conn.(*tls.Conn).NetConn().(wrapped)
	})
	t.Run("Cancel", func(t *testing.T) {
		for _, settings := range []string{"sslmode=disable", "sslmode=require", "host=" + postgres.Dir} {
			checkCancel(t, postgres, connect(t, must(New(dsn(settings))), superuser))
		}
	})
	t.Run("direct TLS", func(t *testing.T) {
		conn, err := must(New(dsn("sslmode=require sslnegotiation=direct"))).Connect(t.Context(), superuser)
		if supported := admin.Parameters["server_version"] >= "17"; supported != (err == nil) {
			t.Fatalf("Postgres %s: %v", admin.Parameters["server_version"], err)
		}
		if err == nil {
			checkCancel(t, postgres, conn)
		}
	})
}

func TestStartupParameters(t *testing.T) {
	server := must(New(pgtest.Shared(t).DSN("postgres") + "&sslmode=prefer&lock_timeout=7s"))
	login := superuser
	login.Parameters = []wire.Setting{{Name: "TimeZone", Value: "UTC"}, {Name: "TimeZone", Value: "Asia/Tokyo"}}
	conn := connect(t, server, login)
	if got := query(conn, "SELECT pg_backend_pid() || ' ' || current_setting('lock_timeout')"); got != fmt.Sprint(conn.ProcessID, " 0") || conn.Parameters["TimeZone"] != "Asia/Tokyo" {
		t.Errorf("%s, %v", got, conn.Parameters)
	}
	for _, setting := range []wire.Setting{{Name: "nonsense"}, {Name: "user", Value: "postgres"}, {Name: "a.b", Value: "\x00user\x00postgres"}} {
		login.Parameters = []wire.Setting{setting}
		if _, err := server.Connect(t.Context(), login); !strings.HasPrefix(told(err), "42704") {
			t.Errorf("%q: %v", setting, err)
		}
	}

	service := must(server.ConnectService(t.Context(), "template1"))
	defer closeService(service)
	rows := must(service.Exec(t.Context(), "SELECT current_database(), current_setting('lock_timeout'), current_setting('application_name')").ReadAll())[0].Rows
	if got := fmt.Sprintf("%s", rows); got != "[[template1 7s pgherald]]" {
		t.Error(got)
	}
	if _, err := server.ConnectService(t.Context(), "absent"); told(err) != `3D000 database "absent" does not exist` {
		t.Error(err)
	}
}

func TestAnUnreachableServerIsNamed(t *testing.T) {
	silent := must(net.Listen("tcp", "127.0.0.1:0"))
	defer func() { _ = silent.Close() }()
	for dsn, want := range map[string]string{
		"host=" + t.TempDir(): "dial unix",
		"postgres://u:hunter2@" + silent.Addr().String() + "?connect_timeout=1": "timeout expired",
		pgtest.Shared(t).DSN("postgres") + "&sslmode=require":                   "server refused TLS",
	} {
		server := must(New(dsn))
		_, backendErr := server.Connect(t.Context(), superuser)
		_, serviceErr := server.ConnectService(t.Context(), "")
		for _, err := range []error{backendErr, serviceErr} {
			if got := told(err); !strings.HasPrefix(got, "08006 could not connect to Postgres at "+server.Primary()) || !strings.Contains(got, want) {
				t.Errorf("got %s, want %s", got, want)
			}
		}
	}
	ctx, cancel := context.WithCancel(t.Context())
	login := superuser
	login.Wrap = func(raw net.Conn) net.Conn { cancel(); return raw }
	if _, err := must(New("postgres://u@"+silent.Addr().String()+"?sslmode=disable")).Connect(ctx, login); !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}

func TestSecretsAreNotPrinted(t *testing.T) {
	for _, dsn := range []string{
		"postgres://u:hunter2@h:port/d", "postgres://u:hunter2%zz@h/d", "postgres://u:hunter2/x@h/d", "password=a hunter2 host=h",
		"password='hunter2", "host=h password=hunter2 sslmode=wrong", "postgre://u:hunter2@h/d",
	} {
		if _, err := New(dsn); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", dsn, err)
		}
	}
	login := Login{Secret: Password("hunter2")}
	if text := fmt.Sprintf("%v %+v %#v", login, login, login); strings.Contains(text, "hunter2") {
		t.Error(text)
	}
}

// playedServer gives a recorded answer, whatever it is sent.
type playedServer struct {
	net.Conn
	answer *strings.Reader
}

func (p playedServer) Read(b []byte) (int, error) { return p.answer.Read(b) }
func (playedServer) Write(b []byte) (int, error)  { return len(b), nil }

func play(answer string) (a *attempt, unread int, err error) {
	server := playedServer{answer: strings.NewReader(answer)}
	a = &attempt{login: Login{Secret: Password("pw")}, policy: &pgconn.Config{}, conn: &Conn{Conn: server}}
	err = a.talk(nil)
	return a, server.answer.Len(), err
}

const (
	authOK  = "R\x00\x00\x00\x08\x00\x00\x00\x00"
	askSASL = "R\x00\x00\x00\x17\x00\x00\x00\x0aSCRAM-SHA-256\x00\x00"
	ready   = "S\x00\x00\x00\x08a\x00b\x00K\x00\x00\x00\x0cpid.key.Z\x00\x00\x00\x05I"
)

func TestNothingIsReadBeyondReadyForQuery(t *testing.T) {
	if _, unread, err := play(authOK + ready + "next"); err != nil || unread != len("next") {
		t.Fatal(unread, err)
	}
}

func TestAServerCannotCutSCRAMShort(t *testing.T) {
	if a, _, err := play(askSASL + authOK + ready); err == nil || a.accepted {
		t.Fatal("the server got by without its signature")
	}
}

func FuzzServerAnswers(f *testing.F) {
	f.Add(authOK + ready)
	f.Add("R\x00\x00\x00\x0c\x00\x00\x00\x05salt" + authOK + "E\x00\x00\x00\x0cC28000\x00\x00")
	f.Add(askSASL + "R\x00\x00\x00\x16\x00\x00\x00\x0br=x,s=YQ==,i=1")
	f.Fuzz(func(t *testing.T, answer string) {
		if a, _, err := play(answer); err == nil && (!a.accepted || a.method == methodSCRAM) {
			t.Fatalf("ready after %s", a.method)
		}
	})
}
