package auth

import (
	"sync"
	"time"
)

const (
	// busyAfter is how many look-ups in a row, each within the last one's life, must agree before one is trusted.
	// So only logins that come often enough for it to matter can meet an answer that is out of date.
	busyAfter = 100
	// maxRecent is the size at which the cache is emptied.
	maxRecent = 4096
)

// recent holds the look-ups that logins may trust for a while. The zero value is empty.
type recent struct {
	mu      sync.Mutex
	answers map[question]streak
}

type streak struct {
	entry      entry
	generation uint64 // of the upstream
	length     int
}

func (r *recent) recall(q question, generation uint64, life time.Duration) (entry, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	last := r.answers[q]
	return last.entry, last.length >= busyAfter && last.generation == generation && time.Since(last.entry.seen) < life
}

// keep takes an answer that has let a client in.
func (r *recent) keep(q question, generation uint64, life time.Duration, found entry) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.answers == nil || len(r.answers) >= maxRecent {
		r.answers = map[question]streak{}
	}
	last := r.answers[q]
	if !found.seen.After(last.entry.seen) {
		return
	}
	fresh := found.seen.Sub(last.entry.seen) < 2*life
	last.entry.seen, last.entry.configStamp = found.seen, found.configStamp // each connection has its own stamp
	if last.entry != found || !fresh {
		last.length = 0
	}
	r.answers[q] = streak{found, generation, last.length + 1}
}

func (r *recent) forget(q question) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.answers, q)
}
