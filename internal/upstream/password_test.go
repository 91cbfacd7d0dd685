package upstream

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/pgherald/pgherald/wire"
)

func TestThePasswordCommandRunsAgainWhenItsResultIsOldOrRefused(t *testing.T) {
	server := must(New("postgres://service@127.0.0.1/postgres"))
	runs := filepath.Join(t.TempDir(), "runs")
	server.SetPasswordCommand("printf x >> " + runs + "; cat " + runs)
	expectAtAge := func(age time.Duration, want string) {
		t.Helper()
		server.password.change(func(state *passwordState) { state.ran = time.Now().Add(-age) })
		if got, err := server.password.get(t.Context(), "unused"); got != want {
			t.Errorf("at %v: got %q and %v, want %q", age, got, err, want)
		}
	}
	expectAtAge(time.Hour, "x")
	expectAtAge(time.Minute, "x")
	expectAtAge(6*time.Minute, "xx")
	server.password.noteRefusal(wire.Errorf("28000", "PAM authentication failed"))
	expectAtAge(time.Minute, "xxx")
}

func TestAFaultOfThePasswordCommandIsNamed(t *testing.T) {
	server := must(New("postgres://service@127.0.0.1/postgres"))
	for command, want := range map[string]string{
		"echo hush; exit 3": "exit status 3", "true": "nothing", "echo hush; echo hush": "more than one line",
		"head -c 1000000 /dev/zero": "more than 65535 bytes",
	} {
		server.SetPasswordCommand(command)
		_, err := server.password.get(t.Context(), "unused")
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hush") {
			t.Errorf("%s: got %v, want %s", command, err, want)
		}
	}
}
