package web

import (
	"context"
	"errors"
	"log"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/pgherald/pgherald/cmd/internal/monitor"
	"github.com/pgherald/pgherald/cmd/internal/relaymetrics"
)

func metricsHandler(sites Sites, errorLog *log.Logger) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), serverCollector{sites[0].Monitor},
	)
	for _, s := range sites {
		m := s.Monitor
		relaymetrics.InCluster(registry, m.Cluster).MustRegister(
			relaymetrics.Collector(m.Relays...), &collector{monitor: m, finished: newFinishedJobs()},
		)
	}
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorLog: errorLog, ErrorHandling: promhttp.ContinueOnError, MaxRequestsInFlight: 8})
}

// metric is one family. A name that ends in _total is a counter; one that has "oldest" or "max" in it is a maximum, not a sum.
type metric struct {
	description *prometheus.Desc
	kind        prometheus.ValueType
	isMaximum   bool
}

var allMetrics []*metric

func declare(name, help string, labels ...string) *metric {
	m := &metric{prometheus.NewDesc("pgherald_"+name, help, labels, nil), prometheus.GaugeValue, strings.Contains(name, "oldest") || strings.Contains(name, "max")}
	if strings.HasSuffix(name, "_total") {
		m.kind = prometheus.CounterValue
	}
	allMetrics = append(allMetrics, m)
	return m
}

var (
	buildInfo   = declare("build_info", "Always 1.", "version")
	draining    = declare("draining", "1 after SIGTERM.")
	postgresUp  = declare("postgres_up", "1 if Postgres answered the latest probe.")
	queueUsage  = declare("postgres_notification_queue_usage_ratio", "The share of Postgres's notification queue that is in use; at 1, NOTIFY fails.")
	clients     = declare("clients", "Client connections.")
	pinned      = declare("pinned_clients", "Clients whose session state keeps them on one backend.")
	disconnects = declare("disconnects_total", "Clients that have gone, by the reason in the log.", "reason")

	serverConnections = declare("server_connections", "Connections to Postgres of the kind pooled or service.", "kind")
	serverLimit       = declare("server_connections_limit", "The bound on them together, from max_server_connections or max_connections.")

	poolClients = declare("pool_clients", "Clients of a pool that are active or waiting.", "database", "user", "state")
	poolServers = declare("pool_servers", "Backends of a pool that are active, idle or in login.", "database", "user", "state")
	poolSize    = declare("pool_size", "The most backends that a pool may have.", "database", "user")
	poolPaused  = declare("pool_paused", "1 between PAUSE and RESUME.", "database", "user")
	poolUnsure  = declare("pool_unsure", "1 while backends are scrubbed between clients because the list of functions cannot be trusted.", "database", "user")
	poolMaxWait = declare("pool_max_wait_seconds", "How long the first waiting client has waited.", "database", "user")

	transactions    = declare("transactions_total", "Transactions relayed.", "database")
	queries         = declare("queries_total", "Queries relayed.", "database")
	assignments     = declare("server_assignments_total", "How often a backend was given to a client.", "database")
	answered        = declare("statements_answered_total", "Statements that the proxy has answered without a backend.", "database")
	settingsApplied = declare("settings_applied_total", "How often a backend was given a client's settings.", "database")
	readBacks       = declare("read_backs_total", "Queries of the proxy's for what a transaction has left on its backend.", "database")
	received        = declare("received_bytes_total", "Bytes from clients.", "database")
	sent            = declare("sent_bytes_total", "Bytes to clients.", "database")
	transactionTime = declare("transaction_seconds_total", "Time that clients have spent in transactions.", "database")
	waitTime        = declare("wait_seconds_total", "Time that clients have waited for backends.", "database")

	listeners     = declare("listeners", "Clients, gateways, gRPC calls and streams that listen.", "database")
	channels      = declare("channels", "Channels that have listeners.", "database")
	notifications = declare("notifications_received_total", "Notifications from Postgres or the hub.")
	deliveries    = declare("notifications_delivered_total", "Notifications passed on, counted for each listener.")
	losses        = declare("notification_losses_total", "How often a listener was told that it had lost notifications.", "reason")
	queuedBytes   = declare("notification_queued_bytes", "Notifications that wait for listeners; max_total_lag bounds this.")
	maxLag        = declare("listener_max_lag_bytes", "Notifications that wait for the slowest client; max_client_lag bounds this.")

	gatewaySessions = declare("gateway_sessions", "On a hub: pairs of gateway and database that are connected, or away and able to resume.", "state")
	gatewayLag      = declare("gateway_max_lag_bytes", "On a hub: the most that one session has yet to acknowledge; grpc_replay_size bounds this.")
	hubUp           = declare("hub_up", "On a gateway: 1 if it reaches a hub.")

	streams        = declare("event_streams", "Browsers' streams.")
	streamResumes  = declare("event_stream_resumes_total", "Streams that began with a cursor.")
	streamResets   = declare("event_stream_resets_total", "How often a stream was told to load its state again: pruned, rewound or unknown.", "reason")
	streamRefusals = declare("event_stream_refusals_total", "Requests for a stream that were refused, by HTTP status.", "status")

	jobs              = declare("jobs", "Jobs by state. ready, waiting, blocked and suspended are parts of pending.", "database", "queue", "state")
	oldestReady       = declare("jobs_oldest_ready_seconds", "How long a ready job has waited for a worker.", "database", "queue")
	oldestTransaction = declare("jobs_oldest_transaction_seconds", "The age of the oldest transaction, which keeps vacuum from clearing the queues.", "database")
	jobsUp            = declare("jobs_up", "1 if every database with the job schema gave its figures.")

	messages       = declare("messages_total", "Messages of pgherald.notify and pgherald.publish that the scheduler has delivered.", "database")
	messagesStaged = declare("messages_staged", "Such messages that are committed, and wait for the scheduler.", "database")
	oldestStaged   = declare("messages_oldest_staged_seconds", "The age of the oldest message that waits for the scheduler.", "database")
)

