package session

import (
	"maps"
	"slices"

	"github.com/pgherald/pgherald/internal/session/sqlscan"
)

// channel is one name that the client listens on, or is about to or has just ceased to.
type channel struct {
	order uint32 // pg_listening_channels() lists in the order of LISTEN
	// listening is what Postgres would say; subscribed, what the feed would.
	listening, subscribed bool
	// established is set if both were true when the session last settled.
	established bool
}

// action is a LISTEN, UNLISTEN or savepoint of the current transaction.
type action struct {
	kind sqlscan.Kind
	name string
}

// load is the kind of the action by which the backend was given all of the client's channels.
const load = sqlscan.Other

// mirrored follows the client's channels through its transactions, as async.c does.
type mirrored struct {
	channels  map[string]channel // by name in the server's encoding
	nextOrder uint32
	// actions starts at the transaction's first LISTEN or UNLISTEN: rolling back to an earlier savepoint undoes them all.
	actions []action
	// postponed is the Commit or Rollback that takes effect at the next ReadyForQuery, or else Other.
	postponed sqlscan.Kind
	// changed is set while channels holds entries that are not established.
	changed bool
	// loaded is set once the backend's own channels are the whole truth.
	loaded bool
	// opaque is set if something has run that changes channels unseen; blind, if the backend was not loaded for it.
	opaque, blind bool
}

// mirror follows a statement that has succeeded.
func (s *Session) mirror(kind sqlscan.Kind, statement sqlscan.Statement) {
	switch kind {
	case sqlscan.Listen, sqlscan.Unlisten, sqlscan.UnlistenAll:
		s.backend.listens = s.backend.listens || kind == sqlscan.Listen
		if statement.Exact && (kind == sqlscan.Listen || len(s.channels)+len(s.actions) > 0) {
			s.actions = append(s.actions, action{kind, statement.Name})
		}
	case sqlscan.Savepoint:
		if len(s.actions) > 0 {
			s.actions = append(s.actions, action{kind, statement.Name})
		}
	case sqlscan.RollbackTo:
		s.actions = s.actions[:s.savepoint(statement.Name)+1]
	case sqlscan.Release:
		from := max(0, s.savepoint(statement.Name))
		kept := slices.DeleteFunc(s.actions[from:], func(a action) bool { return a.kind == sqlscan.Savepoint })
		s.actions = s.actions[:from+len(kept)]
	case sqlscan.Commit:
		s.commitActions()
	case sqlscan.Rollback, sqlscan.PrepareTransaction:
		s.actions = nil
	}
}

// endsLate reports whether EXECUTE ends the transaction. Postgres carries that out
// only when the query or batch is over, so the statements in between share its fate.
func endsLate(statement sqlscan.Statement) bool {
	kind := statement.Kind
	return statement.Via != "" && (kind == sqlscan.Commit || kind == sqlscan.Rollback || kind == sqlscan.PrepareTransaction)
}

func (s *Session) postpone(kind sqlscan.Kind, chain bool) {
	switch {
	case kind != sqlscan.Commit:
		s.postponed = sqlscan.Rollback
	case chain: // any other commit shows in the status
		s.postponed = kind
	}
}

// savepoint returns the index of the newest savepoint of that name, or -1 for one that precedes all actions.
func (s *Session) savepoint(name string) int {
	for i, a := range slices.Backward(s.actions) {
		if a == (action{sqlscan.Savepoint, name}) {
			return i
		}
	}
	return -1
}

// followStatus follows a ReadyForQuery, which is all that shows the end of an implicit transaction.
func (s *Session) followStatus() {
	switch {
	case s.postponed == sqlscan.Rollback:
		s.actions = nil
	case s.postponed == sqlscan.Commit && !s.failure:
		if s.commitActions(); !s.opaque {
			s.forgetHeld()
		}
	}
	s.postponed = sqlscan.Other
	switch {
	case s.status != idle:
		// Until a statement may commit, there is no need to queue for channels that are only pending.
		s.unsubscribe(func(c channel) bool { return !c.listening && !c.established })
	case s.failure:
		s.actions = nil
	default:
		s.commitActions()
	}
}

func (s *Session) commitActions() {
	for _, a := range s.actions {
		s.apply(a)
	}
	s.actions = nil
}

// forgetHeld follows a commit. Postgres forgets what it holds for a session that has no channel left, even if that listens again at once.
func (s *Session) forgetHeld() {
	if s.changed && len(s.listened()) == 0 {
		s.disestablish()
	}
}

func (s *Session) disestablish() {
	for name, c := range s.channels {
		c.established = false
		s.setChannel(name, c)
	}
}

// countChannels stands in for forgetHeld where only the backend knows the channels; counted takes each of its tags.
var countChannels = []string{"BEGIN", "SELECT FROM pg_catalog.pg_listening_channels() LIMIT 1", "COMMIT"}

