// Package conversation plays a script of several clients on Postgres and on a
// proxy in front of it, and finds the first step at which a client could tell
// the two apart. Postgres is the only source of expected results. The format is
// described in compat_tests/README.md.
package conversation

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

// Case is one script: a step a line.
type Case struct {
	File, Title string
	Lines       []string
}

// String gives the case in the format that Load reads.
func (c Case) String() string { return "== " + c.Title + "\n" + strings.Join(c.Lines, "\n") + "\n" }

// Load reads the cases of the files that match the patterns.
func Load(patterns ...string) ([]Case, error) {
	var paths []string
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(pattern) // a malformed pattern matches nothing
		if len(matches) == 0 {
			return nil, fmt.Errorf("no file matches %s", pattern)
		}
		paths = append(paths, matches...)
	}
	var cases []Case
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		file := strings.TrimSuffix(filepath.Base(path), ".cases")
		for line := range strings.Lines(string(text)) {
			line = strings.TrimSpace(line)
			switch title, starts := strings.CutPrefix(line, "== "); {
			case line == "" || line[0] == '#':
			case starts:
				cases = append(cases, Case{File: file, Title: title})
			case len(cases) == 0 || cases[len(cases)-1].File != file:
				return nil, fmt.Errorf("%s: the step %q belongs to no case", path, line)
			default:
				last := &cases[len(cases)-1]
				last.Lines = append(last.Lines, line)
			}
		}
	}
	return cases, nil
}

// step is a line of the form "who verb arguments: text".
type step struct {
	line      string
	who, verb string
	arguments []string
	text      string
}

var (
	repetition = regexp.MustCompile(`<<([^<>*]+)\*(\d+)>>`)
	rawByte    = regexp.MustCompile(`<<x([0-9A-F]{2})>>`)
	parameter  = regexp.MustCompile(`([^\s=]+)=(?:'([^']*)'|(\S*))`)
)

func parseStep(line, database string) step {
	head, text, _ := strings.Cut(line, ":")
	text = repetition.ReplaceAllStringFunc(strings.TrimSpace(text), func(match string) string {
		parts := repetition.FindStringSubmatch(match)
		count, _ := strconv.Atoi(parts[2]) // the pattern admits digits only
		return strings.Repeat(parts[1], count)
	})
	text = rawByte.ReplaceAllStringFunc(text, func(match string) string {
		value, _ := strconv.ParseUint(match[3:5], 16, 8)
		return string([]byte{byte(value)})
	})
	text = strings.ReplaceAll(strings.ReplaceAll(text, "<<nl>>", "\n"), "<<db>>", database)
	who, rest, _ := strings.Cut(head, " ")
	s := step{line: line, who: who, verb: "query", text: text}
	if words := strings.Fields(rest); len(words) > 0 {
		s.verb, s.arguments = words[0], words[1:]
	}
	return s
}

// members expands "l*3" to l0, l1 and l2.
func (s step) members() []string {
	stem, suffix, _ := strings.Cut(s.who, "*")
	count, err := strconv.Atoi(suffix)
	if err != nil {
		return []string{s.who}
	}
	names := make([]string, count)
	for i := range names {
		names[i] = stem + strconv.Itoa(i)
	}
	return names
}

// argument returns the argument at index; "-" and an absent one are empty.
func (s step) argument(index int) string {
	if index >= len(s.arguments) || s.arguments[index] == "-" {
		return ""
	}
	return s.arguments[index]
}

// parameters reads key=value pairs; a value with spaces stands in single quotes.
func (s step) parameters() (pairs []string) {
	for _, match := range parameter.FindAllStringSubmatch(s.text, -1) {
		pairs = append(pairs, match[1], match[2]+match[3])
	}
	return pairs
}
