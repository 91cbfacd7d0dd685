package session

import (
	"maps"
	"slices"
	"strings"
	"unique"
)

// Pair is a setting's name and value.
type Pair struct{ Name, Value string }

// pairs is an immutable set of pairs that compares in constant time. Nil is the empty set.
type pairs struct {
	list   []Pair // sorted by name
	handle unique.Handle[string]
}

func pairsOf(values map[string]string) *pairs {
	if len(values) == 0 {
		return nil
	}
	p := &pairs{list: make([]Pair, 0, len(values))}
	var joined strings.Builder
	for _, name := range slices.Sorted(maps.Keys(values)) {
		p.list = append(p.list, Pair{name, values[name]})
		joined.WriteString(name + end + values[name] + end)
	}
	p.handle = unique.Make(joined.String())
	return p
}

func (p *pairs) all() []Pair {
	if p == nil {
		return nil
	}
	return p.list
}

func (p *pairs) key() string {
	if p == nil {
		return ""
	}
	return p.handle.Value()
}

func (p *pairs) equal(other *pairs) bool {
	return p == other || p != nil && other != nil && p.handle == other.handle
}

func (p *pairs) get(name string) (value string, found bool) {
	at, found := slices.BinarySearchFunc(p.all(), name, func(pair Pair, name string) int { return strings.Compare(pair.Name, name) })
	if !found {
		return "", false
	}
	return p.list[at].Value, true
}

func (p *pairs) has(name string) bool {
	_, found := p.get(name)
	return found
}

func (p *pairs) values() map[string]string {
	values := make(map[string]string, len(p.all())+1)
	for _, pair := range p.all() {
		values[pair.Name] = pair.Value
	}
	return values
}

func (p *pairs) with(name, value string) *pairs {
	values := p.values()
	values[name] = value
	return pairsOf(values)
}
