package scram

import (
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"strings"

	"github.com/pgherald/pgherald/wire"
)

// ErrProof means that the client does not know the password.
var ErrProof = errors.New("the password does not match")

// Server is one exchange with a client. Every error but ErrProof is a
// *pgconn.PgError with Postgres's SQLSTATE and message.
type Server struct {
	// Verifier is the role's. With zero keys the exchange looks real and ends in ErrProof.
	Verifier Verifier
	// Binding is the channel binding data of the connection, if it has any.
	Binding []byte

	channel    string // what the client must send as its attribute c
	bound      bool
	nonce      string
	transcript string
}

// Mechanisms lists what to offer, best first.
func (s *Server) Mechanisms() []string {
	if s.Binding != nil {
		return []string{MechanismPlus, Mechanism}
	}
	return []string{Mechanism}
}

// Select records the mechanism that the client chose.
func (s *Server) Select(mechanism string) error {
	s.bound = mechanism == MechanismPlus && s.Binding != nil
	if !s.bound && mechanism != Mechanism {
		return wire.Errorf("08P01", "client selected an invalid SASL authentication mechanism")
	}
	return nil
}

// First answers the client-first-message.
func (s *Server) First(message string) (string, error) {
	if message == "" || strings.IndexByte(message, 0) >= 0 {
		return "", malformed("The message is empty or holds a zero byte.")
	}
	flag, rest, _ := strings.Cut(message, ",")
	if err := s.checkBindingFlag(flag); err != nil {
		return "", err
	}
	if strings.HasPrefix(rest, "a") {
		return "", wire.Errorf("0A000", "client uses authorization identity, but it is not supported")
	}
	bare, found := strings.CutPrefix(rest, ",")
	if !found {
		return "", malformed("The header of client-first-message does not end with a comma.")
	}
	if strings.HasPrefix(bare, "m") {
		return "", wire.Errorf("0A000", "client requires an unsupported SCRAM extension")
	}
	// The name is ignored: the role is the one in the start-up packet.
	_, rest, hasName := cutAttribute(bare, "n")
	nonce, extensions, hasNonce := cutAttribute(rest, "r")
	if !hasName || !hasNonce {
		return "", malformed(`Expected the attributes "n" and "r" in client-first-message.`)
	}
	if strings.ContainsFunc(nonce, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", wire.Errorf("08P01", "non-printable characters in SCRAM nonce")
	}
	if !validExtensions(extensions) {
		return "", malformed("Malformed attribute in client-first-message.")
	}

	channel := []byte(flag + ",,")
	if s.bound {
		channel = append(channel, s.Binding...)
	}
	s.channel, s.nonce = encode(channel), nonce+newNonce()
	reply := fmt.Sprintf("r=%s,s=%s,i=%d", s.nonce, encode([]byte(s.Verifier.Salt)), s.Verifier.Iterations)
	s.transcript = bare + "," + reply + ","
	return reply, nil
}

func (s *Server) checkBindingFlag(flag string) error {
	kind, binds := strings.CutPrefix(flag, "p=")
	switch {
	case !binds && flag != "n" && flag != "y":
		return malformed("Unexpected channel-binding flag.")
	case binds != s.bound:
		return malformed("The channel-binding flag does not fit the selected mechanism.")
	case binds && flag+",," != bindingHeader:
		return wire.Errorf("08P01", `unsupported SCRAM channel-binding type "%.30s"`, kind)
	case flag == "y" && s.Binding != nil:
		// Someone on the path has taken SCRAM-SHA-256-PLUS off the list.
		refusal := wire.Errorf("28000", "SCRAM channel binding negotiation error")
		refusal.Detail = "The client supports SCRAM channel binding but thinks the server does not.  However, this server does support channel binding."
		return refusal
	}
	return nil
}

// Final checks the client-final-message, and returns the answer and the client's keys.
func (s *Server) Final(message string) (string, Keys, error) {
	channel, rest, hasChannel := cutAttribute(message, "c")
	switch {
	case !hasChannel || strings.IndexByte(message, 0) >= 0:
		return "", Keys{}, malformed(`Expected the attribute "c", and no zero byte, in client-final-message.`)
	case channel != s.channel && s.bound:
		return "", Keys{}, wire.Errorf("28000", "SCRAM channel binding check failed")
	case channel != s.channel:
		return "", Keys{}, wire.Errorf("08P01", "unexpected SCRAM channel-binding attribute in client-final-message")
	}
	nonce, rest, hasNonce := cutAttribute(rest, "r")
	signed, encodedProof, _ := strings.Cut(message, ",p=")
	var proof key
	if !hasNonce || !validExtensions(rest) || !decodeKey(&proof, encodedProof) {
		return "", Keys{}, malformed("Malformed nonce or proof in client-final-message.")
	}
	if nonce != s.nonce {
		refusal := wire.Errorf("08P01", "invalid SCRAM response")
		refusal.Detail = "Nonce does not match."
		return "", Keys{}, refusal
	}

	transcript := s.transcript + signed
	clientKey := xor(proof, sign(s.Verifier.StoredKey, transcript))
	storedKey := sha256.Sum256(clientKey[:])
	if subtle.ConstantTimeCompare(storedKey[:], s.Verifier.StoredKey[:]) != 1 {
		return "", Keys{}, ErrProof
	}
	signature := sign(s.Verifier.ServerKey, transcript)
	return "v=" + encode(signature[:]), Keys{s.Verifier, clientKey}, nil
}

// validExtensions reports whether text is a list, possibly empty, of letter=value.
func validExtensions(text string) bool {
	for text != "" {
		if letter := text[0] | 0x20; letter < 'a' || letter > 'z' || !strings.HasPrefix(text[1:], "=") {
			return false
		}
		_, text, _ = strings.Cut(text, ",")
	}
	return true
}

func malformed(detail string) error {
	refusal := wire.Errorf("08P01", "malformed SCRAM message")
	refusal.Detail = detail
	return refusal
}
