package session

import (
	"github.com/pgherald/pgherald/internal/session/channels"
	"github.com/pgherald/pgherald/internal/session/sqlscan"
)

// canAnswer reports whether a query needs no backend: it is plain LISTEN
// and UNLISTEN, or the empty query by which a listener checks its connection.
func (s *Session) canAnswer(found *sqlscan.Result, text []byte) bool {
	if s.tx.begun || found.Count != len(found.Statements) || found.Effects != 0 || found.Incomplete || found.Count == 0 && s.inbox == nil {
		return false
	}
	for _, statement := range found.Statements {
		if statement.Kind != sqlscan.Listen && statement.Kind != sqlscan.Unlisten && statement.Kind != sqlscan.UnlistenAll {
			return false
		}
	}
	return s.scanner.encodings.Same(string(text))
}

func (s *Session) answer(found *sqlscan.Result) outcome {
	names := s.channels.Unsubscribed(listens(found))
	if err := s.inbox.TakeRefusal(); err != nil {
		return s.fail(err)
	}
	if err := s.channelLimit(len(names)); err != nil && len(names) > 0 {
		return s.fail(err)
	}
	if o := s.catchUp(names); o != done {
		return o
	}
	if found.Count == 0 {
		s.send('I')
	}
	for _, statement := range found.Statements {
		s.channels.Follow(verbs[statement.Kind], statement.Name)
		s.send('C', tags[statement.Kind], end)
	}
	if s.channels.Follow(channels.Commit, ""); has(found, sqlscan.Unlisten, sqlscan.UnlistenAll) {
		s.inbox.Leave(s.channels.Prune())
	}
	s.channels.EstablishOnly(listens(found))
	s.statements.Unnamed.Drop()
	s.count(found)
	return s.endBatch()
}
