package auth

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/pgherald/pgherald/internal/auth/handshake"
	"github.com/pgherald/pgherald/internal/auth/hba"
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
	alias          string // the database as the client named it
	console        bool
	waits          bool // for a Postgres that is away

	accepted   upstream.Secret // the client's password, if Postgres has checked it
	stored     upstream.Secret // as in Proof
	entry      entry           // what the catalog says
	question   question        // that entry answers
	generation uint64          // of the upstream that was asked
	trusting   bool            // an earlier login's answer
	lastWords  *[]byte         // as in Request
	pending    []byte          // goes out with the next request
}

func (l *login) run(ctx context.Context) (_ Identity, err error) {
	defer func() {
		if err != nil {
			l.recent.forget(l.question) // the next attempt looks again
		} else if l.rules.cacheTTL > 0 && !l.trusting && l.database != consoleDatabase {
			l.recent.keep(l.question, l.generation, l.rules.cacheTTL, l.entry)
		}
	}()
	rule, err := l.chooseRule()
	if rule.Method != hba.Reject && l.isOwnAccount() {
		return l.admitOwnAccount()
	}
	if err == nil {
		err = l.checkCertificate(rule)
	}
	if err == nil && rule.Method == hba.Peer {
		err = l.checkPeer()
	}
	if err != nil {
		return Identity{}, err
	}
	var secret upstream.Secret
	var proof Proof
	switch rule.Method {
	case hba.Trust, hba.Cert, hba.Peer:
		secret, err = l.byTrust(ctx)
	case hba.Password:
		secret, err = l.byPassword(ctx)
		proof = Proof{secret, l.stored}
	default:
		secret, err = l.byChallenge(ctx, rule.Method == hba.MD5)
		proof = Proof{secret, l.stored}
	}
	if err != nil {
		return Identity{}, err
	}
	if l.lastWords != nil {
		*l.lastWords = appendRequest(l.pending, handshake.AuthOK, "")
	} else if err := l.request(handshake.AuthOK, ""); err != nil {
		return Identity{}, err
	}
	// A login that proved no password must not erase the one that an earlier login left.
	if _, known := l.memory.recall(l.user); l.entry.role == "open" && (!known || l.entry.password != "" || l.accepted != upstream.Secret{}) {
		l.memory.keep(l.user, remembered{l.entry, l.accepted})
	}
	return Identity{
		Secret: secret, Defaults: l.entry.defaults, LoginTrigger: l.entry.loginTrigger, Seen: l.entry.seen,
		Role:  upstream.Role{Name: l.user, OID: l.entry.oid, Generation: l.generation, Seen: l.entry.seen},
		Proof: proof, ConfigStamp: l.entry.configStamp,
	}, l.entry.admit(l.user, l.database)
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

// findCredential looks the role up. If no password can be right, doom says why.
func (l *login) findCredential(ctx context.Context) (stored *credential, doom string, err error) {
	query := l.rules.query
	if stored = l.rules.users.find(l.user); stored != nil {
		query = ""
	}
	if err := l.lookUp(ctx, query); err != nil {
		return nil, "", err
	}
	if stored == nil {
		stored = parseCredential(l.entry.password)
	}
	l.stored = upstream.Password(stored.text)
	switch {
	case l.entry.role == roleMissing:
		doom = "the role does not exist"
	case l.entry.expired:
		doom = "the password has expired"
	case stored.text == "" && query == "":
		doom = "the user file has no password for the role"
	case stored.text == "":
		doom = "the role has no password"
	}
	return stored, doom, nil
}

// byChallenge keeps the password off the wire. A doomed login gets SCRAM, as by default in Postgres.
func (l *login) byChallenge(ctx context.Context, allowMD5 bool) (upstream.Secret, error) {
	stored, doom, err := l.findCredential(ctx)
	if err != nil {
		return upstream.Secret{}, err
	}
	if allowMD5 && doom == "" && stored.kind != scramVerifier {
		return l.byMD5(ctx, stored)
	}
	return l.bySCRAM(stored, doom)
}

func (l *login) byMD5(ctx context.Context, stored *credential) (upstream.Secret, error) {
	salt := make([]byte, 4)
	_, _ = rand.Read(salt) // it never fails
	response, err := l.askPassword(handshake.AuthMD5, string(salt))
	for doom := ""; err == nil; stored, doom, err = l.findCredential(ctx) {
		if doom == "" && stored.kind != scramVerifier && hmac.Equal([]byte(response), []byte("md5"+md5Hex(stored.md5Hash(l.user)+string(salt)))) {
			return stored.secret, nil
		}
		if !l.trusting {
			return upstream.Secret{}, l.failed(scram.ErrProof.Error())
		}
		l.recent.forget(l.question) // the password may just have been changed
	}
	return upstream.Secret{}, err
}

// madeUpSalt is the same at each attempt, as a real one is.
func (l *login) madeUpSalt() string {
	mac := hmac.New(sha256.New, []byte(l.saltKey))
	mac.Write([]byte(l.user))
	return string(mac.Sum(nil)[:16])
}

func (l *login) bySCRAM(stored *credential, doom string) (upstream.Secret, error) {
	verifier, usable := stored.verifier(l.madeUpSalt)
	if !usable && doom == "" {
		doom = "the role's password is stored as an MD5 hash, which SCRAM cannot use; --auth md5 can"
	}
	if doom != "" {
		verifier = scram.Verifier{Iterations: scram.DefaultIterations, Salt: l.madeUpSalt()}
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
	if code == handshake.AuthCleartext || code == handshake.AuthMD5 {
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
