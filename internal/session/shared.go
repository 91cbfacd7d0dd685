package session

import (
	"hash/maphash"
	"sync"
	"sync/atomic"
)

// Either table of Shared is emptied when it reaches its bound.
const (
	maxGreetings = 256
	maxParsed    = 4096
)

var seed = maphash.MakeSeed()

// Shared is what the sessions of one pool learn for each other. The zero value is ready to use.
type Shared struct {
	catalog         atomic.Pointer[catalog]
	functionsWanted atomic.Uint64
	readsSequences  atomic.Bool

	mu        sync.Mutex // guards the rest
	greetings map[string]*greeting
	parsed    map[uint64]struct{}
}

// Forget drops what was learned, for when Postgres may have changed.
func (p *Shared) Forget() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.greetings, p.parsed = nil, nil
}

func (p *Shared) greeting(asked string) *greeting {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.greetings[asked]
}

func (p *Shared) setGreeting(asked string, g *greeting) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.greetings == nil || len(p.greetings) >= maxGreetings {
		p.greetings = map[string]*greeting{}
	}
	p.greetings[asked] = g
}

func (*Shared) hash(settings string, text, types []byte) uint64 {
	return maphash.Comparable(seed, [3]uint64{maphash.String(seed, settings), maphash.Bytes(seed, text), maphash.Bytes(seed, types)})
}

func (p *Shared) noteParsed(key uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.parsed == nil || len(p.parsed) >= maxParsed {
		p.parsed = map[uint64]struct{}{}
	}
	p.parsed[key] = struct{}{}
}

func (p *Shared) hasParsed(key uint64) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	_, found := p.parsed[key]
	return found
}
