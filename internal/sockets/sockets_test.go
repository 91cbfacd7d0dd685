package sockets_test

import (
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/internal/sockets"
	"github.com/pgherald/pgherald/internal/testkit/link"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// answer greets each connection with name, until the test ends.
func answer(t *testing.T, listener *sockets.Listener, name string) {
	link.Serve(t, listener, func(conn net.Conn) {
		_, _ = conn.Write([]byte(name)) // the client checks what it gets
		_ = conn.Close()
	})
}

func greeting(addr net.Addr) (string, error) {
	conn, err := net.DialTimeout(addr.Network(), addr.String(), pgtest.Patience)
	if err != nil {
		return "", err
	}
	text, err := io.ReadAll(conn)
	return string(text), errors.Join(err, conn.Close())
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// shortDir is short enough for a socket's path.
func shortDir(t *testing.T) string {
	dir := must(os.MkdirTemp("", "s"))
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func TestAPortIsSharedOnlyOnRequest(t *testing.T) {
	first := must(sockets.ListenTCP(t.Context(), must(sockets.Resolve("127.0.0.1:0")), false))
	answer(t, first, "first")
	if _, err := sockets.ListenTCP(t.Context(), first.Addr().(*net.TCPAddr), true); err == nil {
		t.Fatal("a second socket got the port")
	}
}

func TestResolve(t *testing.T) {
	for address, want := range map[string]string{"*:1": ":1", ":1": ":1", "[::1]:2": "[::1]:2", "127.0.0.1:0": "127.0.0.1:0"} {
		if got, err := sockets.Resolve(address); err != nil || got.String() != want {
			t.Errorf("%s: got %v, %v", address, got, err)
		}
	}
	for _, address := range []string{"6432", "127.0.0.1", "", "127.0.0.1:99999"} {
		if got, err := sockets.Resolve(address); err == nil {
			t.Errorf("%q: got %v", address, got)
		}
	}
}

func TestAUnixSocketIsTakenOverAndRemovedByItsLastOwner(t *testing.T) {
	dir := shortDir(t)
	old := must(sockets.ListenUnix(dir, 1, true))
	answer(t, old, "old")
	if _, err := sockets.ListenUnix(dir, 1, false); err == nil || !strings.Contains(err.Error(), "another server") {
		t.Fatalf("got %v", err)
	}
	next := must(sockets.ListenUnix(dir, 1, true))
	answer(t, next, "new")
	if err := old.Withdraw(t.Context()); err != nil {
		t.Fatal(err)
	}
	if got, err := greeting(next.Addr()); got != "new" {
		t.Fatalf("got %q, %v", got, err)
	}
	if err := next.Close(); err != nil {
		t.Fatal(err)
	}
	if left := must(os.ReadDir(dir)); len(left) != 0 {
		t.Fatalf("left behind: %v", left)
	}
}

func TestAStaleSocketIsReplacedAndAFileIsNot(t *testing.T) {
	dir := shortDir(t)
	crashed := must(net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(dir, ".s.PGSQL.1")}))
	crashed.SetUnlinkOnClose(false)
	if err := errors.Join(crashed.Close(), os.WriteFile(filepath.Join(dir, ".s.PGSQL.2"), nil, 0o600)); err != nil {
		t.Fatal(err)
	}
	listener := must(sockets.ListenUnix(dir, 1, false))
	answer(t, listener, "new")
	if got, err := greeting(listener.Addr()); got != "new" {
		t.Fatalf("got %q, %v", got, err)
	}
	if _, err := sockets.ListenUnix(dir, 2, true); err == nil || !strings.Contains(err.Error(), "not a socket") {
		t.Fatalf("got %v", err)
	}
}
