package upstream

import (
	"crypto/md5"
	"encoding/hex"
	"fmt"
	"io"

	"github.com/pgherald/pgherald/internal/auth/scram"
	"github.com/pgherald/pgherald/wire"
)

// Secret is what a role logs in with: nothing (the zero value), a password,
// its MD5 hash, or SCRAM keys. Secrets compare with ==, and print as [secret].
type Secret struct {
	password string
	md5Hash  string
	keys     scram.Keys
	// fromCommand stands for whatever the password command gives when a backend is opened.
	fromCommand bool
}

// Password answers any request for a password. An empty one is nothing.
func Password(password string) Secret { return Secret{password: password} }

// MD5Hash answers md5 requests; hash is the hex MD5 sum of password and role name.
func MD5Hash(hash string) Secret { return Secret{md5Hash: hash} }

// SCRAMKeys answers SCRAM for as long as Postgres stores the keys' verifier.
func SCRAMKeys(keys scram.Keys) Secret { return Secret{keys: keys} }

// Format keeps the secret out of logs and errors.
func (Secret) Format(state fmt.State, _ rune) { _, _ = io.WriteString(state, "[secret]") }

func (s Secret) hasKeys() bool { return s.keys.Iterations > 0 }

func (s Secret) scramKeys(user, salt string, iterations int) (scram.Keys, error) {
	if s.password != "" {
		return scram.Derive(s.password, salt, iterations)
	}
	if s.keys.Salt != salt || s.keys.Iterations != iterations {
		refusal := wire.Errorf("28P01", `password authentication failed for user "%s"`, user)
		refusal.Detail = "The password in Postgres is not the one that was checked at login."
		refusal.Hint = "Connect again. If pgherald has a user file, copy the role's current verifier into it."
		return scram.Keys{}, refusal
	}
	return s.keys, nil
}

func (s Secret) md5Response(user string, salt []byte) string {
	hash := s.md5Hash
	if s.password != "" {
		hash = md5Hex(s.password + user)
	}
	return "md5" + md5Hex(hash+string(salt))
}

func md5Hex(text string) string {
	sum := md5.Sum([]byte(text))
	return hex.EncodeToString(sum[:])
}
