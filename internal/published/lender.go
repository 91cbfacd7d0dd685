package published

import (
	"slices"
	"sync"
	"time"
)

const (
	// loanPatience is how long a loan is safe from recall.
	loanPatience = time.Second
	// payloadOverhead is the memory of a message in a page beside its bytes.
	payloadOverhead = 32
	// SmallPayload is the size up to which a sink may keep or copy the one message that it is writing. Beyond it, see [Message.Hold].
	SmallPayload = 16 << 10
)

// lender shares the pages that feeds are working through, and keeps them under their bound.
type lender struct {
	limit   func() int64
	account func(change int64)

	mu     sync.Mutex // also guards pages and loans
	bytes  int64
	shared map[pageKey]*page
	loans  map[*loan]struct{}
}

// pageKey is equal for pages whose messages are.
type pageKey struct {
	database, channel string
	epoch, after      int64
	count             int
}

type page struct {
	key      pageKey
	payloads [][]byte
	bytes    int64
	loans    int
}

// loan is one borrower's use of a page. A nil loan has no messages.
type loan struct {
	lender *lender
	began  time.Time
	evict  func() // may be nil; makes a borrower let go who cannot simply lose the page
	page   *page  // nil once it has ended
	taken  int
}

// lend keeps payloads unless it has an equal page.
func (l *lender) lend(key pageKey, payloads [][]byte) *loan {
	l.mu.Lock()
	defer l.mu.Unlock()
	p := l.shared[key]
	if p == nil {
		p = &page{key: key, payloads: payloads}
		for _, payload := range payloads {
			p.bytes += int64(cap(payload)) + payloadOverhead
		}
	}
	return l.add(p, nil)
}

// add needs l.mu.
func (l *lender) add(p *page, evict func()) *loan {
	if p.loans == 0 {
		l.shared[p.key] = p
		l.bytes += p.bytes
		l.account(p.bytes)
	}
	p.loans++
	added := &loan{lender: l, began: time.Now(), evict: evict, page: p}
	l.loans[added] = struct{}{}
	return added
}

// remove needs l.mu.
func (l *lender) remove(ended *loan) {
	p := ended.page
	if p == nil {
		return
	}
	ended.page = nil
	delete(l.loans, ended)
	if p.loans--; p.loans == 0 {
		delete(l.shared, p.key)
		l.bytes -= p.bytes
		l.account(-p.bytes)
	}
}

// makeRoom recalls overdue loans until the pages are under their bound, and reports whether they are.
// Those go first whose borrowers lose nothing by it, and among them the oldest.
func (l *lender) makeRoom() bool {
	l.mu.Lock()
	var evictions []func()
	limit := max(l.limit(), 1)
	for _, overdue := range l.overdue(limit) {
		if l.bytes < limit {
			break
		}
		l.remove(overdue)
		if overdue.evict != nil {
			evictions = append(evictions, overdue.evict)
		}
	}
	hasRoom := l.bytes < limit
	l.mu.Unlock()
	for _, evict := range evictions {
		evict()
	}
	return hasRoom
}

// overdue needs l.mu.
func (l *lender) overdue(limit int64) []*loan {
	if l.bytes < limit {
		return nil
	}
	var harmless, evicting []*loan
	due := time.Now().Add(-loanPatience)
	for candidate := range l.loans {
		switch {
		case candidate.began.After(due):
		case candidate.evict == nil:
			harmless = append(harmless, candidate)
		default:
			evicting = append(evicting, candidate)
		}
	}
	byAge := func(a, b *loan) int { return a.began.Compare(b.began) }
	slices.SortFunc(harmless, byAge)
	slices.SortFunc(evicting, byAge)
	return append(harmless, evicting...)
}

// next returns the page's next payload, unless the page has ended or was recalled.
func (n *loan) next() (payload []byte, more bool) {
	if n == nil {
		return nil, false
	}
	n.lender.mu.Lock()
	defer n.lender.mu.Unlock()
	if n.page == nil || n.taken == len(n.page.payloads) {
		return nil, false
	}
	n.taken++
	return n.page.payloads[n.taken-1], true
}

func (n *loan) end() {
	if n == nil {
		return
	}
	n.lender.mu.Lock()
	defer n.lender.mu.Unlock()
	n.lender.remove(n)
}

// Hold keeps a payload beyond SmallPayload valid and counted until release is called, which may be more
// than once. If its room is needed and a second has passed, evict is called, and must make the holder let go.
func (m Message) Hold(evict func()) (release func()) {
	if m.loan == nil {
		return func() {}
	}
	l := m.loan.lender
	l.mu.Lock()
	defer l.mu.Unlock()
	p := m.loan.page
	if p == nil { // It was recalled just now, so this payload is counted by itself.
		p = &page{bytes: int64(cap(m.Payload))}
	}
	return l.add(p, evict).end
}
