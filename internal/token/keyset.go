package token

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/go-jose/go-jose/v4"

	"github.com/pgherald/pgherald/internal/textfile"
)

const (
	// keysLast is how long a key that was withdrawn may still be accepted.
	keysLast = 5 * time.Minute
	// rereadInterval limits how often tokens can make the set be read.
	rereadInterval = 5 * time.Second
	fetchTimeout   = 5 * time.Second
	maxKeySetSize  = 1 << 20
)

// keySet is a JSON Web Key Set, which is read again when it is old or lacks a token's key.
// While it cannot be read, the last good one serves.
type keySet struct {
	load func(context.Context) ([]byte, error)
	log  *slog.Logger

	reading sync.Mutex // held to read the set, and taken before mu
	triedAt time.Time

	mu     sync.Mutex
	keys   []jose.JSONWebKey
	readAt time.Time
}

func newKeySet(source string, log *slog.Logger) (*keySet, error) {
	s := &keySet{log: log}
	if !strings.Contains(source, "://") {
		s.load = func(context.Context) ([]byte, error) {
			lines, err := textfile.Lines(source)
			return []byte(strings.Join(lines, "\n")), err
		}
		return s, s.read(context.Background())
	}
	address, err := url.Parse(source)
	if err != nil {
		return nil, errors.New("the key set's URL is malformed")
	}
	s.load = func(ctx context.Context) ([]byte, error) { return fetch(ctx, source) }
	return s, checkURL(address)
}

// checkURL refuses a way on which somebody could swap the keys.
func checkURL(address *url.URL) error {
	ip, err := netip.ParseAddr(address.Hostname())
	isLoopback := address.Hostname() == "localhost" || err == nil && ip.IsLoopback()
	if address.Scheme != "https" && (address.Scheme != "http" || !isLoopback) {
		return errors.New("the key set's URL must be https, or http on loopback")
	}
	return nil
}

func fetch(ctx context.Context, address string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	request.Close = true
	client := http.Client{Timeout: fetchTimeout}
	client.CheckRedirect = func(next *http.Request, _ []*http.Request) error { return checkURL(next.URL) }
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("its server answered %s", response.Status)
	}
	return io.ReadAll(http.MaxBytesReader(nil, response.Body, maxKeySetSize))
}

// read keeps the public keys for signatures. Providers list other kinds beside them.
func (s *keySet) read(ctx context.Context) error {
	text, err := s.load(ctx)
	if err != nil {
		return fmt.Errorf("read the key set: %w", err)
	}
	var set struct{ Keys []json.RawMessage }
	if err := json.Unmarshal(text, &set); err != nil {
		return fmt.Errorf("the key set is not a JWKS in JSON: %w", err)
	}
	var keys []jose.JSONWebKey
	for _, item := range set.Keys {
		var key jose.JSONWebKey
		if key.UnmarshalJSON(item) != nil || key.Use == "enc" {
			continue
		}
		if public := key.Public(); public.Valid() {
			keys = append(keys, public)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.keys, s.readAt = keys, time.Now()
	if len(keys) == 0 {
		return errors.New("the key set has no RSA, ECDSA or Ed25519 key for signatures")
	}
	return nil
}

// find returns the keys that may have signed a token.
func (s *keySet) find(ctx context.Context, header jose.Header) ([]any, error) {
	keys, readAt := s.matching(header)
	if len(keys) > 0 && time.Since(readAt) < keysLast {
		return keys, nil
	}
	if len(keys) == 0 {
		s.reading.Lock()
	} else if !s.reading.TryLock() {
		return keys, nil // Only one token waits for a key that is merely old.
	}
	defer s.reading.Unlock()
	if time.Since(s.triedAt) >= rereadInterval {
		if err := s.read(context.WithoutCancel(ctx)); err != nil {
			s.log.Warn("the keys of events_jwks were not renewed", "error", err)
		}
		s.triedAt = time.Now()
	}
	if keys, readAt = s.matching(header); readAt.IsZero() {
		return nil, ErrNoKeys
	}
	return keys, nil
}

func (s *keySet) matching(header jose.Header) (keys []any, readAt time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range s.keys {
		if (header.KeyID == "" || key.KeyID == header.KeyID) && (key.Algorithm == "" || key.Algorithm == header.Algorithm) {
			keys = append(keys, key.Key)
		}
	}
	return keys, s.readAt
}
