package upstream

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/pgherald/pgherald/internal/auth/handshake"
	"github.com/pgherald/pgherald/internal/auth/scram"
	"github.com/pgherald/pgherald/wire"
)

// Bounds on what a server may send before its first ReadyForQuery.
const (
	maxLoginMessage = 1 << 20
	maxParameters   = 1000
)

// Authentication methods, by their names in require_auth.
const (
	methodNone     = "none"
	methodPassword = "password"
	methodMD5      = "md5"
	methodSCRAM    = "scram-sha-256"
)

// attempt is one login by one route.
type attempt struct {
	login    Login
	policy   *pgconn.Config // for channel_binding and require_auth
	conn     *Conn
	method   string // what Postgres asked for
	accepted bool   // AuthenticationOk has come
}

func (a *attempt) run(ctx context.Context) error {
	packet, err := a.startupPacket()
	if err != nil {
		return err
	}
	if a.conn.Conn, a.conn.peer, err = a.conn.dial(ctx, a.login.Wrap); err != nil {
		return err
	}
	err = handshake.Run(ctx, a.conn, func() error { return a.talk(packet) })
	if err == nil && a.login.Standby == nil {
		err = a.conn.target.suits(a.conn.Parameters)
	}
	if err != nil {
		_ = a.conn.Close()
	}
	return err
}

// suits compares a backend with what the last search found, since an address can lead to another server each time.
func (t *target) suits(parameters map[string]string) error {
	found, standby := t.searched.Load(), parameters["in_hot_standby"] == "on"
	switch {
	case !t.choosy() || found != nil && found.standby == standby:
		return nil
	case standby:
		return pgconn.ErrStandbyConnection
	}
	return pgconn.ErrPrimaryConnection
}

func (a *attempt) startupPacket() ([]byte, error) {
	packet := []byte{0, 0, 0, 0, 0, 3, 0, 0}
	identity := []wire.Setting{{Name: "user", Value: a.login.User}, {Name: "database", Value: a.login.Database}}
	for i, parameter := range append(identity, a.login.Parameters...) {
		// A client can name any setting in "options". Here these would change who logs in, and to what.
		reserved := i >= len(identity) && (parameter.Name == "user" || parameter.Name == "database")
		if reserved || parameter.Name == "" || strings.IndexByte(parameter.Name+parameter.Value, 0) >= 0 {
			return nil, wire.Errorf("42704", `unrecognized configuration parameter "%s"`, strings.ReplaceAll(parameter.Name, "\x00", ""))
		}
		packet = append(append(packet, parameter.Name...), 0)
		packet = append(append(packet, parameter.Value...), 0)
	}
	packet = append(packet, 0)
	binary.BigEndian.PutUint32(packet, uint32(len(packet)))
	return packet, nil
}

func (a *attempt) talk(packet []byte) error {
	if _, err := a.conn.Write(packet); err != nil {
		return err
	}
	if err := a.authenticate(); err != nil {
		return err
	}
	a.accepted = true
	a.conn.Parameters = make(map[string]string)
	for {
		kind, body, err := a.receive()
		if err != nil {
			return err
		}
		var status pgproto3.ParameterStatus
		switch {
		case kind == 'Z':
			return nil
		case kind == 'K' && len(body) >= 8:
			a.conn.ProcessID, a.conn.cancelKey = binary.BigEndian.Uint32(body), body
		case kind == 'S' && len(a.conn.Parameters) < maxParameters && status.Decode(body) == nil:
			a.conn.Parameters[status.Name] = status.Value
		default:
			return fmt.Errorf("unexpected or malformed message %q during start-up", kind)
		}
	}
}

// receive sets notices aside, and returns an ErrorResponse as the error.
func (a *attempt) receive() (kind byte, body []byte, err error) {
	for {
		if kind, body, err = handshake.ReadMessage(a.conn, maxLoginMessage); err != nil {
			return 0, nil, fmt.Errorf("read the server's answer: %w", err)
		}
		switch kind {
		case 'v':
		case 'N':
			if len(a.conn.Notices)+len(body) < maxLoginMessage {
				a.conn.Notices = wire.Append(a.conn.Notices, 'N', string(body))
			}
		case 'E':
			var response pgproto3.ErrorResponse
			if err := response.Decode(body); err != nil {
				return 0, nil, fmt.Errorf("malformed ErrorResponse: %w", err)
			}
			return 0, nil, pgconn.ErrorResponseToPgError(&response)
		default:
			return kind, body, nil
		}
	}
}

