package auth

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/pgherald/pgherald/internal/auth/handshake"
	"github.com/pgherald/pgherald/internal/auth/scram"
	"github.com/pgherald/pgherald/internal/upstream"
	"github.com/pgherald/pgherald/wire"
)

// The limits of Postgres on a client's messages during authentication.
const (
	maxSASLMessage     = 1024
	maxPasswordMessage = 65535
)

// login is one client's authentication.
type login struct {
	*Authenticator
	rules          *rules
	conn           net.Conn
	user, database string

	entry   entry  // what the catalog says
	pending []byte // goes out with the next request
}

type passwordCheck struct {
	user, database string
	secret         upstream.Secret
}

func (l *login) run(ctx context.Context) (Identity, error) {
	prove := l.bySCRAM
	switch l.rules.mode {
	case Password:
		prove = l.byPassword
	case Trust:
		prove = l.byTrust
	}
	secret, err := prove(ctx)
	if err != nil {
		return Identity{}, err
	}
	if err := l.request(handshake.AuthOK, ""); err != nil {
		return Identity{}, err
	}
	return Identity{Secret: secret, Defaults: l.entry.defaults}, l.entry.admit(l.user, l.database)
}

func (l *login) lookUp(ctx context.Context, query string) (err error) {
	l.entry, err = l.catalog.lookUp(ctx, question{user: l.user, database: l.database, query: query})
	return err
}

func (l *login) byTrust(ctx context.Context) (upstream.Secret, error) {
	var secret upstream.Secret
	if listed := l.rules.users.find(l.user); listed != nil {
		secret = listed.secret
	}
	if secret == (upstream.Secret{}) && l.user == l.upstream.ServiceRole() {
		secret = l.upstream.ServiceSecret()
	}
	return secret, l.lookUp(ctx, "")
}

// findVerifier looks the role up. If no password can be right, doom says why.
func (l *login) findVerifier(ctx context.Context) (stored *credential, verifier scram.Verifier, doom string, err error) {
	query := l.rules.query
	if stored = l.rules.users.find(l.user); stored != nil {
		query = ""
	}
	if err := l.lookUp(ctx, query); err != nil {
		return nil, verifier, "", err
	}
	if stored == nil {
		stored = parseCredential(l.entry.password)
	}
	verifier, usable := stored.verifier(l.madeUpSalt)
	switch {
	case l.entry.role == roleMissing:
		doom = "the role does not exist"
	case l.entry.expired:
		doom = "the password has expired"
	case stored.text == "" && query == "":
		doom = "the user file has no password for the role"
	case stored.text == "":
		doom = "the role has no password"
	case !usable:
		doom = "the role's password is stored as an MD5 hash, not as a SCRAM verifier"
	default:
		return stored, verifier, "", nil
	}
	return stored, scram.Verifier{Iterations: scram.DefaultIterations, Salt: l.madeUpSalt()}, doom, nil
}

// madeUpSalt is the same at each attempt, as a real one is.
func (l *login) madeUpSalt() string {
	mac := hmac.New(sha256.New, []byte(l.saltKey))
	mac.Write([]byte(l.user))
	return string(mac.Sum(nil)[:16])
}

func (l *login) bySCRAM(ctx context.Context) (upstream.Secret, error) {
	stored, verifier, doom, err := l.findVerifier(ctx)
	if err != nil {
		return upstream.Secret{}, err
	}
	keys, err := l.exchangeSCRAM(&scram.Server{Verifier: verifier, Binding: scram.Binding(wire.ServerCertificate(l.conn))})
	switch {
	case doom != "" && (err == nil || errors.Is(err, scram.ErrProof)):
		return upstream.Secret{}, l.failed(doom)
	case errors.Is(err, scram.ErrProof):
		return upstream.Secret{}, l.failed(err.Error())
	case err != nil:
		return upstream.Secret{}, err
	case stored.kind == plainPassword: // Postgres has another salt, so the keys would not do
		return stored.secret, nil
	}
	return upstream.SCRAMKeys(keys), nil
}

func (l *login) exchangeSCRAM(server *scram.Server) (scram.Keys, error) {
	message, err := l.firstSASLMessage(server)
	if err != nil {
		return scram.Keys{}, err
	}
	reply, err := server.First(string(message))
	if err != nil {
		return scram.Keys{}, err
	}
	if message, err = l.ask(handshake.AuthSASLContinue, reply); err != nil {
		return scram.Keys{}, err
	}
	reply, keys, err := server.Final(string(message))
	l.pending = appendRequest(nil, handshake.AuthSASLFinal, reply)
	return keys, err
}

