package wire

import (
	"bytes"
	"encoding/binary"
	"fmt"
)

// HeaderSize is the length of a message's type byte and length word.
const HeaderSize = 5

// The limits of Postgres on a message's length word, which counts itself.
const (
	smallMessageLimit = 10000
	largeMessageLimit = 1<<30 - 2
)

// Header reads the header at the start of data, which must hold HeaderSize
// bytes. The size counts the whole message, header included; a size below
// HeaderSize means that the length word is invalid.
func Header(data []byte) (kind byte, size int) {
	return data[0], 1 + int(int32(binary.BigEndian.Uint32(data[1:HeaderSize])))
}

// CheckClientHeader reports whether Postgres would accept a message with this
// header from a client that has logged in.
func CheckClientHeader(kind byte, size int) error {
	limit := smallMessageLimit
	switch kind {
	case 'Q', 'P', 'B', 'F', 'd':
		limit = largeMessageLimit
	case 'C', 'D', 'E', 'H', 'S', 'X', 'c', 'f':
	default:
		return fmt.Errorf("invalid frontend message type %d", kind)
	}
	if size < HeaderSize || size-1 > limit {
		return fmt.Errorf("invalid message length %d for message type %q: it must be between 4 and %d", size-1, kind, limit)
	}
	return nil
}

// Begin appends a header whose length End fills in; start is what End needs.
func Begin(dst []byte, kind byte) (out []byte, start int) {
	return append(dst, kind, 0, 0, 0, 0), len(dst)
}

// End completes the message that Begin opened at start.
func End(dst []byte, start int) []byte {
	binary.BigEndian.PutUint32(dst[start+1:], uint32(len(dst)-start-1))
	return dst
}

// Append appends a message whose body is the given parts, joined.
func Append(dst []byte, kind byte, parts ...string) []byte {
	dst, start := Begin(dst, kind)
	for _, part := range parts {
		dst = append(dst, part...)
	}
	return End(dst, start)
}

// CutString splits data behind its first zero-terminated string. The results alias data.
func CutString(data []byte) (text, rest []byte, found bool) {
	end := bytes.IndexByte(data, 0)
	if end < 0 {
		return nil, data, false
	}
	return data[:end], data[end+1:], true
}
