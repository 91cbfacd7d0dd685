package compat_test

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgproto3/v2"

	"github.com/pgherald/pgherald/compat_tests/internal/rawclient"
	"github.com/pgherald/pgherald/compat_tests/internal/rig"
)

// watchBystander fails the test unless a client that listens, and sits in a transaction meanwhile, comes to no harm.
func (s scene) watchBystander() {
	bystander := s.connect()
	bystander.Run("LISTEN bystander")
	bystander.Run("BEGIN; SET LOCAL app.mark = 'intact'")
	s.T.Cleanup(func() {
		bystander.Expect("SHOW app.mark; COMMIT", "intact")
		s.connect().Run("NOTIFY bystander, 'unharmed'")
		bystander.Hears("unharmed")
	})
}

func TestBadStartupPackets(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(2))
	s.watchBystander()
	packet := func(parameters ...string) string {
		return string(rawclient.StartupPacket(rawclient.Version30, parameters...))
	}
	for name, bad := range map[string]struct{ bytes, code, cause string }{
		"length zero":       {"\x00\x00\x00\x00", "08P01", "length"},
		"length negative":   {"\xff\xff\xff\xff", "08P01", "length"},
		"too long":          {packet("user", "postgres", "application_name", strings.Repeat("x", 10_000)), "08P01", "length"},
		"HTTP":              {"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "08P01", "length"},
		"protocol 4":        {string(rawclient.StartupPacket(4<<16, "user", "postgres")), "0A000", "protocol"},
		"no user":           {packet("database", "postgres"), "28000", "user"},
		"name but no value": {packet("user", "postgres", "database"), "08P01", "startup packet"},
		"bad options":       {packet("user", "postgres", "options", "-c work_mem"), "42601", "work_mem"},
	} {
		t.Run(name, func(t *testing.T) {
			c := rig.Dial(t, s.Addr)
			c.QueueBytes([]byte(bad.bytes))
			requireReport(t, c.Rest(), "FATAL", bad.code, bad.cause)
		})
	}
}

// Postgres hangs up on these without a word; the proxy says why.
func TestBadMessageLengths(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(2))
	s.watchBystander()
	s.Direct.Run("CREATE TABLE t(i int)")
	for _, before := range []string{"", "LISTEN ch", "BEGIN; INSERT INTO t VALUES (1)", "COPY t FROM STDIN"} {
		for _, header := range []string{"Q\x00\x00\x00\x03", "B\xff\xff\xff\xff", "P\x7f\xff\xff\xff", "d\x40\x00\x00\x00", "S\x00\x01\x00\x00"} {
			t.Run(fmt.Sprintf("%s then %q", before, header), func(t *testing.T) {
				c := s.in(t).connect()
				c.Run(before)
				c.QueueBytes([]byte(header))
				requireReport(t, c.Rest(), "FATAL", "08P01", "length")
			})
		}
	}
	s.connect().Expect("BEGIN; LOCK t; SELECT count(*) FROM t; COMMIT", "0")
}

func conversationBytes(t *testing.T) (data []byte) {
	for _, message := range []pgproto3.FrontendMessage{
		query("LISTEN ch"),
		&pgproto3.Parse{Name: "s", Query: "SELECT set_config($1, 'leak', false)", ParameterOIDs: []uint32{25}},
		&pgproto3.Bind{PreparedStatement: "s", Parameters: [][]byte{[]byte("app.v")}},
		&pgproto3.Describe{ObjectType: 'P'}, &pgproto3.Execute{}, &pgproto3.Close{ObjectType: 'S', Name: "s"}, &pgproto3.Sync{},
		query("BEGIN; NOTIFY ch; COMMIT"),
	} {
		var err error
		if data, err = message.Encode(data); err != nil {
			t.Fatal(err)
		}
	}
	return data
}

const leftovers = "SELECT coalesce(current_setting('app.v', true), '') || (SELECT count(*) FROM pg_listening_channels())"

func TestClientVanishesAtEveryByte(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(2))
	s.watchBystander()
	next, data := s.connect(), conversationBytes(t)
	for cut := range data {
		c := s.connect()
		c.QueueBytes(data[:cut])
		c.Send()
		c.Close()
		next.Expect(leftovers, "0")
	}
}

func TestDamagedMessagesHarmNoOtherClient(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(2))
	s.watchBystander()
	next, random := s.connect(), rand.New(rand.NewPCG(1, 0))
	for range 200 {
		data := conversationBytes(t)
		for range 1 + random.IntN(3) {
			data[random.IntN(len(data))] = []byte{0, 1, 0xff, 'S', '\'', byte(random.Uint32())}[random.IntN(6)]
		}
		c := s.connect()
		c.QueueBytes(data)
		c.Send()
		_ = c.Conn.(*net.TCPConn).CloseWrite() // fails if the proxy has hung up already
		if seen := c.Rest(); seen[len(seen)-1].Text != "(closed)" {
			t.Fatalf("%q was answered with %v", data, seen)
		}
		c.Close()
		next.Expect(leftovers, "0")
	}
}

