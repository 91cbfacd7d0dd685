package compat_test

// The tests of this file measure the heap of the process, so they do not run in parallel.

import (
	"bytes"
	"encoding/binary"
	"flag"
	"fmt"
	"io"
	"runtime"
	"runtime/metrics"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
	"github.com/pgherald/pgherald/fanout"
	"github.com/pgherald/pgherald/wire"
)

var hugeSize = flag.Int("huge", 96<<20, "the size in bytes of the value that must be streamed; at most 1000000000")

// limitHeap fails the test if, before it ends, the heap grows by more than limit.
func limitHeap(t *testing.T, limit uint64) {
	read := func() uint64 {
		sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
		metrics.Read(sample)
		return sample[0].Value.Uint64()
	}
	runtime.GC()
	start, done, peaks := read(), make(chan struct{}), make(chan uint64)
	go func() {
		tick := time.NewTicker(2 * time.Millisecond)
		defer tick.Stop()
		for peak := start; ; peak = max(peak, read()) {
			select {
			case <-tick.C:
			case <-done:
				peaks <- peak
				return
			}
		}
	}()
	t.Cleanup(func() {
		close(done)
		growth := <-peaks - start
		t.Logf("the heap grew by %.1f MiB", float64(growth)/(1<<20))
		if growth > limit {
			t.Errorf("that is more than %d MiB", limit>>20)
		}
	})
}

func TestSlowListenersHarmOnlyThemselves(t *testing.T) {
	const count, size, batch = 100_000, 7000, 100
	// A listener has a second to catch up, in which only the total bound limits what a fast machine can queue.
	s := newSceneIn(t, rig.Layout{Fanout: fanout.Options{MaxTotalBytes: 48 << 20}}, postgres(t), poolOf(4))
	healthy, deaf, inTransaction, neverIdle := s.connect(), s.connect(), s.connect(), s.connect()
	healthy.Run("LISTEN ch")
	deaf.Run("LISTEN ch")
	inTransaction.Run("LISTEN ch")
	inTransaction.Run("BEGIN; SELECT 1")
	neverIdle.Run("BEGIN; LISTEN ch; COMMIT; BEGIN") // its backend has run the LISTEN too
	limitHeap(t, 128<<20)

	// The publisher stays within a few batches of the healthy listener, whose socket thus never stays full.
	publish := func(first int) {
		s.Direct.Run(fmt.Sprintf("SELECT count(pg_notify('ch', lpad(i::text, 8, '0') || repeat('x', %d))) FROM generate_series(%d, %d) i",
			size-8, first, first+batch-1))
	}
	frame := make([]byte, 1+4+4+len("ch\x00")+size+1)
	for number := range count {
		if number%batch == 0 {
			publish(number)
			_ = healthy.Conn.SetReadDeadline(time.Now().Add(rig.Patience))
		}
		if _, err := io.ReadFull(healthy.Reader, frame); err != nil || frame[0] != 'A' || string(frame[12:20]) != fmt.Sprintf("%08d", number) {
			t.Fatalf("in place of notification %d the healthy listener got %.200q (%v)", number, frame, err)
		}
	}

	requireReport(t, inTransaction.Rest(), "FATAL", "", "notifications")
	requireReport(t, neverIdle.Rest(), "FATAL", "", "notifications")
	// A full socket has no room for the FATAL, but it must end, and have no gap.
	backlog := deaf.Rest()
	for number, m := range backlog.Only("A") {
		if !strings.HasPrefix(m.Payload, fmt.Sprintf("%08d", number)) {
			t.Fatalf("in place of notification %d the deaf listener got %.8s", number, m.Payload)
		}
	}
	if last := backlog[len(backlog)-1]; last.Kind != rawclient.Closed {
		t.Errorf("the deaf listener was not closed: %v", last)
	}
	s.Direct.Until("SELECT pg_notification_queue_usage()", "0")
	healthy.Expect("SELECT 1", "1")
}

