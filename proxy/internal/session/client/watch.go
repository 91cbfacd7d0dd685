package client

import (
	"bytes"
	"encoding/binary"
	"slices"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/session/procid"
	"github.com/pgherald/pgherald/proxy/internal/session/rewrite"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// Watch follows the reply to one query. A statement has happened when its tag arrives, and not before.
type Watch struct {
	found    *sqlscan.Result
	text     string
	extended bool // it is an Execute
	inBlock  bool // at its start
	// answered has what Postgres has made of each statement, if the proxy answers in its place: the value of a SET, or else the tag.
	answered []string
	// signalled is set if the proxy has signalled a client, whom Postgres will not find.
	signalled bool

	next  int // in found.Statements
	index int // of the statement that runs
	// transparent counts the statements that run before anything has changed channels unseen.
	transparent int
	noticed     bool // Postgres has sent a notice

	edits rewrite.Edits
	// hiding counts down the statements that the proxy has put after the last one.
	hiding int
	// heldTag waits for them, since a query's last tag must not precede its implicit commit.
	heldTag string
}

// NeedsWatch reports whether the command tags of what was found must be followed.
func (c *Client) NeedsWatch(found *sqlscan.Result) bool {
	return slices.ContainsFunc(found.Statements, func(statement sqlscan.Statement) bool {
		if verbs[statement.Kind] >= channels.Savepoint {
			return c.Channels.Actions() > 0 || endsLate(statement) || found.Effects.Has(sqlscan.ListensOpaquely)
		}
		return true
	})
}

// WatchQuery returns the watch for a simple query, or nil if it needs none, and the text to send if that is another. It must precede Expect.
func (c *Client) WatchQuery(found *sqlscan.Result, text []byte, mayEdit bool) (w *Watch, edited string) {
	var edits rewrite.Edits
	c.addFollowUps(&edits, found)
	c.editChannels(&edits, found)
	c.editListens(&edits, found)
	if edits.Empty() && !c.NeedsWatch(found) {
		return nil, ""
	}
	w = &Watch{found: found.Clone(), inBlock: c.tx.InBlock()}
	if !c.Channels.Opaque() {
		w.transparent = found.Transparent
	}
	if found.Has(sqlscan.Prepare) || len(text) <= 16*maxKnownText {
		w.text = string(text)
	}
	if mayEdit && !edits.Empty() {
		w.edits = edits
		edited = w.edits.Apply(text, c.scanner.dialect.Encoding)
	}
	return w, edited
}

// WatchStream returns the watch for a query that is too long to hold. Nothing can be sent before
// it any more, or added to it, so what it turns out to change is read back.
func (c *Client) WatchStream() *Watch {
	w := &Watch{found: &sqlscan.Result{}, inBlock: true}
	c.scanner.streamed = func(found *sqlscan.Result) {
		w.found = c.Expand(found).Clone()
		c.Expect(w.found)
		if w.found.Has(sqlscan.Reset, sqlscan.SetDefault, sqlscan.ResetAll) {
			c.Settings.MayChangeAny()
		}
	}
	return w
}

// WatchExecute returns the watch for an Execute.
func (c *Client) WatchExecute(found *sqlscan.Result, text string) *Watch {
	return &Watch{found: found, text: text, extended: true, inBlock: c.tx.InBlock()}
}

// Signalled records that the proxy has carried out the query's pg_cancel_backend or pg_terminate_backend.
func (w *Watch) Signalled() { w.signalled = true }

// RestorePosition returns an ErrorResponse for the client's own text.
func (w *Watch) RestorePosition(frame []byte) []byte { return w.edits.RestorePosition(frame) }

// running returns the statement that runs, if it is one that is followed.
func (w *Watch) running() (statement sqlscan.Statement, followed bool) {
	if w.next == len(w.found.Statements) || w.found.Statements[w.next].Index != w.index {
		return statement, false
	}
	return w.found.Statements[w.next], true
}

// IgnoresRows reports whether those of the statement that runs are only the client's business.
func (w *Watch) IgnoresRows() bool {
	statement, _ := w.running()
	return w.hiding == 0 && statement.Kind < sqlscan.Lock
}

// Follow takes a message of the reply, and returns what the client gets for it.
func (c *Client) Follow(w *Watch, frame []byte) []byte {
	switch kind := frame[0]; {
	case kind == 'C':
		return c.followTag(w, c.restoreListen(w, frame))
	case kind == 'N' && w.signalled && wire.HasField(frame, "Rpg_signal_backend"):
		return nil
	case kind == 'N':
		w.noticed = true
	case kind == 'D' && w.hiding == 0:
		return c.followRow(w, frame)
	}
	return w.unlessHiding(frame)
}

func (c *Client) followTag(w *Watch, frame []byte) []byte {
	tag := strings.TrimSuffix(string(frame[wire.HeaderSize:]), end)
	if w.hiding > 0 {
		w.hiding--
		if w.edits.HasAdded(w.index-1, counts) {
			c.Channels.Counted(tag)
		}
		return w.unlessHiding(wire.Append(nil, 'C', w.heldTag, end))
	}
	index := w.index
	c.completed(w, tag)
	if w.edits.HasAdded(index, loads) {
		c.Channels.Follow(channels.Load, "")
	}
	w.hiding, w.heldTag = w.edits.Added(index), tag
	return w.unlessHiding(frame)
}

func (w *Watch) unlessHiding(frame []byte) []byte {
	if w.hiding > 0 {
		return nil
	}
	return frame
}

func (c *Client) followRow(w *Watch, frame []byte) []byte {
	statement, _ := w.running()
	own := c.backend.Login().ProcessID
	switch kind := statement.Kind; {
	case kind < sqlscan.Lock:
	case kind <= sqlscan.SetConfig:
		c.followCall(statement, frame[wire.HeaderSize:])
	case kind == sqlscan.ProcessID && (w.inBlock || statement.AfterBegin || own == c.processID):
		c.backend.Reveal() // it is true for as long as the block lasts, so that look-ups in pg_locks work
	case kind == sqlscan.ProcessID:
		return procid.Replace(frame, statement.Left, statement.Right, own, c.processID)
	case w.signalled:
		return procid.Succeeded(frame)
	}
	return frame
}

// followCall takes the result of a statement's sole call, in either format.
func (c *Client) followCall(statement sqlscan.Statement, row []byte) {
	const header = 6 // the count of columns, and the size of the first
	if len(row) < header || int(int32(binary.BigEndian.Uint32(row[2:]))) != len(row)-header {
		if statement.Kind == sqlscan.SetConfig { // or else it is NULL, and nothing was called
			c.mayChangeSetting(statement.Name)
		}
		return
	}
	value := string(row[header:])
	switch succeeded := value != "f" && value != "\x00"; {
	case statement.Kind == sqlscan.SetConfig:
		// The encoding may have changed earlier in this transaction.
		if !pgtext.IsASCII(value) || !c.Settings.DidSetTo(statement.Name, value) {
			c.mayChangeSetting(statement.Name)
		}
	case statement.Kind == sqlscan.UnlockAll:
		c.Pins.UnlockedAll()
	case succeeded && statement.Kind == sqlscan.Lock:
		c.Pins.Locked()
	case succeeded:
		c.Pins.Unlocked()
	}
}

// Erred follows an error that the client is given. The watch may be nil.
func (c *Client) Erred(w *Watch, frame []byte, code string) {
	c.tx.Erred()
	c.MayUndo()
	if code == "42804" && bytes.Contains(frame, []byte("\x00Rplpgsql_")) {
		c.config.Catalog.Alter() // DDL that went past the proxy has left a stale plan
	}
	if w == nil {
		return
	}
	if w.found.Has(sqlscan.Lock, sqlscan.Unlock, sqlscan.UnlockAll) {
		c.Pins.MayCreate(pins.Lock) // the error may have come between a call and its row
	}
	// The last statement of a simple query gets no tag if the implicit commit fails, and yet PREPARE and DEALLOCATE are not undone.
	switch last, _ := w.running(); {
	case w.extended || w.index != w.found.Count-1:
	case last.Kind != sqlscan.Prepare && last.Kind != sqlscan.Deallocate && last.Kind != sqlscan.DeallocateAll:
	case strings.HasPrefix(code, "23"), strings.HasPrefix(code, "40"), strings.HasPrefix(code, "P0"): // what fails a commit
		c.completed(w, tags[last.Kind])
	case w.index > 0 && code != "25P02" && code != "42P05" && code != "26000": // a deferred trigger can raise anything
		c.Pins.MayCreate(pins.Statement)
		c.backend.Spoil()
	}
}
