package auth

import (
	"crypto/md5"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"

	"github.com/pgherald/pgherald/internal/auth/scram"
	"github.com/pgherald/pgherald/internal/textfile"
	"github.com/pgherald/pgherald/internal/upstream"
)

type credentialKind int

const (
	noPassword credentialKind = iota
	plainPassword
	md5Hash
	scramVerifier
)

// credential is a password in any of the forms in which Postgres and PgBouncer store one.
type credential struct {
	text   string
	kind   credentialKind
	secret upstream.Secret // nothing for a verifier, which cannot log in

	derive sync.Once
	parsed scram.Verifier // for a plain password, set by derive
}

func parseCredential(text string) *credential {
	c := &credential{text: text}
	hash, isMD5 := strings.CutPrefix(text, "md5")
	switch {
	case text == "":
	case strings.HasPrefix(text, scram.Mechanism+"$"):
		// A damaged verifier must not become a password that whoever has seen it can use.
		if parsed, err := scram.ParseVerifier(text); err == nil {
			c.kind, c.parsed = scramVerifier, parsed
		} else {
			c.text = ""
		}
	case isMD5 && len(hash) == 32 && strings.Trim(hash, "0123456789abcdef") == "":
		c.kind, c.secret = md5Hash, upstream.MD5Hash(hash)
	default:
		c.kind, c.secret = plainPassword, upstream.Password(text)
	}
	return c
}

func (c *credential) verifier(salt func() string) (verifier scram.Verifier, usable bool) {
	if c.kind == plainPassword {
		c.derive.Do(func() {
			keys, _ := scram.Derive(c.text, salt(), scram.DefaultIterations) // a failure leaves it unusable
			c.parsed = keys.Verifier
		})
	}
	return c.parsed, c.parsed.Iterations > 0
}

// md5Hash is the hex MD5 sum of the password and the role's name, or "" if the credential cannot give it.
func (c *credential) md5Hash(user string) string {
	switch c.kind {
	case plainPassword:
		return md5Hex(c.text + user)
	case md5Hash:
		return c.text[len("md5"):]
	}
	return ""
}

func md5Hex(text string) string {
	sum := md5.Sum([]byte(text))
	return hex.EncodeToString(sum[:])
}

// UserPassword returns what the user file at path has for user, if that is a password in plain text.
func UserPassword(path, user string) (string, error) {
	file := userFile{path: path}
	if err := file.load(); err != nil {
		return "", err
	}
	if stored := file.users[user]; stored != nil && stored.kind == plainPassword {
		return stored.text, nil
	}
	return "", nil
}

// userFile follows a file of lines `"role" "password"`.
type userFile struct {
	path string
	log  *slog.Logger

	mu    sync.Mutex
	seen  os.FileInfo            // the version last read, valid or not; nil while the file is missing
	users map[string]*credential // of the last valid version
}

// find returns nil if there is no file or the role is not in it.
func (f *userFile) find(user string) *credential {
	if f == nil {
		return nil
	}
	now, _ := os.Stat(f.path) // load reports the cause
	f.mu.Lock()
	defer f.mu.Unlock()
	// Other logins wait for the new version on purpose: the old one may hold a revoked password.
	if !sameVersion(now, f.seen) {
		if err := f.load(); err != nil {
			f.log.Error("keeping the last valid user file", "error", err)
		}
	}
	return f.users[user]
}

func sameVersion(a, b os.FileInfo) bool {
	if a == nil || b == nil {
		return a == nil && b == nil
	}
	return os.SameFile(a, b) && a.Size() == b.Size() && a.Mode() == b.Mode() && a.ModTime().Equal(b.ModTime())
}

// load needs mu once the file is shared.
func (f *userFile) load() error {
	f.seen, _ = os.Stat(f.path) // ReadFile reports the cause
	content, err := os.ReadFile(f.path)
	if err != nil {
		return fmt.Errorf("read the user file: %w", err)
	}
	users, err := parseUsers(content)
	if err != nil {
		return fmt.Errorf("user file %s: %w", f.path, err)
	}
	f.users = users
	return nil
}

// parseUsers never quotes a line in an error, since it holds a secret.
func parseUsers(content []byte) (map[string]*credential, error) {
	lines, err := textfile.Split(content)
	if err != nil {
		return nil, err
	}
	users := make(map[string]*credential)
	for i, line := range lines {
		if line = strings.TrimSpace(line); line == "" || line[0] == ';' || line[0] == '#' {
			continue
		}
		user, stored, err := parseUser(line)
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", i+1, err)
		}
		users[user] = stored // the last line for a role counts, as in PgBouncer
	}
	return users, nil
}

// parseUser ignores further fields, as PgBouncer does.
func parseUser(line string) (string, *credential, error) {
	user, rest, hasUser := cutQuoted(line)
	password, rest, hasPassword := cutQuoted(strings.TrimSpace(rest))
	if !hasUser || !hasPassword || user == "" || strings.IndexByte(line, 0) >= 0 {
		return "", nil, errors.New(`expected "role" "password", both in double quotes`)
	}
	if rest != "" && !strings.ContainsAny(rest[:1], " \t;#") {
		return "", nil, errors.New(`text follows the password's closing quote; write a quote inside it as ""`)
	}
	stored := parseCredential(password)
	if stored.text != password {
		return "", nil, errors.New("the SCRAM-SHA-256 verifier is damaged; copy it again from pg_authid")
	}
	return user, stored, nil
}

// cutQuoted takes a field in double quotes, in which "" is a quote, off the front of text.
func cutQuoted(text string) (field, rest string, found bool) {
	rest, found = strings.CutPrefix(text, `"`)
	for found {
		var part string
		part, rest, found = strings.Cut(rest, `"`)
		field += part
		if !strings.HasPrefix(rest, `"`) {
			break
		}
		field, rest = field+`"`, rest[1:]
	}
	return field, rest, found
}
