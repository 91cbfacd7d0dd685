// Package natstest gives tests a real NATS server with JetStream. tools.mod pins its version, and keeps it out of the main module.
package natstest

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/pgherald/pgherald/internal/localpg"
	"github.com/pgherald/pgherald/internal/testkit/cmdtest"
	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

// Broker is a server on loopback that lasts as long as its test.
type Broker struct {
	URL string

	t       testing.TB
	config  string // the file's path
	process *cmdtest.Process
}

// program builds the server, unless Go's cache has it, and returns its path.
var program = sync.OnceValues(func() (string, error) {
	_, source, _, _ := runtime.Caller(0)
	build := exec.Command("go", "tool", "-C", filepath.Dir(source), "-modfile=tools.mod", "-n", "nats-server")
	build.Stderr = os.Stderr
	path, err := build.Output()
	return strings.TrimSpace(string(path)), err
})

// Start returns once the server accepts connections. The settings are further lines of its configuration file.
func Start(t testing.TB, settings ...string) *Broker {
	t.Helper()
	port, err := localpg.FreePort()
	if err != nil {
		t.Fatal(err)
	}
	address, dir := net.JoinHostPort("127.0.0.1", fmt.Sprint(port)), t.TempDir()
	b := &Broker{URL: "nats://" + address, t: t, config: filepath.Join(dir, "nats.conf")}
	config := fmt.Sprintf("listen: %q\njetstream { store_dir: %q, max_file_store: 1GB, max_memory_store: 64MB }\n", address, dir)
	if err := os.WriteFile(b.config, []byte(config+strings.Join(settings, "\n")), 0o600); err != nil {
		t.Fatal(err)
	}
	b.Restart()
	return b
}

// Stop shuts the server down and keeps its streams.
func (b *Broker) Stop() {
	if b.process != nil {
		_ = b.process.Stop() // its exit status after a signal differs between versions
		b.process = nil
	}
}

// Restart stops the server if it runs, and starts it on the same port.
func (b *Broker) Restart() {
	b.t.Helper()
	b.Stop()
	path, err := program()
	if err != nil {
		b.t.Fatalf("build nats-server: %v", err)
	}
	b.process = cmdtest.LaunchCommand(b.t, exec.Command(path, "--config", b.config))
	b.process.AwaitLog("Server is ready")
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
