package outbox

import (
	"sync"
	"time"
)

// Stats is a relay's condition as one process sees it.
type Stats struct {
	Name        string `json:"name"`
	Database    string `json:"database"`
	Table       string `json:"table"`
	Mode        string `json:"mode"`
	Destination string `json:"destination"`
	// State is starting, standby (another process leads), backfilling,
	// relaying, waiting (to try again after Error) or stopped.
	State string `json:"state"`
	// Error is why the relay waits or has stopped.
	Error string `json:"error,omitempty"`
	// Warning is set while the slot retains too much WAL.
	Warning string `json:"warning,omitempty"`

	// Relayed counts the events that this process has sent.
	Relayed int64 `json:"relayed"`
	// Retries counts the failures after which this process waited.
	Retries int64 `json:"retries"`
	// SetAside is the number of the relay's rows in pgherald.relay_set_aside.
	SetAside int64 `json:"set_aside"`
	// Lag is the age of the oldest event that this process has read and not yet sent.
	Lag time.Duration `json:"lag_ns"`
	// LagBytes is the WAL between the checkpoint and the server's position.
	LagBytes int64 `json:"lag_bytes"`
	// RetainedWALBytes is the WAL that the server keeps for the slot.
	RetainedWALBytes int64 `json:"retained_wal_bytes"`
	// BackfillDone of BackfillTotal rows have been dealt with.
	BackfillDone  int64 `json:"backfill_done"`
	BackfillTotal int64 `json:"backfill_total"`
}

const (
	stateStarting    = "starting"
	stateStandby     = "standby"
	stateBackfilling = "backfilling"
	stateRelaying    = "relaying"
	stateWaiting     = "waiting"
	stateStopped     = "stopped"
)

// status is written by a relay's goroutines and read by anyone.
type status struct {
	mu sync.Mutex
	Stats
	oldest time.Time // when the oldest unsent event happened; zero if there is none
}

func (s *status) update(change func(*status)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(s)
}

// enter reports whether the state is a new one.
func (s *status) enter(state string, cause error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	changed := s.State != state
	s.State, s.Error = state, ""
	if cause != nil {
		s.Error = cause.Error()
	}
	switch state {
	case stateWaiting:
		s.Retries++
	case stateStandby:
		s.oldest = time.Time{}
	}
	return changed
}

// Stats returns the relay's condition without I/O. Figures that come from
// Postgres are a few seconds old.
func (r *Relay) Stats() Stats {
	r.status.mu.Lock()
	defer r.status.mu.Unlock()
	stats := r.status.Stats
	if !r.status.oldest.IsZero() {
		stats.Lag = max(time.Since(r.status.oldest), 0)
	}
	return stats
}
