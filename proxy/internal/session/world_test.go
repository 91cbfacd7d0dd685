package session

import (
	"bytes"
	"io"
	"slices"
	"time"

	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/session/backend"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/session/procid"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/wire"
)

const modelUser = "u"

// maxEvents bounds one run, so that a session which is stuck fails the test and does not hang it.
const maxEvents = 20_000

// world hosts sessions on two backends, all in memory, so that a test can choose the order of events.
type world struct {
	cluster
	// choose makes each decision that is not a session's: it returns a number below n.
	choose func(n int) int
	config client.Config
	slots  [2]slot
	guests []*guest
	heard  int // how much of the log the listener has given to the feeds
	// victim is the process that is to die at some moment of the next run.
	victim *process
	faults []string
	// happened counts the kinds of events.
	happened map[string]int
}

// slot is a place in the pool.
type slot struct {
	process      *process
	backend      *Backend
	holder, last *guest
	// cancels counts the requests that may yet reach the process.
	cancels int
}

// guest is one client, and the host of its session.
type guest struct {
	*world
	session *Session
	id      uint32
	feed    *fakeFeed
	slot    *slot // nil while it has no backend
	// lastProcess is that of the backend that it has or had last.
	lastProcess *process

	toSession, toClient []byte
	wanted              *Want // while it waits for a backend
	full                bool
	wantsCatalog, wakes bool
	// impatient has it ask for a cancel, again and again, until it gets an error.
	impatient bool
	// cancelling is the next step of the request that is under way.
	cancelling func()
	reason     Reason
	finished   bool
}

func newWorld(choose func(n int) int, reader *catalog.Reader) *world {
	w := &world{choose: choose, happened: map[string]int{}}
	w.config = client.Config{Pool: &client.Shared{}, Catalog: reader, Texts: &prepared.Texts{}, User: modelUser}
	w.config.Limits = client.Limits{Channels: 100, Statements: 100, StatementCache: 3}
	for i := range w.slots {
		w.open(&w.slots[i])
	}
	return w
}

// open gives a slot a new process.
func (w *world) open(s *slot) {
	if s.process != nil {
		s.process.die(false)
	}
	p := w.connect(100+uint32(len(w.processes)), nil)
	parameters := map[string]string{"client_encoding": "UTF8", "server_encoding": "UTF8", "application_name": ""}
	*s = slot{process: p, backend: NewBackend(backend.Login{ProcessID: p.id, Parameters: parameters})}
}

func (w *world) logIn(startup map[string]string) *guest {
	g := &guest{world: w, id: procid.First + uint32(len(w.guests)), feed: &fakeFeed{passAt: -1}}
	config := w.config
	for name, value := range settings.Of(startup).All() {
		config.Settings = append(config.Settings, settings.Pair{Name: name, Value: value})
	}
	w.guests = append(w.guests, g)
	g.session = New(g, config)
	g.session.Advance()
	w.run()
	g.toClient = nil
	return g
}

// newLoneGuest returns the only client of a world whose catalog is unsure.
func newLoneGuest(choose func(n int) int) *guest {
	return newWorld(choose, &catalog.Reader{}).logIn(nil)
}

// take gives it either backend, if that is free. There are never more clients than backends.
func (g *guest) take() *Backend {
	at := g.choose(2)
	if g.slots[at].holder != nil {
		at = 1 - at
	}
	s := &g.slots[at]
	if want := g.wanted; want != nil && (want.Fresh || !s.backend.Suits(want.Client)) {
		g.open(s)
	}
	if s.last != nil && s.last != g {
		g.happened["a backend changes client"]++
	}
	s.holder, s.last = g, g
	g.slot, g.lastProcess, g.wanted = s, s.process, nil
	return s.backend
}

func (g *guest) Acquire(want Want) *Backend {
	g.wanted = &want
	if g.choose(2) == 1 {
		return nil
	}
	return g.take()
}

func (g *guest) StopWaiting() bool {
	g.wanted = nil
	return true
}

func (g *guest) Release(fate Fate) {
	s, p := g.slot, g.slot.process
	g.slot, s.holder = nil, nil
	if fate != Reuse || p.dead {
		if p.dead && g.reason == "" {
			g.happened["a client outlives its backend"]++
		}
		g.open(s)
		return
	}
	p.in = bytes.TrimPrefix(p.in, wire.Append(nil, 'H')) // unlike Postgres, a process answers without waiting for it
	if len(p.channels)+len(p.in)+len(p.out) > 0 || p.status != 'I' || p.skipping {
		g.faults = append(g.faults, "a backend was given back in use")
	}
	if s.cancels > 0 {
		g.faults = append(g.faults, "a backend was given back that a cancel request may yet reach")
	}
}

func (g *guest) Subscribe() channels.Feed {
	g.feed = &fakeFeed{channels: map[string]bool{}, passAt: -1, log: &g.log}
	return g.feed
}

