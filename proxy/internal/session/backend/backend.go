// Package backend alone decides what a backend needs before its next client.
//
// A backend keeps three kinds of things from those who have used it, and each has its rule:
//
//  1. What a statement can clear is cleared at every change of client (scrub.go). That rests on no
//     analysis of SQL. Only under the standard isolation is it left out, where all that ran is known to be harmless.
//  2. Plans are shared only where they cannot hold a client's values (plans.go).
//  3. What only a new process clears is an imprint, and a client gets a backend whose imprint suits it (imprint.go).
//
// The session asks Suits before it takes a backend, sends what HandTo returns
// before the client's first message, and tells Runs and Ran of each statement.
package backend

import (
	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// Stay is for how long a client wants a backend.
type Stay uint8

const (
	// Transaction is for one, or for as long as something pins the backend.
	Transaction Stay = iota
	// Visit is for checking the settings of a login, which runs none of the client's SQL.
	Visit
	// Session is from the login on.
	Session
)

// Client is what a backend must know of a client that wants it.
type Client struct {
	ID   uint64
	Stay Stay
	// Last is the backend that it had last. It is nil after a DISCARD ALL that the proxy has answered.
	Last *State
	// Cleared is what its resets have cleared since, if the proxy has answered them.
	Cleared Residue

	Settings settings.Set
	Traits   settings.Traits
	Dialect  settings.Set

	// Effects are those of the statement that it is about to run.
	Effects sqlscan.Effects
	// NeedsUnused is set if that statement must not meet the catalog caches of earlier ones.
	NeedsUnused bool
	// NeedsPrimary is set if a standby cannot run it.
	NeedsPrimary bool

	Strict bool
	// ReadsSequences is set if any client of the pool has called currval or lastval.
	ReadsSequences bool
	Catalog        *catalog.View
	Alterations    uint64
}

// Login is what a new backend has said of itself.
type Login struct {
	ProcessID  uint32
	Parameters map[string]string
	Notices    []byte
	SearchPath string
	// Triggered is set if a login event trigger may have left something on it.
	Triggered bool
	Standby   bool
}

// State is what is known of one connection to Postgres. It belongs to the session that holds it.
type State struct {
	Cache prepared.Cache[sqlscan.Result]

	login      Login
	settings   settings.Set
	parameters settings.Set // as last reported
	listens    bool
	mustClose  bool
	seeded     bool   // setseed may have run unseen
	client     uint64 // whom it was last handed to, or 0

	residue residue
	plans   plans
	imprint imprint
	guard   guard
}

// New describes a connection that has just logged in.
func New(login Login) State {
	b := State{login: login, parameters: settings.Of(login.Parameters)}
	b.login.Parameters = nil
	if login.Triggered {
		b.residue = residue{ran: true, unread: true, sequences: true}
		b.plans.made, b.plans.mixed = true, true
	}
	return b
}

// Login returns what it has said of itself, but for its parameters.
func (b *State) Login() *Login { return &b.login }

// Handover is what a backend needs before a client's first message.
type Handover struct {
	// Returning is set if it has served nobody else since it served this client, nor the client another.
	Returning bool
	// SettingsDiffer is set if Steps gives it the client's settings.
	SettingsDiffer bool
	// Close names the statements of the last client's own.
	Close []string
	// Steps are the guard. They are valid until the next call.
	Steps []pipeline.Step
}

// HandTo returns what gives the backend this client's state and no other's, and takes that for done: if any of it fails, the backend must be closed.
func (b *State) HandTo(c *Client) Handover {
	h := Handover{Returning: c.Last == b && b.client == c.ID}
	unwanted := b.residue.unwanted(c, h.Returning, b.client == c.ID)
	if !h.Returning {
		h.Close = b.Cache.ClearNamed()
		b.plans.inherited = b.plans.made
	}
	if c.Stay == Transaction && b.plans.inherited && !b.plans.suit(c) {
		unwanted |= Plans
	}
	b.client = c.ID
	if c.Stay != Transaction {
		b.client = 0 // its first transaction is a change of client too, since only that knows whether the plans suit it
	}
	b.guard.begin()
	b.scrub(unwanted, c)
	if b.seeded && !h.Returning {
		b.seeded = false
		b.guard.reseed()
	}
	if !b.plans.made {
		b.plans = plans{alterations: c.Alterations}
	}
	if b.settings != c.Settings {
		h.SettingsDiffer = true
		b.guard.apply(b.settings, c.Settings, c.Strict)
		b.settings = c.Settings
	}
	h.Steps = b.guard.end()
	return h
}

// Inherit makes what a login trigger has left the client's own.
func (b *State) Inherit(c *Client) { b.client, b.settings = c.ID, c.Settings }

// Runs records a message that is about to be sent. Found is nil if nothing is known of it.
func (b *State) Runs(c *Client, found *sqlscan.Result) {
	if found != nil && found.Count == found.Shows {
		return // a ping or a SHOW leaves nothing
	}
	b.residue.add(c.Catalog)
	if found == nil || runsCode(found) {
		b.plans.add(c)
		b.imprint.add(c)
	}
}

func runsCode(found *sqlscan.Result) bool {
	return found.Count == 0 || found.Count > found.Configures+found.Shows
}

// Ran records what a statement may have done.
func (b *State) Ran(found *sqlscan.Result) {
	effects := found.Effects
	b.residue.unread = b.residue.unread || effects.Has(sqlscan.ComputesSQL|sqlscan.RunsUnread)
	b.seeded = b.seeded || effects.Has(sqlscan.ComputesSQL)
	b.listens = b.listens || effects.Has(sqlscan.ListensOpaquely)
	b.plans.follow(found)
	b.imprint.follow(found)
}

// Wrote records an INSERT, UPDATE, DELETE or MERGE, whose foreign keys have plans.
func (b *State) Wrote() { b.plans.worthKeeping = true }

// Settled records the end of a transaction, under this view of the catalog.
func (b *State) Settled(view *catalog.View) {
	b.imprint.pathChanged = false
	if view.State == catalog.Unsure {
		b.residue.catalogVersion = 0
	}
}

// Settings returns those that it has.
func (b *State) Settings() settings.Set { return b.settings }

// HasSettings records them.
func (b *State) HasSettings(set settings.Set) { b.settings = set }

// Tag stands for its settings.
func (b *State) Tag() any { return b.settings }

// Parameters returns those that it has last reported.
func (b *State) Parameters() settings.Set { return b.parameters }

// Reported follows a ParameterStatus.
func (b *State) Reported(name, value string) { b.parameters = b.parameters.With(name, value) }

// Listens reports whether it may listen on a channel.
func (b *State) Listens() bool { return b.listens }

// SetListens records that.
func (b *State) SetListens(listens bool) { b.listens = listens }

// Spoil has it closed rather than serve another client.
func (b *State) Spoil() { b.mustClose = true }

// SpoilIf is Spoil after a statement of the proxy's that has failed.
func (b *State) SpoilIf(err error) { b.mustClose = b.mustClose || err != nil }

// Spoiled reports whether it must be closed.
func (b *State) Spoiled() bool { return b.mustClose }
