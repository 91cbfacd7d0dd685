package session

import (
	"crypto/rand"
	"regexp"
	"strconv"
	"strings"
	"unique"

	"github.com/pgherald/pgherald/internal/socket/bytepool"
)

// hiddenPrefix starts the name of every statement, portal and channel of the proxy's own.
var (
	hiddenPrefix = "pgherald_" + strings.ToLower(rand.Text()[:8]) + "_"
	hiddenName   = regexp.MustCompile(hiddenPrefix + `\w+`)
)

// maxCacheBytes bounds the text of the statements cached on one backend.
const maxCacheBytes = 32 << 20

// statementCache holds the statements that exist on a backend.
type statementCache struct {
	// cache holds those under names of the proxy's, which any client may use.
	cache      map[cacheKey]*cached
	cacheBytes int
	clock      uint64
	// garbage lists such names that are no longer in the cache and have yet to be closed.
	garbage []string
	// named holds those under the current client's own names, for SQL that refers to them.
	named map[string]*statement

	// unnamedInStep is set while its unnamed statement is the current client's.
	unnamedInStep bool
	unnamedBodies bytepool.Queue // of the unnamed Parse messages in flight
}

// cacheKey needs no search_path: Postgres plans again when that differs, and checks the columns.
type cacheKey struct{ shape, dialect unique.Handle[string] }

type cached struct {
	name string
	used uint64
}

// placeholder stands in named for an empty statement that only occupies the name.
var placeholder = &statement{}

func (b *Backend) lookUp(shape unique.Handle[string], dialect *pairs) string {
	entry := b.cache[cacheKey{shape, dialect.handle}]
	if entry == nil {
		return ""
	}
	b.clock++
	entry.used = b.clock
	return entry.name
}

func (b *Backend) store(shape unique.Handle[string], dialect *pairs, name string) {
	key := cacheKey{shape, dialect.handle}
	b.evict(key)
	if b.cache == nil {
		b.cache = map[cacheKey]*cached{}
	}
	b.clock++
	b.cache[key] = &cached{name, b.clock}
	b.cacheBytes += len(shape.Value())
}

func (b *Backend) evict(key cacheKey) {
	if entry := b.cache[key]; entry != nil {
		b.garbage = append(b.garbage, entry.name)
		b.cacheBytes -= len(key.shape.Value())
		delete(b.cache, key)
	}
}

// trim evicts the least recently used statements until at most limit are left, and closes the garbage.
func (b *Backend) trim(limit int) {
	for len(b.cache) > limit || b.cacheBytes > maxCacheBytes {
		var oldest cacheKey
		used := b.clock + 1
		for key, entry := range b.cache {
			if entry.used < used {
				oldest, used = key, entry.used
			}
		}
		b.evict(oldest)
	}
	garbage := b.garbage
	b.garbage = nil
	for _, name := range garbage {
		b.closeStatement(name, &hooks{undo: func() { b.garbage = append(b.garbage, name) }})
	}
}

// parse sends a Parse of st under a new name, which it returns. The caller adds the expectation.
func (b *Backend) parse(st *statement, cacheSize int) string {
	b.trim(cacheSize - 1)
	b.clock++
	name := hiddenPrefix + strconv.FormatUint(b.clock, 10)
	b.send('P', name, end, st.text, end, st.types)
	return name
}

func (b *Backend) closeStatement(name string, h *hooks) {
	b.send('C', "S", name, end)
	b.expect(expectation{kind: 'C', hidden: true, hooks: h})
}

func (b *Backend) setNamed(name string, st *statement) {
	switch {
	case st == nil:
		delete(b.named, name)
	case b.named == nil:
		b.named = map[string]*statement{name: st}
	default:
		b.named[name] = st
	}
}

// forgetStatements records that Postgres has dropped every named statement.
func (b *Backend) forgetStatements() {
	b.cache, b.cacheBytes, b.garbage, b.named = nil, 0, nil, nil
}
