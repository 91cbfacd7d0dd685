package session

import (
	"slices"

	"github.com/pgherald/pgherald/internal/session/sqlscan"
	"github.com/pgherald/pgherald/wire"
)

// maxActions bounds the LISTEN, UNLISTEN and SAVEPOINT statements that one transaction is followed through.
const maxActions = 100_000

type barrierState uint8

const (
	barrierDue barrierState = iota
	barrierPassed
)

// listening is the session's side of its feed.
type listening struct {
	mirrored
	settlement
	handover
	delivery

	feed Feed // nil while the client listens on nothing
	// barrier says whether one has passed since Postgres or the client last got a message.
	barrier barrierState
	// joining holds the channels that the feed has been asked for.
	joining []string
	// joinError is why the feed refused the last ones.
	joinError error
	// gatePassed is set once the waiting message has had its channels subscribed.
	gatePassed bool
}

// join asks the feed for channels, or for a mere barrier.
func (s *Session) join(names []string) {
	if s.feed == nil {
		s.feed, s.stall = s.host.Subscribe(), Flowing
	}
	s.joining, s.joinError, s.waiting = names, nil, forFeed
	s.feed.Listen(names)
}

// FeedPassed ends a Feed.Listen. It must be called at that place in the stream.
func (s *Session) FeedPassed(err error) {
	if s.waiting != forFeed {
		return
	}
	if err == nil {
		for _, name := range s.joining {
			c := s.channels[name]
			c.subscribed = true
			s.setChannel(name, c)
		}
	} else if len(s.joining) > 0 {
		s.joinError = err // a mere barrier fails only with a loss, which the feed reports
	}
	if s.backend != nil {
		// Whatever earlier clients sent from this backend is in the queue by now.
		s.feed.SetOwn(s.backend.processID, s.processID)
	}
	s.joining, s.waiting, s.barrier = nil, forNothing, barrierPassed
	s.due = s.feed.Lag()
	s.Advance()
}

// catchUp is the step that gives an idle client what was committed before its
// message came, as Postgres would have. It subscribes to names on the way.
func (s *Session) catchUp(names []string) bool {
	if len(names) > 0 || s.feed != nil && s.barrier == barrierDue {
		s.join(names)
		return false
	}
	return s.deliverDue()
}

