// Package pins knows why a client keeps its backend between transactions, and how
// to ask a backend about that.
//
// A statement that may create or remove such state only raises a suspicion.
// When its transaction has ended, the read-back asks about what is suspected
// and nothing else.
package pins

import (
	"slices"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

// Reasons is a set of reasons to keep a backend.
type Reasons uint8

// The reasons.
const (
	Temp Reasons = 1 << iota
	Lock
	Cursor
	Statement
	Slot
	Setting
	Taint
	Doubt

	// Objects are the reasons that SQL other than a lock function can create.
	Objects = Temp | Cursor | Statement | Slot
	// BeyondScrub are those that only closing the backend ends.
	BeyondScrub = Slot | Taint
)

var names = []string{"temporary object", "advisory lock", "cursor WITH HOLD", "prepared statement", "temporary replication slot",
	"setting that cannot be read back", "state that cannot be read", "state that could not be read"}

func (r Reasons) String() string {
	var held []string
	for i, name := range names {
		if r&(1<<i) != 0 {
			held = append(held, name)
		}
	}
	return strings.Join(held, ", ")
}

// State is what one client has, or may have, on its backend. The zero value is nothing.
type State struct {
	held, suspected Reasons
	// locks counts the advisory locks that are held, if each was seen to be taken. Otherwise it is 0.
	locks int
	// statements names those that PREPARE has made out of the scanner's sight.
	statements []string
}

// Held returns the reasons that are known.
func (s *State) Held() Reasons { return s.held }

// Possible returns the reasons that are known or suspected.
func (s *State) Possible() Reasons { return s.held | s.suspected }

// Suspicious reports whether the read-back has something to ask.
func (s *State) Suspicious() bool { return s.suspected != 0 }

// HasStatement reports whether the read-back has found a statement of that name that cannot move.
func (s *State) HasStatement(name string) bool { return slices.Contains(s.statements, name) }

// Pin adds reasons that no read-back can confirm.
func (s *State) Pin(r Reasons) { s.held |= r }

// Unpin removes such reasons.
func (s *State) Unpin(r Reasons) { s.held &^= r }

// MayCreate records a statement that may create objects or locks.
func (s *State) MayCreate(r Reasons) { s.suspected |= r }

// MayRemove records a statement that may remove some.
func (s *State) MayRemove(r Reasons) { s.suspected |= s.held & r }

// Locked records an advisory lock that was taken.
func (s *State) Locked() {
	if s.locks > 0 || s.held&Lock == 0 {
		s.locks++
	}
	s.held |= Lock
}

// Unlocked records one that was released.
func (s *State) Unlocked() {
	switch s.locks {
	case 0:
		s.suspected |= s.held & Lock
	case 1:
		s.UnlockedAll()
	default:
		s.locks--
	}
}

// UnlockedAll records that all were.
func (s *State) UnlockedAll() { s.held, s.locks = s.held&^Lock, 0 }

// Scrubbed records that DISCARD ALL has run.
func (s *State) Scrubbed() {
	*s = State{held: s.held & BeyondScrub, suspected: s.suspected & BeyondScrub}
}

const is = pgtext.Equals

// questions are the queries of the read-back, by the letter that starts their rows.
var questions = []struct {
	reason Reasons
	letter string
	sql    string
}{
	{Temp, "t", "EXISTS (SELECT FROM pg_catalog.pg_depend WHERE refclassid" + is + "'pg_catalog.pg_namespace'::pg_catalog.regclass::pg_catalog.oid" +
		" AND refobjid" + is + "t),t FROM pg_catalog.pg_my_temp_schema() t"},
	{Lock, "k", "EXISTS (SELECT FROM pg_catalog.pg_lock_status() WHERE locktype" + is + "'advisory' AND pid" + is + "pg_catalog.pg_backend_pid())"},
	{Cursor, "h", "EXISTS (SELECT FROM pg_catalog.pg_cursor() WHERE is_holdable)"},
	{Slot, "o", "EXISTS (SELECT FROM pg_catalog.pg_get_replication_slots() WHERE temporary AND active_pid" + is + "pg_catalog.pg_backend_pid())"},
	{Statement, "n", "from_sql," + pgtext.Hex("name") + " FROM pg_catalog.pg_prepared_statement() WHERE NOT pg_catalog.starts_with(name,'" + pgtext.Hidden + "')"},
}

// ReadBack returns the queries that settle every suspicion.
func (s *State) ReadBack() (statements []string) {
	for _, q := range questions {
		if s.suspected&q.reason != 0 {
			statements = append(statements, "SELECT '"+q.letter+"',"+q.sql)
		}
	}
	return statements
}

// Reading is what a read-back has shown of the backend.
type Reading struct {
	// UsedTemp is set if it is known to have a temporary schema.
	UsedTemp bool
	// Statements has the names of its prepared statements. It is nil if they were not asked for.
	Statements map[string]bool
}

// Adopt takes the rows of a read-back, and ignores those of other queries. A statement is movable if the caller knows its text.
func (s *State) Adopt(rows [][]string, movable func(statement string) bool) (r Reading) {
	if s.suspected&Statement != 0 {
		r.Statements, s.statements = map[string]bool{}, nil
	}
	if s.suspected&Lock != 0 {
		s.locks = 0
	}
	s.held &^= s.suspected | Doubt
	for _, row := range rows {
		for _, q := range questions {
			if row[0] != q.letter || s.suspected&q.reason == 0 {
				continue
			}
			exists := row[1] == "t"
			switch q.reason {
			case Temp:
				r.UsedTemp = row[2] != "0"
			case Statement:
				name := pgtext.FromHex(row[2])
				if r.Statements[name], exists = true, exists && !movable(name); exists {
					s.statements = append(s.statements, name)
				}
			}
			if exists {
				s.held |= q.reason
			}
		}
	}
	s.suspected = 0
	return r
}
