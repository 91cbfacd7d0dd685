package prepared

import (
	"maps"
	"slices"
	"strconv"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

// maxCacheBytes bounds the text of the statements cached on one backend.
const maxCacheBytes = 32 << 20

// Cache holds the statements that exist on a backend. The zero value is empty.
type Cache[F any] struct {
	// shared has those under names of the proxy's, which any client may use.
	shared map[key]*cached
	bytes  int
	clock  uint64
	// replanned is the clock when Postgres last discarded its plans. It then reads each text again, in the dialect of its next user.
	replanned uint64
	// garbage lists such names that are no longer in the cache and have yet to be closed.
	garbage []string
	// named has those under the current client's own names, for SQL that refers to them.
	named map[string]*Statement[F]
}

// key needs no search_path: Postgres plans again when that differs, and checks the columns.
type key struct {
	shape   Shape
	dialect Dialect
}

type cached struct {
	name       string
	made, used uint64
	// epoch must be that of a look-up. It is 0 for a statement that may serve anyone at any time.
	epoch uint64
}

// Shared counts the statements under names of the proxy's that clients can use.
func (c *Cache[F]) Shared() int { return len(c.shared) }

// HasHidden reports whether any statement has a name of the proxy's.
func (c *Cache[F]) HasHidden() bool { return len(c.shared)+len(c.garbage) > 0 }

// Len counts the statements that can be used.
func (c *Cache[F]) Len() int { return len(c.shared) + len(c.named) }

// LookUp returns the name of a shared statement that was stored with this epoch, or nothing.
func (c *Cache[F]) LookUp(shape Shape, dialect Dialect, epoch uint64) string {
	entry := c.shared[key{shape, dialect}]
	if entry == nil || entry.epoch != epoch {
		return ""
	}
	c.clock++
	entry.used = c.clock
	return entry.name
}

// IsAsRead reports whether a shared statement still has the meaning that its dialect gave it.
func (c *Cache[F]) IsAsRead(shape Shape, dialect Dialect) bool {
	entry := c.shared[key{shape, dialect}]
	return entry != nil && entry.made > c.replanned
}

// PlansDiscarded follows DISCARD PLANS.
func (c *Cache[F]) PlansDiscarded() { c.replanned = c.clock }

// NewName returns a name for a statement that Store or Abandon will be told of.
func (c *Cache[F]) NewName() string {
	c.clock++
	return pgtext.Hidden + strconv.FormatUint(c.clock, 10)
}

// Store shares a statement that Postgres has accepted.
func (c *Cache[F]) Store(shape Shape, dialect Dialect, epoch uint64, name string) {
	c.Evict(shape, dialect)
	if c.shared == nil {
		c.shared = map[key]*cached{}
	}
	c.clock++
	c.shared[key{shape, dialect}] = &cached{name: name, made: c.clock, used: c.clock, epoch: epoch}
	c.bytes += shape.size
}

// Abandon makes the next Trim return name.
func (c *Cache[F]) Abandon(name string) { c.garbage = append(c.garbage, name) }

// Evict abandons a shared statement, if there is one.
func (c *Cache[F]) Evict(shape Shape, dialect Dialect) {
	if entry := c.shared[key{shape, dialect}]; entry != nil {
		c.Abandon(entry.name)
		c.bytes -= shape.size
		delete(c.shared, key{shape, dialect})
	}
}

// Trim evicts the least recently used statements until at most limit are left, and returns the names to close.
func (c *Cache[F]) Trim(limit int) (names []string) {
	for len(c.shared) > max(limit, 0) || c.bytes > maxCacheBytes {
		var oldest key
		used := c.clock + 1
		for k, entry := range c.shared {
			if entry.used < used {
				oldest, used = k, entry.used
			}
		}
		c.Evict(oldest.shape, oldest.dialect)
	}
	names, c.garbage = c.garbage, nil
	return names
}

// Named returns the statement that has a name of the client's, or nil.
func (c *Cache[F]) Named(name string) *Statement[F] { return c.named[name] }

// Names lists those names.
func (c *Cache[F]) Names() []string {
	if len(c.named) == 0 {
		return nil
	}
	return slices.Collect(maps.Keys(c.named))
}

// ClearNamed forgets them, and returns their names for the caller to close.
func (c *Cache[F]) ClearNamed() []string {
	names := c.Names()
	c.named = nil
	return names
}

// SetNamed records that name is st's, or nothing's if that is nil.
func (c *Cache[F]) SetNamed(name string, st *Statement[F]) (undo func()) {
	old := c.named[name]
	switch {
	case st == nil:
		delete(c.named, name)
	case c.named == nil:
		c.named = map[string]*Statement[F]{name: st}
	default:
		c.named[name] = st
	}
	return func() { c.SetNamed(name, old) }
}

// Clear records that Postgres has dropped every named statement.
func (c *Cache[F]) Clear() { *c = Cache[F]{clock: c.clock} }
