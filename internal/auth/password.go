package auth

import (
	"bytes"
	"context"
	"crypto/hmac"
	"fmt"
	"net"

	"github.com/pgherald/pgherald/internal/auth/handshake"
	"github.com/pgherald/pgherald/internal/auth/scram"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/wire"
)

type passwordCheck struct {
	user, database string
	secret         upstream.Secret
}

// byPassword asks for the password itself, and has Postgres check it.
func (l *login) byPassword(ctx context.Context) (upstream.Secret, error) {
	// A rule of the HBA file says by its connection type whether it wants TLS.
	if l.rules.mode != HBA && wire.ServerCertificate(l.conn) == nil && !isLocal(l.conn.RemoteAddr()) {
		refusal := wire.Errorf("28000", "password authentication requires an SSL connection")
		refusal.Hint = "Connect with sslmode=require or stricter."
		return upstream.Secret{}, refusal
	}
	password, err := l.askPassword(handshake.AuthCleartext, "")
	if err != nil {
		return upstream.Secret{}, err
	}
	if l.database == consoleDatabase {
		return upstream.Password(password), l.checkConsolePassword(ctx, password)
	}
	return upstream.Password(password), l.checkPassword(ctx, password)
}

func (l *login) checkPassword(ctx context.Context, password string) error {
	check := passwordCheck{user: l.user, database: l.database, secret: upstream.Password(password)}
	if l.database == consoleDatabase || l.database == "" {
		check.database = l.upstream.ServiceDatabase()
	}
	asked, err := outlast(ctx, l, func() (bool, error) { return l.checks.do(ctx, check) })
	switch {
	case upstream.IsRefusal(err):
		l.memory.forget(l.user, check.secret)
		return err
	case err != nil:
		return err
	case !asked:
		return l.comparePassword(ctx, password)
	}
	l.accepted = check.secret
	return l.lookUp(ctx, "")
}

// checkConsolePassword does without Postgres where it can: see lookUp.
func (l *login) checkConsolePassword(ctx context.Context, password string) error {
	last, known := l.memory.recall(l.user)
	listed := l.rules.users.find(l.user)
	if listed != nil && listed.matches(l.user, password) {
		return l.comparePassword(ctx, password)
	}
	if !known && listed == nil {
		return l.checkPassword(ctx, password)
	}
	briefly, cancel := context.WithTimeout(ctx, consolePatience)
	defer cancel()
	if err := l.checkPassword(briefly, password); err == nil || upstream.IsRefusal(err) {
		return err
	}
	if last.password != upstream.Password(password) && !parseCredential(last.entry.password).matches(l.user, password) || last.entry.expired {
		return l.failed("Postgres cannot be asked, and the password is not the one known")
	}
	l.entry, l.accepted = last.entry, last.password
	l.entry.database = "open"
	return nil
}

// askPassword returns the text of a PasswordMessage.
func (l *login) askPassword(code byte, data string) (string, error) {
	body, err := l.ask(code, data)
	switch {
	case err != nil:
		return "", err
	case len(body) == 0 || bytes.IndexByte(body, 0) != len(body)-1:
		return "", wire.Errorf("08P01", "invalid password packet size")
	case len(body) == 1:
		return "", wire.Errorf("28P01", "empty password returned by client")
	}
	return string(body[:len(body)-1]), nil
}

// comparePassword stands in where pg_hba.conf trusts the proxy's address, and
// logging in therefore proves nothing.
func (l *login) comparePassword(ctx context.Context, password string) error {
	stored, doom, err := l.findCredential(ctx)
	switch {
	case err != nil:
		refusal := wire.Errorf("28000", `cannot check the password of user "%s": Postgres does not ask for it`, l.user)
		refusal.Hint = "Make pg_hba.conf require a password from the address of pgherald."
		return fmt.Errorf("%w: %w", refusal, err)
	case !stored.matches(l.user, password) && doom == "":
		return l.failed(scram.ErrProof.Error())
	case doom != "":
		return l.failed(doom)
	}
	return nil
}

// matches derives keys for every kind of credential, so that its time tells nothing about the role.
func (c *credential) matches(user, password string) bool {
	verifier := scram.Verifier{Iterations: scram.DefaultIterations, Salt: "only for the time"}
	if c.kind == scramVerifier {
		verifier = c.parsed
	}
	keys, err := scram.Derive(password, verifier.Salt, verifier.Iterations)
	switch c.kind {
	case plainPassword:
		return hmac.Equal([]byte(c.text), []byte(password))
	case md5Hash:
		return hmac.Equal([]byte(c.md5Hash(user)), []byte(md5Hex(password+user)))
	}
	return err == nil && c.kind == scramVerifier && hmac.Equal(keys.StoredKey[:], verifier.StoredKey[:])
}

func isLocal(peer net.Addr) bool {
	switch peer := peer.(type) {
	case *net.UnixAddr:
		return true
	case *net.TCPAddr:
		return peer.IP.IsLoopback()
	}
	return false
}
