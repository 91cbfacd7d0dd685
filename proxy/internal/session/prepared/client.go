// Package prepared holds a client's statements and portals, and the cache of
// statements on a backend.
//
// A client's statement exists on a backend under a name of the proxy's, found
// by its text, types and columns, so that any client may use it. A change is
// made when its message is sent, so that a pipeline can go on, and returns the
// function that takes it back if Postgres refuses or skips the message.
//
// F is whatever the caller has found in a statement's text.
package prepared

import (
	"bytes"
	"crypto/sha256"
	"maps"
	"regexp"
	"slices"
	"unique"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/wire"
)

// maxClientBytes bounds the text of one client's statements.
const maxClientBytes = 64 << 20

// Dialect stands for the parameters under which a text is read.
type Dialect = unique.Handle[string]

// Statement is a client's prepared statement.
type Statement[F any] struct {
	Name, Text string
	Types      string // as in a Parse message; once described, all resolved
	Found      *F     // nil if there is nothing
	// Dialect is that under which its text was first read, if that matters and is known.
	Dialect Dialect
	// Parsing is its name on the backend between its Parse and its description.
	Parsing string
	Origin  Origin

	columns string
	shape   Shape // zero until it has been described
}

// Origin is how a statement can be made again on another backend.
type Origin uint8

const (
	// Parsed is by a Parse of its text.
	Parsed Origin = iota
	// SQL is by running its text, which is the whole PREPARE.
	SQL
	// Resident is not at all: its text was too long to keep.
	Resident
	// Spent is an unnamed Resident that has been bound, and is not worth keeping a backend for.
	Spent
)

// Shape identifies a text with its types and columns.
type Shape struct {
	sum  [sha256.Size]byte
	size int
}

// ShapeOf returns the shape of a text with these types and columns.
func ShapeOf(text, types, columns string) Shape {
	return Shape{sha256.Sum256([]byte(text + "\x00" + types + columns)), len(text)}
}

// ShapeOfUnnamed returns a shape for the body of an unnamed Parse, under the values of some settings.
func ShapeOfUnnamed(body []byte, values ...string) Shape {
	var buffer [512]byte
	key := buffer[:0]
	for _, value := range values {
		key = append(append(key, 0), value...)
	}
	return Shape{sha256.Sum256(append(key, body...)), len(body)}
}

// Shape returns the shape that the client was told.
func (st *Statement[F]) Shape() Shape { return st.shape }

// ReturnsNoRows reports whether it is known to have no columns.
func (st *Statement[F]) ReturnsNoRows() bool { return st.shape != Shape{} && st.columns == "" }

// borrowsColumns reports whether the statement's columns are those of a cursor or another statement, which Postgres lets change.
var borrowsColumns = regexp.MustCompile(`(?i)^(\s|--.*\n|/\*([^*]|\*+[^*/])*\*+/)*(fetch|execute)\b`).MatchString

// Described takes a backend's ParameterDescription and RowDescription. It returns the
// statement's shape there, and whether its columns are still those that the client was told.
func (st *Statement[F]) Described(types string, rowDescription []byte) (onBackend Shape, same bool) {
	columns := columnsOf(rowDescription)
	if st.shape == (Shape{}) || borrowsColumns(st.Text) {
		st.Types, st.columns = types, columns
	}
	onBackend = ShapeOf(st.Text, types, columns)
	if st.shape, same = onBackend, columns == st.columns; !same {
		st.shape = ShapeOf(st.Text, types, st.columns)
	}
	return onBackend, same
}

// columnsOf keeps of a RowDescription what Postgres compares: names, types and modifiers.
func columnsOf(body []byte) string {
	const origin, typeAndModifier, format = 6, 10, 2
	var kept []byte
	for rest := body[min(2, len(body)):]; len(rest) > 0; {
		size := bytes.IndexByte(rest, 0) + 1
		if size == 0 || len(rest) < size+origin+typeAndModifier+format {
			break
		}
		kept = append(append(kept, rest[:size]...), rest[size+origin:][:typeAndModifier]...)
		rest = rest[size+origin+typeAndModifier+format:]
	}
	return string(kept)
}

