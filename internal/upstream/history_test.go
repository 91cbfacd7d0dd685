package upstream

import (
	"testing"
	"time"
)

func TestLagGrowsWhileThePrimaryStandsStill(t *testing.T) {
	start := time.Now()
	var h history
	for second := range 5 {
		h.add(1, sample{asked: start.Add(time.Duration(second) * time.Second), position: 200})
	}
	now := start.Add(5 * time.Second)
	if lag := h.lag(100, now); lag != 5*time.Second {
		t.Errorf("a standby that is behind lags by %v", lag)
	}
	if lag, reached := h.lag(200, now), h.reached(200); lag != 0 || !reached.Equal(start.Add(4*time.Second)) {
		t.Errorf("one that has caught up lags by %v, and has the commits up to %v", lag, reached.Sub(start))
	}
}