// unsubscribed returns the channels that found listens on and the feed lacks.
func (s *Session) unsubscribed(found *sqlscan.Result) (names []string) {
	for _, statement := range found.Statements {
		if statement.Kind == sqlscan.Listen && statement.Exact && !s.channels[statement.Name].subscribed {
			names = append(names, statement.Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (s *Session) channelLimit(more int) error {
	if len(s.channels)+more > s.config.Channels {
		return wire.Errorf("54000", "too many channels: a client may listen on %d", s.config.Channels)
	}
	return nil
}

// answersItself reports whether a query needs no backend: it is plain LISTEN
// and UNLISTEN, or the empty query by which a listener checks its connection.
func (s *Session) answersItself(found *sqlscan.Result, text []byte) bool {
	if found.Count != len(found.Statements) || found.Effects != 0 || found.Incomplete || found.Count == 0 && s.feed == nil {
		return false
	}
	for _, statement := range found.Statements {
		if statement.Kind != sqlscan.Listen && statement.Kind != sqlscan.Unlisten && statement.Kind != sqlscan.UnlistenAll {
			return false
		}
	}
	return s.readsAsWritten(text)
}

func (s *Session) answerListen(m *message, found *sqlscan.Result) verdict {
	names := s.unsubscribed(found)
	if err := s.takeJoinError(len(names)); err != nil {
		return s.refuse(m, err)
	}
	if !s.catchUp(names) {
		return later
	}
	if found.Count == 0 {
		s.send('I')
	}
	for _, statement := range found.Statements {
		s.apply(action{statement.Kind, statement.Name})
		s.send('C', tags[statement.Kind], end)
	}
	s.establish(found)
	if s.unnamed, s.unnamedBody = nil, nil; s.backend != nil {
		s.backend.unnamedInStep = false
	} else {
		s.last = lease{}
	}
	s.Queries++
	s.batchOpen, s.phase = false, settling
	return dropped
}

// establish settles the channels that found names, without a look at all the others.
func (s *Session) establish(found *sqlscan.Result) {
	if has(found, sqlscan.Unlisten, sqlscan.UnlistenAll) {
		s.unsubscribe(func(c channel) bool { return !c.listening })
	}
	for _, statement := range found.Statements {
		if c, exists := s.channels[statement.Name]; exists {
			c.established = true
			s.channels[statement.Name] = c
		}
	}
	s.changed = false
}

func (s *Session) takeJoinError(more int) error {
	err := s.joinError
	if s.joinError = nil; err == nil && more > 0 {
		return s.channelLimit(more)
	}
	return err
}

// gate is the step that subscribes to channels before the statement that may
// commit their LISTEN is forwarded; afterwards would be too late.
func (s *Session) gate(m *message, found *sqlscan.Result) (outcome verdict, done bool) {
	if len(found.Statements) == 0 {
		return 0, true
	}
	names := s.unsubscribed(found)
	listens := len(names) > 0
	if s.gatePassed {
		// If only the COMMIT's channels were refused, it still runs; settling tries again, or tells of the loss.
		// A standby refuses the LISTEN itself, in its place among the other statements.
		if err := s.takeJoinError(0); err != nil && listens && errorCode(err) != "25006" {
			return s.refuse(m, err), false
		}
		return 0, true
	}
	if len(s.actions) >= maxActions && has(found, sqlscan.Listen, sqlscan.Unlisten, sqlscan.UnlistenAll, sqlscan.Savepoint) {
		return s.refuse(m, wire.Errorf("54000", "a transaction may hold %d LISTEN, UNLISTEN and SAVEPOINT statements", maxActions)), false
	}
	if !listens && (len(s.actions) == 0 || !has(found, sqlscan.Commit)) {
		return 0, true
	}
	var pending []string
	for _, a := range s.actions {
		if a.kind == sqlscan.Listen && !s.channels[a.name].subscribed {
			pending = append(pending, a.name)
		}
	}
	pending = slices.Compact(slices.Sorted(slices.Values(append(pending, names...))))
	if err := s.channelLimit(len(pending)); err != nil && listens {
		return s.refuse(m, err), false
	}
	if has(found, sqlscan.Commit) {
		names = pending
	}
	if len(names) == 0 {
		return 0, true
	}
	if s.drainEarlierBatches() {
		s.gatePassed = true
		s.join(names)
	}
	return later, false
}

// settleChannels holds the steps after which the feed has exactly the client's
// channels, the backend has none, and what is due is known.
func (s *Session) settleChannels() bool {
	if s.changed && s.cut == cutUndecided {
		s.unsubscribe(func(c channel) bool { return !c.listening })
		if !s.subscribeMissing() {
			return false
		}
	}
	if s.feed != nil && s.barrier == barrierDue {
		s.join(nil)
		return false
	}
	if s.changed {
		if !s.handOver() {
			return false
		}
		for name, c := range s.channels {
			c.established = true
			s.channels[name] = c
		}
	}
	s.mirrored = mirrored{channels: s.channels, nextOrder: s.nextOrder}
	s.handover = handover{}
	if b := s.backend; b != nil && b.listens {
		s.ask([]string{"UNLISTEN *"}, func(_ [][]string, err error) { b.listens, b.doubtful = false, b.doubtful || err != nil })
		return false
	}
	return true
}

// subscribeMissing is the step that subscribes to channels that only the backend has heard so far.
func (s *Session) subscribeMissing() bool {
	var missing []string
	for name, c := range s.channels {
		if !c.subscribed {
			missing = append(missing, name)
		}
	}
	if len(missing) == 0 {
		return true
	}
	err := s.channelLimit(0)
	if s.late && err == nil {
		err = s.takeJoinError(0)
	}
	if err != nil {
		// The LISTEN has committed, so it is too late for an error; and a warning would leave the client deaf.
		s.disconnect(NotificationsLost, err)
		return false
	}
	s.late = true
	s.join(missing)
	return false
}

func (s *Session) closeUnusedFeed() {
	if s.feed != nil && len(s.channels) == 0 {
		s.feed.Close()
		s.feed, s.channels, s.due = nil, nil, 0
	}
}
