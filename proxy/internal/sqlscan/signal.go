package sqlscan

import "strconv"

// firstClientID is above the id of any process, so that a smaller literal is left to Postgres.
const firstClientID = 1 << 30

// signal follows a statement that may be one call of pg_cancel_backend or pg_terminate_backend and nothing else.
type signal struct {
	step      signalStep
	kind      Kind
	item      item // the argument being read, and then the call
	target    uint32
	parameter int
}

type signalStep uint8

const (
	noSignal signalStep = iota
	beforeSelect
	beforeStar
	beforeFrom
	beforeCatalog
	beforeDot
	beforeName
	beforeParen
	inTarget
	inTimeout
	afterCall
)

func (s *Scanner) watchSignal(t *token) {
	call := &s.signal
	switch step := call.step; {
	case step == beforeSelect:
		call.step = beforeStar
	case step == afterCall && t.kind != symbol: // an alias, and no cast
		call.item.follow(t)
	case step == inTarget, step == inTimeout:
		call.watchArgument(t)
	case step == beforeStar && t.is(symbol, "*"):
		call.step = beforeFrom
	case step == beforeFrom && t.is(word, "from"):
		call.step = beforeCatalog
	case step == beforeDot && t.is(symbol, "."):
		call.step = beforeName
	case step == beforeParen && t.is(symbol, "("):
		call.step = inTarget
	case step == beforeFrom, step == beforeDot, step == beforeParen, step == afterCall:
		call.step = noSignal
	case step != beforeName && t.isName("pg_catalog"):
		call.step = beforeDot
	case t.isName("pg_cancel_backend"):
		call.step, call.kind = beforeParen, CancelBackend
	case t.isName("pg_terminate_backend"):
		call.step, call.kind = beforeParen, TerminateBackend
	default:
		call.step = noSignal
	}
}

func (call *signal) watchArgument(t *token) {
	switch argument := &call.item; {
	case argument.bare() && t.is(symbol, ")"):
		call.step, call.item = afterCall, item{step: afterValue}
	case argument.bare() && t.is(symbol, ",") && call.step == inTarget && call.kind == TerminateBackend:
		call.step, call.item = inTimeout, item{}
	case argument.step != beforeValue:
		argument.follow(t)
	case argument.opens(t):
	case t.kind != number && t.kind != literal && t.kind != parameter, call.step == inTarget && !call.setTarget(t):
		call.step = noSignal
	default:
		argument.step = afterValue
	}
}

// setTarget reports whether the value may be the id of a client.
func (call *signal) setTarget(t *token) bool {
	if t.inexact || len(t.text) == 0 || !isDigit(t.text[0]) {
		return false
	}
	value, err := strconv.ParseInt(string(t.text), 10, 32)
	if t.kind == parameter {
		call.parameter = int(value)
		return value > 0
	}
	call.target = uint32(value)
	return err == nil && value >= firstClientID
}

func (s *Scanner) endSignal() {
	call := &s.signal
	if call.step == afterCall && call.item.whole() {
		aliased := call.item.step == afterAlias
		s.found(Statement{Kind: call.kind, Exact: true, Aliased: aliased, Target: call.target, Parameter: call.parameter})
	}
}
