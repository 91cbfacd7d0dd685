package web

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgherald/pgherald/internal/report"
)

var (
	waitDurations        = declare("backend_wait_seconds", "Histogram of the wait for a backend.", "database")
	transactionDurations = declare("transaction_duration_seconds", "Histogram of how long a client has kept a backend.", "database")
)

// collectHistograms adds up the databases that share a label.
func (c *collector) collectHistograms(out chan<- prometheus.Metric) {
	sums := map[string]*report.Database{}
	for _, d := range c.monitor.Report().Databases {
		database, _ := c.databases.labels(d.Name, "")
		if sums[database] == nil {
			sums[database] = &report.Database{}
		}
		sums[database].Waits.Add(&d.Waits)
		sums[database].Durations.Add(&d.Durations)
	}
	for database, sum := range sums {
		out <- constHistogram(waitDurations, &sum.Waits, database)
		out <- constHistogram(transactionDurations, &sum.Durations, database)
	}
}

func constHistogram(m *metric, h *report.Histogram, labels ...string) prometheus.Metric {
	buckets, below := map[float64]uint64{}, uint64(0)
	for i, bound := range report.Bounds {
		below += h.Counts[i]
		buckets[bound.Seconds()] = below
	}
	return prometheus.MustNewConstHistogram(m.description, h.Count(), h.Sum.Seconds(), buckets, labels...)
}
