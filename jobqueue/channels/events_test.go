package channels_test

import (
	"bufio"
	"crypto/ed25519"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

const secret = "a secret of thirty-two bytes ..."

var eventsFlags = []string{"--events-listen", "127.0.0.1:0", "--events-jwt-secret", secret, "--http-listen", "127.0.0.1:0"}

type claims map[string]any

// site is a server's port for browsers.
type site struct {
	*fixture
	*cmdtest.Process
	base   string
	client *http.Client
}

func (f *fixture) site(p *cmdtest.Process) site {
	return site{f, p, "http://" + p.EventsAddr, &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}}
}

func (f *fixture) serveEvents(flags ...string) site {
	return f.site(cmdtest.Serve(f, f.dsn, slices.Concat(eventsFlags, flags)...))
}

// sign makes a token for every channel. A claim that is nil is left out.
func (f *fixture) sign(algorithm jose.SignatureAlgorithm, key any, changes claims) string {
	all := map[string]any{"exp": time.Now().Add(time.Hour).Unix(), "database": f.database, "channels": []string{"*"}}
	maps.Copy(all, changes)
	maps.DeleteFunc(all, func(_ string, value any) bool { return value == nil })
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: algorithm, Key: key}, nil)
	f.OK(err)
	signed, err := jwt.Signed(signer).Claims(all).Serialize()
	f.OK(err)
	return signed
}

func (f *fixture) token(changes claims) string { return f.sign(jose.HS256, []byte(secret), changes) }

// response is an http.Response whose body is closed when the test ends.
type response struct{ http.Response }

// get takes headers as pairs of name and value.
func (s site) get(address string, headers ...string) response {
	s.Helper()
	request, err := http.NewRequestWithContext(s.ctx, http.MethodGet, address, nil)
	s.OK(err)
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	answer, err := s.client.Do(request)
	s.OK(err)
	s.Cleanup(func() { _ = answer.Body.Close() })
	return response{*answer}
}

func (s site) text(answer response) string {
	text, err := io.ReadAll(answer.Body)
	s.OK(err)
	return string(text)
}

func (s site) refuses(status int, reason, query string, headers ...string) {
	s.Helper()
	response := s.get(s.base+"/events?"+query, headers...)
	if response.StatusCode != status {
		s.Errorf("%s: got status %d, want %d", reason, response.StatusCode, status)
		return
	}
	s.contains(s.text(response), reason)
}

func (s site) awaitMetric(line string) {
	s.Helper()
	pgtest.Eventually(s.T, "the metrics have "+line, func() bool {
		return strings.Contains(s.text(s.get("http://"+s.HTTPAddr+"/metrics")), "\npgherald_"+line+"\n")
	})
}

type events struct {
	*fixture
	lines *bufio.Reader
	body  io.Closer
}

// open takes the token from the query, or else makes one.
func (s site) open(query string, headers ...string) events {
	s.Helper()
	if !strings.Contains(query, "token=") {
		headers = append(headers, "Authorization", "Bearer "+s.token(nil))
	}
	response := s.get(s.base+"/events?"+query, headers...)
	if response.StatusCode != http.StatusOK || response.Header.Get("X-Accel-Buffering") != "no" {
		s.Fatalf("got %s: %s", response.Status, s.text(response))
	}
	return events{s.fixture, bufio.NewReader(response.Body), response.Body}
}

// next returns the fields of an event, or nil at the end.
func (e events) next() map[string]string {
	fields := map[string]string{}
	for {
		line, err := e.lines.ReadString('\n')
		if err != nil {
			return nil
		}
		if line == "\n" && fields["event"] != "" {
			return fields
		}
		name, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ": ")
		fields[name] = value
	}
}

func (e events) expect(event string, data claims) (cursor string) {
	e.Helper()
	got := e.next()
	var decoded claims
	err := json.Unmarshal([]byte(got["data"]), &decoded)
	if err != nil || got["event"] != event || !maps.Equal(decoded, data) {
		e.Fatalf("got %.200q, want %s %.200v", got, event, data)
	}
	return got["id"]
}

