// Package token signs and checks the JSON Web Tokens that open event streams.
//
// The token's algorithm decides only which of two kinds of key is tried: the secret for HMAC, and the
// public keys of the key set for the rest. So no public key can ever be used as a secret.
package token

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
)

const (
	// MaxSize is the most bytes of a token.
	MaxSize = 8192
	// MinSecretSize is what HS256 asks for.
	MinSecretSize = 32
	// clockSkew is allowed for nbf and iat, and not for exp.
	clockSkew = time.Minute
)

var (
	secretAlgorithms = []jose.SignatureAlgorithm{jose.HS256, jose.HS384, jose.HS512}
	allAlgorithms    = append([]jose.SignatureAlgorithm{
		jose.RS256, jose.RS384, jose.RS512, jose.PS256, jose.PS384, jose.PS512, jose.ES256, jose.ES384, jose.ES512, jose.EdDSA,
	}, secretAlgorithms...)
)

// ErrNoKeys means that the key set has not been read yet, so the same token may pass later.
var ErrNoKeys = errors.New("the keys that tokens are checked with cannot be read at present")

// Grant is what a token allows.
type Grant struct {
	Database string    `json:"database"`
	Channels []string  `json:"channels"` // names, or prefixes that end in *
	Expires  time.Time `json:"-"`
}

// Allows reports whether the channel is within the grant.
func (g Grant) Allows(channel string) bool {
	return slices.ContainsFunc(g.Channels, func(allowed string) bool {
		prefix, isPrefix := strings.CutSuffix(allowed, "*")
		return channel == allowed || isPrefix && strings.HasPrefix(channel, prefix)
	})
}

// Options say which tokens are good. Issuer and Audience are checked if they are set.
type Options struct {
	Secret           string
	KeySet           string // a file or a URL
	Issuer, Audience string
}

// Verifier checks tokens. It is safe for concurrent use.
type Verifier struct {
	options Options
	keys    *keySet // may be nil
}

// NewVerifier reads a key set that is a file. One that is a URL is fetched at the first token.
func NewVerifier(options Options, log *slog.Logger) (_ *Verifier, err error) {
	v := &Verifier{options: options}
	if options.Secret != "" {
		err = checkSecret(options.Secret)
	}
	if options.KeySet != "" && err == nil {
		v.keys, err = newKeySet(options.KeySet, log)
	}
	return v, err
}

func checkSecret(secret string) error {
	if len(secret) < MinSecretSize {
		return fmt.Errorf("the secret must have at least %d bytes, not %d", MinSecretSize, len(secret))
	}
	if strings.Contains(secret, "PUBLIC KEY-----") {
		return errors.New("the secret is a public key, with which anyone could sign: put that in a key set")
	}
	return nil
}

// Verify returns a good token's grant. Its errors hold nothing of the token.
func (v *Verifier) Verify(ctx context.Context, text string) (Grant, error) {
	if len(text) > MaxSize {
		return Grant{}, fmt.Errorf("a token has at most %d bytes, not %d", MaxSize, len(text))
	}
	parsed, err := jwt.ParseSigned(text, allAlgorithms)
	if err != nil {
		return Grant{}, errors.New("the token is not a JWT signed with HMAC, RSA, ECDSA or Ed25519")
	}
	keys, err := v.keysFor(ctx, parsed.Headers[0])
	if err != nil {
		return Grant{}, err
	}
	if !slices.ContainsFunc(keys, func(key any) bool { return parsed.Claims(key) == nil }) {
		return Grant{}, errors.New("the token's signature matches no key")
	}
	var claims jwt.Claims
	var grant Grant
	if err := parsed.UnsafeClaimsWithoutVerification(&claims, &grant); err != nil { // verified just above
		return Grant{}, errors.New("a claim has the wrong type: exp is a number, database a string, and channels a list of strings")
	}
	grant.Expires = claims.Expiry.Time()
	return grant, v.checkClaims(claims, grant)
}

func (v *Verifier) keysFor(ctx context.Context, header jose.Header) ([]any, error) {
	usesSecret := slices.Contains(secretAlgorithms, jose.SignatureAlgorithm(header.Algorithm))
	switch {
	case usesSecret && v.options.Secret != "":
		return []any{[]byte(v.options.Secret)}, nil
	case !usesSecret && v.keys != nil:
		return v.keys.find(ctx, header)
	}
	return nil, nil
}

func (v *Verifier) checkClaims(claims jwt.Claims, grant Grant) error {
	switch {
	case claims.Expiry == nil:
		return errors.New("the token has no exp")
	case !time.Now().Before(grant.Expires):
		return errors.New("the token has expired")
	case grant.Database == "":
		return errors.New("the token names no database")
	case grant.Channels == nil:
		return errors.New("the token has no channels")
	case v.options.Issuer != "" && claims.Issuer != v.options.Issuer:
		return errors.New("the token is from another issuer")
	case v.options.Audience != "" && !claims.Audience.Contains(v.options.Audience):
		return errors.New("the token is for another audience")
	case claims.ValidateWithLeeway(jwt.Expected{}, clockSkew) != nil:
		return errors.New("the token is not valid yet")
	}
	return nil
}

// Sign returns a token that a Verifier with the same options accepts.
func Sign(options Options, grant Grant) (string, error) {
	if err := checkSecret(options.Secret); err != nil {
		return "", err
	}
	key := jose.SigningKey{Algorithm: jose.HS256, Key: []byte(options.Secret)}
	signer, err := jose.NewSigner(key, new(jose.SignerOptions).WithType("JWT"))
	if err != nil {
		return "", err
	}
	claims := jwt.Claims{Issuer: options.Issuer, Expiry: jwt.NewNumericDate(grant.Expires)}
	if options.Audience != "" {
		claims.Audience = jwt.Audience{options.Audience}
	}
	return jwt.Signed(signer).Claims(claims).Claims(grant).Serialize()
}
