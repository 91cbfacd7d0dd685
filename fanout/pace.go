package fanout

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// A full socket does not tell whose fault it is: when a publisher outruns the
// fan-out, every socket fills although each client reads all it can. What tells
// is how much the laggards take together. A crowd takes all that the machine or
// the network can carry, and is waited for; a client that has stopped or trickles
// is soon the only laggard, takes little, and is left to overflow.
const (
	// A subscriber lags once its queue holds this share of its bound.
	lagShare = 32
	// Queues are audited each time the stream has carried this share of a bound.
	auditShare = 64

	// crowdRate is the bytes per second that laggards must take together to be
	// waited for, and loneRate what suffices while nobody else is ready for more.
	crowdRate = 16 << 20
	loneRate  = 1 << 20
	// rateMemory is the time constant of a subscriber's measured rate.
	rateMemory = 500 * time.Millisecond

	// maxGrace lets a fast reader survive a hiccup: close to its bound, it may hold
	// the source up for so long. It earns that time back at crowdRate.
	maxGrace = time.Second
	// flowingPatience ends the wait for a consumer that claims to flow and never reads.
	flowingPatience = 5 * time.Second

	pauseTick = 10 * time.Millisecond
)

func (r *Router) clock() time.Duration { return time.Since(r.began) }

// pace is the state of one database's back-pressure.
type pace struct {
	unaudited int64 // bytes since the last audit
	awaited   int   // subscribers that the source waits for
	resumeAt  int   // once so few are left, it is worth asking whether they deserve it
	resume    chan struct{}
}

// advance reports whether an audit is due.
func (p *pace) advance(size int, r *Router) bool {
	p.unaudited += int64(size)
	if p.unaudited < min(r.maxSubscriberBytes.Load(), r.maxTotalBytes.Load())/auditShare &&
		r.totalBytes.Load() <= r.maxTotalBytes.Load() {
		return false
	}
	p.unaudited = 0
	return true
}

func (p *pace) await(s *Subscriber) {
	if !s.awaited {
		s.awaited = true
		p.awaited++
	}
}

func (p *pace) release(s *Subscriber) {
	if !s.awaited {
		return
	}
	s.awaited = false
	if p.awaited--; p.awaited == p.resumeAt {
		signal(p.resume)
	}
}

func (s *Subscriber) rateAt(now time.Duration) float64 {
	return s.rate * math.Exp(-float64(now-s.lastRead)/float64(rateMemory))
}

// noteRead caps the rate, so that a client that stops is not waited for long on past merit.
func (s *Subscriber) noteRead(size int) {
	now := s.db.router.clock()
	s.rate = min(s.rateAt(now)+float64(size)/rateMemory.Seconds(), 2*crowdRate)
	s.lastRead, s.neglected = now, 0
	s.grace = min(s.grace+time.Duration(size)*time.Second/crowdRate, maxGrace)
}

// regulate enforces the bounds, and blocks the source while it is too far ahead.
func (db *database) regulate() {
	db.Flush()
	db.router.shed()
	for paused := time.Duration(0); db.audit(paused); {
		began := time.Now()
		select {
		case <-db.pace.resume:
		case <-time.After(pauseTick):
		case <-db.stopped:
			return
		}
		paused = time.Since(began)
		db.router.counters.paused.Add(int64(paused))
	}
}

// audit empties the queues that are past their bound, and reports whether the
// source should wait. It has waited for paused since the last audit.
func (db *database) audit(paused time.Duration) bool {
	r := db.router
	limit := r.maxSubscriberBytes.Load()
	mark, danger := limit/lagShare, limit/2
	if r.totalBytes.Load() > r.maxTotalBytes.Load()/2 {
		mark = 0
	}
	var laggards, overflowing []*Subscriber
	var rate float64
	var unready int
	now, wait := r.clock(), false

	db.mu.Lock()
	for _, s := range db.behind {
		switch lag := s.queue.size().bytes; {
		case lag > limit:
			overflowing = append(overflowing, s)
		case s.stall == InTransaction && lag > mark:
			unready++
		case s.stall != InTransaction && lag > mark:
			laggards = append(laggards, s)
			rate += s.rateAt(now)
		}
	}
	for _, s := range overflowing {
		s.overflow(reasonOverflow)
	}
	alone := len(laggards)+unready == db.subscribers
	fast := rate >= crowdRate || alone && rate >= loneRate
	for _, s := range laggards {
		if fast || s.deservesWait(now, paused, danger) {
			db.pace.await(s)
			wait = true
		} else {
			db.pace.release(s)
		}
	}
	db.pace.resumeAt = db.pace.awaited / 2
	db.mu.Unlock()

	if len(overflowing) > 0 {
		r.log.Warn("notifications lost", "reason", reasonOverflow, "database", db.name, "subscribers", len(overflowing), "limit_bytes", limit)
	}
	return wait
}

// deservesWait judges a laggard on its own, and charges it for the last pause.
func (s *Subscriber) deservesWait(now, paused time.Duration, danger int64) bool {
	if !s.awaited {
		paused = 0
	}
	if s.stall == Flowing {
		s.neglected += paused
		return s.queued.Load() || s.neglected < flowingPatience
	}
	s.grace = max(s.grace-paused, -pauseTick)
	return s.grace > 0 && now-s.lastRead < maxGrace && s.queue.size().bytes > danger
}

// shed brings all queues together back under their bound, and an eighth further
// so that it is not needed again at once. Stalled subscribers go first, and
// among them those with the longest queues.
func (r *Router) shed() {
	limit := r.maxTotalBytes.Load()
	if r.totalBytes.Load() <= limit {
		return
	}
	r.shedding.Lock()
	defer r.shedding.Unlock()
	type candidate struct {
		*Subscriber
		stalled Stall
		lag     int64
	}
	var candidates []candidate
	for _, db := range r.allDatabases() {
		db.mu.Lock()
		for _, s := range db.behind {
			candidates = append(candidates, candidate{s, min(s.stall, SocketFull), s.queue.size().bytes})
		}
		db.mu.Unlock()
	}
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(b.stalled, a.stalled), cmp.Compare(b.lag, a.lag))
	})
	dropped := map[string]int{}
	for _, c := range candidates {
		if r.totalBytes.Load() <= limit-limit/8 {
			break
		}
		c.db.mu.Lock()
		if len(c.queue) > 0 {
			c.overflow(reasonTotalOverflow)
			dropped[c.db.name]++
		}
		c.db.mu.Unlock()
	}
	for database, count := range dropped {
		r.log.Warn("notifications lost", "reason", reasonTotalOverflow, "database", database, "subscribers", count, "limit_bytes", limit)
	}
}
