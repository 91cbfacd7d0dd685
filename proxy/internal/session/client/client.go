// Package client holds what a client has made of its session, and what outlives
// each of its transactions: settings, statements, channels, pins and its process id.
//
// A Client is told what is about to be sent and what comes back, and can neither
// send nor wait. Expect takes what the scanner has found in a statement, which says what it may do.
// A Watch then follows the command tags, which say what it has done. A statement that
// the proxy answers by itself completes through a Watch too.
package client

import (
	"strings"
	"sync/atomic"

	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/session/backend"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/session/txn"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// end terminates a string in a message.
const end = "\x00"

// Statement is a client's prepared statement.
type Statement = prepared.Statement[sqlscan.Result]

// Limits bound one session.
type Limits struct {
	Channels       int
	Statements     int
	StatementCache int // of each backend
}

// Config describes a client that has been authenticated.
type Config struct {
	Limits
	Pool    *Shared
	Catalog *catalog.Reader
	Texts   *prepared.Texts
	User    string
	// Settings are those of the start-up packet, in order.
	Settings []settings.Pair
	// KeepBackend selects session pooling.
	KeepBackend bool
	// ReadOnly is set if its transactions may run on a standby.
	ReadOnly bool
	// LoginTrigger is set if the database has a login event trigger, which only a fresh backend runs.
	LoginTrigger bool
	// CacheUnnamed lets unnamed statements that repeat run as cached ones.
	CacheUnnamed bool
	// WarnOnLoss applies unless the client sets pgherald.on_loss.
	WarnOnLoss bool
	// Blind switches the scanner and the catalog off, for the tests which show that isolation rests on neither.
	Blind bool
}

// Client is one client's lasting state.
type Client struct {
	Settings   settings.Client
	Statements prepared.Client[sqlscan.Result]
	Pins       pins.State
	Channels   channels.Set

	config    *Config
	tx        *txn.Transaction
	backend   *backend.State // nil while it has none
	processID uint32
	scanner   scanner
	sequences sequences
	// profile is what backends are told of it.
	profile backend.Client
	// ranUnread is set if code that nobody has read may have left something on its last backend.
	ranUnread bool
}

var clients atomic.Uint64

// New returns a client whose transaction is tx.
func New(config *Config, tx *txn.Transaction) Client {
	return Client{
		config: config, tx: tx, profile: backend.Client{ID: clients.Add(1)},
		Statements: prepared.NewClient[sqlscan.Result](config.Texts, config.Statements),
	}
}

// Welcome gives it the process id of its BackendKeyData.
func (c *Client) Welcome(processID uint32) { c.processID = processID }

// ProcessID returns that.
func (c *Client) ProcessID() uint32 { return c.processID }

// Attach gives it a backend.
func (c *Client) Attach(b *backend.State) { c.backend = b }

// Detach takes that away.
func (c *Client) Detach() {
	c.backend.Settled(c.config.Catalog.Peek())
	c.backend = nil
	c.sequences.lease()
}

// Profile describes it to backends, for a stay that starts with what was found. It is valid until the next call.
func (c *Client) Profile(stay backend.Stay, found *sqlscan.Result) *backend.Client {
	p := &c.profile
	p.Stay, p.Effects, p.NeedsUnused, p.NeedsPrimary = stay, 0, false, false
	if found != nil {
		p.Effects = found.Effects
		p.NeedsPrimary = c.config.ReadOnly && found.Effects.Has(sqlscan.ListensOpaquely)
		// As in a DO block, where RefreshSQL cannot be put between the two.
		p.NeedsUnused = found.Waits && found.Effects.Has(sqlscan.CreatesIfMissing) && found.BeforeCreate.End == 0
	}
	p.Settings, p.Traits, p.Dialect = c.Settings.Current(), c.Settings.Traits(), c.Settings.Dialect()
	p.Strict, p.ReadsSequences = c.config.Pool.Strict.Load(), c.config.Pool.readsSequences.Load()
	p.Catalog, p.Alterations = c.scanner.view, c.config.Catalog.Alterations()
	return p
}

// TakeOver returns what makes its backend fit for it, by the latest Profile.
func (c *Client) TakeOver() backend.Handover {
	h := c.backend.HandTo(&c.profile)
	if !h.Returning || len(h.Steps) > 0 {
		c.Statements.Unnamed.SetOnBackend(false)
	}
	c.ranUnread = c.ranUnread && h.Returning
	c.profile.Last, c.profile.Cleared = c.backend, 0
	return h
}

// Inherit makes what a login trigger has left on its backend its own.
func (c *Client) Inherit() {
	c.backend.Inherit(c.Profile(backend.Visit, nil))
	c.profile.Last = c.backend
}

// Pinned says why it keeps its backend between transactions, if it does.
func (c *Client) Pinned() string {
	held := c.Pins.Held()
	if c.Statements.HasResident() {
		held |= pins.Statement
	}
	switch {
	case c.backend == nil:
		return ""
	case c.config.KeepBackend:
		return "session mode"
	case held == 0:
		return ""
	}
	return held.String()
}

// MustReadBack reports whether only its backend knows all that the transaction has done.
func (c *Client) MustReadBack() bool {
	return c.Settings.Changing() || c.Pins.Suspicious() || c.Channels.Opaque()
}

// ChannelLimit returns the error, if any, for so many more channels.
func (c *Client) ChannelLimit(more int) error {
	if c.Channels.Len()+more > c.config.Channels {
		return wire.Errorf("54000", "too many channels: a client may listen on %d", c.config.Channels)
	}
	return nil
}

// OnLoss is the setting by which a client chooses what a loss does to it.
const OnLoss = "pgherald.on_loss"

// WarnsOnLoss reports whether it stays connected.
func (c *Client) WarnsOnLoss() bool {
	value := c.Settings.Current().Get(OnLoss)
	return strings.EqualFold(value, "warn") || c.config.WarnOnLoss && !strings.EqualFold(value, "close")
}

// CheckOnLoss returns the error for a value that is neither.
func CheckOnLoss(set settings.Set) error {
	value := set.Shown(OnLoss)
	if value == "" || strings.EqualFold(value, "warn") || strings.EqualFold(value, "close") {
		return nil
	}
	err := wire.Errorf("22023", "invalid value for parameter %q: %q", OnLoss, value)
	err.Hint = "Available values: close, warn."
	return err
}
