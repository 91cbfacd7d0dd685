package main

import (
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestDevPrintsCommandsThatWorkAndLeavesNothing(t *testing.T) {
	for _, signal := range []os.Signal{os.Interrupt, syscall.SIGHUP} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			p := cmdtest.Start(t, "dev", "--listen", "127.0.0.1:0")
			p.AwaitLog("Ctrl-C")
			var output []byte
			for _, line := range regexp.MustCompile(`(?m)^ +\S*psql .*`).FindAllString(p.Log(), -1) {
				printed, err := exec.CommandContext(patiently(t), "sh", "-c", line).CombinedOutput()
				if output = append(output, printed...); err != nil {
					t.Fatalf("%s: %v\n%s", line, err, printed)
				}
			}
			wantText(t, string(output), `Asynchronous notification "a" with payload "hi"`, "enqueue")
			wantText(t, p.Log(), "http://"+p.HTTPAddr+"/")
			if status, _ := httpGet(t, p, "/"); status != http.StatusOK {
				t.Errorf("the web console: %d", status)
			}
			_, jobs := httpGet(t, p, "/api/databases/postgres/jobs")
			wantText(t, jobs, `"kind":"welcome"`)

			signing := regexp.MustCompile(`pgherald (channels token .*)`).FindStringSubmatch(p.Log())[1]
			token, _, err := cmdtest.Run(t, strings.Fields(signing)...)
			if err != nil {
				t.Fatal(err)
			}
			stream := &cmdtest.Process{HTTPAddr: p.EventsAddr}
			_, refusal := httpGet(t, stream, "/events?channel=other&token="+strings.TrimSpace(token))
			wantText(t, refusal, "does not allow the channel")
			wantText(t, p.Log(), "http://"+p.EventsAddr+"/?channel=news")
			_, page := httpGet(t, stream, "/?channel=%3Cb%3E")
			wantText(t, page, "new EventSource", `value="&lt;b&gt;"`)

			data := queryValue[string](t, pgtest.Connect(t, p.DSN("postgres")), "SHOW data_directory")
			p.Signal(signal)
			if err := p.Wait(); err != nil {
				t.Fatal(err)
			}
			if _, err := os.Stat(filepath.Dir(data)); !os.IsNotExist(err) {
				t.Fatalf("the files are still there: %v", err)
			}
		})
	}
}

func TestDevStaysOnLoopback(t *testing.T) {
	t.Parallel()
	for _, flag := range []string{"--listen", "--http-listen", "--events-listen"} {
		_, stderr, err := cmdtest.Run(t, "dev", flag, "0.0.0.0:0")
		if wantText(t, stderr, "loopback only"); exitStatus(err) != 2 {
			t.Errorf("got %v", err)
		}
	}
}

func TestDevAvoidsATakenPort(t *testing.T) {
	taken, err := net.Listen("tcp", anyLoopbackPort)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = taken.Close() }()
	if got := ifFree(taken.Addr().String()); got != anyLoopbackPort {
		t.Fatalf("got %s", got)
	}
	if free := "localhost:0"; ifFree(free) != free {
		t.Fatal("a free address was passed over")
	}
}
