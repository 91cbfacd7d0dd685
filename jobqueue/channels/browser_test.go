//go:build drivers

package channels_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// compileClient returns the file of pgherald/browser.
func compileClient(t *testing.T) string {
	built := t.TempDir()
	compile := exec.Command("../workers/node/node_modules/.bin/tsc", "-p", "../workers/node", "--outDir", built)
	if output, err := compile.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return filepath.Join(built, "browser.js")
}

func TestAPageInChromiumGetsEveryMessageOnceAndInOrder(t *testing.T) {
	t.Parallel()
	postgres := pgtest.Start(t, localpg.Options{})
	f := fixtureAt(t, "postgres", postgres.DSN("postgres"))
	f.ctx = t.Context() // each wait has its own limit
	client := compileClient(t)

	var brief atomic.Bool // tokens expire soon
	var tokens atomic.Int64
	routes := http.NewServeMux()
	routes.HandleFunc("/{$}", func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, "testdata/page.html") })
	routes.HandleFunc("/browser.js", func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, client) })
	routes.HandleFunc("/token", func(w http.ResponseWriter, _ *http.Request) {
		life := time.Hour
		if brief.Load() {
			life = 4 * time.Second
		}
		tokens.Add(1)
		_, _ = io.WriteString(w, f.token(claims{"channels": []string{"a"}, "exp": time.Now().Add(life).Unix()}))
	})
	app := httptest.NewServer(routes)
	t.Cleanup(app.Close)

	hub := cmdtest.Serve(t, f.dsn, "--grpc-listen", "127.0.0.1:0")
	gateway := func(address string) *cmdtest.Process {
		return cmdtest.Start(t, "gateway", "--upstream", f.dsn, "--hub", hub.GRPCAddr, "--auth", "trust", "--listen", "127.0.0.1:0",
			"--no-job-scheduler", "--events-listen", address, "--events-jwt-secret", secret, "--events-origins", app.URL)
	}
	first, second := pgtest.FreeAddr(t), pgtest.FreeAddr(t)
	serving := gateway(first)
	brief.Store(true)
	page := openTab(t, app.URL+"/?"+url.Values{
		"url": {"http://" + first + "/events", "http://" + second + "/events"}, "token": {f.token(nil)}}.Encode())
	page.logs("client: ready")
	page.logs("plain is ready")
	page.logs("RefusedError 403: the token does not allow")

	var sent []string
	publish := func() {
		f.Exec(publishSeries, len(sent)+1, len(sent)+50)
		for range 50 {
			sent = append(sent, strconv.Itoa(len(sent)+1))
		}
		f.cursorAt("a", len(sent))
	}
	hasAll := func(names ...string) {
		for _, name := range names {
			page.logs(fmt.Sprintf("%s: %d\n", name, len(sent)))
		}
	}

	t.Log("an expired token")
	given := tokens.Load()
	pgtest.Eventually(t, "the page asks for another token", func() bool {
		publish()
		hasAll("client")
		time.Sleep(200 * time.Millisecond) // the pace of the publisher
		return tokens.Load() > given
	})
	brief.Store(false)

	t.Log("a killed proxy")
	publish()
	serving.Kill()
	publish()
	serving = gateway(first)
	hasAll("client", "plain")

	t.Log("a restart of Postgres")
	publish()
	postgres.Crash()
	f.OK(postgres.Restart(f.ctx))
	f.pool.Reset()
	publish()
	hasAll("client", "plain")

	t.Log("a frozen tab, whose connection is cut meanwhile")
	page.call("Page.setWebLifecycleState", claims{"state": "frozen"})
	page.logs("the tab freezes")
	publish()
	serving.Kill()
	serving = gateway(first)
	publish()
	page.call("Page.setWebLifecycleState", claims{"state": "active"})
	hasAll("client", "plain")
	f.same(page.got("plain"), strings.Join(sent, " "))

	t.Log("a move to another gateway")
	other := gateway(second)
	serving.Kill()
	publish()
	hasAll("client")

	t.Log("pruning")
	other.Kill()
	f.Exec("SELECT pgherald.publish('a', 'missed')")
	f.cursorAt("a", len(sent)+1)
	f.prune()
	gateway(second)
	page.logs("client: pruned")
	f.Exec(`SELECT pgherald.publish('a', 'large' || repeat('é', 500000) || E'\n')`)
	page.logs("client: large")
	f.same(page.got("client"), strings.Join(slices.Concat([]string{"ready"}, sent, []string{"pruned", "large+500001"}), " "))
}

func TestTheBrowserClientRecoversOrNamesTheMistake(t *testing.T) {
	f := newFixture(t)
	client := compileClient(t)
	routes := http.NewServeMux()
	routes.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, "testdata/mistakes.html") })
	routes.HandleFunc("/browser.js", func(w http.ResponseWriter, r *http.Request) { http.ServeFile(w, r, client) })
	app := httptest.NewServer(routes)
	t.Cleanup(app.Close)
	s := f.serveEvents("--events-origins", app.URL)

	page := openTab(t, app.URL+"/?"+url.Values{"url": {s.base + "/events"}, "token": {f.token(nil)}}.Encode())
	page.logs("done")
	for name, want := range map[string]string{
		"an error page once":          "ready",
		"an error page always":        "RefusedError: 401: what the token function returned is not a JWT",
		"a token function that fails": "ready",
		"a token with a line break":   "ready",
		"a token as text":             "TypeError: token must be a function",
		"a malformed address":         "TypeError",
		"a malformed cursor":          "TypeError",
		"the address of a page":       "not an event stream",
		"an onState that throws":      "Error: the page's own",
	} {
		if got := page.got(name); !strings.Contains(got, want) {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}

func TestThePageOfDevShowsAChannelInChromium(t *testing.T) {
	t.Parallel()
	dev := cmdtest.Start(t, "dev", "--listen", "127.0.0.1:0")
	t.Cleanup(func() { _ = dev.Stop() }) // which removes its Postgres
	dev.AwaitLog("Ctrl-C")
	page := openTab(t, regexp.MustCompile(`Live channel +(\S+)`).FindStringSubmatch(dev.Log())[1])
	page.shows("Live")
	pgtest.Exec(t, dev.DSN("postgres"), "SELECT pgherald.publish('news', '<b>text</b>')")
	page.shows("<b>text</b>")
}
