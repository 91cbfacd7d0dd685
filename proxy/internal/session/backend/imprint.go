package backend

import (
	"math"

	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// several stands for more than one client.
const several = math.MaxUint64

// imprint is what only the end of the process clears.
//
// PL/pgSQL fixes the types of a function's variables when it first compiles it, by the
// catalog and the search_path of that moment. And temp_buffers cannot be set once a temporary table has been used.
type imprint struct {
	client       uint64 // who has run code: 0, one client, or several
	typesVersion uint64 // the catalog's, when the first did
	path         settings.Set
	pathMixed    bool // code has run under more than one
	pathChanged  bool // in this transaction
	usedTemp     bool
	// revealed is set if its client has read its process id, and may signal that at any time.
	revealed bool
}

func (i *imprint) add(c *Client) {
	switch i.client {
	case 0:
		i.client, i.typesVersion, i.path = c.ID, c.Catalog.TypesVersion, c.Traits.Path
	case c.ID:
	default:
		i.client = several
	}
	i.pathMixed = i.pathMixed || i.pathChanged || i.path != c.Traits.Path
}

func (i *imprint) follow(found *sqlscan.Result) {
	if found.Effects.Has(sqlscan.SetsPath) {
		i.pathChanged = true
		i.pathMixed = i.pathMixed || runsCode(found)
	}
}

// Suits reports whether its imprint could not change what a client is about to run.
func (b *State) Suits(c *Client) bool {
	i := &b.imprint
	switch {
	case i.revealed && b.client != c.ID:
		return false
	case i.usedTemp && (c.Stay == Session || c.Traits.TempBuffers || c.Effects.Has(sqlscan.SetsTempBuffers)):
		return false
	case i.client == 0 || c.Stay == Visit:
		return true
	case c.NeedsUnused:
		return false
	case !c.Catalog.DeclaresTypes:
		return true
	case c.Stay == Session: // types and path may change before it first calls a function
		return false
	case i.typesVersion != c.Catalog.TypesVersion:
		return false
	case !c.Catalog.PathMatters || i.client == c.ID:
		return true
	}
	return !i.pathMixed && i.path == c.Traits.Path && !c.Effects.Has(sqlscan.SetsPath)
}

// UsedTemp records that it has a temporary schema.
func (b *State) UsedTemp() { b.imprint.usedTemp = true }

// Reveal records that its client has read its process id. It serves no other from then on.
func (b *State) Reveal() { b.imprint.revealed = true }

// Revealed reports that.
func (b *State) Revealed() bool { return b.imprint.revealed }