// mustCount reports whether countChannels must follow a statement. In a chained transaction it would take the snapshot too soon.
func (s *Session) mustCount(found *sqlscan.Result, statement sqlscan.Statement) bool {
	unseen := s.opaque || found.Effects.Has(sqlscan.ListensOpaquely) && statement.Index >= found.Transparent
	return statement.Kind == sqlscan.Commit && !statement.Chain && !endsLate(statement) && unseen && len(s.channels) > 0
}

func (s *Session) counted(tag []byte) {
	switch {
	case !s.loaded:
		s.forgetHeld()
	case string(tag) == "SELECT 0"+end:
		s.disestablish()
	}
}

func (s *Session) apply(a action) {
	switch a.kind {
	case load:
		s.loaded = true
	case sqlscan.Listen, sqlscan.Unlisten:
		s.setListening(a.name, a.kind == sqlscan.Listen)
	case sqlscan.UnlistenAll:
		for name := range s.channels {
			s.setListening(name, false)
		}
	}
}

func (s *Session) setListening(name string, listening bool) {
	c := s.channels[name]
	if c.listening != listening {
		s.nextOrder++
		c.listening, c.order = listening, s.nextOrder
		s.setChannel(name, c)
	}
}

func (s *Session) setChannel(name string, c channel) {
	if s.channels == nil {
		s.channels = map[string]channel{}
	}
	s.channels[name], s.changed = c, true
}

// listened returns the channels that the client listens on, in order.
func (s *Session) listened() []string {
	names := slices.DeleteFunc(slices.Collect(maps.Keys(s.channels)), func(name string) bool { return !s.channels[name].listening })
	slices.SortFunc(names, func(a, b string) int { return int(s.channels[a].order) - int(s.channels[b].order) })
	return names
}

// listenedAfterCommit returns what listened would if the transaction committed now.
func (s *Session) listenedAfterCommit() []string {
	names := s.listened()
	for _, a := range s.actions {
		switch a.kind {
		case sqlscan.Listen:
			names = append(names, a.name)
		case sqlscan.Unlisten:
			names = slices.DeleteFunc(names, func(name string) bool { return name == a.name })
		case sqlscan.UnlistenAll:
			names = nil
		}
	}
	return names
}

func (s *Session) loadPending() bool {
	return s.loaded || slices.Contains(s.actions, action{kind: load})
}

// loadChannels is the step that puts the client's channels on the backend,
// ahead of a statement that reads them or changes them unseen.
func (s *Session) loadChannels(m *message, effects sqlscan.Effects) bool {
	if !effects.Has(sqlscan.ListensOpaquely|sqlscan.ReadsChannels) || s.loadPending() || s.stillFailed() {
		return true
	}
	if !s.drain() {
		return false
	}
	outside := s.outsideTransaction()
	if !outside && !effects.Has(sqlscan.ListensOpaquely) {
		return true // a LISTEN would not show before the commit
	}
	s.backend.listens, s.busy = true, true
	s.runFor(m, s.loadSQL(s.listenedAfterCommit()), func() {
		if s.loaded = outside; !outside {
			s.actions = append(s.actions, action{kind: load})
		}
	})
	return false
}

func (s *Session) loadSQL(names []string) []string {
	statements := []string{"UNLISTEN *"}
	for _, name := range names {
		statements = append(statements, s.listenSQL(name))
	}
	return statements
}

func (s *Session) listenSQL(name string) string {
	if s.readsAsWritten([]byte(name)) {
		return "LISTEN " + quoteName(name)
	}
	return "DO $$BEGIN EXECUTE pg_catalog.format('LISTEN %I'," + textValue(name) + "); END$$"
}

func (s *Session) listenOpaquely() {
	if !s.loadPending() {
		s.listenBlindly()
	}
	s.opaque = true
}

func (s *Session) listenBlindly() { s.blind, s.backend.listens = true, true }

func (s *Session) mustReadChannels() bool { return s.blind || s.opaque }

// adoptChannels takes what pg_listening_channels() says.
func (s *Session) adoptChannels(names []string) {
	if s.loaded {
		s.apply(action{kind: sqlscan.UnlistenAll})
	}
	for _, name := range names {
		s.setListening(name, true)
	}
}

// unsubscribe takes channels from the feed, and forgets them unless the client listens on them.
func (s *Session) unsubscribe(chosen func(channel) bool) {
	if !s.changed {
		return
	}
	var names []string
	for name, c := range s.channels {
		if chosen(c) {
			if c.subscribed {
				names = append(names, name)
			}
			delete(s.channels, name)
		}
	}
	if len(names) > 0 && s.feed != nil {
		s.feed.Unlisten(names)
	}
}
