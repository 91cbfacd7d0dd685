package rig

import (
	"bufio"
	"encoding/binary"
	"io"
	"net"
	"sync"
	"testing"
)

// Filter returns what goes on in place of a message.
type Filter func(frame []byte) []byte

// NewRelay forwards a free loopback port to addr until the test ends, message by
// message, and returns its address. Either filter may be nil. It cannot carry TLS.
func NewRelay(t testing.TB, addr string, requests, replies Filter) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	var running sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		running.Wait() // each connection ends with the proxy, which stops first
	})
	running.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", addr)
			if err != nil {
				_ = near.Close()
				continue
			}
			running.Go(func() { relay(far, near, 0, requests) })
			running.Go(func() { relay(near, far, 1, replies) })
		}
	})
	return listener.Addr().String()
}

// relay copies messages. The first has typeSize bytes ahead of its length, and the others one.
func relay(to, from net.Conn, typeSize int, filter Filter) {
	defer func() { _, _ = to.Close(), from.Close() }()
	in, out := bufio.NewReader(from), bufio.NewWriter(to)
	for ; ; typeSize = 1 {
		header, err := in.Peek(typeSize + 4)
		if err != nil {
			_ = out.Flush()
			return
		}
		frame := make([]byte, typeSize+int(binary.BigEndian.Uint32(header[typeSize:])))
		if _, err := io.ReadFull(in, frame); err != nil {
			return
		}
		if typeSize > 0 && filter != nil {
			frame = filter(frame)
		}
		if _, err := out.Write(frame); err != nil || in.Buffered() == 0 && out.Flush() != nil {
			return
		}
	}
}
