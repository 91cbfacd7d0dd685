package upstream

import (
	"slices"
	"sort"
	"time"
)

// maxSamples is the length at which a history is thinned out, which only makes a standby seem a little older than it is.
const maxSamples = 4096

// sample says that every commit from before a moment is in the WAL up to a position.
type sample struct {
	asked    time.Time
	position uint64
	// since is when the primary was first seen at that position. The history sets it.
	since time.Time
}

// history has the samples that some standby has yet to replay. They grow in both moment and position.
type history struct {
	timeline uint32
	samples  []sample
}

func (h *history) latest() sample {
	if len(h.samples) == 0 {
		return sample{}
	}
	return h.samples[len(h.samples)-1]
}

func (h *history) add(timeline uint32, s sample) {
	if s.asked.Before(h.latest().asked) {
		return
	}
	if timeline != h.timeline { // positions repeat on a new one
		*h = history{timeline: timeline}
	}
	s.since = s.asked
	for len(h.samples) > 0 && h.latest().position >= s.position {
		s.since = h.latest().since
		h.samples = h.samples[:len(h.samples)-1]
	}
	if len(h.samples) >= maxSamples {
		for i := range maxSamples / 2 {
			h.samples[i] = h.samples[2*i]
		}
		h.samples = h.samples[:maxSamples/2]
	}
	h.samples = append(h.samples, s)
}

// within counts the samples up to a position.
func (h *history) within(position uint64) int {
	return sort.Search(len(h.samples), func(i int) bool { return h.samples[i].position > position })
}

// reached returns the latest moment whose commits are all within a position, or zero.
func (h *history) reached(position uint64) time.Time {
	if n := h.within(position); n > 0 {
		return h.samples[n-1].asked
	}
	return time.Time{}
}

// beyond returns the first sample that is not within a position.
func (h *history) beyond(position uint64) (_ sample, found bool) {
	if n := h.within(position); n < len(h.samples) {
		return h.samples[n], true
	}
	return sample{}, false
}

// lag is for how long the primary is known to have been beyond a position.
func (h *history) lag(position uint64, now time.Time) time.Duration {
	if next, found := h.beyond(position); found {
		return now.Sub(next.since)
	}
	return 0
}

// forgetBefore keeps the last sample within a position, and all later ones.
func (h *history) forgetBefore(position uint64) {
	if n := h.within(position); n > 1 {
		h.samples = slices.Delete(h.samples, 0, n-1)
	}
}