// collector reads one cluster's counters at each scrape, so that metrics cost the relay nothing.
type collector struct {
	monitor  *monitor.Monitor
	finished *finishedJobs // under mu

	mu                                       sync.Mutex // held for a scrape
	pools, databases, listened, jobs, queues labelLimit
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	c.finished.describe(out)
	for _, m := range allMetrics {
		if !slices.Contains(serverMetrics, m) {
			out <- m.description
		}
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	c.mu.Lock()
	defer c.mu.Unlock()
	values := samples{}
	c.collectServer(values)
	c.collectHosts(values)
	c.collectPools(values)
	c.collectHistograms(out)
	c.collectNotifications(values)
	c.collectGateways(values)
	c.collectJobs(values)
	c.finished.collect(out)
	for _, limit := range []*labelLimit{&c.pools, &c.databases, &c.listened, &c.jobs, &c.queues} {
		limit.endScrape()
	}
	values.send(out)
}

func (c *collector) collectServer(values samples) {
	postgres := c.monitor.Postgres()
	values.add(postgresUp, oneIf(postgres.Err == nil))
	if postgres.Err == nil {
		values.add(queueUsage, postgres.QueueUsage)
	}
	values.add(pinned, 0)
	values.add(maxLag, 0)
	for _, client := range c.monitor.Clients() {
		values.add(pinned, oneIf(client.Pinned != ""))
		values.add(maxLag, float64(client.Lag))
	}
}

func (c *collector) collectPools(values samples) {
	proxy := c.monitor.Report()
	values.add(serverConnections, float64(proxy.Backends), "pooled")
	values.add(serverConnections, float64(proxy.ServiceConnections), "service")
	values.add(serverLimit, float64(proxy.MaxServerConnections))
	for _, p := range proxy.Pools {
		database, user := c.pools.labels(p.Database, p.User)
		values.add(poolClients, float64(p.ClientsActive), database, user, "active")
		values.add(poolClients, float64(p.ClientsWaiting), database, user, "waiting")
		values.add(poolServers, float64(p.ServersActive), database, user, "active")
		values.add(poolServers, float64(p.ServersIdle), database, user, "idle")
		values.add(poolServers, float64(p.ServersLogin), database, user, "login")
		values.add(poolSize, float64(p.Size), database, user)
		values.add(poolPaused, oneIf(p.Paused), database, user)
		values.add(poolUnsure, oneIf(p.Isolation == "unsure"), database, user)
		values.add(poolMaxWait, p.MaxWait.Seconds(), database, user)
	}
	for _, d := range proxy.Databases {
		database, _ := c.databases.labels(d.Name, "")
		values.add(transactions, float64(d.Transactions), database)
		values.add(queries, float64(d.Queries), database)
		values.add(assignments, float64(d.Assignments), database)
		values.add(answered, float64(d.Answered), database)
		values.add(settingsApplied, float64(d.SettingsApplied), database)
		values.add(readBacks, float64(d.ReadBacks), database)
		values.add(received, float64(d.Received), database)
		values.add(sent, float64(d.Sent), database)
		values.add(transactionTime, d.TransactionTime.Seconds(), database)
		values.add(waitTime, d.WaitTime.Seconds(), database)
		collectReads(values, d, database)
	}
}

func (c *collector) collectNotifications(values samples) {
	stats := c.monitor.Router.Stats()
	values.add(notifications, float64(stats.Received))
	values.add(deliveries, float64(stats.Delivered))
	values.add(queuedBytes, float64(stats.QueuedBytes))
	for reason, count := range stats.Losses {
		values.add(losses, float64(count), reason)
	}
	for _, d := range stats.Databases {
		database, _ := c.listened.labels(d.Name, "")
		values.add(listeners, float64(d.Subscribers), database)
		values.add(channels, float64(d.Channels), database)
	}
}

func (c *collector) collectGateways(values samples) {
	if uplink := c.monitor.Uplink; uplink != nil {
		values.add(hubUp, oneIf(uplink.Reachable()))
	}
	if c.monitor.Hub == nil {
		return
	}
	values.add(gatewaySessions, 0, "connected")
	values.add(gatewaySessions, 0, "away")
	values.add(gatewayLag, 0)
	for _, g := range c.monitor.Gateways() {
		values.add(gatewaySessions, oneIf(g.Connected), "connected")
		values.add(gatewaySessions, oneIf(!g.Connected), "away")
		values.add(gatewayLag, float64(g.BufferedBytes))
	}
}

func (c *collector) collectJobs(values samples) {
	databases, err := c.monitor.Queues(context.Background())
	err = errors.Join(err, c.finished.update(c.monitor.Jobs, databases))
	values.add(jobsUp, oneIf(err == nil))
	for _, d := range databases {
		if d.ReportedElsewhere {
			continue
		}
		database, _ := c.jobs.labels(d.Database, "")
		values.add(oldestTransaction, d.OldestTransaction.Seconds(), database)
		if m := d.Channels; m != nil {
			values.add(messages, float64(m.Delivered), database)
			values.add(messagesStaged, float64(m.Staged), database)
			values.add(oldestStaged, m.OldestStaged.Seconds(), database)
		}
		for _, q := range d.Queues {
			database, queue := c.queues.labels(d.Database, q.Queue)
			values.add(jobs, float64(q.Pending), database, queue, "pending")
			values.add(jobs, float64(q.Ready), database, queue, "ready")
			values.add(jobs, float64(q.Waiting), database, queue, "waiting")
			values.add(jobs, float64(q.Blocked), database, queue, "blocked")
			values.add(jobs, float64(q.Suspended), database, queue, "suspended")
			values.add(jobs, float64(q.InProgress), database, queue, "in_progress")
			values.add(jobs, float64(q.Failed), database, queue, "failed")
			values.add(oldestReady, q.OldestReady.Seconds(), database, queue)
		}
	}
}

func oneIf(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}