func (e events) ready() string {
	e.Helper()
	return e.expect("ready", claims{})
}

func (e events) message(channel string, position int, payload string) string {
	e.Helper()
	return e.expect("message", claims{"channel": channel, "position": float64(position), "payload": payload})
}

func (e events) reset(channel, reason string) string {
	e.Helper()
	return e.expect("reset", claims{"channel": channel, "reason": reason})
}

func (e events) ends() {
	e.Helper()
	if got := e.next(); got != nil || e.ctx.Err() != nil {
		e.Fatalf("got %.200q, want the end", got)
	}
}

func (f *fixture) same(got, want string) {
	f.Helper()
	if got != want {
		f.Fatalf("got %s, want %s", got, want)
	}
}

func TestAStreamDeliversAndResumesOnAHubAndAGateway(t *testing.T) {
	f := newFixture(t)
	hub := f.serveEvents("--grpc-listen", "127.0.0.1:0")
	gateway := f.site(cmdtest.Start(t, append([]string{
		"gateway", "--upstream", f.dsn, "--hub", hub.GRPCAddr, "--auth", "trust", "--listen", "127.0.0.1:0"}, eventsFlags...)...))
	const odd, both, present = "é\n\"&", "channel=a&channel=%C3%A9%0A%22%26", `SELECT pgherald.cursor(ARRAY['a', E'é\n"&'])`
	f.Exec(publishSeries, 1, 1)
	f.cursorAt("a", 1)
	live := hub.open(both)
	first := live.ready()
	f.same(first, f.Text(present))

	payloads := []string{"", "x\n\nevent: reset\r\ndata: {}\r\r</script>\u2028", strings.Repeat("€\x01", 1<<18)}
	f.Exec("NOTIFY a, '2 items left'")
	f.Exec("SELECT pgherald.publish('a', unnest($1::text[]))", payloads)
	f.Exec("SELECT pgherald.publish($1, 'odd')", odd)
	second := live.message("a", 2, payloads[0])
	live.message("a", 3, payloads[1])
	live.message("a", 4, payloads[2])
	f.same(live.message(odd, 1, "odd"), f.Text(present))

	resumed := gateway.open(both+"&after="+first, "Last-Event-ID", second)
	f.same(resumed.ready(), second)
	resumed.message("a", 3, payloads[1])
	resumed.message("a", 4, payloads[2])
	resumed.message(odd, 1, "odd")

	// A message whose notification nobody gets.
	f.Exec(`UPDATE pgherald._channels SET last_pos = 5 WHERE channel = 'a'; INSERT INTO pgherald._published VALUES (5, now(), 'a', 'unheard')`)
	f.Exec(`SELECT pg_terminate_backend(pid) FROM pg_stat_activity
		WHERE datname = current_database() AND application_name = 'pgherald listener'`)
	live.message("a", 5, "unheard")
	resumed.message("a", 5, "unheard")

	for _, line := range []string{"event_streams 1", "event_stream_resumes_total 1", `listeners{database="` + f.database + `"} 1`} {
		gateway.awaitMetric(line)
	}
	f.contains(gateway.text(gateway.get("http://"+gateway.HTTPAddr+"/api/channels")), `"name":"a","listeners":1`)
	f.OK(resumed.body.Close())
	gateway.awaitMetric("event_streams 0")
	f.OK(hub.Stop())
	live.ends()
}