func TestHugeValuesAreStreamed(t *testing.T) {
	size := *hugeSize
	s := newScene(t, poolOf(2))
	c, other := s.connect(), s.connect()
	c.Run("LISTEN ch; CREATE TABLE t(v text)")
	length := func(n int) []byte { return binary.BigEndian.AppendUint32(nil, uint32(n)) }
	// upload sends a message that has size letters between head and tail.
	upload := func(t *testing.T, kind byte, head, tail string) {
		c.QueueBytes(append(append([]byte{kind}, length(4+len(head)+size+len(tail))...), head...))
		c.Send()
		block := bytes.Repeat([]byte{'x'}, 64<<10)
		for left := size; left > 0; left -= len(block) {
			_ = c.Conn.SetWriteDeadline(time.Now().Add(rig.Patience))
			if _, err := c.Conn.Write(block[:min(left, len(block))]); err != nil {
				t.Fatal(err)
			}
		}
		c.QueueBytes([]byte(tail))
	}
	requireLength := func(t *testing.T, reply rawclient.Messages) {
		if got := reply.Column(); reply.Err() != nil || len(got) != 1 || got[0] != strconv.Itoa(size) {
			t.Fatalf("got %.200s, want the length %d", reply, size)
		}
	}
	const limit = 32 << 20

	t.Run("row", func(t *testing.T) {
		limitHeap(t, limit)
		c.Send(query(fmt.Sprintf("SELECT repeat(repeat('x', 1000), %d)", size/1000)))
		// While the client does not read, Postgres must be held back, and others served.
		s.in(t).Direct.Until("SELECT count(*)"+proxyBackends+" AND wait_event = 'ClientWrite'", "1")
		other.In(t).Run("NOTIFY ch, 'not inside the row'")
		c.Next(1)
		if _, err := c.Reader.Discard(1 + 4 + 2 + 4); err != nil {
			t.Fatal(err)
		}
		block := make([]byte, 1000*64)
		for left := size / 1000 * 1000; left > 0; left -= len(block) {
			block = block[:min(left, len(block))]
			_ = c.Conn.SetReadDeadline(time.Now().Add(rig.Patience))
			if _, err := io.ReadFull(c.Reader, block); err != nil || bytes.Count(block, []byte{'x'}) != len(block) {
				t.Fatalf("the value is damaged %d bytes before its end (%v)", left, err)
			}
		}
		if rest := c.Replies(); rest.Err() != nil || len(rest.Only("A")) != 1 {
			t.Fatalf("behind the row came %v", rest)
		}
	})
	t.Run("parameter", func(t *testing.T) {
		limitHeap(t, limit)
		c.Replies(&pgproto3.Parse{Name: "s", Query: "SELECT octet_length($1::text)"}, &pgproto3.Sync{})
		upload(t, 'B', "\x00s\x00\x00\x00\x00\x01"+string(length(size)), "\x00\x00")
		requireLength(t, c.Replies(&pgproto3.Execute{}, &pgproto3.Sync{}))
	})
	t.Run("copy", func(t *testing.T) {
		limitHeap(t, limit)
		c.Query("COPY t FROM STDIN")
		upload(t, 'd', "", "\n")
		c.Replies(&pgproto3.CopyDone{})
		requireLength(t, c.Query("SELECT octet_length(v) FROM t"))
	})
	t.Run("literal", func(t *testing.T) {
		limitHeap(t, limit)
		size = min(size, 500_000_000) // Postgres cannot read a literal of 512 MiB
		upload(t, 'Q', "SELECT octet_length('", "')\x00")
		c.Send()
		requireLength(t, c.Next(4))
	})
}

func TestUnreadRepliesAndUnsentBodiesTakeNoMemory(t *testing.T) {
	s := newScene(t, poolOf(4))
	limitHeap(t, 48<<20)

	// Each of these announces a gigabyte and sends five bytes of it.
	for _, kind := range "QPB" {
		c := s.connect()
		c.QueueBytes(append(binary.BigEndian.AppendUint32([]byte{byte(kind)}, 1_000_000_000), "s\x00SEL"...))
		c.Send()
	}
	// This one pipelines requests that the proxy answers itself, and reads no reply.
	greedy := s.connect()
	request, err := query("UNLISTEN *").Encode(nil)
	if err != nil {
		t.Fatal(err)
	}
	requests := bytes.Repeat(request, 4096)
	for sent := 0; ; sent += len(requests) {
		_ = greedy.Conn.SetWriteDeadline(time.Now().Add(500 * time.Millisecond))
		if _, err := greedy.Conn.Write(requests); err != nil {
			break
		}
		if sent > 256<<20 {
			t.Fatal("the proxy reads without end from a client that reads nothing")
		}
	}
	greedy.Close()
	s.connect().Expect("SELECT 1", "1")
}

func TestQueriesThatWaitForABackendShareOneBound(t *testing.T) {
	const clients, size = 200, 900_000
	settings := poolOf(2)
	settings.MaxBuffered = 4 << 20
	s := newScene(t, settings)
	holders, waiting := []rig.Client{s.connect(), s.connect()}, make([]rig.Client, clients)
	for i := range waiting {
		waiting[i] = s.connect()
	}
	for _, c := range holders {
		c.Run("BEGIN")
	}
	frame := wire.Append(nil, 'Q', "SELECT length('", strings.Repeat("x", size), "')\x00")
	limitHeap(t, 80<<20)
	var sending sync.WaitGroup
	for _, c := range waiting {
		sending.Go(func() { _, _ = c.Conn.Write(frame) }) // a failure shows in the reply
	}
	s.awaitWaitingClients(clients)
	for _, c := range holders {
		c.Expect("SELECT length('"+strings.Repeat("y", size)+"'); COMMIT", fmt.Sprint(size))
	}
	sending.Wait()
	for _, c := range waiting {
		if reply := c.Next(4); fmt.Sprint(reply.Column()) != fmt.Sprint([]int{size}) {
			t.Fatalf("got %v", reply)
		}
	}
}

func TestWhileMemoryIsScarceALongMessageCanTimeOutAndAStatementStillRuns(t *testing.T) {
	settings := poolOf(1)
	settings.MaxBuffered, settings.Pool.WaitTimeout = 1, 200*time.Millisecond
	s := newScene(t, settings)
	holder, c := s.connect(), s.connect()
	long := "SELECT length('" + strings.Repeat("x", 500_000) + "')"
	holder.Run("BEGIN")
	requireReport(t, c.Query(long), "ERROR", "53300")
	holder.Run("COMMIT")
	c.Replies(&pgproto3.Parse{Query: long}, &pgproto3.Describe{ObjectType: 'S'}, &pgproto3.Sync{})
	if reply := c.Replies(&pgproto3.Bind{}, &pgproto3.Execute{}, &pgproto3.Sync{}); fmt.Sprint(reply.Column()) != "[500000]" {
		t.Fatalf("got %v", reply)
	}
	holder.Expect("SELECT 1", "1")
}
