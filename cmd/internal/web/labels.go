package web

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
)

const (
	maxLabelSets  = 200
	overflowLabel = "(other)"
)

// labelLimit bounds the series made from names that users choose. The first
// maxLabelSets names get series of their own, and the rest share one. A name
// keeps its side for as long as it appears in every scrape, so that counters do not jump.
type labelLimit struct {
	previous, current map[[2]string]bool // whether a name has its own series
	own               int
}

func (l *labelLimit) labels(first, second string) (string, string) {
	name := [2]string{first, second}
	own, known := l.previous[name]
	if !known && l.own < maxLabelSets {
		own = true
		l.own++
	}
	if l.current == nil {
		l.current = map[[2]string]bool{}
	}
	if l.current[name] = own; !own {
		return overflowLabel, overflowLabel
	}
	return monitor.Printable(first), monitor.Printable(second)
}

func (l *labelLimit) endScrape() {
	for name, own := range l.previous {
		if _, stays := l.current[name]; own && !stays {
			l.own--
		}
	}
	l.previous, l.current = l.current, nil
}

// samples merges the values that share a series.
type samples map[series]float64

type series struct {
	*metric
	labels [3]string
	count  int
}

func (s samples) add(m *metric, value float64, labels ...string) {
	key := series{metric: m}
	key.count = copy(key.labels[:], labels)
	if m.isMaximum {
		s[key] = max(s[key], value)
	} else {
		s[key] += value
	}
}

func (s samples) send(out chan<- prometheus.Metric) {
	for series, value := range s {
		out <- prometheus.MustNewConstMetric(series.description, series.kind, value, series.labels[:series.count]...)
	}
}
