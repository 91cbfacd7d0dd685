package client

import (
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// Ended follows the end of a transaction on its backend, before each attempt to read back what that has left.
func (c *Client) Ended() {
	if c.Settings.Observe(c.backend.Parameters()) {
		c.config.Pool.Greetings.Clear()
	}
	if c.tx.Retried() {
		return
	}
	if c.tx.Effects().Has(sqlscan.SetsUnknown) {
		c.Pins.Pin(pins.Setting)
	} else if c.Settings.ResetsAll() {
		c.Pins.Unpin(pins.Setting)
	}
	if traits := c.Settings.Traits(); traits.TempFirst || traits.TempInPath && c.tx.Effects().Has(sqlscan.Creates) {
		c.Pins.MayCreate(pins.Temp)
	}
}

// Shown takes the rows of Settings.Show.
func (c *Client) Shown(rows [][]string) {
	// The client has yet to be told of a new encoding.
	encodings := c.scanner.encodings
	encodings.Client = c.backend.Parameters().Get("client_encoding")
	for _, learned := range c.Settings.Shown(rows, encodings.Same) {
		if !c.tx.Mixed() {
			c.config.Pool.known.Put(learned.Name, learned.Value)
		}
	}
}

// ReadBack returns the statements whose rows Adopt takes. If there are none, Commit must follow.
func (c *Client) ReadBack() []string {
	if !c.Settings.NeedsReadBack() && !c.Pins.Suspicious() && !c.Channels.Opaque() {
		return nil
	}
	return slices.Concat(c.Settings.ReadBack(), c.Pins.ReadBack(), c.Channels.ReadBack())
}

// Commit takes the changes of which all is known.
func (c *Client) Commit() {
	c.Settings.Commit()
	c.backend.HasSettings(c.Settings.Current())
}

// Adopt takes the rows of a read-back. That of a login pins nothing for its settings, which the next login would have too.
func (c *Client) Adopt(rows [][]string, ofLogin bool) {
	b := c.backend
	reading := c.Settings.Adopt(rows)
	if reading.Borrowed && !ofLogin {
		c.Pins.Pin(pins.Setting)
	}
	b.HasSettings(reading.Backend)
	if c.Channels.Adopt(reading.Others) {
		b.SetListens(true)
	}
	found := c.Pins.Adopt(reading.Others, func(name string) bool { return b.Cache.Named(name) != nil })
	if found.UsedTemp {
		b.UsedTemp()
	}
	for _, name := range b.Cache.Names() {
		if found.Statements != nil && !found.Statements[name] && c.scanner.encodings.Same(name) {
			c.DropStatement(name) // a DEALLOCATE that the scanner could not follow
		}
	}
}

// Doubt follows a read-back that has failed. The suspicions stay, so the next transaction tries again.
func (c *Client) Doubt() {
	c.Pins.Pin(pins.Doubt)
	c.Settings.MayChangeAny()
}

// AnnounceDDL tells the catalog of what the transaction may have committed.
func (c *Client) AnnounceDDL() {
	if c.tx.Effects().Has(sqlscan.Alters) {
		c.config.Catalog.Alter()
	}
	if c.tx.Effects().Has(sqlscan.DefinesFunctions) {
		c.config.Catalog.Invalidate()
	}
}
