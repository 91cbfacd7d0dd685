package fanout

import (
	"context"
	"math/rand/v2"
	"net/http"
	"sync"
	"time"

	"github.com/pgherald/pgherald/internal/published"
)

// keepAliveInterval is at most how long a stream is silent. Proxies commonly give up after 30 or 60 seconds.
const keepAliveInterval = 15 * time.Second

// maxSparePumps is how many goroutines wait for the next stream that is woken.
const maxSparePumps = 512

// eventStream is one browser's stream. While it is idle, one goroutine waits for its
// end. A wake borrows a second, which writes until nothing is left.
type eventStream struct {
	events   *Events
	ctx      context.Context
	end      context.CancelFunc
	follower *follower
	out      eventWriter // the pump's
	pumps    sync.WaitGroup

	mu           sync.Mutex
	state        pumpState
	keepAlive    *time.Timer
	keepAliveDue bool
}

type pumpState int

const (
	pumpIdle pumpState = iota
	pumpBusy
	pumpWokenAgain // while busy, so it must look once more
	pumpEnded
)

// stream returns an error only if nothing has been written.
func (e *Events) stream(w http.ResponseWriter, r *http.Request, request streamRequest) error {
	if err := e.enter(); err != nil {
		return err
	}
	s := &eventStream{events: e, state: pumpBusy}
	s.ctx, s.end = context.WithDeadline(e.ctx, request.expires)
	s.out = eventWriter{end: s.end, begin: func() (eventBody, error) { return beginBody(s.ctx, w, r) }}
	start := published.Start{Positions: map[string]int64{}, Cursor: request.cursor, Reset: s.reset}
	for _, name := range request.channels {
		start.Positions[name] = published.Latest
	}
	wanted := subscription{database: request.database, channels: request.channels, start: start, sink: &s.out}
	wanted.peer = Peer{Kind: "stream", Addr: r.RemoteAddr}
	s.follower = e.router.follow(wanted, s.wake)

	forgetRequest := context.AfterFunc(r.Context(), s.end)
	err := s.follower.open(s.ctx, request.channels)
	forgetRequest()
	if s.out.body == nil {
		s.close()
		return err
	}
	if err != nil {
		s.end()
	}
	if request.resumes {
		e.resumes.Add(1)
	}
	if s.out.body.outlivesHandler() {
		go s.run() // which Events.streams counts
	} else {
		s.run()
	}
	return nil
}

func (s *eventStream) run() {
	defer s.close()
	// The first is at random, so that streams that came together are not written to together.
	s.mu.Lock()
	s.keepAlive = time.AfterFunc(keepAliveInterval/2+rand.N(keepAliveInterval/2), s.remind)
	s.mu.Unlock()
	s.startPump()
	s.out.body.await()
}

func (s *eventStream) close() {
	s.end()
	s.mu.Lock()
	s.state = pumpEnded
	if s.keepAlive != nil {
		s.keepAlive.Stop()
	}
	s.mu.Unlock()
	s.pumps.Wait()
	s.follower.close()
	s.events.leave()
}

func (s *eventStream) remind() {
	s.mu.Lock()
	if s.state != pumpEnded {
		s.keepAliveDue = true
		s.keepAlive.Reset(keepAliveInterval)
	}
	s.mu.Unlock()
	s.wake()
}

func (s *eventStream) wake() {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch s.state {
	case pumpIdle:
		s.state = pumpBusy
		s.startPump()
	case pumpBusy:
		s.state = pumpWokenAgain
	case pumpWokenAgain, pumpEnded:
	}
}

// startPump prefers a goroutine that has pumped before: a new one spends a fifth of a delivery on growing its stack.
func (s *eventStream) startPump() {
	s.pumps.Add(1)
	select {
	case s.events.toSpare <- s:
	default:
		s.events.streams.Go(func() { s.events.pumpAndStay(s) })
	}
}

func (e *Events) pumpAndStay(s *eventStream) {
	for s != nil {
		s.pump()
		s = nil
		if e.spares.Add(1) <= maxSparePumps {
			select {
			case s = <-e.toSpare:
			case <-e.ctx.Done():
			}
		}
		e.spares.Add(-1)
	}
}

func (s *eventStream) pump() {
	defer s.pumps.Done()
	for again := true; again; again = s.rest() {
		if s.takeKeepAlive() {
			s.out.comment()
		}
		if err := s.follower.pump(s.ctx); err != nil {
			if published.Lasting(err) {
				s.events.router.log.Warn("a stream has failed", "database", s.follower.database, "error", err)
			}
			s.end()
			return
		}
	}
}

func (s *eventStream) takeKeepAlive() (due bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	due, s.keepAliveDue = s.keepAliveDue, false
	return due
}

// rest reports whether the pump was woken meanwhile, and must go on.
func (s *eventStream) rest() (again bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch s.state {
	case pumpWokenAgain:
		s.state = pumpBusy
		return true
	case pumpBusy:
		s.state = pumpIdle
	case pumpIdle, pumpEnded:
	}
	return false
}

func (s *eventStream) reset(channel, reason string, cursor []byte) error {
	s.events.countReset(reason)
	return s.out.reset(channel, reason, cursor)
}
