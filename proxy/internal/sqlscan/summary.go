package sqlscan

import (
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

// notSummarized are far too common in functions to be worth a place in the list.
const notSummarized = DrawsSequences | Creates | Alters | SetsIdentity | CreatesIfMissing

// beyondASCII stands for all names that are not ASCII, where a query may spell one with other bytes than the catalog does.
const beyondASCII = "any name beyond ASCII"

// Learn adds what a function's source may do to the session to what is known
// of that name, and reports whether that was news.
func (f Functions) Learn(function string, source []byte) bool {
	return f.LearnUse(function, Called, source)
}

// LearnUse is Learn for a name that runs the source when it is used in that way.
func (f Functions) LearnUse(name string, use Use, source []byte) bool {
	summary, news := f.summarize(source, use, nil), false
	for _, key := range keysOf(name) {
		news = f.merge(key, summary) || news
	}
	return news
}

// keysOf returns the keys under which Functions has a name.
func keysOf(name string) []string {
	if pgtext.IsASCII(name) {
		return []string{name}
	}
	return []string{name, beyondASCII}
}

// summarize returns what a source may do, and adds the names in it to mentions unless that is nil.
func (f Functions) summarize(source []byte, use Use, mentions map[string]bool) *Result {
	outer := Scanner{functions: f, mentions: mentions}
	outer.absorb(outer.scanNested(source))
	r := &outer.result
	return &Result{Effects: r.Effects &^ notSummarized, Settings: r.Settings, Executes: r.Executes, use: use}
}

// merge adds a summary to that of a key, and reports whether that was news. It replaces
// the old one, which others may hold. Lists are sorted, so that the order of merges leaves no trace.
func (f Functions) merge(key string, summary *Result) bool {
	known := f[key]
	if known == nil {
		known = &Result{}
	}
	if summary.Plain() || known.covers(summary) {
		return false
	}
	merged := &Result{Effects: known.Effects | summary.Effects, use: known.use | summary.use}
	merged.Settings = union(known.Settings, summary.Settings)
	merged.Executes = union(known.Executes, summary.Executes)
	merged.HiddenCall = merged.Effects.Has(ReadsChannels)
	f[key] = merged
	return true
}

func (r *Result) covers(other *Result) bool {
	return other.Effects&^r.Effects == 0 && other.use&^r.use == 0 &&
		hasAll(r.Settings, other.Settings) && hasAll(r.Executes, other.Executes)
}

func hasAll(sorted, names []string) bool {
	for _, name := range names {
		if _, found := slices.BinarySearch(sorted, name); !found {
			return false
		}
	}
	return true
}

func union(a, b []string) []string {
	all := slices.Concat(a, b)
	slices.Sort(all)
	return slices.Compact(all)
}
