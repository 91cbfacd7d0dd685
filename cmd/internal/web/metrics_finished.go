package web

import (
	"context"
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/internal/scheduler"
)

const finishedTimeout = 5 * time.Second

var (
	durationBounds = []float64{0.01, 0.05, 0.25, 1, 5, 30, 120, 600, 3600}
	kindLabels     = []string{"database", "queue", "kind"}

	jobsFinished = prometheus.NewDesc("pgherald_jobs_finished_total", "Jobs that have completed, failed for good or been cancelled.",
		[]string{"database", "queue", "kind", "status"}, nil)
	jobRun  = prometheus.NewDesc("pgherald_job_run_seconds", "How long the last attempt of a completed or failed job took.", kindLabels, nil)
	jobWait = prometheus.NewDesc("pgherald_job_wait_seconds", "From run_at to the start, of jobs that ran once.", kindLabels, nil)
)

// finishedJobs counts, at each scrape, the jobs that have finished since the last. So workers of any language
// are counted, and pay nothing for it. The first maxLabelSets kinds have series of their own, and the rest share one.
type finishedJobs struct {
	began   scheduler.FinishedCursor
	cursors map[string]scheduler.FinishedCursor // by database
	kinds   map[[3]string]*kindTotals
}

type kindTotals struct {
	byStatus  map[string]int64
	run, wait histogram
}

type histogram struct {
	counts map[int]uint64 // by bucket
	sum    float64
}

func newFinishedJobs() *finishedJobs {
	return &finishedJobs{began: scheduler.CountFromNow(), cursors: map[string]scheduler.FinishedCursor{}, kinds: map[[3]string]*kindTotals{}}
}

func (f *finishedJobs) update(jobs *scheduler.Supervisor, databases []scheduler.Stats) (failures error) {
	ctx, cancel := context.WithTimeout(context.Background(), finishedTimeout)
	defer cancel()
	for _, d := range databases {
		if d.ReportedElsewhere {
			f.cursors[d.Database] = scheduler.CountFromNow()
			continue
		}
		since, known := f.cursors[d.Database]
		if !known {
			since = f.began
		}
		next, err := jobs.Finished(ctx, d.Database, since, durationBounds, func(group scheduler.Finished) { f.add(d.Database, group) })
		f.cursors[d.Database] = next
		failures = errors.Join(failures, err)
	}
	return failures
}

func (f *finishedJobs) add(database string, group scheduler.Finished) {
	labels := [3]string{monitor.Printable(database), group.Queue, monitor.Printable(group.Kind)}
	if f.kinds[labels] == nil && len(f.kinds) >= maxLabelSets {
		labels = [3]string{overflowLabel, overflowLabel, overflowLabel}
	}
	totals := f.kinds[labels]
	if totals == nil {
		totals = &kindTotals{
			byStatus: map[string]int64{"completed": 0, "failed": 0, "cancelled": 0},
			run:      histogram{counts: map[int]uint64{}},
			wait:     histogram{counts: map[int]uint64{}},
		}
		f.kinds[labels] = totals
	}
	totals.byStatus[group.Status] += group.Count
	totals.run.add(group.RunBucket, group.Count, group.RunSeconds)
	totals.wait.add(group.WaitBucket, group.Count, group.WaitSeconds)
}

func (h *histogram) add(bucket int, count int64, seconds float64) {
	if bucket >= 0 {
		h.counts[bucket] += uint64(count)
		h.sum += seconds
	}
}

func (h *histogram) metric(description *prometheus.Desc, labels []string) prometheus.Metric {
	var count uint64
	cumulative := map[float64]uint64{}
	for bucket, bound := range durationBounds {
		count += h.counts[bucket]
		cumulative[bound] = count
	}
	return prometheus.MustNewConstHistogram(description, count+h.counts[len(durationBounds)], h.sum, cumulative, labels...)
}

func (*finishedJobs) describe(out chan<- *prometheus.Desc) {
	out <- jobsFinished
	out <- jobRun
	out <- jobWait
}

func (f *finishedJobs) collect(out chan<- prometheus.Metric) {
	for labels, totals := range f.kinds {
		for status, count := range totals.byStatus {
			out <- prometheus.MustNewConstMetric(jobsFinished, prometheus.CounterValue, float64(count), labels[0], labels[1], labels[2], status)
		}
		out <- totals.run.metric(jobRun, labels[:])
		out <- totals.wait.metric(jobWait, labels[:])
	}
}
