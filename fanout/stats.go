package fanout

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"
)

type counters struct {
	received, delivered atomic.Uint64
	losses              [len(reasons)]atomic.Uint64
}

// Stats are a Router's state at one moment, and its counters since it was made.
type Stats struct {
	Received    uint64            // notifications from the source
	Delivered   uint64            // notifications read by subscribers
	Losses      map[string]uint64 // subscribers told, for every Loss.Reason
	QueuedBytes int               // what Options.MaxTotalBytes bounds
	Databases   []DatabaseStats   // those with subscribers, by name

	MaxSubscriberBytes, MaxTotalBytes int // the bounds in force
}

// DatabaseStats are the state of one database's stream.
type DatabaseStats struct {
	Name                  string
	Connected             bool // false in a gap, and while no channel is held
	Subscribers, Channels int
}

// ChannelStats are the state of one channel, which exists while it has subscribers.
type ChannelStats struct {
	Database, Name string
	Subscribers    int
	Notifications  uint64 // since its first subscriber came
	QueuedBytes    int    // what its slowest subscriber has yet to read
}

// Stats takes time in proportion to the number of databases.
func (r *Router) Stats() Stats {
	stats := Stats{
		Received: r.counters.received.Load(), Delivered: r.counters.delivered.Load(),
		Losses:      map[string]uint64{},
		QueuedBytes: int(r.totalBytes.Load()),

		MaxSubscriberBytes: int(r.maxSubscriberBytes.Load()), MaxTotalBytes: int(r.maxTotalBytes.Load()),
	}
	for i, reason := range reasons {
		stats.Losses[reason] = r.counters.losses[i].Load()
	}
	for _, db := range r.allDatabases() {
		db.mu.Lock()
		stats.Databases = append(stats.Databases, DatabaseStats{db.name, db.listener.Connected(), db.subscribers, len(db.channels)})
		db.mu.Unlock()
	}
	slices.SortFunc(stats.Databases, func(a, b DatabaseStats) int { return cmp.Compare(a.Name, b.Name) })
	return stats
}

// Channels lists every channel, by database and name.
func (r *Router) Channels() []ChannelStats {
	var list []ChannelStats
	for _, db := range r.allDatabases() {
		db.mu.Lock()
		for _, ch := range db.channels {
			stats := ChannelStats{Database: db.name, Name: ch.name, Subscribers: ch.cursors, Notifications: uint64(ch.carried.count)}
			if ch.head != nil {
				stats.QueuedBytes = int(ch.carried.bytes - ch.head.before.bytes)
			}
			list = append(list, stats)
		}
		db.mu.Unlock()
	}
	slices.SortFunc(list, func(a, b ChannelStats) int {
		return cmp.Or(cmp.Compare(a.Database, b.Database), cmp.Compare(a.Name, b.Name))
	})
	return list
}

// Rate returns a channel's notifications a second, over the last few.
func (r *Router) Rate(database, channel string) float64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	db := r.databases[database]
	if db == nil {
		return 0
	}
	db.mu.Lock()
	defer db.mu.Unlock()
	if ch := db.channels[channel]; ch != nil {
		return ch.rateAt(time.Now())
	}
	return 0
}
