//go:build drivers

package main

import (
	"bytes"
	"cmp"
	"image/png"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// renderPage gives the page a few seconds of virtual time, and returns its document and what it logged.
func renderPage(t *testing.T, address, screenshot string) (document, console string) {
	t.Helper()
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--user-data-dir=" + t.TempDir(), "--enable-logging=stderr",
		"--window-size=1280,1200", "--virtual-time-budget=4500", "--dump-dom", "--screenshot=" + screenshot,
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox") // Chromium refuses to start as root with its sandbox
	}
	var stdout, stderr strings.Builder
	chromium := exec.CommandContext(patiently(t), "chromium", append(args, address)...)
	chromium.Stdout, chromium.Stderr = &stdout, &stderr
	if err := chromium.Run(); err != nil {
		t.Fatalf("chromium: %v\n%s", err, &stderr)
	}
	return stdout.String(), strings.Join(regexp.MustCompile(`.*:CONSOLE.*`).FindAllString(stderr.String(), -1), "\n")
}

// PGHERALD_SCREENSHOT names a file in which to keep the picture.
func TestTheStatusPageInChromium(t *testing.T) {
	const markup = `<img src=x onerror="document.title='run'">`
	database, dsn := databaseWithJobs(t)
	p := cmdtest.Serve(t, dsn, "--http-listen", "127.0.0.1:0", "--http-password", "sesame",
		"--config", configFile(t, "[[relay]]\ntable = 'outbox'\nto = 'jobs:events'\nmode = 'poll'"))

	slow := pgtest.Connect(t, p.DSN(database)+"&application_name="+url.PathEscape("<b>slow</b>"))
	mustExec(t, slow, "LISTEN "+pgx.Identifier{markup}.Sanitize())
	mustExec(t, slow, "BEGIN; SELECT 1")
	mustExec(t, pgtest.Connect(t, p.DSN(database)), "SELECT pgherald.enqueue('mail', 'a'), pg_notify($$"+markup+"$$, repeat('x', 5000))")
	console := pgtest.Connect(t, p.DSN("pgherald"))
	wantRow(t, console, "SHOW CHANNELS", "notifications=1")
	wantRow(t, console, "SHOW QUEUES", "queue=mail ready=1")
	wantRow(t, console, "SHOW RELAYS", "name=outbox state=relaying")

	screenshot := cmp.Or(os.Getenv("PGHERALD_SCREENSHOT"), filepath.Join(t.TempDir(), "page.png"))
	document, logged := renderPage(t, "http://admin:sesame@"+p.HTTPAddr+"/", screenshot)
	if logged != "" {
		t.Errorf("the page logged:\n%s", logged)
	}
	wantText(t, document, "<title>pgherald</title>", `<ul id="problems" role="alert"></ul>`, `<dd id="clients">`, `<dd id="listeners">1</dd>`)
	for id, cell := range map[string]string{"pools": database, "channels": markup, "slow": "<b>slow</b>", "queues": "mail", "relays": "jobs:events"} {
		table := regexp.MustCompile(`<table id="` + id + `">.*?</table>`).FindString(document)
		// Markup that had become an element would be serialized without escapes.
		wantText(t, table, ">"+strings.NewReplacer("<", "&lt;", ">", "&gt;").Replace(cell)+"</td>")
	}
	if lines := regexp.MustCompile(`<polyline [^>]*points="\S+ \S+ \S`).FindAllString(document, -1); len(lines) < 6 {
		t.Errorf("%d plotted lines have three points or more", len(lines))
	}
	picture, err := os.ReadFile(screenshot)
	if err == nil {
		_, err = png.Decode(bytes.NewReader(picture))
	}
	if err != nil {
		t.Error(err)
	}
}
