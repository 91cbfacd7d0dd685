package pool

import (
	"slices"
	"time"
)

// A change of client costs a scrub, which is a third of a short query. So a backend may wait a moment for the
// client that has released it, if that has been prompt, although others are queued.
const (
	// promptly is how soon a prompt client comes back.
	promptly = 400 * time.Microsecond
	// moment is for how long it is waited for. Where processors are scarce, it often has to wait for one itself.
	moment = 3 * time.Millisecond
	// backstop ends the holds of a pool in which nothing else happens.
	backstop = 2 * time.Millisecond
	// maxDelay is the wait in the queue up to which a prompt client may be waited for.
	maxDelay = 10 * time.Millisecond
)

// habit is what a pool has seen of a client's timing.
type habit struct {
	released time.Time
	// prompt has a bit for each of its latest returns, which is set if that was prompt.
	prompt uint8
}

func (h *habit) returned(now time.Time) {
	h.prompt <<= 1
	if now.Sub(h.released) < promptly {
		h.prompt |= 1
	}
}

// isPrompt forgives two slow returns in a row, such as a pause between requests and a hiccup.
func (h *habit) isPrompt() bool { return h.prompt&0b111 != 0 }

// hold has b wait for c, if that is likely to pay.
func (p *Pool) hold(b *Backend, c *Client, now time.Time) {
	c.habit.released = now
	if !p.trial.released(now, p.waiters.length > 0) || !c.habit.isPrompt() || p.waiters.longestWait(now) > maxDelay {
		return
	}
	b.heldFor = c
	if !p.backstopped {
		p.backstopped = true
		time.AfterFunc(backstop, p.endHolds)
	}
}

func (p *Pool) endHolds() {
	p.set.update(func(now time.Time, g *Grants) {
		p.dispatch(now, g)
		p.backstopped = slices.ContainsFunc(p.idle, func(b *Backend) bool { return b.isHeld(now) })
		if p.backstopped {
			time.AfterFunc(backstop, p.endHolds)
		}
	})
}

func (b *Backend) isHeld(now time.Time) bool { return b.heldFor != nil && now.Sub(b.since) < moment }

// lastFree returns the index of the most recently used among the idle backends that are not held, or -1.
func (p *Pool) lastFree(now time.Time) int {
	for i, b := range slices.Backward(p.idle) {
		if !b.isHeld(now) {
			return i
		}
	}
	return -1
}

// Holding saves processor time and wastes a backend's. Which of the two is scarce cannot be seen from here, so it is tried.
const (
	trialLength = 20 * time.Millisecond
	// One period in so many tries the other way: while the two are close, and once they are not.
	tryOften, trySeldom = 4, 24
	// busy is how many releases in a period make it worth having a policy at all.
	busy = 60
	// worthwhile is the gain in throughput from which backends are held.
	worthwhile = 0.03
)

// trial compares a contended pool's throughput with holding and without, in periods that follow each other.
type trial struct {
	began     time.Time
	releases  int
	contended bool // in this period
	holds     bool // in this period

	busy     bool    // in the last
	usual    float64 // the rate of the last, if that was contended and no try; or else 0
	sinceTry int
	gain     float64 // a moving average of what holding has added
}

// released counts a release, and reports whether backends are held at present.
func (t *trial) released(now time.Time, contended bool) bool {
	if length := now.Sub(t.began); length >= trialLength {
		t.next(length)
		t.began, t.releases, t.contended = now, 0, false
	}
	t.releases++
	t.contended = t.contended || contended
	return t.holds
}

func (t *trial) next(length time.Duration) {
	t.busy = t.releases >= busy && length < 2*trialLength
	if !t.busy || !t.contended {
		t.holds, t.usual = false, 0
		return
	}
	rate, preferred := float64(t.releases)/length.Seconds(), t.gain > worthwhile
	if t.holds == preferred {
		t.usual = rate
		t.sinceTry++
	} else if t.usual > 0 {
		t.learn(rate)
		t.usual, t.sinceTry = 0, 0
	}
	t.holds = t.gain > worthwhile
	if t.usual > 0 && (t.sinceTry >= trySeldom || t.sinceTry >= tryOften-1 && t.gain > -2*worthwhile && t.gain < 3*worthwhile) {
		t.holds = !t.holds
	}
}

// learn takes the rate of a try. One period is noisy, so its weight is bounded.
func (t *trial) learn(rate float64) {
	with, without := rate, t.usual
	if !t.holds {
		with, without = without, with
	}
	t.gain += (min(max(with/without-1, -0.4), 0.4) - t.gain) / 4
}
