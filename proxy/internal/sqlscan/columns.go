package sqlscan

import (
	"math"
	"math/bits"
)

// columns follows the outermost select lists of a query, to find the columns that are pg_backend_pid().
type columns struct {
	place       place
	left, right uint64 // as in Statement
	list        selectList
}

type place uint8

const (
	noQuery place = iota
	outsideList
	afterSelect
	afterDistinct
	inDistinctOn
	inList
)

// selectList is one list. A query with UNION has several.
type selectList struct {
	items    int    // that have ended
	starred  bool   // an item so far stands for any number of columns
	trailing uint64 // bit n: the item that ended n items ago is the id, and follows a star
	item     item
	joined   bool // the last token makes a keyword that follows part of the item
	numeric  bool // the last token is a number, or the point in one
}

// watchColumns sees the tokens of a query, but outside a list only the words that are in no parentheses.
func (s *Scanner) watchColumns(t *token) {
	c := &s.columns
	switch {
	case c.place == inList:
		s.watchList(t)
	case c.place == outsideList:
		if s.previous != dotSymbol && s.previous != asWord {
			c.watchClause(t)
		}
	case c.place == afterSelect && (t.is(word, "distinct") || t.is(word, "all")):
		c.place = afterDistinct
	case c.place == afterDistinct && t.is(word, "on"):
		c.place = inDistinctOn
	case c.place == inDistinctOn:
		if s.parens == 1 && t.is(symbol, ")") {
			c.place = inList
		}
	default:
		c.place = inList
		s.watchList(t)
	}
}

func (c *columns) watchClause(t *token) {
	switch string(t.text) {
	case "select":
		c.place, c.list = afterSelect, selectList{}
	case "into": // the rows go to a table
		*c = columns{}
	}
}

func (s *Scanner) watchList(t *token) {
	c, list := &s.columns, &s.columns.list
	joined, numeric := list.joined, list.numeric
	list.joined, list.numeric = false, t.kind == number || numeric && t.is(symbol, ".")
	switch {
	case t.is(symbol, "*"):
		qualified := !numeric && (s.previous == dotSymbol || s.previous == fieldDot)
		if s.parens <= list.item.open && (qualified || list.item.step == beforeValue) {
			c.addStar()
		}
	case s.parens > 0:
	case t.is(symbol, ","):
		c.endItem()
		return
	case t.is(symbol, "."):
		list.joined = !numeric
	case t.kind == word && !joined:
		switch string(t.text) {
		case "as", "distinct", "collation": // AS from, IS DISTINCT FROM, COLLATION FOR
			list.joined = true
		case "within": // WITHIN GROUP, unless it is the name of a column
			list.joined = s.previous == closeParen
		case "from", "into", "where", "group", "having", "window", "order", "limit", "offset",
			"fetch", "for", "union", "intersect", "except":
			c.endList()
			c.watchClause(t)
			return
		}
	}
	if list.item.step != mismatch {
		list.item.followProcessID(t)
	}
}

func (i *item) followProcessID(t *token) {
	switch step := i.step; {
	case step >= afterValue:
		i.follow(t)
	case step == beforeValue && i.opens(t):
	case step == beforeValue && t.isName("pg_catalog"):
		i.step = afterCatalog
	case step == afterCatalog && t.is(symbol, "."):
		i.step = beforeFunction
	case (step == beforeValue || step == beforeFunction) && t.isName("pg_backend_pid"):
		i.step = beforeArguments
	case step == beforeArguments && t.is(symbol, "("):
		i.step = inArguments
	case step == inArguments && t.is(symbol, ")"):
		i.step = afterValue
	default:
		i.step = mismatch
	}
}

func (c *columns) addStar() {
	if c.list.trailing != 0 {
		c.left, c.list.trailing = math.MaxUint64, 0
	}
	c.list.starred = true
}

func (c *columns) endItem() {
	list := &c.list
	if bits.LeadingZeros64(list.trailing) == 0 {
		c.left = math.MaxUint64
	}
	list.trailing <<= 1
	switch {
	case !list.item.whole():
	case list.starred:
		list.trailing |= 1
	case list.items < 64:
		c.left |= 1 << list.items
	default:
		c.left = math.MaxUint64
	}
	list.items++
	list.item = item{}
}

func (c *columns) endList() {
	c.endItem()
	c.right |= c.list.trailing
	c.place = outsideList
}

func (s *Scanner) endColumns() {
	c := &s.columns
	if c.place == inList {
		c.endList()
	}
	if c.place != noQuery && c.left|c.right != 0 {
		s.found(Statement{Kind: ProcessID, Exact: true, Left: c.left, Right: c.right})
	}
}
