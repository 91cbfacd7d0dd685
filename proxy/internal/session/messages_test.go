package session

import (
	"encoding/binary"
	"fmt"

	"github.com/pgherald/pgherald/wire"
)

const zero = "\x00\x00"

var syncMessage = wire.Append(nil, 'S')

func query(sql string) []byte { return wire.Append(nil, 'Q', sql, end) }

func parse(name, sql string) []byte { return wire.Append(nil, 'P', name, end, sql, end, zero) }

func bindAndExecute(name string) []byte {
	return wire.Append(wire.Append(nil, 'B', end, name, end, zero, zero, zero), 'E', end, zero, zero)
}

func extended(sql string) []byte { return append(parse("", sql), bindAndExecute("")...) }

// transcript lists the whole messages for the client with that id, with the notifications that precede each ReadyForQuery
// moved right in front of it. Of an error it keeps the code, and of a notification's sender whether it is that client.
func transcript(data []byte, id uint32) (lines []string) {
	var notes []string
	for len(data) >= wire.HeaderSize {
		kind, size := wire.Header(data)
		if size > len(data) {
			return append(lines, fmt.Sprintf("a part of %q", data))
		}
		body := data[wire.HeaderSize:size]
		data = data[size:]
		switch kind {
		case 'A':
			notes = append(notes, fmt.Sprintf("A own=%v %q", binary.BigEndian.Uint32(body) == id, body[4:]))
		case 'E':
			lines = append(lines, errorLine(body))
		case 'Z':
			lines, notes = append(append(lines, notes...), "Z "+string(body)), nil
		default:
			lines = append(lines, fmt.Sprintf("%c %q", kind, body))
		}
	}
	return append(lines, notes...)
}

func errorLine(body []byte) string {
	err := decodeError(body)
	if err.Severity == "FATAL" {
		return "FATAL " + err.Code
	}
	return "E " + err.Code
}
