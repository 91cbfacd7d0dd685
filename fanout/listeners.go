package fanout

import (
	"slices"
	"sync"
	"time"
)

const (
	maxRecentLosses = 100
	// maxLoggedLosses bounds the lines for queues that overflow together.
	maxLoggedLosses = 20
)

// Peer says whom a Subscriber serves, for the log and the console.
type Peer struct {
	Kind string // client, stream, grpc or gateway
	ID   uint32 // a client's
	Name string // a client's application_name, or a gateway's name
	Addr string
}

// SetPeer says whom s serves.
func (s *Subscriber) SetPeer(peer Peer) {
	s.db.mu.Lock()
	defer s.db.mu.Unlock()
	s.peer = peer
}

// ListenerStats are the state of one subscriber.
type ListenerStats struct {
	Peer
	Database string
	Channels int
	Lag      int    // bytes that it has yet to read
	BehindOn string // the channel that has most of those
}

// Listeners lists the subscribers of the channels that chosen accepts, in no order. chosen must not call the Router.
func (r *Router) Listeners(chosen func(database, channel string) bool) (list []ListenerStats) {
	for _, db := range r.allDatabases() {
		wanted, listed := map[*channel]bool{}, map[*Subscriber]bool{}
		db.mu.Lock()
		for _, ch := range db.channels {
			wanted[ch] = chosen(db.name, ch.name)
		}
		for member := range db.cursors {
			if s := member.subscriber; wanted[member.channel] && !listed[s] {
				listed[s] = true
				list = append(list, s.stats())
			}
		}
		db.mu.Unlock()
	}
	return list
}

// Lagging lists the subscribers that have something to read, in no order.
func (r *Router) Lagging() (list []ListenerStats) {
	for _, db := range r.allDatabases() {
		db.mu.Lock()
		for _, s := range db.behind {
			list = append(list, s.stats())
		}
		db.mu.Unlock()
	}
	return list
}

// stats needs db.mu.
func (s *Subscriber) stats() ListenerStats {
	stats := ListenerStats{Peer: s.peer, Database: s.db.name, Channels: len(s.cursors)}
	most := 0
	for _, c := range s.queue {
		queued := int(c.channel.carried.bytes - c.next.before.bytes)
		stats.Lag += queued
		if queued > most {
			most, stats.BehindOn = queued, c.channel.name
		}
	}
	return stats
}

// RecentLoss is a queue that overflowed, or a gap, which concerns all listeners of a database and so has no Peer or Channel.
type RecentLoss struct {
	Peer
	Time          time.Time
	Reason        string // as in Loss
	Database      string
	Channel       string // the one that filled most of the queue
	Notifications int64  // 0 for a gap, where nobody knows
	Listeners     int
}

type recentLosses struct {
	mu   sync.Mutex
	list []RecentLoss // oldest first
}

func (l *recentLosses) add(losses ...RecentLoss) {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := slices.Concat(l.list, losses)
	l.list = slices.Clone(all[max(0, len(all)-maxRecentLosses):])
}

// RecentLosses returns the last 100, the newest first.
func (r *Router) RecentLosses() []RecentLoss {
	r.recent.mu.Lock()
	defer r.recent.mu.Unlock()
	list := slices.Clone(r.recent.list)
	slices.Reverse(list)
	return list
}

// reportOverflows writes to the log, so it is called with no database locked.
func (r *Router) reportOverflows(losses []RecentLoss, limit int64) {
	if len(losses) == 0 {
		return
	}
	r.recent.add(losses...)
	for _, l := range losses[:min(len(losses), maxLoggedLosses)] {
		r.log.Warn("notifications lost", "reason", l.Reason, "database", l.Database, "channel", l.Channel,
			"listener", l.Kind, "name", l.Name, "addr", l.Addr, "id", l.ID, "count", l.Notifications, "limit_bytes", limit)
	}
	if others := len(losses) - maxLoggedLosses; others > 0 {
		r.log.Warn("notifications lost", "reason", losses[0].Reason, "other_subscribers", others, "limit_bytes", limit)
	}
}
