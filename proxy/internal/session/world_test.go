package session

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/session/backend"
	"github.com/pgherald/pgherald/proxy/internal/session/channels"
	"github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/wire"
)

// This file is a small Postgres, a feed and a host, all in memory, so that a
// test can choose the order of events. compat_tests has the real ones.

type notification struct {
	sender           uint32
	channel, payload string
}

func (n notification) frame(dst []byte) []byte {
	return wire.Append(dst, 'A', string(binary.BigEndian.AppendUint32(nil, n.sender)), n.channel, end, n.payload, end)
}

type cluster struct {
	log       []notification
	processes []*process
}

func (c *cluster) publish(n notification) {
	c.log = append(c.log, n)
	for _, p := range c.processes {
		if p.channels[n.channel] || p.whenIdle[n.channel] {
			p.queue = append(p.queue, n)
		}
	}
}

func (c *cluster) connect(id uint32) *process {
	p := &process{cluster: c, id: id, status: 'I', channels: map[string]bool{}}
	c.processes = append(c.processes, p)
	return p
}

// process keeps a copy of the transaction's state for each savepoint, unlike the code under test.
type process struct {
	cluster            *cluster
	id                 uint32
	in, out            []byte
	status             byte
	skipping           bool
	parsed             string
	channels, whenIdle map[string]bool
	queue              []notification
	work               *work
	savepoints         []work
}

type work struct {
	name     string
	channels map[string]bool
	notes    []notification
}

func (w *work) clone(name string) work {
	return work{name, maps.Clone(w.channels), slices.Clone(w.notes)}
}

func (p *process) send(kind byte, parts ...string) { p.out = wire.Append(p.out, kind, parts...) }

func (p *process) row(values ...string) {
	body := binary.BigEndian.AppendUint16(nil, uint16(len(values)))
	for _, value := range values {
		body = append(binary.BigEndian.AppendUint32(body, uint32(len(value))), value...)
	}
	p.send('D', string(body))
}

// step handles one message, and reports whether there was one.
func (p *process) step() bool {
	if len(p.in) < wire.HeaderSize {
		return false
	}
	kind, size := wire.Header(p.in)
	if len(p.in) < size {
		return false
	}
	fields := strings.Split(string(p.in[wire.HeaderSize:size])+end, end)
	p.in = p.in[size:]
	switch {
	case kind == 'S':
		p.ready()
	case p.skipping:
	case kind == 'Q' || kind == 'F':
		for sql := range strings.SplitSeq(strings.ReplaceAll(fields[0], "; END", ""), ";") {
			if !p.run(sql) {
				break
			}
		}
		p.ready()
	case kind == 'P':
		p.parsed = strings.ReplaceAll(fields[1], "; END", "")
		p.send('1')
	case kind == 'B':
		p.send('2')
	case kind == 'C':
		p.send('3')
	case kind == 'D':
		p.send('n')
	case kind == 'E':
		p.skipping = !p.run(p.parsed)
	}
	return true
}

func (p *process) ready() {
	if p.skipping = false; p.status == 'I' {
		p.end(true)
		p.deliver()
	}
	p.send('Z', string(p.status))
}

func (p *process) deliver() {
	for _, n := range p.queue {
		if p.channels[n.channel] {
			p.out = n.frame(p.out)
		}
	}
	p.queue, p.whenIdle = nil, maps.Clone(p.channels)
}

func (p *process) end(commit bool) {
	if commit && p.work != nil {
		if p.channels = p.work.channels; len(p.channels) == 0 {
			p.queue, p.whenIdle = nil, nil
		}
		for _, n := range p.work.notes {
			p.cluster.publish(n)
		}
	}
	p.status, p.work, p.savepoints = 'I', nil, nil
}

func (p *process) fail() bool {
	p.send('E', "SERROR", end, "CXX000", end, end)
	if p.status == 'I' {
		p.end(false)
	} else {
		p.status = 'E'
	}
	return false
}