func (a *attempt) receiveRequest() (code uint32, data []byte, err error) {
	kind, body, err := a.receive()
	if err != nil {
		return 0, nil, err
	}
	if kind != 'R' || len(body) < 4 {
		return 0, nil, fmt.Errorf("expected an authentication request, got message %q", kind)
	}
	return binary.BigEndian.Uint32(body), body[4:], nil
}

// respond sends a password message and returns the data of the request, of the code expected, that follows.
func (a *attempt) respond(expected uint32, parts ...string) (string, error) {
	if _, err := a.conn.Write(wire.Append(nil, 'p', parts...)); err != nil {
		return "", err
	}
	return a.expect(expected)
}

func (a *attempt) expect(expected uint32) (string, error) {
	code, data, err := a.receiveRequest()
	if err == nil && code != expected {
		err = fmt.Errorf("expected authentication request %d, got %d", expected, code)
	}
	return string(data), err
}

func (a *attempt) authenticate() error {
	code, data, err := a.receiveRequest()
	if err != nil {
		return err
	}
	secret := a.login.Secret
	switch code {
	case handshake.AuthOK:
		return a.agree(methodNone, true)
	case handshake.AuthCleartext:
		if err = a.agree(methodPassword, secret.password != ""); err == nil {
			_, err = a.respond(handshake.AuthOK, secret.password, "\x00")
		}
	case handshake.AuthMD5:
		if err = a.agree(methodMD5, secret.password != "" || secret.md5Hash != ""); err == nil {
			_, err = a.respond(handshake.AuthOK, secret.md5Response(a.login.User, data), "\x00")
		}
	case handshake.AuthSASL:
		if err = a.agree(methodSCRAM, secret.password != "" || secret.hasKeys()); err == nil {
			err = a.exchangeSCRAM(strings.Split(strings.TrimRight(string(data), "\x00"), "\x00"))
		}
	default:
		err = wire.Errorf("28000", `Postgres asks user "%s" for an authentication method (%d) that pgherald does not support`, a.login.User, code)
	}
	return err
}

// agree checks that the DSN allows the method, before any secret is sent.
func (a *attempt) agree(method string, haveSecret bool) error {
	a.method = method
	if list := strings.ReplaceAll(a.policy.RequireAuth, " ", ""); list != "" {
		// pgx has checked that either every entry is negated or none.
		listed := slices.Contains(strings.Split(strings.ReplaceAll(list, "!", ""), ","), method)
		if negated := list[0] == '!'; listed == negated {
			return fmt.Errorf("require_auth=%s does not allow the server's method, %s", list, method)
		}
	}
	if method != methodSCRAM && a.policy.ChannelBinding == "require" {
		return errNoBinding
	}
	if !haveSecret {
		refusal := wire.Errorf("28000", `Postgres asks user "%s" for %s authentication, and pgherald has no password for that`, a.login.User, method)
		refusal.Hint = "Use scram-sha-256 in pg_hba.conf with --auth scram, or use --auth password, or put the password into the user file."
		return refusal
	}
	return nil
}

var errNoBinding = errors.New("channel_binding=require, but the server does not authenticate with channel binding")

func (a *attempt) exchangeSCRAM(offered []string) error {
	client := scram.Client{Keys: func(salt string, iterations int) (scram.Keys, error) {
		return a.login.Secret.scramKeys(a.login.User, salt, iterations)
	}}
	if secured, isTLS := a.conn.Conn.(*tls.Conn); isTLS && a.policy.ChannelBinding != "disable" {
		client.Binding = scram.Binding(secured.ConnectionState().PeerCertificates[0])
	}
	mechanism, message, err := client.First(offered)
	if err != nil {
		return err
	}
	if mechanism != scram.MechanismPlus && a.policy.ChannelBinding == "require" {
		return errNoBinding
	}
	length := binary.BigEndian.AppendUint32(nil, uint32(len(message)))
	if message, err = a.respond(handshake.AuthSASLContinue, mechanism, "\x00", string(length), message); err != nil {
		return err
	}
	if message, err = client.Final(message); err != nil {
		return err
	}
	if message, err = a.respond(handshake.AuthSASLFinal, message); err != nil {
		return err
	}
	if err = client.Verify(message); err != nil {
		return err
	}
	_, err = a.expect(handshake.AuthOK)
	return err
}
