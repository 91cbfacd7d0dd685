package token

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func signWith(algorithm jose.SignatureAlgorithm, key any, id string) string {
	signer := must(jose.NewSigner(jose.SigningKey{Algorithm: algorithm, Key: jose.JSONWebKey{Key: key, KeyID: id}}, nil))
	claims := map[string]any{"exp": time.Now().Add(time.Hour).Unix(), "database": "d", "channels": []string{}}
	return must(jwt.Signed(signer).Claims(claims).Serialize())
}

func TestAKeySetAtAURLIsFollowed(t *testing.T) {
	first, second := must(rsa.GenerateKey(rand.Reader, 2048)), must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	secret := []byte(strings.Repeat("s", 32))
	var served atomic.Value
	var fetches atomic.Int64
	serve := func(key crypto.Signer, id string) {
		served.Store(fmt.Sprintf(`{"keys": [{"kty": "future"}, %s, %s]}`,
			must(jose.JSONWebKey{Key: secret, KeyID: "secret"}.MarshalJSON()), must(jose.JSONWebKey{Key: key.Public(), KeyID: id}.MarshalJSON())))
	}
	provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fetches.Add(1)
		_, _ = fmt.Fprint(w, served.Load())
	}))
	defer provider.Close()
	v := must(NewVerifier(Options{KeySet: provider.URL}, slog.New(slog.DiscardHandler)))
	pass := func(elapsed time.Duration) {
		v.keys.triedAt = v.keys.triedAt.Add(-elapsed)
		if !v.keys.readAt.IsZero() {
			v.keys.readAt = v.keys.readAt.Add(-elapsed)
		}
	}
	expect := func(token string, good bool) {
		t.Helper()
		if _, err := v.Verify(t.Context(), token); (err == nil) != good {
			t.Fatalf("got %v", err)
		}
	}
	byFirst, bySecond := signWith(jose.RS256, first, "1"), signWith(jose.ES256, second, "2")

	served.Store("down")
	if _, err := v.Verify(t.Context(), byFirst); !errors.Is(err, ErrNoKeys) {
		t.Fatalf("got %v", err)
	}
	serve(first, "1")
	pass(rereadInterval)
	expect(byFirst, true)
	expect(signWith(jose.HS256, secret, "secret"), false) // whoever can read the set would know it

	serve(second, "2")
	pass(-time.Hour)
	expect(bySecond, false)
	if fetches.Load() != 2 {
		t.Fatalf("an unknown key made it %d fetches", fetches.Load())
	}
	pass(time.Hour + rereadInterval)
	expect(bySecond, true)
	expect(byFirst, false)

	served.Store("down")
	pass(keysLast)
	expect(bySecond, true)
	serve(first, "1")
	pass(keysLast)
	expect(bySecond, false)
}

func FuzzVerify(f *testing.F) {
	options := Options{Secret: strings.Repeat("s", 32)}
	v := must(NewVerifier(options, nil))
	f.Add(must(Sign(options, Grant{"d", []string{"a"}, time.Unix(1<<33, 0)})))
	f.Add("eyJhbGciOiJub25lIn0.e30.")
	f.Fuzz(func(t *testing.T, text string) {
		if grant, err := v.Verify(t.Context(), text); err == nil && (grant.Database != "d" || grant.Allows("b")) {
			t.Fatalf("got %+v", grant)
		}
	})
}
