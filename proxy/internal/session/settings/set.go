package settings

import (
	"iter"
	"maps"
	"slices"
	"strings"
	"unique"
)

// Pair is a setting's name and value.
type Pair struct{ Name, Value string }

// Set is an immutable set of pairs that == compares in constant time. The zero value is empty.
type Set unique.Handle[string]

// end follows each name and value in a Set, sorted by name. Postgres allows it in neither.
const end = "\x00"

// Of returns the set with these values.
func Of(values map[string]string) Set {
	var joined strings.Builder
	for _, name := range slices.Sorted(maps.Keys(values)) {
		joined.WriteString(name + end + values[name] + end)
	}
	return intern(joined.String())
}

func intern(joined string) Set {
	if joined == "" {
		return Set{}
	}
	return Set(unique.Make(joined))
}

func internBytes(joined []byte) Set {
	if len(joined) == 0 {
		return Set{}
	}
	return Set(unique.Make(string(joined))) // the compiler spares this conversion its copy
}

func appendPair(joined []byte, name, value string) []byte {
	joined = append(append(joined, name...), end...)
	return append(append(joined, value...), end...)
}

// Key returns text that only equal sets share.
func (s Set) Key() string {
	if s == (Set{}) {
		return ""
	}
	return unique.Handle[string](s).Value()
}

func cutPair(joined string) (name, value, rest string) {
	if joined == "" {
		return "", "", ""
	}
	i := strings.IndexByte(joined, 0)
	j := i + 1 + strings.IndexByte(joined[i+1:], 0)
	return joined[:i], joined[i+1 : j], joined[j+1:]
}

// All yields the names and values, by name.
func (s Set) All() iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for rest := s.Key(); rest != ""; {
			var name, value string
			if name, value, rest = cutPair(rest); !yield(name, value) {
				return
			}
		}
	}
}

// Lookup returns the value of name.
func (s Set) Lookup(name string) (value string, found bool) {
	for other, value := range s.All() {
		if other == name {
			return value, true
		}
	}
	return "", false
}

// Get returns the value of name, or nothing.
func (s Set) Get(name string) string {
	value, _ := s.Lookup(name)
	return value
}

// Has reports whether name has a value.
func (s Set) Has(name string) bool {
	_, found := s.Lookup(name)
	return found
}

// Len counts the pairs.
func (s Set) Len() int { return strings.Count(s.Key(), end) / 2 }

// Values returns a map that the caller may change.
func (s Set) Values() map[string]string { return maps.Collect(s.All()) }

// With returns the set in which name has that value.
func (s Set) With(name, value string) Set {
	before, after := s.around(name)
	var buffer [1024]byte // a set that exists already then costs no allocation
	joined := append(buffer[:0], before...)
	return internBytes(append(appendPair(joined, name, value), after...))
}

// Without returns the set in which name has no value.
func (s Set) Without(name string) Set {
	before, after := s.around(name)
	if len(before)+len(after) == len(s.Key()) {
		return s
	}
	return intern(before + after)
}

// around returns the pairs that sort before name, and those after it.
func (s Set) around(name string) (before, after string) {
	joined := s.Key()
	for rest := joined; rest != ""; rest = after {
		var other string
		if other, _, after = cutPair(rest); other >= name {
			if other != name {
				after = rest
			}
			return joined[:len(joined)-len(rest)], after
		}
	}
	return joined, ""
}

// only returns the set of the pairs that are chosen.
func (s Set) only(chosen func(name, value string) bool) Set {
	var buffer [256]byte
	joined := buffer[:0]
	for name, value := range s.All() {
		if chosen(name, value) {
			joined = appendPair(joined, name, value)
		}
	}
	if len(joined) == len(s.Key()) {
		return s
	}
	return internBytes(joined)
}

// Changes yields the pairs of s that from lacks, or has with another value.
func (s Set) Changes(from Set) iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		// Most pairs are the same, and the comparison of what is left of both ends the search early.
		for rest, old := s.Key(), from.Key(); rest != "" && rest != old; {
			name, value, after := cutPair(rest)
			if pair := rest[:len(rest)-len(after)]; strings.HasPrefix(old, pair) {
				rest, old = after, old[len(pair):]
				continue
			}
			oldName, _, oldAfter := cutPair(old)
			if old != "" && oldName <= name {
				if old = oldAfter; oldName < name {
					continue
				}
			}
			if rest = after; !yield(name, value) {
				return
			}
		}
	}
}
