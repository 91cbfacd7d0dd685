package web

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
)

// serverMetrics belong to no cluster.
var serverMetrics = []*metric{buildInfo, draining, clients, disconnects, streams, streamResumes, streamResets, streamRefusals}

// serverCollector reads those, through the monitor of any cluster.
type serverCollector struct{ monitor *monitor.Monitor }

func (serverCollector) Describe(out chan<- *prometheus.Desc) {
	for _, m := range serverMetrics {
		out <- m.description
	}
}

func (c serverCollector) Collect(out chan<- prometheus.Metric) {
	values, proxy := samples{}, c.monitor.Proxy.Report()
	values.add(buildInfo, 1, c.monitor.Version)
	values.add(draining, oneIf(proxy.Draining))
	values.add(clients, float64(proxy.Clients))
	for reason, count := range proxy.Disconnects {
		values.add(disconnects, float64(count), reason)
	}
	c.collectStreams(values)
	values.send(out)
}

func (c serverCollector) collectStreams(values samples) {
	if c.monitor.Events == nil {
		return
	}
	stats := c.monitor.Events.Stats()
	values.add(streams, float64(stats.Streams))
	values.add(streamResumes, float64(stats.Resumes))
	for reason, count := range stats.Resets {
		values.add(streamResets, float64(count), reason)
	}
	for status, count := range stats.Refusals {
		values.add(streamRefusals, float64(count), strconv.Itoa(status))
	}
}
