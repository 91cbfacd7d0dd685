// Package rewrite changes the text of a query, and hides that from the client:
// it knows which statements were added, and gives an error the position that it
// has in the client's own text.
package rewrite

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/wire"
)

// Purpose is the caller's mark on statements that it adds.
type Purpose uint8

// Edits are the changes to one text. The zero value has none.
type Edits struct{ list []edit }

// edit replaces the bytes from start to end.
type edit struct {
	start, end int
	text       string
	// added counts the statements in text, which follow the statement with that index.
	index, added int
	purpose      Purpose
	// In the edited text, characters behind position have moved by distance.
	position, distance int
}

// Empty reports whether the text stays as it is.
func (e *Edits) Empty() bool { return len(e.list) == 0 }

// Replace puts text in place of the bytes from start to end.
func (e *Edits) Replace(start, end int, text string) {
	e.list = append(e.list, edit{start: start, end: end, text: text})
}

// Add puts statements behind the one that has this index and ends at that byte.
func (e *Edits) Add(index, end int, purpose Purpose, statements []string) {
	e.list = append(e.list, edit{start: end, end: end, text: ";" + strings.Join(statements, ";"), index: index, added: len(statements), purpose: purpose})
}

// Apply returns the edited text, which is in the given encoding.
func (e *Edits) Apply(text []byte, encoding string) string {
	characters := func(text []byte) int {
		if encoding == "UTF8" {
			return utf8.RuneCount(text)
		}
		return len(text)
	}
	slices.SortStableFunc(e.list, func(a, b edit) int { return a.start - b.start })
	var edited []byte
	from, position, distance := 0, 0, 0
	for i := range e.list {
		one := &e.list[i]
		edited = append(append(edited, text[from:one.start]...), one.text...)
		size := characters([]byte(one.text))
		position += characters(text[from:one.start]) + size
		distance += size - characters(text[one.start:one.end])
		one.position, one.distance, from = position, distance, one.end
	}
	return string(append(edited, text[from:]...))
}

// Added counts the statements that were put behind the one with that index.
func (e *Edits) Added(index int) (count int) {
	for _, one := range e.list {
		if one.index == index {
			count += one.added
		}
	}
	return count
}

// HasAdded reports whether some of them have that purpose.
func (e *Edits) HasAdded(index int, purpose Purpose) bool {
	return slices.ContainsFunc(e.list, func(one edit) bool { return one.index == index && one.added > 0 && one.purpose == purpose })
}

// RestorePosition returns an ErrorResponse for the text that Apply was given.
func (e *Edits) RestorePosition(frame []byte) []byte {
	return mapFields(frame, func(field []byte) []byte {
		if field[0] != 'P' {
			return field
		}
		position, _ := strconv.Atoi(string(field[1:])) // Postgres printed it
		for _, one := range slices.Backward(e.list) {
			if position > one.position {
				return strconv.AppendInt([]byte{'P'}, int64(position-one.distance), 10)
			}
		}
		return field
	})
}

var hiddenName = regexp.MustCompile(pgtext.Hidden + `\w+`)

// RestoreName returns an ErrorResponse with the client's name for a statement in place of the proxy's.
func RestoreName(frame []byte, name string) []byte {
	return mapFields(frame, func(field []byte) []byte { return hiddenName.ReplaceAllLiteral(field, []byte(name)) })
}

// mapFields leaves a malformed message as it is.
func mapFields(frame []byte, change func(field []byte) []byte) []byte {
	changed, start := wire.Begin(nil, frame[0])
	for rest := frame[wire.HeaderSize:]; len(rest) > 1; {
		field, after, ok := wire.CutString(rest)
		if !ok || len(field) == 0 {
			return frame
		}
		changed, rest = append(append(changed, change(field)...), 0), after
	}
	return wire.End(append(changed, 0), start)
}