func (p *process) run(sql string) bool {
	if p.work == nil {
		p.work = &work{channels: maps.Clone(p.channels)}
	}
	hidden := strings.HasPrefix(sql, "DO $$BEGIN ")
	words := append(strings.Fields(strings.NewReplacer(`"`, "", "'", "", ",", "", "DO $$BEGIN ", "", "$$", "").Replace(sql)), "", "", "")
	tag, name := words[0], words[1]
	if name == "TO" {
		name = words[2]
	}
	at := -1
	for i, savepoint := range p.savepoints {
		if savepoint.name == name {
			at = i
		}
	}
	switch {
	case tag == "ROLLBACK" && name != "":
		if at < 0 {
			return p.fail()
		}
		*p.work, p.savepoints, p.status = p.savepoints[at].clone(""), p.savepoints[:at+1], 'T'
	case tag == "ROLLBACK" || tag == "COMMIT":
		if p.status == 'E' {
			tag = "ROLLBACK"
		}
		p.end(tag == "COMMIT")
	case p.status == 'E' || tag == "FAIL" || tag == "SAVEPOINT" && p.status == 'I' || tag == "RELEASE" && at < 0:
		return p.fail()
	case tag == "BEGIN":
		p.status = 'T'
	case tag == "SAVEPOINT":
		p.savepoints = append(p.savepoints, p.work.clone(name))
	case tag == "RELEASE":
		p.savepoints = p.savepoints[:at]
	case tag == "LISTEN":
		p.work.channels[name] = true
	case tag == "UNLISTEN" && name == "*", tag == "DISCARD":
		clear(p.work.channels)
	case tag == "UNLISTEN":
		delete(p.work.channels, name)
	case tag == "NOTIFY":
		p.work.notes = append(p.work.notes, notification{p.id, name, words[2]})
	case tag == "SELECT" && name == "FROM" && len(p.channels) == 0:
		tag = "SELECT 0"
	case tag == "SHOW":
		p.row("0")
	case tag == "SELECT" && name == "lpg_catalog.encode(pg_catalog.convert_to(cSQL_ASCII)hex)":
		for channel := range p.channels {
			p.row("l", hex.EncodeToString([]byte(channel)))
		}
	}
	if hidden {
		tag = "DO"
	}
	p.send('C', tag, end)
	return true
}

type fakeFeed struct {
	channels map[string]bool
	queue    []notification
	own      [2]uint32
	position int // in the log
	// A barrier passes once position has reached passAt, which is -1 if none is under way.
	passAt  int
	joining []string
	log     *[]notification
	loss    error
}

func (f *fakeFeed) Listen(channels []string) { f.joining, f.passAt = channels, len(*f.log) }
func (f *fakeFeed) SetOwn(from, to uint32)   { f.own = [2]uint32{from, to} }
func (f *fakeFeed) Loss() error              { return f.loss }
func (f *fakeFeed) SetStall(channels.Stall)  {}
func (f *fakeFeed) Close()                   { f.channels, f.queue, f.passAt = nil, nil, -1 }

func (f *fakeFeed) Unlisten(channels []string) {
	maps.DeleteFunc(f.channels, func(name string, _ bool) bool { return slices.Contains(channels, name) })
	f.queue = slices.DeleteFunc(f.queue, func(n notification) bool { return !f.channels[n.channel] })
}

func (f *fakeFeed) Lag() (size int) {
	for _, n := range f.queue {
		size += len(n.frame(nil))
	}
	return size
}

func (f *fakeFeed) Read(dst []byte, limit int) ([]byte, error) {
	for start := len(dst); len(f.queue) > 0 && len(dst)-start < limit; f.queue = f.queue[1:] {
		dst = f.queue[0].frame(dst)
	}
	loss := f.loss
	f.loss = nil
	return dst, loss
}

const clientID = 1 << 30

// world hosts one session on two backends.
type world struct {
	cluster
	session  *Session
	backends []*Backend
	feed     *fakeFeed
	// choose makes each decision that is not the session's: it returns a number below n.
	choose func(n int) int

	toSession, toClient []byte
	held                int // the index of the session's backend
	wantsBackend, full  bool
	reason              Reason
	wantsCatalog, wakes bool
	finished            bool
	faults              []string
}

func newModelBackend(id uint32) *Backend {
	return NewBackend(backend.Login{ProcessID: id, Parameters: map[string]string{"client_encoding": "UTF8", "server_encoding": "UTF8"}})
}

func newWorld(choose func(n int) int) *world {
	w := &world{choose: choose, feed: &fakeFeed{passAt: -1}}
	for id := range uint32(2) {
		w.connect(100 + id)
		w.backends = append(w.backends, newModelBackend(100+id))
	}
	w.session = New(w, client.Config{Limits: client.Limits{Channels: 100, Statements: 100, StatementCache: 3}, Pool: &client.Shared{}, Catalog: &catalog.Reader{}, Texts: &prepared.Texts{}, User: "u"})
	w.session.Advance()
	w.run()
	w.toClient = nil
	return w
}

