package auth

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/wire"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// startPostgres has a role for each way of being refused, all with the password
// pw, and the service role herald, which may read the verifiers and nothing more.
func startPostgres(t *testing.T, method string) *localpg.Server {
	t.Helper()
	postgres := pgtest.Start(t, localpg.Options{HBA: "local all all trust\nhost all postgres,trusted 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 " + method + "\n"})
	for _, sql := range []string{
		`CREATE USER herald PASSWORD 'service'; GRANT SELECT (rolname, rolpassword) ON pg_authid TO herald; CREATE USER blind PASSWORD 'service';
		CREATE USER alice PASSWORD 'pw'; CREATE USER trusted PASSWORD 'pw'; CREATE USER "O'Hara ""é""" PASSWORD 'pw'; CREATE USER passwordless;
		CREATE ROLE grouped PASSWORD 'pw'; CREATE USER expired PASSWORD 'pw' VALID UNTIL '2001-01-01'; CREATE USER limited PASSWORD 'pw' CONNECTION LIMIT 0;
		CREATE USER member PASSWORD 'pw' VALID UNTIL 'infinity' IN ROLE grouped; CREATE USER boss SUPERUSER PASSWORD 'pw' CONNECTION LIMIT 0;
		SET password_encryption = md5; CREATE USER legacy PASSWORD 'pw'`,
		"CREATE DATABASE private", "CREATE DATABASE crowded CONNECTION LIMIT 0", "CREATE DATABASE broken",
		`REVOKE CONNECT ON DATABASE private FROM PUBLIC; GRANT CONNECT ON DATABASE private TO grouped;
		UPDATE pg_database SET datconnlimit = -2 WHERE datname = 'broken'`,
	} {
		pgtest.Exec(t, postgres.DSN("postgres"), sql)
	}
	return postgres
}

func serviceRole(postgres *localpg.Server, role string) *upstream.Server {
	return must(upstream.New(fmt.Sprintf("postgres://%s:service@%s/postgres?sslmode=disable", role, postgres.Addr())))
}

// door is a server that does nothing but log clients in.
type door struct {
	*Authenticator
	addr string

	mu       sync.Mutex
	identity Identity // of the last login
	err      error
}

func openDoor(t *testing.T, config Config, secure *tls.Config) *door {
	t.Helper()
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	d := &door{Authenticator: must(New(config)), addr: listener.Addr().String()}
	t.Cleanup(d.Close)
	link.Serve(t, listener, func(conn net.Conn) { d.serve(t.Context(), conn, secure) })
	return d
}

func (d *door) serve(ctx context.Context, conn net.Conn, secure *tls.Config) {
	conn, startup, err := wire.Negotiate(ctx, conn, secure)
	var identity Identity
	if err == nil {
		identity, err = d.Authenticate(ctx, conn, startup.User, startup.Database)
	}
	d.mu.Lock()
	d.identity, d.err = identity, err
	d.mu.Unlock()
	reply := wire.Append(nil, 'Z', "I")
	if err != nil {
		reply = wire.AppendError(nil, "FATAL", err)
	}
	_, _ = conn.Write(reply)
	_ = conn.Close()
}

func (d *door) last() (Identity, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.identity, d.err
}

// logIn returns "ok", or what the client was told.
func logIn(addr, user, password, database, settings string) string {
	config := must(pgconn.ParseConfig("postgres://" + addr + "/?sslmode=disable&" + settings))
	config.User, config.Password, config.Database = user, password, database
	ctx, cancel := context.WithTimeout(context.Background(), pgtest.Patience)
	defer cancel()
	conn, err := pgconn.ConnectConfig(ctx, config)
	if err != nil {
		return told(err)
	}
	_ = conn.Close(ctx)
	return "ok"
}

func told(err error) string {
	if refusal, found := errors.AsType[*pgconn.PgError](err); found {
		return fmt.Sprintf("%s %s|%s|%s", refusal.Code, refusal.Message, refusal.Detail, refusal.Hint)
	}
	return fmt.Sprint(err)
}

func (d *door) expect(t *testing.T, user, password, database, want string) {
	t.Helper()
	if got := logIn(d.addr, user, password, database, ""); len(got) < len(want) || got[:len(want)] != want {
		t.Errorf("%q with %q in %q: got %s, want %s", user, password, database, got, want)
	}
}

// expectBackend checks that the last login's secret gets user into Postgres.
func (d *door) expectBackend(t *testing.T, user string) {
	t.Helper()
	identity, _ := d.last()
	conn, err := d.upstream.Connect(t.Context(), upstream.Login{User: user, Database: "postgres", Secret: identity.Secret})
	if err != nil {
		t.Fatalf("a backend for %s: %v", user, err)
	}
	_ = conn.Close()
}

func scalar(t *testing.T, postgres *localpg.Server, sql string) (value string) {
	t.Helper()
	conn := pgtest.Connect(t, postgres.DSN("postgres"))
	defer func() { _ = conn.Close(t.Context()) }()
	if err := conn.QueryRow(t.Context(), "SELECT ("+sql+")::text").Scan(&value); err != nil {
		t.Fatal(err)
	}
	return value
}
