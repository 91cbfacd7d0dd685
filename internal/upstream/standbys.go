package upstream

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// patience is how long a reader waits for a standby once the primary has said how far that must replay.
const patience = 8 * time.Millisecond

var errNotAsked = errors.New("the primary has not been asked for its position yet")

// Standbys finds a standby that has every commit up to some moment.
//
// It knows of each the latest moment at which the primary's position was one that the standby has
// replayed. Readers that need a later moment wait, and share the next question to the primary.
// Comparing positions needs no knowledge of who wrote, so it also covers commits that bypass pgherald.
type Standbys struct {
	server    *Server
	followed  atomic.Bool
	questions chan struct{} // asks for a question to the primary

	mu      sync.Mutex // guards the rest, and the state of each Standby
	live    []*Standby
	faults  map[string]error // why a host is not among them, by address
	primary identity
	failure error // of the connection to the primary
	history history
	waits   []*Wait
	timer   *time.Timer // for the first of their deadlines
	turn    int
}

// Need is what a reader asks for.
type Need struct {
	// Since is the moment up to which it must see every commit.
	Since time.Time
	// Slack is by how much it has relaxed that. Questions are asked ahead so that such readers do not wait.
	Slack time.Duration
	// Only, unless nil, is the one standby that will do. It is waited for until Deadline.
	Only     *Standby
	Deadline time.Time
}

// Wait is a reader's place among those that wait.
type Wait struct {
	Need
	done   func(*Standby)
	missed uint64 // the position that it waits for, once that is known
	found  *Standby
}

func newStandbys(server *Server) *Standbys {
	return &Standbys{server: server, questions: make(chan struct{}, 1), faults: map[string]error{}, failure: errNotAsked}
}

// Standbys returns those among the DSN's hosts. There are none until Follow.
func (s *Server) Standbys() *Standbys { return s.standbys }

// Follow keeps a connection to each standby and one to the primary, until ctx ends.
func (ss *Standbys) Follow(ctx context.Context) {
	ss.followed.Store(true)
	defer ss.followed.Store(false)
	for ctx.Err() == nil {
		ss.followHostsOf(ctx, ss.server.target.Load())
	}
}

// IsFollowed reports whether Follow runs.
func (ss *Standbys) IsFollowed() bool { return ss.followed.Load() }

// followHostsOf returns when a reload has changed them.
func (ss *Standbys) followHostsOf(ctx context.Context, t *target) {
	ctx, stop := context.WithCancel(ctx)
	var followers sync.WaitGroup
	if len(t.hosts) > 1 {
		followers.Go(func() { ss.followPrimary(ctx) })
		for _, h := range t.hosts {
			followers.Go(func() { ss.followHost(ctx, h.address) })
		}
	}
	for ctx.Err() == nil && ss.server.target.Load().hasHostsOf(t) {
		pause(ctx, retryInterval)
	}
	stop()
	followers.Wait()
	ss.update(func() {
		clear(ss.faults)
		ss.history = history{}
	})
}

// Choose returns a standby that meets the need, or a wait that ends in a call of done, or neither if none
// will soon. Done gets nil in that case too. It is called with no lock held, and must not block.
func (ss *Standbys) Choose(need Need, done func(*Standby)) (*Standby, *Wait) {
	now := time.Now()
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if need.Slack > 0 && len(ss.live) > 0 && now.Sub(ss.history.latest().asked) > need.Slack/4 {
		signal(ss.questions)
	}
	if found := ss.pick(&need, now); found != nil {
		return found, nil
	}
	if !ss.mayHope(&need, now) {
		return nil, nil
	}
	wait := &Wait{Need: need, done: done}
	ss.waits = append(ss.waits, wait)
	if need.Only != nil {
		ss.armTimer(now)
	}
	signal(ss.questions)
	return nil, wait
}

// Withdraw ends a wait. It is false if that is too late, and done will be called.
func (ss *Standbys) Withdraw(wait *Wait) bool {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	i := slices.Index(ss.waits, wait)
	if i >= 0 {
		ss.waits = slices.Delete(ss.waits, i, i+1)
	}
	return i >= 0
}

// Failure says why the primary's position cannot be had, or is nil.
func (ss *Standbys) Failure() error {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	return ss.failure
}

// pick takes the standbys in turn. One that is slow to answer is still better than a primary that is away.
func (ss *Standbys) pick(need *Need, now time.Time) *Standby {
	for range ss.live {
		ss.turn = (ss.turn + 1) % len(ss.live)
		sb := ss.live[ss.turn]
		if (need.Only == sb || need.Only == nil && (ss.failure != nil || !sb.isSilent(now))) && !sb.current.Before(need.Since) {
			return sb
		}
	}
	return nil
}

func (ss *Standbys) mayHope(need *Need, now time.Time) bool {
	if !need.Deadline.IsZero() && !now.Before(need.Deadline) {
		return false
	}
	if need.Only != nil {
		return slices.Contains(ss.live, need.Only)
	}
	return ss.failure == nil && slices.ContainsFunc(ss.live, func(sb *Standby) bool { return sb.passedOver(now) == "" })
}

// update makes a change, and ends the waits that it decides.
func (ss *Standbys) update(change func()) {
	ss.mu.Lock()
	change()
	now := time.Now()
	ss.credit()
	var ended []*Wait
	ss.waits = slices.DeleteFunc(ss.waits, func(wait *Wait) bool {
		over := ss.decide(wait, now)
		if over {
			ended = append(ended, wait)
		}
		return over
	})
	ss.armTimer(now)
	ss.mu.Unlock()
	for _, wait := range ended {
		wait.done(wait.found)
	}
}

// credit brings each standby's moment up to date, and has those that are behind asked again.
func (ss *Standbys) credit() {
	needed := ss.history.latest().position
	for _, sb := range ss.live {
		if !sb.follows() {
			continue
		}
		if reached := ss.history.reached(sb.replayed); reached.After(sb.current) {
			sb.current = reached
		}
		needed = min(needed, sb.replayed)
	}
	ss.history.forgetBefore(needed)
}

// decide reports whether a wait is over.
func (ss *Standbys) decide(wait *Wait, now time.Time) bool {
	if wait.found = ss.pick(&wait.Need, now); wait.found != nil {
		return true
	}
	if latest := ss.history.latest(); wait.Deadline.IsZero() && !latest.asked.Before(wait.Since) {
		wait.Deadline, wait.missed = now.Add(patience), latest.position
	}
	if wait.missed != 0 && !now.Before(wait.Deadline) {
		for _, sb := range ss.live {
			sb.overdue = wait.missed
		}
	}
	return !ss.mayHope(&wait.Need, now)
}

func (ss *Standbys) armTimer(now time.Time) {
	var first time.Time
	for _, wait := range ss.waits {
		if !wait.Deadline.IsZero() && (first.IsZero() || wait.Deadline.Before(first)) {
			first = wait.Deadline
		}
	}
	switch {
	case first.IsZero() && ss.timer != nil:
		ss.timer.Stop()
	case first.IsZero():
	case ss.timer == nil:
		ss.timer = time.AfterFunc(first.Sub(now), func() { ss.update(func() {}) })
	default:
		ss.timer.Reset(first.Sub(now))
	}
}

func signal(wanted chan struct{}) {
	select {
	case wanted <- struct{}{}:
	default:
	}
}
