// Package channels follows a client's LISTEN and UNLISTEN through its
// transactions, as async.c does, and hands it its notifications.
//
// A Set has the channels and the pending actions. An Inbox has the feed, which
// must be subscribed before a LISTEN commits and unsubscribed after an UNLISTEN
// has. A Handover joins what a backend has heard by itself with the feed.
package channels

import (
	"maps"
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

// Verb is a statement that a Set follows.
type Verb uint8

// The verbs. Load stands for the statements of LoadSQL.
const (
	None Verb = iota
	Listen
	Unlisten
	UnlistenAll
	Savepoint
	Release
	RollbackTo
	Commit
	Rollback
	Load
)

// channel is one name that the client listens on, or is about to or has just ceased to.
type channel struct {
	order uint32 // pg_listening_channels() lists in the order of LISTEN
	// listening is what Postgres would say; subscribed, what the feed would.
	listening, subscribed bool
	// established is set if both were true when the last transaction had ended.
	established bool
}

type action struct {
	verb Verb
	name string
}

// Set is one client's channels, by name in the server's encoding. The zero value is empty.
type Set struct {
	channels  map[string]channel
	nextOrder uint32
	// actions starts at the transaction's first LISTEN or UNLISTEN: rolling back to an earlier savepoint undoes them all.
	actions []action
	// postponed is the Commit or Rollback that takes effect at the next ReadyForQuery.
	postponed Verb
	// changed is set while channels holds entries that are not established.
	changed bool
	// loaded is set once the backend's own channels are the whole truth.
	loaded bool
	// opaque is set if something has run that changes channels unseen.
	opaque bool
	// suspected is set if computed SQL has run, which may have added some.
	suspected bool
}

// Len counts the channels, with those that are about to come or go.
func (s *Set) Len() int { return len(s.channels) }

// Actions counts the statements that wait for the end of the transaction.
func (s *Set) Actions() int { return len(s.actions) }

// Changed reports whether the channels differ from those with which the transaction began.
func (s *Set) Changed() bool { return s.changed }

// Loaded reports whether the backend listens on all of the client's channels.
func (s *Set) Loaded() bool { return s.loaded }

// LoadPending reports whether it will, once the transaction commits.
func (s *Set) LoadPending() bool { return s.loaded || slices.Contains(s.actions, action{verb: Load}) }

// Opaque reports whether only the backend knows the channels.
func (s *Set) Opaque() bool { return s.opaque }

// MayChangeUnseen records a statement that may run LISTEN or UNLISTEN without a command tag.
func (s *Set) MayChangeUnseen() { s.opaque = true }

// MayListenUnseen records computed SQL. Since that rarely listens, the backend is not given the client's channels for it.
func (s *Set) MayListenUnseen() { s.suspected = true }

// Suspected reports that.
func (s *Set) Suspected() bool { return s.suspected }

// Clone returns a copy on which statements can be played ahead.
func (s *Set) Clone() *Set {
	clone := *s
	clone.channels, clone.actions = maps.Clone(s.channels), slices.Clone(s.actions)
	return &clone
}

// Follow records a statement that has succeeded.
func (s *Set) Follow(verb Verb, name string) {
	switch verb {
	case Listen, Load:
		s.actions = append(s.actions, action{verb, name})
	case Unlisten, UnlistenAll:
		if len(s.channels)+len(s.actions) > 0 {
			s.actions = append(s.actions, action{verb, name})
		}
	case Savepoint:
		if len(s.actions) > 0 {
			s.actions = append(s.actions, action{verb, name})
		}
	case RollbackTo:
		s.actions = s.actions[:s.savepoint(name)+1]
	case Release:
		from := max(0, s.savepoint(name))
		kept := slices.DeleteFunc(s.actions[from:], func(a action) bool { return a.verb == Savepoint })
		s.actions = s.actions[:from+len(kept)]
	case Commit:
		for _, a := range s.actions {
			s.apply(a)
		}
		s.actions = nil
	case Rollback:
		s.actions = nil
	}
}

// Postpone records a Commit or Rollback that Postgres carries out only when the query or batch is over.
func (s *Set) Postpone(verb Verb) { s.postponed = verb }

// savepoint returns the index of the newest savepoint of that name, or -1 for one that precedes all actions.
func (s *Set) savepoint(name string) int {
	for i, a := range slices.Backward(s.actions) {
		if a == (action{Savepoint, name}) {
			return i
		}
	}
	return -1
}

// Ready follows a ReadyForQuery, which is all that shows the end of an implicit
// transaction. It returns the channels that the feed no longer needs.
func (s *Set) Ready(idle, afterError bool) (unsubscribe []string) {
	if s.postponed == Rollback || s.postponed == Commit && !afterError {
		if s.Follow(s.postponed, ""); s.postponed == Commit && !s.opaque {
			s.ForgetHeld()
		}
	}
	s.postponed = None
	switch {
	case !idle:
		// Until a statement may commit, there is no need to queue for channels that are only pending.
		return s.remove(func(c channel) bool { return !c.listening && !c.established })
	case afterError:
		s.Follow(Rollback, "")
	default:
		s.Follow(Commit, "")
	}
	return nil
}

// ForgetHeld follows a commit. Postgres forgets what it holds for a session that has no channel left, even if that listens again at once.
func (s *Set) ForgetHeld() {
	if s.changed && len(s.Listened()) == 0 {
		s.disestablish()
	}
}

// CountSQL stands in for ForgetHeld where only the backend knows the channels.
var CountSQL = []string{"BEGIN", "SELECT FROM pg_catalog.pg_listening_channels() LIMIT 1", "COMMIT"}

// Counted takes each command tag of CountSQL.
func (s *Set) Counted(tag string) {
	switch {
	case !s.loaded:
		s.ForgetHeld()
	case tag == "SELECT 0":
		s.disestablish()
	}
}

func (s *Set) disestablish() {
	for name, c := range s.channels {
		c.established = false
		s.put(name, c)
	}
}

func (s *Set) apply(a action) {
	switch a.verb {
	case Load:
		s.loaded = true
	case Listen, Unlisten:
		s.setListening(a.name, a.verb == Listen)
	case UnlistenAll:
		for name := range s.channels {
			s.setListening(name, false)
		}
	}
}

func (s *Set) setListening(name string, listening bool) {
	if c := s.channels[name]; c.listening != listening {
		s.nextOrder++
		c.listening, c.order = listening, s.nextOrder
		s.put(name, c)
	}
}

func (s *Set) put(name string, c channel) {
	if s.channels == nil {
		s.channels = map[string]channel{}
	}
	s.channels[name], s.changed = c, true
}

// Listened returns the channels that the client listens on, in order.
func (s *Set) Listened() []string {
	names := slices.DeleteFunc(slices.Collect(maps.Keys(s.channels)), func(name string) bool { return !s.channels[name].listening })
	slices.SortFunc(names, func(a, b string) int { return int(s.channels[a].order) - int(s.channels[b].order) })
	return names
}

// ListenedAfterCommit returns what Listened would if the transaction committed now.
func (s *Set) ListenedAfterCommit() []string {
	ahead := s.Clone()
	ahead.Follow(Commit, "")
	return ahead.Listened()
}

// LoadSQL returns the statements that give a backend the channels that the client would have after a commit.
func (s *Set) LoadSQL(encodings Encodings) []string {
	statements := []string{"UNLISTEN *"}
	for _, name := range s.ListenedAfterCommit() {
		if encodings.Same(name) {
			statements = append(statements, "LISTEN "+pgtext.Name(name))
		} else {
			statements = append(statements, "DO $$BEGIN EXECUTE pg_catalog.format('LISTEN %I',"+pgtext.Value(name)+"); END$$")
		}
	}
	return statements
}

// ReadBack returns the query, if one is needed, whose rows Adopt takes.
func (s *Set) ReadBack() []string {
	if !s.opaque && !s.suspected {
		return nil
	}
	return []string{"SELECT 'l'," + pgtext.Hex("c") + " FROM pg_catalog.pg_listening_channels() c"}
}

// Adopt takes the rows of a read-back, and ignores those of other queries. It reports whether the backend listens.
func (s *Set) Adopt(rows [][]string) (listens bool) {
	if s.opaque && s.loaded {
		s.apply(action{verb: UnlistenAll})
	}
	for _, row := range rows {
		if row[0] == "l" {
			s.setListening(pgtext.FromHex(row[1]), true)
			listens = true
		}
	}
	s.opaque, s.suspected = false, false
	return listens
}
