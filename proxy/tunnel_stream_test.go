package proxy

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/wire"
)

type shortReads struct {
	io.Reader
	size int
}

func (r shortReads) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(len(p), r.size)]) }

func FuzzAMessageStreamPassesEveryByteHoweverItIsCut(f *testing.F) {
	for _, size := range []int{0, 1, tunnelBuffer - 6, tunnelBuffer - 5, tunnelBuffer - 4, 3 * tunnelBuffer} {
		for _, cut := range []uint16{0, 6, 65535} {
			f.Add(wire.Append(wire.Append(wire.Append(nil, 'T'), 'D', strings.Repeat("Z", size)), 'Z', "I"), cut)
		}
	}
	f.Add([]byte("Q\x00\x00\x00\x03Z\x00\x00\x00\x05I"), uint16(2))
	f.Add([]byte("D\x00\x00\x00\x09ab"), uint16(0))
	f.Fuzz(func(t *testing.T, input []byte, cut uint16) {
		var wantKinds, kinds, output []byte
		end, whole := 0, true
		for whole && len(input)-end >= wire.HeaderSize {
			kind, size := wire.Header(input[end:])
			if size <= tunnelBuffer && size > len(input)-end {
				break
			}
			wantKinds = append(wantKinds, kind)
			if size < wire.HeaderSize || size > len(input)-end {
				size, whole = len(input)-end, false
			}
			end += size
		}
		stream := newMessageStream(shortReads{bytes.NewReader(input), int(cut) + 1}, tunnelBuffer)
		for stream.read() == nil {
			output = append(output, stream.take(func(kind byte, _ []byte) { kinds = append(kinds, kind) })...)
		}
		if !bytes.Equal(output, input[:end]) || !bytes.Equal(kinds, wantKinds) || stream.betweenMessages() != whole {
			t.Fatalf("passed %d bytes of %d, saw %q of %q, between messages: %t",
				len(output), end, kinds, wantKinds, stream.betweenMessages())
		}
	})
}
