// Package scram speaks both sides of SCRAM-SHA-256 (RFC 5802, RFC 7677) as
// Postgres does, with tls-server-end-point channel binding (RFC 5929). It does no I/O.
//
// A [Server] checks a client's proof against a [Verifier]. The proof is the
// ClientKey masked with a signature that the server can compute, so a success
// yields the client's [Keys]. With them a [Client] logs in to any server that
// has the same verifier, and the password is never known. Libraries keep that
// key to themselves, which is why this package exists.
package scram

import (
	"crypto/hmac"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"crypto/sha512"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/xdg-go/stringprep"
	"golang.org/x/text/unicode/norm"
)

// The names of the SASL mechanisms, without and with channel binding.
const (
	Mechanism     = "SCRAM-SHA-256"
	MechanismPlus = "SCRAM-SHA-256-PLUS"
)

// DefaultIterations is the iteration count that Postgres uses unless told otherwise.
const DefaultIterations = 4096

const bindingHeader = "p=tls-server-end-point,,"

type key = [sha256.Size]byte

// Verifier is what a server stores of a password. It cannot be used to log in.
type Verifier struct {
	Iterations           int
	Salt                 string // raw bytes
	StoredKey, ServerKey key
}

// Keys log in wherever their verifier is stored.
type Keys struct {
	Verifier
	ClientKey key
}

// ParseVerifier reads the form SCRAM-SHA-256$iterations:salt$StoredKey:ServerKey.
func ParseVerifier(text string) (Verifier, error) {
	rest, isSCRAM := strings.CutPrefix(text, Mechanism+"$")
	parameters, keys, _ := strings.Cut(rest, "$")
	count, salt, _ := strings.Cut(parameters, ":")
	stored, server, _ := strings.Cut(keys, ":")
	var v Verifier
	if !isSCRAM || !v.setParameters(count, salt) || !decodeKey(&v.StoredKey, stored) || !decodeKey(&v.ServerKey, server) {
		return Verifier{}, errors.New("not a valid SCRAM-SHA-256 verifier")
	}
	return v, nil
}

func (v *Verifier) setParameters(count, salt string) (valid bool) {
	iterations, badCount := strconv.ParseInt(count, 10, 32)
	raw, badSalt := base64.StdEncoding.DecodeString(salt)
	v.Iterations, v.Salt = int(iterations), string(raw)
	return badCount == nil && badSalt == nil && iterations > 0 && len(raw) > 0
}

// Derive computes the keys of a password.
func Derive(password, salt string, iterations int) (Keys, error) {
	salted, err := pbkdf2.Key(sha256.New, prepare(password), []byte(salt), iterations, sha256.Size)
	if err != nil {
		return Keys{}, fmt.Errorf("derive SCRAM keys: %w", err)
	}
	clientKey := sign(key(salted), "Client Key")
	return Keys{Verifier{iterations, salt, sha256.Sum256(clientKey[:]), sign(key(salted), "Server Key")}, clientKey}, nil
}

// prepare is SASLprep in the manner of Postgres, which checks a password before
// it normalises it, and uses one that fails the check as it is.
func prepare(password string) string {
	if !utf8.ValidString(password) {
		return password
	}
	mapped := strings.Map(func(r rune) rune {
		if stringprep.TableC1_2.Contains(r) {
			return ' '
		}
		if _, dropped := stringprep.TableB1.Map(r); dropped || r == 0x1806 { // the library's table lacks this soft hyphen
			return -1
		}
		return r
	}, password)
	check := stringprep.Profile{Prohibits: stringprep.SASLprep.Prohibits, CheckBiDi: true}
	if _, err := check.Prepare(mapped); err != nil || mapped == "" {
		return password
	}
	return norm.NFKC.String(mapped)
}

// Binding returns the channel binding data of a server's certificate. It is nil
// for no certificate, and for a signature that names no hash, such as Ed25519.
func Binding(certificate *x509.Certificate) []byte {
	if certificate == nil {
		return nil
	}
	switch certificate.SignatureAlgorithm {
	case x509.MD5WithRSA, x509.SHA1WithRSA, x509.ECDSAWithSHA1, x509.SHA256WithRSA, x509.SHA256WithRSAPSS, x509.ECDSAWithSHA256:
		sum := sha256.Sum256(certificate.Raw)
		return sum[:]
	case x509.SHA384WithRSA, x509.SHA384WithRSAPSS, x509.ECDSAWithSHA384:
		sum := sha512.Sum384(certificate.Raw)
		return sum[:]
	case x509.SHA512WithRSA, x509.SHA512WithRSAPSS, x509.ECDSAWithSHA512:
		sum := sha512.Sum512(certificate.Raw)
		return sum[:]
	default:
		return nil
	}
}

func sign(k key, message string) key {
	mac := hmac.New(sha256.New, k[:])
	mac.Write([]byte(message))
	return key(mac.Sum(nil))
}

func xor(a, b key) key {
	for i := range a {
		a[i] ^= b[i]
	}
	return a
}

func encode(data []byte) string { return base64.StdEncoding.EncodeToString(data) }

func decodeKey(k *key, text string) (valid bool) {
	raw, err := base64.StdEncoding.DecodeString(text)
	copy(k[:], raw)
	return err == nil && len(raw) == len(k)
}

func newNonce() string { return rand.Text() }

// cutAttribute takes "name=value," off the front of message.
func cutAttribute(message, name string) (value, rest string, found bool) {
	field, rest, _ := strings.Cut(message, ",")
	value, found = strings.CutPrefix(field, name+"=")
	return value, rest, found
}
