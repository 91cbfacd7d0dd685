package sqlscan

// item follows what may stand around a value without changing it: parentheses, casts and, at the end, an alias.
type item struct {
	step itemStep
	open int // parentheses before the value that have yet to close
}

type itemStep uint8

const (
	beforeValue itemStep = iota
	afterCatalog
	beforeFunction
	beforeArguments
	inArguments
	afterValue
	afterColon
	beforeType
	afterType
	inTypeModifier
	beforeAlias
	afterAlias
	mismatch
)

// opens takes a token that may precede the value, and reports whether it was one.
func (i *item) opens(t *token) bool {
	if t.is(symbol, "(") {
		i.open++
		return true
	}
	return t.is(word, "cast")
}

// bare reports whether the item is whole so far, and has no alias.
func (i *item) bare() bool { return i.open == 0 && (i.step == afterValue || i.step == afterType) }

func (i *item) whole() bool { return i.bare() || i.step == afterAlias }

// follow takes a token after the value.
func (i *item) follow(t *token) {
	named := t.kind == word || t.kind == name
	switch step := i.step; {
	case step == afterColon && t.is(symbol, ":"), step == afterType && t.is(symbol, "."):
		i.step = beforeType
	case step == beforeType && named, step == inTypeModifier && t.is(symbol, ")"):
		i.step = afterType
	case step == beforeAlias && named:
		i.step = afterAlias
	case step == inTypeModifier, step == afterType && (t.is(word, "precision") || t.is(word, "varying")):
	case step == afterType && t.is(symbol, "("):
		i.step = inTypeModifier
	case step != afterValue && step != afterType:
		i.step = mismatch
	case t.is(symbol, ":"):
		i.step = afterColon
	case i.open > 0 && t.is(symbol, ")"):
		i.open--
		i.step = afterValue
	case i.open > 0 && t.is(word, "as"):
		i.step = beforeType
	case t.is(word, "as"):
		i.step = beforeAlias
	case i.open == 0 && named && !t.is(word, "isnull") && !t.is(word, "notnull"):
		i.step = afterAlias
	default:
		i.step = mismatch
	}
}

func (t *token) isName(text string) bool {
	return (t.kind == word || t.kind == name) && string(t.text) == text
}
