package client

import (
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pgherald/pgherald/proxy/internal/session/settings"
)

// Shared is what the sessions of one pool learn for each other. The zero value is ready to use.
type Shared struct {
	// Strict has a backend scrubbed whenever it changes client, however sure the catalog is.
	Strict atomic.Bool

	// Greetings are kept by the settings that were asked for.
	Greetings Table[settings.Set, Greeting]
	// Parsed has the ParseKey of the Parse messages that Postgres has accepted.
	Parsed Table[uint64, struct{}]

	readsSequences atomic.Bool
	known          Table[string, string] // what Postgres has made of a statement: the value of a SET, or else the command tag
}

// Greeting is what start-up settings come to on Postgres.
type Greeting struct {
	Settings   settings.Set // in the form in which they are read back
	Parameters settings.Set
	Made       time.Time
}

// Forget drops what was learned, for when Postgres may have changed.
func (p *Shared) Forget() {
	p.Greetings.Clear()
	p.Parsed.Clear()
	p.known.Clear()
}

// maxEntries is the size at which a table is emptied.
const maxEntries = 4096

// Table is a bounded cache that is safe for concurrent use.
type Table[K comparable, V any] struct {
	mu      sync.Mutex
	entries map[K]V
}

// Get returns the value of a key.
func (t *Table[K, V]) Get(key K) (value V, found bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	value, found = t.entries[key]
	return value, found
}

// Put gives a key its value.
func (t *Table[K, V]) Put(key K, value V) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.entries == nil || len(t.entries) >= maxEntries {
		t.entries = map[K]V{}
	}
	t.entries[key] = value
}

// Clear empties it.
func (t *Table[K, V]) Clear() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.entries = nil
}

var seed = maphash.MakeSeed()

// ParseKey stands for a Parse message under some settings.
func ParseKey(current settings.Set, text, types string) uint64 {
	return maphash.Comparable(seed, [3]string{current.Key(), text, types})
}