func TestAStreamResetsTheChannelsThatCannotResume(t *testing.T) {
	f := newFixture(t)
	s := f.serveEvents()
	old := f.Text("SELECT pgherald.cursor('{a,b,c}')")
	f.Exec("SELECT pgherald.publish(unnest('{a,b}'::text[]), 'pruned')")
	f.cursorAt("b", 1)
	f.prune()
	f.Exec("SELECT pgherald.publish('c', 'kept')")
	f.cursorAt("c", 1)

	e := s.open("channel=a&channel=b&channel=c&channel=d&after=" + old)
	// Whoever is cut off before the last reset must get them again.
	f.same(e.ready(), old)
	f.same(e.reset("a", "pruned"), old)
	f.same(e.reset("b", "pruned"), old)
	afterResets := e.reset("d", "unknown")
	e.message("c", 1, "kept")
	again := s.open("channel=a&channel=b&channel=c&channel=d&after=" + afterResets)
	again.ready()
	again.message("c", 1, "kept")

	// As a restore does, under a stream that stays connected.
	f.Exec(`SELECT pg_advisory_xact_lock(1885825124, 6); UPDATE pgherald._epochs SET epoch = epoch;
		DELETE FROM pgherald._published; UPDATE pgherald._channels SET last_pos = 0 WHERE channel = 'c';
		SELECT pgherald.publish('c', 'other') FROM generate_series(1, 2)`)
	f.same(e.reset("c", "rewound"), f.Text("SELECT pgherald.cursor('{a,b,c,d}')"))
	f.Exec("SELECT pgherald.publish('c', 'next')")
	e.message("c", 3, "next")
	s.awaitMetric(`event_stream_resets_total{reason="pruned"} 2`)
	s.awaitMetric(`event_stream_resets_total{reason="rewound"} 2`)
}

