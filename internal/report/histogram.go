package report

import "time"

// Bounds are the upper bounds of a Histogram's buckets.
var Bounds = [...]time.Duration{
	100 * time.Microsecond, 500 * time.Microsecond, time.Millisecond, 5 * time.Millisecond, 10 * time.Millisecond, 50 * time.Millisecond,
	100 * time.Millisecond, 500 * time.Millisecond, time.Second, 5 * time.Second, 30 * time.Second,
}

// Histogram counts durations. Each is in one bucket, and the last bucket has no bound.
type Histogram struct {
	Counts [len(Bounds) + 1]uint64
	Sum    time.Duration
}

// Observe counts one.
func (h *Histogram) Observe(length time.Duration) {
	bucket := 0
	for bucket < len(Bounds) && length > Bounds[bucket] {
		bucket++
	}
	h.Counts[bucket]++
	h.Sum += length
}

// Add counts those of another.
func (h *Histogram) Add(other *Histogram) {
	for bucket, count := range other.Counts {
		h.Counts[bucket] += count
	}
	h.Sum += other.Sum
}

// Count returns how many it has.
func (h *Histogram) Count() (count uint64) {
	for _, n := range h.Counts {
		count += n
	}
	return count
}
