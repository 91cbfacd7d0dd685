//go:build drivers

package channels_test

import (
	"bufio"
	"encoding/json"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// tab is a page in a Chromium of its own, driven by the DevTools protocol. Playwright keeps its pages from freezing.
type tab struct {
	*testing.T
	commands, answers *os.File
	reader            *bufio.Reader
	session           string
	calls             int
	console           string // a line for each console.log and each uncaught error
}

func openTab(t *testing.T, address string) *tab {
	p := &tab{T: t}
	chromium := exec.Command("chromium", "--headless", "--no-sandbox", "--remote-debugging-pipe", "--user-data-dir="+t.TempDir(),
		"--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update", "--no-first-run",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
	theirCommands, commands, err := os.Pipe()
	p.ok(err)
	answers, theirAnswers, err := os.Pipe()
	p.ok(err)
	p.commands, p.answers, p.reader = commands, answers, bufio.NewReader(answers)
	// Wait returns only when every process that has this output has ended, and no longer writes to the directory.
	chromium.Stderr, chromium.ExtraFiles = &strings.Builder{}, []*os.File{theirCommands, theirAnswers}
	p.ok(chromium.Start())
	p.ok(theirCommands.Close())
	p.ok(theirAnswers.Close())
	t.Cleanup(func() {
		_ = commands.Close() // which ends Chromium
		_ = answers.Close()
		_ = chromium.Wait()
	})
	target := p.call("Target.createTarget", claims{"url": "about:blank"})["targetId"]
	p.session, _ = p.call("Target.attachToTarget", claims{"targetId": target, "flatten": true})["sessionId"].(string)
	p.call("Runtime.enable", claims{})
	p.call("Page.navigate", claims{"url": address})
	return p
}

func (p *tab) ok(err error) {
	p.Helper()
	if err != nil {
		p.Fatalf("%v; the console ends with:\n%s", err, p.console[max(len(p.console)-1000, 0):])
	}
}

type devtoolsMessage struct {
	ID            int
	Result, Error claims
	Params        struct {
		Args             []struct{ Value string }
		ExceptionDetails struct{ Exception struct{ Description string } }
	}
}

func (p *tab) receive() (message devtoolsMessage) {
	p.Helper()
	text, err := p.reader.ReadBytes(0)
	p.ok(err)
	p.ok(json.Unmarshal(text[:len(text)-1], &message))
	for _, argument := range message.Params.Args {
		p.console += argument.Value + "\n"
	}
	if failure := message.Params.ExceptionDetails.Exception.Description; failure != "" {
		p.Error(failure)
	}
	return message
}

func (p *tab) call(method string, parameters claims) claims {
	p.Helper()
	p.calls++
	command := claims{"id": p.calls, "method": method, "params": parameters}
	if p.session != "" {
		command["sessionId"] = p.session
	}
	text, err := json.Marshal(command)
	p.ok(err)
	_, err = p.commands.Write(append(text, 0))
	p.ok(err)
	p.ok(p.answers.SetReadDeadline(time.Now().Add(pgtest.Patience)))
	for {
		if message := p.receive(); message.ID == p.calls {
			if message.Error != nil {
				p.Fatal(method, message.Error)
			}
			return message.Result
		}
	}
}

func (p *tab) logs(text string) {
	p.Helper()
	p.ok(p.answers.SetReadDeadline(time.Now().Add(pgtest.Patience)))
	for !strings.Contains(p.console, text) {
		p.receive()
	}
}

func (p *tab) shows(text string) {
	p.Helper()
	pgtest.Eventually(p, "the page shows "+text, func() bool {
		result, _ := p.call("Runtime.evaluate", claims{"expression": "document.body?.innerText"})["result"].(map[string]any)
		shown, _ := result["value"].(string)
		return strings.Contains(shown, text)
	})
}

// got joins the lines of the console that start with a name.
func (p *tab) got(name string) string {
	var lines []string
	for _, match := range regexp.MustCompile("(?m)^"+name+": (.*)").FindAllStringSubmatch(p.console, -1) {
		lines = append(lines, match[1])
	}
	return strings.Join(lines, " ")
}
