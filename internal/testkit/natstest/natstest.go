// Package natstest gives tests a real NATS server with JetStream, in their own process.
package natstest

import (
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// Broker is a server on loopback that lasts as long as its test.
type Broker struct {
	URL string

	t       testing.TB
	options server.Options
	server  *server.Server
}

// Start returns once the server accepts connections. Each adjust may change its options.
func Start(t testing.TB, adjust ...func(*server.Options)) *Broker {
	t.Helper()
	port, err := localpg.FreePort()
	if err != nil {
		t.Fatal(err)
	}
	b := &Broker{t: t, options: server.Options{
		Host: "127.0.0.1", Port: port, JetStream: true, StoreDir: t.TempDir(), NoLog: true, NoSigs: true,
		JetStreamMaxStore: 1 << 30, JetStreamMaxMemory: 1 << 26,
	}}
	for _, change := range adjust {
		change(&b.options)
	}
	b.Restart()
	t.Cleanup(b.Stop)
	b.URL = "nats://" + b.server.Addr().String()
	return b
}

// Stop shuts the server down and keeps its streams.
func (b *Broker) Stop() {
	if b.server != nil {
		b.server.Shutdown()
		b.server.WaitForShutdown()
		b.server = nil
	}
}

// Restart stops the server if it runs, and starts it on the same port.
func (b *Broker) Restart() {
	b.t.Helper()
	b.Stop()
	started, err := server.NewServer(b.options.Clone())
	if err != nil {
		b.t.Fatal(err)
	}
	b.server = started
	started.Start()
	if !started.ReadyForConnections(pgtest.Patience) {
		b.t.Fatal("the NATS server did not start")
	}
}

// Connect returns a client that lasts until the test ends or the server stops.
func (b *Broker) Connect(options ...nats.Option) jetstream.JetStream {
	b.t.Helper()
	conn, err := nats.Connect(b.URL, append(options, nats.NoReconnect(), nats.Timeout(pgtest.Patience))...)
	if err != nil {
		b.t.Fatal(err)
	}
	b.t.Cleanup(conn.Close)
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(pgtest.Patience))
	if err != nil {
		b.t.Fatal(err)
	}
	return js
}

// Messages returns all that a stream holds, in its order.
func (b *Broker) Messages(name string, options ...nats.Option) []jetstream.Msg {
	b.t.Helper()
	stream, err := b.Connect(options...).Stream(b.t.Context(), name)
	if err != nil {
		b.t.Fatal(err)
	}
	consumer, err := stream.CreateConsumer(b.t.Context(), jetstream.ConsumerConfig{AckPolicy: jetstream.AckNonePolicy, InactiveThreshold: pgtest.Patience})
	if err != nil {
		b.t.Fatal(err)
	}
	var messages []jetstream.Msg
	for total := int(stream.CachedInfo().State.Msgs); len(messages) < total; {
		before := len(messages)
		fetched, err := consumer.Fetch(min(total-before, 1000), jetstream.FetchMaxWait(pgtest.Patience))
		if err != nil {
			b.t.Fatal(err)
		}
		for message := range fetched.Messages() {
			messages = append(messages, message)
		}
		if err := fetched.Error(); err != nil || len(messages) == before {
			b.t.Fatalf("read %d of %d messages: %v", len(messages), total, err)
		}
	}
	return messages
}
