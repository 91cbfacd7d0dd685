package session

import (
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// Outside a transaction, a query needs no backend if all that it does is known: plain LISTEN and
// UNLISTEN, and statements that only set or reset, in the very words that Postgres has accepted before.

// voidRow is the reply to SELECT pg_advisory_unlock_all(), up to its tag.
const voidRow = "T\x00\x00\x00\x2f\x00\x01pg_advisory_unlock_all\x00\x00\x00\x00\x00\x00\x00\x00\x00\x08\xe6\x00\x04\xff\xff\xff\xff\x00\x00" +
	"D\x00\x00\x00\x0a\x00\x01\x00\x00\x00\x00"

// canAnswer returns the values that the query's statements set. The empty query is that by which a listener checks its connection.
func (s *forwarder) canAnswer(found *sqlscan.Result, text []byte) (values []string, known bool) {
	if s.tx.begun || found.Count != len(found.Statements) || found.Effects&^(sqlscan.Unpins|sqlscan.SetsDialect) != 0 || found.Incomplete || found.Count == 0 && s.inbox == nil {
		return nil, false
	}
	query := string(text)
	for _, statement := range found.Statements {
		value, known := s.knows(statement, found, query)
		if !known {
			return nil, false
		}
		values = append(values, value)
	}
	return values, s.scanner.encodings.Same(query)
}

func (s *forwarder) answer(found *sqlscan.Result, values []string) outcome {
	names := s.channels.Unsubscribed(listens(found))
	if err := s.inbox.TakeRefusal(); err != nil {
		return s.fail(err)
	}
	if err := s.channelLimit(len(names)); err != nil && len(names) > 0 {
		return s.fail(err)
	}
	if o := s.notifier.catchUp(names); o != done {
		return o
	}
	if found.Count == 0 {
		s.send('I')
	}
	before := s.settings.Current()
	for i, statement := range found.Statements {
		s.answerStatement(statement, values[i])
	}
	if s.channels.Follow(channels.Commit, ""); slices.ContainsFunc(found.Statements, func(st sqlscan.Statement) bool { return st.Kind != sqlscan.Listen }) {
		s.inbox.Leave(s.channels.Prune())
	}
	s.channels.EstablishOnly(listens(found))
	parameters := s.settings.Predict(before)
	if s.checkSettings(before); s.phase >= leaving {
		return failed
	}
	s.report(parameters)
	s.statements.Unnamed.Drop()
	s.count(found)
	s.Counts.Answered += uint32(found.Count)
	return s.endBatch()
}

func (s *forwarder) answerStatement(statement sqlscan.Statement, value string) {
	tag := tags[statement.Kind]
	switch statement.Kind {
	case sqlscan.Set:
		s.settings.DidSetTo(statement.Name, value)
	case sqlscan.Reset, sqlscan.SetDefault:
		s.settings.DidReset(statement.Name)
	case sqlscan.ResetAll:
		s.settings.DidResetAll()
	case sqlscan.DiscardAll:
		s.discardedAll()
		s.last = lease{} // what currval would find there is no longer the client's
	case sqlscan.Discard:
		if tag = value; tag == discardSequences {
			s.sequences, s.last = s.sequences&^hasDrawn, lease{}
		}
	case sqlscan.UnlockAll:
		s.Out.Append([]byte(voidRow))
		tag = "SELECT 1"
	case sqlscan.CloseAll:
	default:
		s.channels.Follow(verbs[statement.Kind], statement.Name)
	}
	s.send('C', tag, end)
}
