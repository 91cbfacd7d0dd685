package proxy_test

import (
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/proxy"
)

func TestOpenNamesWhatIsWrong(t *testing.T) {
	t.Parallel()
	good := proxy.Config{Upstream: postgres.DSN("postgres")}
	for cause, c := range map[string]struct {
		proxy.Config
		proxy.Settings
	}{
		"upstream":    {Config: proxy.Config{Upstream: "port=many"}},
		"kerberos":    {Config: proxy.Config{Upstream: good.Upstream, Auth: "kerberos"}},
		"absent.txt":  {Config: proxy.Config{Upstream: good.Upstream, AuthFile: t.TempDir() + "/absent.txt"}},
		"statement":   {good, proxy.Settings{Pool: proxy.PoolSettings{Mode: "statement"}}},
		"negative":    {good, proxy.Settings{Roles: map[string]proxy.PoolSettings{"app": {Size: -1}}}},
		"certificate": {good, proxy.Settings{RequireTLS: true}},
	} {
		if _, err := proxy.Open(c.Config, c.Settings); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, want an error with %q", err, cause)
		}
	}
}

func TestTerminateInPlaceOfTheStartupPacketIsNotAnswered(t *testing.T) {
	t.Parallel()
	r := start(t, proxy.Settings{})
	const terminate, sslRequest = "X\x00\x00\x00\x04", "\x00\x00\x00\x08\x04\xd2\x16\x2f"
	for _, addr := range []string{postgres.Addr(), r.addr} {
		for _, c := range []struct{ before, sent string }{{"", terminate}, {sslRequest, terminate}, {"", terminate + sslRequest}} {
			conn, err := net.Dial("tcp", addr)
			if err != nil {
				t.Fatal(err)
			}
			_ = conn.SetDeadline(time.Now().Add(pgtest.Patience))
			if c.before != "" {
				_, _ = io.WriteString(conn, c.before)
				_, _ = conn.Read(make([]byte, 1))
			}
			_, _ = io.WriteString(conn, c.sent)
			if reply, err := io.ReadAll(conn); err != nil || len(reply) > 0 {
				t.Errorf("%s answers %q with %q, %v", addr, c, reply, err)
			}
			_ = conn.Close()
		}
	}
	if r.logged("disconnected") {
		t.Error("it was logged as a fault")
	}
}

func TestAPoolFullOfPinnedClientsSaysSo(t *testing.T) {
	t.Parallel()
	r := start(t, proxy.Settings{Pool: proxy.PoolSettings{Size: 4}})
	late := r.connect()
	for _, sql := range []string{"SELECT pg_advisory_lock(1)", "SELECT pg_advisory_lock(2)", "CREATE TEMP TABLE kept()", "BEGIN; SELECT 1"} {
		value(t, r.connect(), sql)
	}
	if err := r.Reload(proxy.Settings{Pool: proxy.PoolSettings{Size: 4, WaitTimeout: 10 * time.Millisecond}}); err != nil {
		t.Fatal(err)
	}
	_, err := late.Exec(t.Context(), "SELECT now()")
	hint := refusal(t, err, "53300").Hint
	for _, words := range []string{"pinned 3 of them", "lock (2)", "temporary"} {
		if !strings.Contains(hint, words) {
			t.Errorf("the hint lacks %q: %s", words, hint)
		}
	}
	if !r.logged("pinned=3") || !r.logged("lock (2)") {
		t.Error("the log lacks the pins")
	}
}
