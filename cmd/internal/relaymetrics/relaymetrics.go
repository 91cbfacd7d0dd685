// Package relaymetrics shows outbox relays to Prometheus. It stands apart so that
// programs that embed a relay need not link the Prometheus client.
package relaymetrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/pgherald/pgherald/jobqueue/outbox"
)

type metric struct {
	desc  *prometheus.Desc
	kind  prometheus.ValueType
	value func(outbox.Stats) float64
}

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("pgherald_relay_"+name, help, append([]string{"database", "relay"}, labels...), nil)
}

var (
	state   = describe("state", "1 for the state that the relay is in, in this process.", "state")
	states  = []string{"starting", "standby", "backfilling", "relaying", "waiting", "stopped"}
	metrics = []metric{
		{describe("events_total", "Events sent by this process."), prometheus.CounterValue,
			func(s outbox.Stats) float64 { return float64(s.Relayed) }},
		{describe("retries_total", "Failures after which this process waited to try again."), prometheus.CounterValue,
			func(s outbox.Stats) float64 { return float64(s.Retries) }},
		{describe("set_aside_rows", "Rows in pgherald.relay_set_aside."), prometheus.GaugeValue,
			func(s outbox.Stats) float64 { return float64(s.SetAside) }},
		{describe("lag_seconds", "Age of the oldest event read and not yet sent."), prometheus.GaugeValue,
			func(s outbox.Stats) float64 { return s.Lag.Seconds() }},
		{describe("lag_bytes", "WAL between the checkpoint and the server's position."), prometheus.GaugeValue,
			func(s outbox.Stats) float64 { return float64(s.LagBytes) }},
		{describe("retained_wal_bytes", "WAL that the server keeps for the slot."), prometheus.GaugeValue,
			func(s outbox.Stats) float64 { return float64(s.RetainedWALBytes) }},
		{describe("wal_warning", "1 while the slot retains too much WAL."), prometheus.GaugeValue,
			func(s outbox.Stats) float64 { return oneIf(s.Warning != "") }},
		{describe("backfill_remaining_rows", "Rows that the backfill has yet to send."), prometheus.GaugeValue,
			func(s outbox.Stats) float64 { return float64(s.BackfillTotal - s.BackfillDone) }},
	}
)

func oneIf(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}

type collector []*outbox.Relay

// Collector reads the relays' statistics at each scrape.
func Collector(relays ...*outbox.Relay) prometheus.Collector { return collector(relays) }

func (collector) Describe(out chan<- *prometheus.Desc) {
	out <- state
	for _, m := range metrics {
		out <- m.desc
	}
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	for _, relay := range c {
		stats := relay.Stats()
		for _, name := range states {
			out <- prometheus.MustNewConstMetric(state, prometheus.GaugeValue, oneIf(stats.State == name), stats.Database, stats.Name, name)
		}
		for _, m := range metrics {
			out <- prometheus.MustNewConstMetric(m.desc, m.kind, m.value(stats), stats.Database, stats.Name)
		}
	}
}

// InCluster gives the label cluster to what is registered through it, unless the name is empty.
func InCluster(registry prometheus.Registerer, cluster string) prometheus.Registerer {
	if cluster == "" {
		return registry
	}
	return prometheus.WrapRegistererWith(prometheus.Labels{"cluster": cluster}, registry)
}