func TestMessagesSplitAtEveryByte(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(2))
	data := conversationBytes(t)
	play := func(addr string, cut int) string {
		c := rig.Connect(t, addr, s.Database)
		defer c.Close()
		c.QueueBytes(data[:cut])
		c.Send()
		s.Direct.Run("") // a round trip, so that the first part is read alone
		c.QueueBytes(data[cut:])
		c.Send()
		var seen rawclient.Messages
		for len(seen.Only("Z")) < 3 && seen.Err() == nil {
			seen = append(seen, c.Receive())
		}
		return fmt.Sprint(seen)
	}
	want := play(postgres(t), 0)
	for cut := range data {
		if got := play(s.Addr, cut); got != want {
			t.Fatalf("split at byte %d:\npostgres: %s\nproxy:    %s", cut, want, got)
		}
	}
}

func TestQueryInTheSameWriteAsTheStartupPacket(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(2))
	c := rig.Dial(t, s.Addr)
	c.QueueBytes(rawclient.StartupPacket(rawclient.Version30, "user", "postgres", "database", s.Database))
	c.Queue(query("SELECT 'early'"), &pgproto3.Terminate{})
	if seen := c.Rest(); !slices.Equal(seen.Column(), []string{"early"}) {
		t.Fatal(seen)
	}
}

func TestProtocolNegotiation(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(2))
	offer := func(version uint32, unknown ...string) string {
		body := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, version), uint32(len(unknown)))
		for _, name := range unknown {
			body = append(append(body, name...), 0)
		}
		return fmt.Sprintf("[NegotiateProtocolVersion %q]", body)
	}
	for _, want := range []struct {
		version uint32
		extra   []string
		offer   string
		keySize int
	}{
		{rawclient.Version30, nil, "[]", 4},
		{rawclient.Version32, nil, "[]", 32},
		{rawclient.Version32 + 1, nil, offer(rawclient.Version32), 32},
		{rawclient.Version30 + 9999, []string{"_pq_.new", "1"}, offer(rawclient.Version32, "_pq_.new"), 32},
		{rawclient.Version30, []string{"_pq_.new", "1"}, offer(rawclient.Version30, "_pq_.new"), 4},
	} {
		c := rig.Dial(t, s.Addr)
		seen := c.Start(want.version, append([]string{"user", "postgres", "database", s.Database}, want.extra...)...)
		if seen.Err() != nil || fmt.Sprint(seen.Only("v")) != want.offer || len(c.Key) != 4+want.keySize {
			t.Errorf("version %#x with %q: got %v and a key of %d bytes", want.version, want.extra, seen.Without("S"), len(c.Key)-4)
		}
		c.Expect("SELECT 1", "1")
	}
}

func TestCancelKeys(t *testing.T) {
	t.Parallel()
	s := newScene(t, poolOf(2))
	cancel := func(key []byte) {
		if err := rawclient.Cancel(s.Addr, key, rig.Patience); err != nil {
			t.Fatal(err)
		}
	}
	for _, version := range []uint32{rawclient.Version30, rawclient.Version32} {
		c, other := rig.Dial(t, s.Addr), rig.Dial(t, s.Addr)
		c.Start(version, "user", "postgres", "database", s.Database)
		other.Start(version, "user", "postgres", "database", s.Database)

		open := s.closeGate("gate")
		c.Send(query("TABLE gate"))
		s.awaitAtGate("gate")
		flipped := slices.Clone(c.Key)
		flipped[len(flipped)-1] ^= 1
		for _, wrong := range [][]byte{flipped, c.Key[:len(c.Key)-1], slices.Concat(c.Key, []byte{0}), slices.Concat(c.Key[:4], other.Key[4:]), other.Key} {
			_ = rawclient.Cancel(s.Addr, wrong, rig.Patience) // a key of an impossible length may be answered with an error
		}
		open()
		if err := c.Replies().Err(); err != nil {
			t.Fatalf("version %#x: after wrong keys: %v", version, err)
		}

		open = s.closeGate("gate")
		c.Send(query("TABLE gate"))
		s.awaitAtGate("gate")
		cancel(c.Key)
		requireReport(t, c.Replies(), "ERROR", "57014")
		open()
		c.Expect("SELECT 1", "1")
	}
}
