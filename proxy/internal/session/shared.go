package session

import (
	"hash/maphash"
	"sync"
	"sync/atomic"

	"github.com/pgherald/pgherald/proxy/internal/session/settings"
)

// Shared is what the sessions of one pool learn for each other. The zero value is ready to use.
type Shared struct {
	// Strict has a backend scrubbed whenever it changes client, however sure the catalog is.
	Strict atomic.Bool

	readsSequences atomic.Bool
	greetings      table[settings.Set, greeting] // by the settings that were asked for
	known          table[string, string]         // what Postgres has made of a statement: the value of a SET, or else the command tag
	parsed         table[uint64, struct{}]       // the Parse messages that Postgres has accepted
}

// Forget drops what was learned, for when Postgres may have changed.
func (p *Shared) Forget() {
	p.greetings.clear()
	p.parsed.clear()
	p.known.clear()
}

// maxEntries is the size at which a table is emptied.
const maxEntries = 4096

// table is a bounded cache that is safe for concurrent use.
type table[K comparable, V any] struct {
	mu      sync.Mutex
	entries map[K]V
}

func (t *table[K, V]) get(key K) (value V, found bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	value, found = t.entries[key]
	return value, found
}

func (t *table[K, V]) put(key K, value V) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.entries == nil || len(t.entries) >= maxEntries {
		t.entries = map[K]V{}
	}
	t.entries[key] = value
}

func (t *table[K, V]) clear() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.entries = nil
}

var seed = maphash.MakeSeed()

func parseKey(current settings.Set, text, types string) uint64 {
	return maphash.Comparable(seed, [3]string{current.Key(), text, types})
}
