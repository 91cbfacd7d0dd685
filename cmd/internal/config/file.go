package config

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/agnivade/levenshtein"
	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/pgherald/pgherald/cmd/internal/config/pgbouncer"
	"github.com/pgherald/pgherald/internal/textfile"
)

// file is a parsed document, and the faults found in it so far.
type file struct {
	path   string
	values map[string]any
	lines  map[string]int // by place.id
	faults []fault
}

type fault struct {
	line int
	text string
}

func (f fault) compare(other fault) int {
	return cmp.Or(cmp.Compare(f.line, other.line), cmp.Compare(f.text, other.text))
}

// place is the way from the top of the document to a value: keys, and positions in arrays counted from 1.
type place []string

func (p place) key(key string) place { return append(slices.Clip(p), key) }
func (p place) item(n int) place     { return p.key(strconv.Itoa(n)) }
func (p place) id() string           { return strings.Join(p, "\x00") }
func (p place) String() string       { return strings.Join(p, ".") }

var pgbouncerSection = regexp.MustCompile(`(?m)^\[pgbouncer\]`)

func read(path string) (*file, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the configuration: %w", err)
	}
	// Editors on Windows add a byte order mark, may write UTF-16, and end lines with CRLF, also inside strings.
	text, err = io.ReadAll(textfile.Decode(bytes.NewReader(text)))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))

	f := &file{path: path, lines: map[string]int{}}
	if err := toml.Unmarshal(text, &f.values); err != nil {
		if pgbouncerSection.Match(text) {
			return nil, fmt.Errorf("%s is PgBouncer's file; translate it with: pgherald convert %[1]s", path)
		}
		if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
			// The line itself is not quoted: it may hold a password.
			line, column := syntax.Position()
			cause := cmp.Or(strayCharacter(text, line, column), strings.TrimPrefix(err.Error(), "toml: "))
			return nil, fmt.Errorf("%s:%d: not valid TOML at column %d: %s", path, line, column, cause)
		}
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	(&lineFinder{lines: f.lines, lengths: map[string]int{}}).scan(text)
	return f, nil
}

// strayCharacter names the non-breaking space or curly quote that pasting brings, of which the parser names only the first byte.
func strayCharacter(text []byte, line, column int) string {
	lines := bytes.Split(text, []byte("\n"))
	if line > len(lines) || column > len(lines[line-1]) {
		return ""
	}
	if r, size := utf8.DecodeRune(lines[line-1][column-1:]); size > 1 {
		return fmt.Sprintf("unexpected %#U; use plain spaces and straight quotes, and quote a key that is not ASCII", r)
	}
	return ""
}

func (f *file) failf(at place, format string, args ...any) {
	// The items of a plain array have no line of their own.
	for len(at) > 1 && f.lines[at.id()] == 0 {
		at = at[:len(at)-1]
	}
	f.faults = append(f.faults, fault{f.lines[at.id()], fmt.Sprintf(format, args...)})
}

func (f *file) unknownKey(at place, known []string) {
	key, table := at[len(at)-1], at[:len(at)-1]
	if advice := pgbouncer.Translate(key, len(table) > 0, known); advice != "" && (len(table) == 0 || table[0] == "databases" || table[0] == "roles") {
		f.failf(at, "%q is PgBouncer's; %s (pgherald convert translates a whole file)", key, advice)
		return
	}
	if len(table) == 0 {
		f.failf(at, "unknown key %q; the nearest valid key is %q", key, nearest(key, known))
		return
	}
	f.failf(at, "unknown key %q in [%s]; the nearest valid key there is %q (top-level keys go above the first table)", key, table, nearest(key, known))
}

// nearest measures the edit distance as a share of the longer word, or short keys would be near to everything.
func nearest(word string, known []string) string {
	word = strings.ToLower(word)
	distance := func(key string) float64 {
		return float64(levenshtein.ComputeDistance(word, key)) / float64(max(len(word), len(key)))
	}
	return slices.MinFunc(known, func(a, b string) int { return cmp.Or(cmp.Compare(distance(a), distance(b)), cmp.Compare(a, b)) })
}

// lineFinder records where each key first stands, which toml.Unmarshal does not tell.
type lineFinder struct {
	parser  unstable.Parser
	lines   map[string]int
	lengths map[string]int // of the arrays of tables so far
}

func (l *lineFinder) scan(text []byte) {
	var table place
	for l.parser.Reset(text); l.parser.NextExpression(); {
		if expression := l.parser.Expression(); expression.Kind == unstable.KeyValue {
			l.value(l.follow(table, expression), expression.Value())
		} else {
			table = l.follow(nil, expression)
		}
	}
}

// follow walks the parts of a dotted key. A part that names an array of tables leads to its latest table.
func (l *lineFinder) follow(at place, node *unstable.Node) place {
	for parts := node.Key(); parts.Next(); {
		at = at.key(string(parts.Node().Data))
		if l.lines[at.id()] == 0 {
			l.lines[at.id()] = l.parser.Shape(parts.Node().Raw).Start.Line
		}
		if node.Kind == unstable.ArrayTable && parts.IsLast() {
			l.lengths[at.id()]++
		}
		if length := l.lengths[at.id()]; length > 0 {
			at = at.item(length)
		}
	}
	return at
}

func (l *lineFinder) value(at place, node *unstable.Node) {
	for n, children := 1, node.Children(); children.Next(); n++ {
		if child := children.Node(); node.Kind == unstable.InlineTable {
			l.value(l.follow(at, child), child.Value())
		} else {
			l.value(at.item(n), child)
		}
	}
}
