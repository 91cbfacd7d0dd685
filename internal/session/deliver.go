package session

import "github.com/pgherald/pgherald/wire"

// piece is how much is taken from the feed at a time. What the socket refuses stays in the feed, where it is shared and counted.
const piece = 64 << 10

// delivery is the state of sending notifications.
type delivery struct {
	// due is how many bytes of the feed precede the client's next reply.
	due int
	// held precedes the feed, and heldLoss follows it. Only a handover leaves them.
	held     []byte
	heldLoss error
	stall    Stall
	// progressed is set if the socket has taken notifications since the feed was last told of a stall.
	progressed bool
}

// mayDeliver reports whether Postgres would send a notification now.
func (s *Session) mayDeliver() bool {
	// Between the end of a transaction and its barrier too, or a client could overflow on its own notifications.
	return !s.changed && s.status == idle && (!s.busy || s.phase == settling && s.effects == 0 && s.backend.reply.remaining == 0)
}

// deliver sends what can be sent, and deals with a loss that cannot wait for its turn.
func (s *Session) deliver() {
	if s.feed == nil {
		return
	}
	stall := Busy
	if s.mayDeliver() {
		if stall = Flowing; !s.sendNotifications(true) {
			stall = SocketFull
		}
	}
	if s.feed == nil {
		return
	}
	if stall != Flowing && !s.warnsOnLoss() {
		if loss := s.feed.Loss(); loss != nil {
			s.lose(loss)
			return
		}
	}
	if stall != s.stall || stall == SocketFull && s.progressed {
		s.feed.SetStall(stall)
	}
	s.stall, s.progressed = stall, false
}

// deliverDue is the step that sends what must precede the next reply.
func (s *Session) deliverDue() bool {
	return s.feed == nil || s.due <= 0 && s.held == nil && s.heldLoss == nil || s.sendNotifications(false) && s.phase < leaving
}

// sendNotifications sends all there is, or what is due, and reports false if the socket is full first.
func (s *Session) sendNotifications(all bool) bool {
	for room := s.host.Flush(); s.feed != nil; room = s.host.Flush() {
		switch {
		case !all && s.due <= 0 && s.held == nil && s.heldLoss == nil:
			return true
		case !room:
			return false
		case s.held != nil || s.heldLoss != nil:
			s.Out.Append(s.held)
			loss := s.heldLoss
			s.held, s.heldLoss = nil, nil
			s.lose(loss)
		case !s.readFeed(all):
			s.due = 0
			return true
		}
		s.progressed = true
	}
	return true
}

// readFeed reports whether the feed had anything.
func (s *Session) readFeed(all bool) bool {
	limit := piece
	if !all {
		limit = min(piece, s.due)
	}
	tail := s.Out.Tail()
	start := len(*tail)
	var loss, untranslatable error
	*tail, loss = s.feed.Read(*tail, limit)
	size := len(*tail) - start
	s.due -= size
	if size > 0 && s.converter().needed() && !isASCIIFrames((*tail)[start:]) {
		*tail, untranslatable = s.translate((*tail)[:start], append([]byte(nil), (*tail)[start:]...))
	}
	s.lose(untranslatable)
	s.lose(loss)
	return size > 0 || loss != nil
}

func (s *Session) lose(loss error) {
	switch {
	case loss == nil || s.phase >= leaving:
	case s.warnsOnLoss():
		s.sendError("WARNING", loss)
	default:
		s.disconnect(NotificationsLost, loss)
	}
}

func isASCIIFrames(data []byte) bool {
	for len(data) > 0 {
		_, size := wire.Header(data)
		if !isASCII(data[wire.HeaderSize+4 : size]) {
			return false
		}
		data = data[size:]
	}
	return true
}

// translate appends notifications in the client's encoding. One that has no
// equivalent there is lost; a client that will be closed for it gets none behind it.
func (s *Session) translate(dst, frames []byte) (out []byte, loss error) {
	c := s.converter()
	for _, frame := range splitFrames(frames) {
		text, ok := c.convert(frame[wire.HeaderSize+4:])
		if ok {
			dst = wire.Append(dst, 'A', string(frame[wire.HeaderSize:][:4]), string(text))
			continue
		}
		loss = wire.Errorf("22P05", "a notification was lost: it has a character in encoding %q with no equivalent in encoding %q", c.from, c.to)
		if !s.warnsOnLoss() {
			break
		}
	}
	return dst, loss
}
