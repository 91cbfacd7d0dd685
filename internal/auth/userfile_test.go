package auth

import (
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/upstream"
)

func testUserFile(t *testing.T, postgres *localpg.Server) {
	path := filepath.Join(t.TempDir(), "userlist.txt")
	write := func(content string) {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	verifier := scalar(t, postgres, "SELECT rolpassword FROM pg_authid WHERE rolname = 'alice'")
	listed := fmt.Sprintf("\"alice\" %q\n", verifier) + `"O'Hara ""é""" "pw"` + "\n\"expired\" \"pw\"\n\"grouped\" \"pw\"\n\"absent\" \"pw\"\n"
	write(listed)
	config := Config{Upstream: serviceRole(postgres, "blind"), UserFile: path, Log: slog.New(slog.DiscardHandler)}
	d := openDoor(t, config, nil)

	for _, user := range []string{"alice", `O'Hara "é"`} {
		d.expect(t, user, "wrong", "postgres", "28P01")
		d.expect(t, user, "pw", "private", "42501")
		d.expect(t, user, "pw", "postgres", "ok")
		d.expectBackend(t, user)
	}
	d.expect(t, "alice", verifier, "postgres", "28P01")
	for user, want := range map[string]string{"expired": "28P01", "absent": "28P01", "member": "28P01", "grouped": "28000"} {
		d.expect(t, user, "pw", "postgres", want)
	}

	t.Run("an edit counts at once, unless it breaks the file", func(t *testing.T) {
		write(`"member" "pw"`)
		d.expect(t, "alice", "pw", "postgres", "28P01")
		write("broken")
		if err := d.Reload(config); err == nil {
			t.Error("a broken file was loaded")
		}
		d.expect(t, "member", "pw", "postgres", "ok")
		write(listed)
	})

	t.Run("with a query for the others", func(t *testing.T) {
		both := openDoor(t, Config{Upstream: serviceRole(postgres, "herald"), UserFile: path, Query: defaultQuery}, nil)
		both.expect(t, "member", "pw", "postgres", "ok")
	})

	t.Run("trust takes passwords from it and from the DSN", func(t *testing.T) {
		config.Mode = Trust
		trusting := openDoor(t, config, nil)
		for _, user := range []string{`O'Hara "é"`, "blind"} {
			trusting.expect(t, user, "", "postgres", "ok")
			trusting.expectBackend(t, user)
		}
		trusting.expect(t, "member", "", "postgres", "ok")
		if identity, _ := trusting.last(); identity.Secret != (upstream.Secret{}) {
			t.Error("member got a secret that is not its own")
		}
	})
}

const sampleUsers = `; a comment
"alice" "first"
"é ""x""" "a ""b"" ;c" ""

# another
  "legacy"	"md5ac4bbe016b808c3c0b816981f240dcae"
"empty" ""
"alice" "md5 is only its start"
`

func texts(users map[string]*credential) map[string]string {
	result := make(map[string]string)
	for user, stored := range users {
		result[user] = stored.text
	}
	return result
}

func TestTheUserFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	want := map[string]string{"alice": "md5 is only its start", `é "x"`: `a "b" ;c`, "legacy": "md5ac4bbe016b808c3c0b816981f240dcae", "empty": ""}
	windows := strings.ReplaceAll(sampleUsers, "\n", "\r\n")
	for name, content := range map[string]string{
		"plain": sampleUsers, "CRLF": windows, "BOM": "\ufeff" + windows, "CR": strings.ReplaceAll(sampleUsers, "\n", "\r"),
		"no last line break": strings.TrimSpace(sampleUsers),
		"UTF-16":             must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)),
	} {
		users, err := parseUsers([]byte(content))
		if err != nil || !maps.Equal(texts(users), want) || users["alice"].kind != plainPassword || users["legacy"].kind != md5Hash {
			t.Errorf("%s: %q, %v", name, texts(users), err)
		}
	}
}

func TestABadLineIsNamedAndNotQuoted(t *testing.T) {
	for _, line := range []string{
		`alice hunter2`, `"alice" hunter2`, `"alice" "hunter2`, `"hunter2"`, `"" "hunter2"`, `"alice" "SCRAM-SHA-256$4096:hunter2"`, "\"a\" \"hunter2\x00\"",
		`"alice" "hunter2"cut"`,
	} {
		_, err := parseUsers([]byte("\r\n\"a\" \"b\"\r\n" + line))
		if err == nil || !strings.HasPrefix(err.Error(), "line 3: ") || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", line, err)
		}
	}
}

func FuzzUserFile(f *testing.F) {
	f.Add([]byte(sampleUsers))
	f.Fuzz(func(t *testing.T, content []byte) {
		users, err := parseUsers(content)
		if err != nil {
			return
		}
		var written strings.Builder
		for user, text := range texts(users) {
			fmt.Fprintf(&written, "\"%s\" \"%s\"\n", strings.ReplaceAll(user, `"`, `""`), strings.ReplaceAll(text, `"`, `""`))
		}
		if again, err := parseUsers([]byte(written.String())); err != nil || !maps.Equal(texts(users), texts(again)) {
			t.Fatalf("%q became %q, %v", texts(users), texts(again), err)
		}
	})
}
