package main

import (
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestAByteOrderMarkIsNoPartOfStandardInput(t *testing.T) {
	t.Parallel()
	server := pgtest.Shared(t)
	dsn := server.DSN(pgtest.Database(t, server))
	run := func(input string, args ...string) string {
		t.Helper()
		cmd := cmdtest.Command(patiently(t), t, append(args, "--upstream", dsn)...)
		cmd.Env = append(cmd.Env, "GORACE=atexit_sleep_ms=0")
		cmd.Stdin = strings.NewReader(input)
		output, err := cmd.CombinedOutput()
		if err != nil {
			t.Fatalf("%q: %v\n%s", args, err, output)
		}
		return string(output)
	}
	inUTF16 := func(text string) string {
		wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		return wide
	}
	run("", "migrate")
	conn := pgtest.Connect(t, dsn)

	const text = "{\"name\": \"Zoë\"}\r\n"
	for _, saved := range []string{text, "\ufeff" + text, inUTF16(text)} {
		run(saved, "jobs", "enqueue", "mail", "welcome", "-")
		run(saved, "channels", "publish", "orders", "-")
	}
	// The limit is on the text, not on the bytes that it was saved as.
	run(inUTF16(strings.Repeat("x", maxPublished)), "channels", "publish", "large", "-")

	if got := queryValue[int](t, conn, `SELECT count(*) FROM pgherald.jobs WHERE args = '{"name": "Zoë"}'`); got != 3 {
		t.Errorf("%d of 3 jobs have the arguments", got)
	}
	if got := queryValue[int](t, conn, `SELECT count(*) FROM pgherald._staged WHERE payload = E'{"name": "Zoë"}\r\n'`); got != 3 {
		t.Errorf("%d of 3 messages have the payload", got)
	}
}