func (l *login) firstSASLMessage(server *scram.Server) ([]byte, error) {
	body, err := l.ask(handshake.AuthSASL, strings.Join(server.Mechanisms(), "\x00")+"\x00\x00")
	if err != nil {
		return nil, err
	}
	mechanism, rest, found := wire.CutString(body)
	if !found {
		return nil, wire.Errorf("08P01", "invalid string in message")
	}
	if err := server.Select(string(mechanism)); err != nil {
		return nil, err
	}
	if len(rest) < 4 {
		return nil, wire.Errorf("08P01", "insufficient data left in message")
	}
	switch length, message := int(int32(binary.BigEndian.Uint32(rest))), rest[4:]; {
	case length == len(message):
		return message, nil
	case length == -1 && len(message) == 0: // the client waits for an empty challenge
		return l.ask(handshake.AuthSASLContinue, "")
	case length < -1 || length > len(message):
		return nil, wire.Errorf("08P01", "insufficient data left in message")
	}
	return nil, wire.Errorf("08P01", "invalid message format")
}

func (l *login) byPassword(ctx context.Context) (upstream.Secret, error) {
	password, err := l.askPassword()
	if err != nil {
		return upstream.Secret{}, err
	}
	check := passwordCheck{user: l.user, database: l.database, secret: upstream.Password(password)}
	if l.database == consoleDatabase || l.database == "" {
		check.database = l.upstream.ServiceDatabase()
	}
	asked, err := l.checks.do(ctx, check)
	if err != nil {
		return upstream.Secret{}, err
	}
	if !asked {
		return check.secret, l.comparePassword(ctx, password)
	}
	return check.secret, l.lookUp(ctx, "")
}

func (l *login) askPassword() (string, error) {
	if wire.ServerCertificate(l.conn) == nil && !isLocal(l.conn.RemoteAddr()) {
		refusal := wire.Errorf("28000", "password authentication requires an SSL connection")
		refusal.Hint = "Connect with sslmode=require or stricter."
		return "", refusal
	}
	body, err := l.ask(handshake.AuthCleartext, "")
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
	_, verifier, doom, err := l.findVerifier(ctx)
	if err != nil {
		refusal := wire.Errorf("28000", `cannot check the password of user "%s": Postgres does not ask for it`, l.user)
		refusal.Hint = "Make pg_hba.conf require a password from the address of pgherald."
		return fmt.Errorf("%w: %w", refusal, err)
	}
	keys, err := scram.Derive(password, verifier.Salt, verifier.Iterations)
	switch {
	case err != nil:
		return err
	case doom != "":
		return l.failed(doom)
	case !hmac.Equal(keys.StoredKey[:], verifier.StoredKey[:]):
		return l.failed(scram.ErrProof.Error())
	}
	return nil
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

// failed keeps the reason outside the PgError, so that it reaches the log and not the client.
func (l *login) failed(reason string) error {
	return fmt.Errorf("%w: %s", wire.Errorf("28P01", `password authentication failed for user "%s"`, l.user), reason)
}

func appendRequest(dst []byte, code byte, data string) []byte {
	return wire.Append(dst, 'R', string([]byte{0, 0, 0, code}), data)
}

func (l *login) request(code byte, data string) error {
	_, err := l.conn.Write(appendRequest(l.pending, code, data))
	l.pending = nil
	return err
}

// ask sends a request and returns the body of the client's response.
func (l *login) ask(code byte, data string) ([]byte, error) {
	if err := l.request(code, data); err != nil {
		return nil, err
	}
	expected, limit := "SASL", maxSASLMessage
	if code == handshake.AuthCleartext {
		expected, limit = "password", maxPasswordMessage
	}
	kind, body, err := handshake.ReadMessage(l.conn, limit)
	switch {
	case err != nil && !errors.Is(err, handshake.ErrLength):
		return nil, err
	case kind != 'p':
		return nil, wire.Errorf("08P01", "expected %s response, got message type %d", expected, kind)
	case err != nil:
		// The length is left out: from a confused client it may be part of a password.
		return nil, l.failed(handshake.ErrLength.Error())
	}
	return body, nil
}
