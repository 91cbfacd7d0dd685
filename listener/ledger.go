package listener

import (
	"errors"
	"maps"
	"slices"
	"time"
)

// piece bounds the channels that a round takes from several calls, brings back after a gap, or drops. Postgres searches
// its list of channels for each one, so a round of 100,000 would take half a minute, in which nothing is heard.
const piece = 1000

// request is one call to Listen.
type request struct {
	channels []string
	done     func(error)
	made     time.Time
	alone    bool // it was part of a round that was refused
	retried  bool // it has outlived a link
}

// round is one round trip.
type round struct {
	listen, unlisten []string
	requests         []request
	restores         int // how many of the ledger's missing channels it deals with
}

// ledger decides what each round holds. It does no I/O and takes no lock.
type ledger struct {
	held     map[string]int      // references, counted once their request has succeeded
	heard    map[string]struct{} // what the link listens on
	released map[string]struct{} // channels to unlisten, unless they are wanted again by then
	queue    []request
	sent     *round   // the round under way
	missing  []string // channels that were held before the link, and that it may lack
	served   bool     // the link has answered a round
	lastUsed time.Time
}

func newLedger() ledger {
	return ledger{held: map[string]int{}, heard: map[string]struct{}{}, released: map[string]struct{}{}}
}

func (g *ledger) inUse() bool {
	return len(g.held) > 0 || len(g.queue) > 0 || g.sent != nil && len(g.sent.requests) > 0
}

func (g *ledger) hasWork() bool { return len(g.queue) > 0 || len(g.released) > 0 || len(g.missing) > 0 }

// whole reports whether the link hears every channel that is held.
func (g *ledger) whole() bool { return g.served && len(g.missing) == 0 }

// release reports whether a channel lost its last reference.
func (g *ledger) release(channels []string) (freed bool) {
	for _, channel := range channels {
		if g.held[channel]--; g.held[channel] <= 0 {
			delete(g.held, channel)
			g.released[channel] = struct{}{}
			freed = true
		}
	}
	if freed {
		g.lastUsed = time.Now()
	}
	return freed
}

// startRound returns the round to send now, or nil.
func (g *ledger) startRound(evenIfEmpty bool) *round {
	switch {
	case g.sent != nil:
		return nil
	case len(g.queue) > 0 && g.queue[0].alone:
		g.sent = g.roundFor(1)
	case g.hasWork() || evenIfEmpty:
		count := 0
		// Calls do not share the first piece: if that is refused, as on a standby, the link is of no use.
		for size := 0; count < len(g.queue) && size < piece && (g.served || len(g.missing) == 0); count++ {
			size += g.unheard(g.queue[count].channels)
		}
		g.sent = g.roundFor(count)
		g.sent.unlisten = g.takeReleased(g.sent.requests)
		g.sent.restores = min(len(g.missing), piece)
		for _, channel := range g.missing[:g.sent.restores] {
			if _, heard := g.heard[channel]; !heard && g.held[channel] > 0 {
				g.sent.listen = append(g.sent.listen, channel)
			}
		}
	}
	return g.sent
}

func (g *ledger) unheard(channels []string) (count int) {
	for _, channel := range channels {
		if _, heard := g.heard[channel]; !heard {
			count++
		}
	}
	return count
}

// roundFor takes the first count requests off the queue.
func (g *ledger) roundFor(count int) *round {
	next := &round{requests: g.queue[:count:count]}
	if g.queue = g.queue[count:]; len(g.queue) == 0 {
		g.queue = nil
	}
	for _, request := range next.requests {
		for _, channel := range request.channels {
			if _, heard := g.heard[channel]; !heard {
				next.listen = append(next.listen, channel)
			}
		}
	}
	slices.Sort(next.listen)
	next.listen = slices.Compact(next.listen)
	return next
}

// takeReleased returns the channels to unlisten in a round with these requests.
func (g *ledger) takeReleased(requests []request) (unlisten []string) {
	if len(g.released) == 0 {
		return nil
	}
	for _, request := range requests {
		for _, channel := range request.channels {
			delete(g.released, channel)
		}
	}
	for channel := range g.released {
		if len(unlisten) == piece {
			return unlisten
		}
		if _, heard := g.heard[channel]; heard && g.held[channel] == 0 {
			unlisten = append(unlisten, channel)
		}
		delete(g.released, channel)
	}
	g.released = map[string]struct{}{}
	return unlisten
}

// finishRound books a reply and returns the requests that it answers. An error
// means that the link is of no more use.
func (g *ledger) finishRound(refusal error) ([]request, error) {
	finished := g.sent
	if finished == nil {
		return nil, errors.New("the source sent a reply that was not asked for")
	}
	g.sent = nil
	if len(finished.requests) > 0 {
		g.lastUsed = time.Now()
	}
	if refusal != nil {
		return g.refuse(finished, refusal)
	}
	g.served, g.missing = true, g.missing[finished.restores:]
	for _, channel := range finished.unlisten {
		delete(g.heard, channel)
	}
	for _, channel := range finished.listen {
		g.heard[channel] = struct{}{}
	}
	for _, request := range finished.requests {
		for _, channel := range request.channels {
			g.held[channel]++
		}
	}
	return finished.requests, nil
}

func (g *ledger) refuse(refused *round, refusal error) ([]request, error) {
	if len(refused.requests) == 0 {
		return nil, refusal
	}
	for _, channel := range refused.unlisten {
		g.released[channel] = struct{}{}
	}
	for i, request := range refused.requests {
		refused.requests[i].alone = true
		for _, channel := range request.channels {
			if _, heard := g.heard[channel]; heard && g.held[channel] == 0 {
				g.released[channel] = struct{}{}
			}
		}
	}
	if len(refused.requests) == 1 && len(refused.unlisten) == 0 && refused.restores == 0 {
		return refused.requests, nil
	}
	g.queue = append(refused.requests, g.queue...)
	return nil, nil
}

// disconnect forgets the link, and queues again what it left unanswered.
func (g *ledger) disconnect() {
	if g.sent != nil {
		g.queue = append(g.sent.requests, g.queue...)
	}
	g.sent, g.served, g.missing = nil, false, slices.Collect(maps.Keys(g.held))
	g.heard, g.released = map[string]struct{}{}, map[string]struct{}{}
}

// expire takes off the queue the requests that must fail now. If mayRetry, those
// that can still be answered in time get one more link.
func (g *ledger) expire(mayRetry bool) (failed []request) {
	var kept []request
	for _, request := range g.queue {
		if mayRetry && !request.retried && time.Since(request.made) < retryAge {
			request.retried = true
			kept = append(kept, request)
		} else {
			failed = append(failed, request)
		}
	}
	g.queue = kept
	return failed
}