func TestAStreamIsRefusedWithoutTheRightToken(t *testing.T) {
	f := newFixture(t)
	public, private, err := ed25519.GenerateKey(nil)
	f.OK(err)
	_, stranger, err := ed25519.GenerateKey(nil)
	f.OK(err)
	keySet, err := json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: public}}})
	f.OK(err)
	der, err := x509.MarshalPKIXPublicKey(public)
	f.OK(err)
	file := filepath.Join(t.TempDir(), "keys.json")
	f.OK(os.WriteFile(file, append([]byte("\ufeff"), keySet...), 0o600))
	s := f.serveEvents("--events-jwks", file, "--events-origins", "HTTPS://App.Example:443/",
		"--log-level", "debug", "--job-databases", f.database)

	good := f.token(nil)
	body := strings.Split(good, ".")[1]
	for _, bad := range []struct{ token, reason string }{
		{"", "give a token"},
		{"nonsense", "not a JWT"},
		{base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"none"}`)) + "." + body + ".", "not a JWT"},
		{f.sign(jose.HS256, []byte(strings.ToUpper(secret)), nil), "matches no key"},
		{f.sign(jose.EdDSA, stranger, nil), "matches no key"},
		{f.sign(jose.HS256, []byte(public), nil), "matches no key"},
		{f.sign(jose.HS256, pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der}), nil), "matches no key"},
		{f.token(claims{"exp": nil}), "no exp"},
		{f.token(claims{"exp": time.Now().Unix()}), "expired"},
		{f.token(claims{"nbf": time.Now().Add(time.Hour).Unix()}), "not valid yet"},
		{f.token(claims{"database": nil}), "no database"},
		{f.token(claims{"database": "postgres\x00user"}), "none of them zero"},
		{f.token(claims{"channels": nil}), "no channels"},
		{f.token(claims{"channels": "a"}), "wrong type"},
		{f.token(claims{"pad": strings.Repeat("x", 8000)}), "at most 8192 bytes"},
	} {
		s.refuses(401, bad.reason, "channel=a&token="+bad.token)
	}

	tenant := "&token=" + f.sign(jose.EdDSA, private, claims{"channels": []string{"orders:7:*", "news", "a*b"}})
	s.open("channel=orders:7:a&channel=news"+tenant, "Origin", "https://app.example").ready()
	for _, channel := range []string{"orders:8:a", "orders:7", "orders:70:a", "news2", "NEWS", "axb", "*"} {
		s.refuses(403, "does not allow the channel", "channel=news&channel="+channel+tenant)
	}
	for _, origin := range []string{"https://other.example", "http://app.example", "https://app.example.other.example", "null"} {
		s.refuses(403, "not in events_origins", "channel=news"+tenant, "Origin", origin)
	}
	f.same(s.get(s.base+"/events", "Origin", "https://app.example").Header.Get("Access-Control-Allow-Origin"), "https://app.example")

	other := pgtest.Database(t, pgtest.Shared(t))
	s.refuses(403, "another database", "channel=news&database="+other+tenant)
	s.refuses(403, "job_databases", "channel=a&token="+f.token(claims{"database": other}))
	s.refuses(404, "does not exist", "channel=a&token="+f.token(claims{"database": "missing"}))
	if s.get(s.base+"/").StatusCode != http.StatusNotFound {
		t.Error("serve has the page of dev")
	}
	if strings.Contains(s.Log(), body) || strings.Contains(s.Log(), secret) {
		t.Error("the log has a token or the secret")
	}
	s.awaitMetric(`event_stream_refusals_total{status="403"} 13`)
}

func TestAStreamHearsOnlyTheDatabaseOfItsToken(t *testing.T) {
	f := newFixture(t)
	database := pgtest.Database(t, pgtest.Shared(t))
	other := fixtureAt(t, database, pgtest.Shared(t).DSN(database))
	file := filepath.Join(t.TempDir(), "pgherald.toml")
	f.OK(os.WriteFile(file, fmt.Appendf(nil, "[databases.alias]\ndbname = %q", database), 0o600))
	s := f.serveEvents("--config", file)
	foreign := f.cursorAt("a", 0)
	e := s.open("channel=a&after=" + foreign + "&token=" + f.token(claims{"database": "alias"}))
	e.ready()
	e.reset("a", "rewound")
	f.publish(1, 1)
	other.Exec("SELECT pgherald.publish('a', 'own')")
	e.message("a", 1, "own")
	s.refuses(500, "pgherald migrate", "channel=a&token="+f.token(claims{"database": "postgres"}))
}

func TestAStreamHasLimitsAndEndsWithItsToken(t *testing.T) {
	f := newFixture(t)
	s := f.serveEvents("--events-max-streams", "2")
	token := "&token=" + f.token(nil)
	most := url.Values{}
	for i := range 100 {
		most.Add("channel", fmt.Sprintf("%s%03d", strings.Repeat("é", 30), i))
	}
	s.refuses(400, "1 to 100 channels", token)
	s.refuses(400, "not 101", most.Encode()+"&channel=a"+token)
	s.refuses(400, "too long", "channel="+strings.Repeat("x", 64)+token)
	s.refuses(400, "too long", "channel="+strings.Repeat("%C3%A9", 32)+token)
	s.refuses(400, "zero byte", "channel=%C3%A9%00"+token)
	s.refuses(400, "not UTF-8", "channel=%E9"+token)
	s.refuses(400, "malformed", "channel=%"+token)
	s.refuses(400, "not one that pgherald has given", "channel=a&after=7"+token)
	s.refuses(400, "at most 4096 bytes", "channel=a"+token, "Last-Event-ID", strings.Repeat("1", 4097))

	cursor := s.open(most.Encode()).ready()
	s.open(most.Encode()+"&after="+cursor, "Last-Event-ID", cursor).ready()
	s.refuses(503, "events_max_streams", "channel=a"+token)

	s = f.serveEvents()
	expires := time.Now().Add(3 * time.Second).Truncate(time.Second)
	e := s.open("channel=a&token=" + f.token(claims{"exp": expires.Unix()}))
	for e.next() != nil {
	}
	if time.Now().Before(expires) || f.ctx.Err() != nil {
		t.Error("the stream did not end at exp")
	}
}

func TestAStreamOverTLSUsesHTTP2AndItsSettingsReload(t *testing.T) {
	f := newFixture(t)
	lender := httptest.NewUnstartedServer(nil) // of a certificate, and of a client that trusts it
	lender.EnableHTTP2 = true
	lender.StartTLS()
	t.Cleanup(lender.Close)
	key, err := x509.MarshalPKCS8PrivateKey(lender.TLS.Certificates[0].PrivateKey)
	f.OK(err)
	pair, settings := filepath.Join(t.TempDir(), "pair.pem"), filepath.Join(t.TempDir(), "pgherald.toml")
	f.OK(os.WriteFile(pair, slices.Concat(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: lender.Certificate().Raw}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})), 0o600))
	f.OK(os.WriteFile(settings, nil, 0o600))
	s := f.serveEvents("--events-tls-cert-file", pair, "--events-tls-key-file", pair, "--config", settings)
	s.base, s.client = "https://"+s.EventsAddr, lender.Client()
	f.same(s.get(s.base+"/events").Proto, "HTTP/2.0")
	e, leaving := s.open("channel=a"), s.open("channel=a")
	e.ready()
	f.OK(leaving.body.Close())
	s.awaitMetric("event_streams 1")

	f.OK(os.WriteFile(settings, []byte("events_jwt_issuer = 'us'\nevents_jwt_audience = 'streams'"), 0o600))
	s.Signal(syscall.SIGHUP)
	s.AwaitLog("reloaded")
	s.refuses(401, "another issuer", "channel=a&token="+f.token(claims{"iss": "them", "aud": "streams"}))
	s.refuses(401, "another audience", "channel=a&token="+f.token(claims{"iss": "us"}))
	signed, _, err := cmdtest.Run(t, "channels", "token", "a", "--database", f.database, "--config", settings, "--events-jwt-secret", secret)
	f.OK(err)
	s.open("channel=a&token=" + strings.TrimSpace(signed)).ready()

	f.Exec(publishSeries, 1, 1)
	e.message("a", 1, "1")
	f.OK(s.Stop())
	e.ends()
}

func TestStreamsLeaveDescriptorsForPostgres(t *testing.T) {
	f := newFixture(t)
	s := f.site(cmdtest.ServeWithFiles(t, 300, f.dsn, eventsFlags...))
	var last events
	for range 149 {
		last = s.open("channel=a")
		last.ready()
	}
	s.refuses(503, "limit on open files", "channel=a&token="+f.token(nil))
	f.contains(s.Log(), "allows fewer streams than events_max_streams")

	pgtest.Exec(t, s.DSN(f.database), "SELECT pgherald.publish('a', repeat('x', 9000))") // which is read from history
	last.message("a", 1, strings.Repeat("x", 9000))
}

func TestUnsafeSettingsOfTheStreamAreRefused(t *testing.T) {
	f := newFixture(t)
	for reason, flag := range map[string]string{
		"needs --events-jwt-secret or --events-jwks": "--events-origins=*",
		"at least 32 bytes":                          "--events-jwt-secret=short",
		"is a public key":                            "--events-jwt-secret=-----BEGIN PUBLIC KEY-----\nMCowBQYDK2VwAyEA",
		"must be https":                              "--events-jwks=ftp://127.0.0.1/keys",
		"no such file":                               "--events-jwks=" + filepath.Join(t.TempDir(), "missing"),
	} {
		_, stderr, _ := cmdtest.Run(t, "serve", "--upstream", f.dsn, "--listen", "127.0.0.1:0", "--events-listen", "127.0.0.1:0", flag)
		f.contains(stderr, reason)
	}
	_, stderr, _ := cmdtest.Run(t, append([]string{"serve", "--upstream", f.dsn, "--events-origins", "https://*.example"}, eventsFlags...)...)
	f.contains(stderr, "one site without a path")
	_, stderr, _ = cmdtest.Run(t, "channels", "token", "a", "--database=", "--events-jwt-secret", secret)
	f.contains(stderr, "--database is empty")
}