func (g *guest) Flush() bool {
	if g.session.Out.Len() > 0 {
		g.toClient, g.full = append(g.toClient, g.session.Out.Bytes()...), g.choose(4) == 3
	}
	g.session.Out.Reset()
	return !g.full
}

func (g *guest) Exhausted() bool                   { return g.choose(4) == 3 }
func (g *guest) MemoryIsScarce() bool              { return false }
func (g *guest) MayKeepStatement() bool            { return true }
func (g *guest) Contended() bool                   { return g.choose(2) == 1 }
func (g *guest) Welcome() (uint32, []byte)         { return g.id, []byte("1234") }
func (g *guest) Announce(Announcement)             {}
func (g *guest) Disconnect(reason Reason, _ error) { g.reason = reason }
func (g *guest) AwaitCatalog()                     { g.wantsCatalog = true }
func (g *guest) AwaitTypes()                       { g.wantsCatalog = true }
func (g *guest) Signal(uint32, wire.Signal)        {}
func (g *guest) WakeAfter(time.Duration)           { g.wakes = true }
func (g *guest) AwaitReplay() bool                 { return true }
func (g *guest) Finished()                         { g.finished = true }

// cut takes a piece of any size from the start of data.
func (w *world) cut(data *[]byte) []byte {
	size := len(*data) - w.choose(2)*w.choose(len(*data))
	piece := (*data)[:size]
	*data = (*data)[size:]
	return piece
}

// events are the things that could happen next.
type events []func()

func (e *events) when(possible bool, event func()) {
	if possible {
		*e = append(*e, event)
	}
}

// run plays events, in an order of choose's, until none is left.
func (w *world) run() {
	for range maxEvents {
		var next events
		for _, g := range w.guests {
			g.write()
			g.offer(&next)
		}
		for i := range w.slots {
			p := w.slots[i].process
			next.when(p.canStep(), p.step)
		}
		next.when(w.heard < len(w.log), w.hear)
		next.when(w.victim != nil && (len(next) == 0 || w.choose(4) == 0), w.kill)
		if len(next) == 0 {
			return
		}
		next[w.choose(len(next))]()
	}
	w.faults = append(w.faults, "the events do not end")
}

// hear gives the next notification to every feed.
func (w *world) hear() {
	n := w.log[w.heard]
	w.heard++
	for _, g := range w.guests {
		if g.feed.hear(n) {
			g.session.Advance()
		}
	}
}

func (w *world) kill() {
	if !w.victim.dead {
		w.victim.die(w.choose(2) == 0)
	}
	w.victim = nil
}

// write takes what the session has for either side.
func (g *guest) write() {
	g.Flush()
	if b := g.session.Backend(); b != nil {
		g.slot.process.in = append(g.slot.process.in, b.Out.Bytes()...)
		b.Out.Reset()
	}
}

func (g *guest) offer(next *events) {
	s, f := g.session, g.feed
	next.when(len(g.toSession) > 0, func() { s.FromClient(g.cut(&g.toSession)) })
	next.when(g.wanted != nil, func() { s.Attach(g.take()) })
	next.when(g.wantsCatalog, func() { g.wantsCatalog = false; s.CatalogRead() })
	next.when(g.full, func() { g.full = false; s.Advance() })
	if g.slot != nil {
		p := g.slot.process
		next.when(len(p.out) > 0, func() { s.FromBackend(g.cut(&p.out)) })
		next.when(len(p.out) == 0 && p.dead, func() { s.BackendEnded(io.EOF) })
	}
	next.when(f.passAt >= 0 && g.heard >= f.passAt, func() { f.pass(); s.FeedPassed(nil) })
	next.when(g.wakes && g.slot != nil, func() { g.wakes = false; s.Wake() })
	g.impatient = g.impatient && !slices.Contains(transcript(g.toClient, g.id), "E 57014")
	next.when(g.impatient && g.cancelling == nil && len(g.toSession) == 0, g.cancel)
	next.when(g.cancelling != nil, g.cancelling)
}

// cancel starts a request, which reaches Postgres and is confirmed in two later events.
func (g *guest) cancel() {
	waited := g.wanted != nil
	b := g.session.Cancel()
	if b == nil {
		if waited && g.wanted == nil {
			g.happened["a cancel ends the wait for a backend"]++
		}
		return
	}
	s, p := g.slot, g.slot.process
	s.cancels++
	g.cancelling = func() {
		p.cancel()
		g.happened["a cancel reaches Postgres"]++
		g.cancelling = func() {
			confirmed := g.choose(4) > 0
			if !confirmed {
				g.happened["a cancel is not confirmed"]++
			} else if s.process == p {
				s.cancels--
			}
			g.cancelling = nil
			g.session.Cancelled(b, confirmed)
		}
	}
}