func (w *world) take() *Backend {
	w.held, w.wantsBackend = w.choose(2), false
	return w.backends[w.held]
}

func (w *world) Acquire(Want) *Backend {
	if w.wantsBackend = w.choose(2) == 1; w.wantsBackend {
		return nil
	}
	return w.take()
}

func (w *world) StopWaiting() bool {
	w.wantsBackend = false
	return true
}

func (w *world) Release(fate Fate) {
	p := w.processes[w.held]
	p.in = bytes.TrimPrefix(p.in, wire.Append(nil, 'H')) // unlike Postgres, a process answers without waiting for it
	if fate == Reuse && (len(p.channels)+len(p.in)+len(p.out) > 0 || p.status != 'I' || p.skipping) {
		w.faults = append(w.faults, "a backend was given back in use")
	}
	if fate != Reuse {
		*p = process{cluster: p.cluster, id: p.id, status: 'I', channels: map[string]bool{}}
		w.backends[w.held] = newModelBackend(p.id)
	}
}

func (w *world) Subscribe() channels.Feed {
	w.feed = &fakeFeed{channels: map[string]bool{}, passAt: -1, log: &w.log, position: len(w.log)}
	return w.feed
}

func (w *world) Flush() bool {
	if w.session.Out.Len() > 0 {
		w.toClient, w.full = append(w.toClient, w.session.Out.Bytes()...), w.choose(4) == 3
	}
	w.session.Out.Reset()
	return !w.full
}

func (w *world) Exhausted() bool                   { return false }
func (w *world) Contended() bool                   { return w.choose(2) == 1 }
func (w *world) Welcome() (uint32, []byte)         { return clientID, []byte("1234") }
func (w *world) Announce(Announcement)             {}
func (w *world) Disconnect(reason Reason, _ error) { w.reason = reason }
func (w *world) AwaitCatalog()                     { w.wantsCatalog = true }
func (w *world) AwaitTypes()                       { w.wantsCatalog = true }
func (w *world) Signal(uint32, wire.Signal)        {}
func (w *world) WakeAfter(time.Duration)           { w.wakes = true }
func (w *world) Finished()                         { w.finished = true }

// cut takes a piece of any size from the start of data.
func (w *world) cut(data *[]byte) []byte {
	size := len(*data) - w.choose(2)*w.choose(len(*data))
	piece := (*data)[:size]
	*data = (*data)[size:]
	return piece
}

// run plays events, in an order of choose's, until none is left.
func (w *world) run() {
	for {
		s, f, p := w.session, w.feed, w.processes[w.held]
		if w.Flush(); s.backend != nil {
			p.in = append(p.in, s.backend.Out.Bytes()...)
			s.backend.Out.Reset()
		}
		var events []func()
		when := func(possible bool, event func()) {
			if possible {
				events = append(events, event)
			}
		}
		when(len(w.toSession) > 0, func() { s.FromClient(w.cut(&w.toSession)) })
		when(w.wantsBackend, func() { s.Attach(w.take()) })
		when(w.wantsCatalog, func() { w.wantsCatalog = false; s.CatalogRead() })
		when(w.full, func() { w.full = false; s.Advance() })
		when(s.backend != nil && len(p.out) > 0, func() { s.FromBackend(w.cut(&p.out)) })
		if len(p.in) >= wire.HeaderSize {
			_, size := wire.Header(p.in)
			when(len(p.in) >= size, func() { p.step() })
		}
		when(f.channels != nil && f.position < len(w.log), func() {
			n := w.log[f.position]
			if f.position++; n.sender == f.own[0] {
				n.sender = f.own[1]
			}
			if f.channels[n.channel] {
				f.queue = append(f.queue, n)
				s.Advance()
			}
		})
		when(f.passAt >= 0 && f.position >= f.passAt, func() {
			for _, name := range f.joining {
				f.channels[name] = true
			}
			f.passAt = -1
			s.FeedPassed(nil)
		})
		when(w.wakes && s.waiting == forFeed && s.backend != nil, func() { w.wakes = false; s.Wake() })
		if len(events) == 0 {
			return
		}
		events[w.choose(len(events))]()
	}
}