// Cut returns as much of a statement's or portal's name as Postgres looks at.
func Cut(name []byte) []byte { return name[:min(len(name), pgtext.MaxName)] }

// Client holds one client's statements and portals.
type Client[F any] struct {
	Unnamed Unnamed[F]

	texts     *Texts
	limit     int
	named     map[string]*Statement[F]
	bytes     int
	residents int

	unnamedPortal *Statement[F]
	portals       map[string]*Statement[F]
}

// NewClient returns an empty set of at most limit statements, whose texts are stored in texts.
func NewClient[F any](texts *Texts, limit int) Client[F] {
	return Client[F]{texts: texts, limit: limit}
}

// Get returns the statement of that name, or nil.
func (c *Client[F]) Get(name string) *Statement[F] { return c.named[name] }

// Len counts the named statements.
func (c *Client[F]) Len() int { return len(c.named) }

// Names lists them, in order.
func (c *Client[F]) Names() []string { return slices.Sorted(maps.Keys(c.named)) }

// HasResident reports whether a statement would be lost with the backend.
func (c *Client[F]) HasResident() bool {
	return c.residents > 0 || c.Unnamed.accepted != nil && c.Unnamed.accepted.Origin == Resident
}

// Admit returns the error, if any, for more statements with size bytes of text in all.
func (c *Client[F]) Admit(more, size int) error {
	switch {
	case len(c.named)+more > c.limit:
		return wire.Errorf("54000", "too many prepared statements: a client may have %d", c.limit)
	case c.bytes+size > maxClientBytes:
		return wire.Errorf("54000", "too many prepared statements: a client may have %d MiB of them", maxClientBytes>>20)
	}
	return c.texts.admit(c.bytes, size)
}

// Put gives name to st, or to nothing if that is nil.
func (c *Client[F]) Put(name string, st *Statement[F]) (undo func()) {
	old := c.named[name]
	if old != nil {
		c.count(old, -1)
		c.texts.release(old.Text)
		delete(c.named, name)
	}
	if st != nil {
		if c.named == nil {
			c.named = map[string]*Statement[F]{}
		}
		c.named[name], st.Text = st, c.texts.hold(st.Text)
		c.count(st, 1)
	}
	return func() { c.Put(name, old) }
}

func (c *Client[F]) count(st *Statement[F], sign int) {
	c.bytes += sign * len(st.Text)
	if st.Origin == Resident {
		c.residents += sign
	}
}

// Clear drops every named statement. It must be called when the client leaves.
func (c *Client[F]) Clear() {
	for _, st := range c.named {
		c.texts.release(st.Text)
	}
	c.named, c.bytes, c.residents = nil, 0, 0
}

// Portal returns the statement that was remembered for a portal, or nil.
func (c *Client[F]) Portal(name []byte) *Statement[F] {
	if len(name) == 0 {
		return c.unnamedPortal
	}
	return c.portals[string(Cut(name))]
}

// Portals counts the named portals that are remembered.
func (c *Client[F]) Portals() int { return len(c.portals) }

// SetPortal remembers st for a portal, or nothing if that is nil. If nothing changes, undo is nil.
func (c *Client[F]) SetPortal(name []byte, st *Statement[F]) (undo func()) {
	old := c.Portal(name)
	if old == st {
		return nil
	}
	key := string(Cut(name))
	c.setPortal(key, st)
	return func() { c.setPortal(key, old) }
}

func (c *Client[F]) setPortal(name string, st *Statement[F]) {
	switch {
	case name == "":
		c.unnamedPortal = st
	case st == nil:
		delete(c.portals, name)
	case c.portals == nil:
		c.portals = map[string]*Statement[F]{name: st}
	default:
		c.portals[name] = st
	}
}

// ClosePortals follows the end of a transaction.
func (c *Client[F]) ClosePortals() { c.unnamedPortal, c.portals = nil, nil }
