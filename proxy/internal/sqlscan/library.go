package sqlscan

import (
	"maps"
	"reflect"
	"slices"
)

// Source is code that the use of a name runs. Its fields must not change while a Library has it.
type Source struct {
	Name string
	Use  Use
	Text string
	// Effects are those that it has beyond what Text shows.
	Effects Effects
	// Closed is set if the names in Text are to be ignored, because other sources stand for them.
	Closed bool

	mentions    []string
	indexed     bool // mentions is known
	contributes bool // it had an effect when it was last scanned
	queued      bool
}

// Library keeps the Functions of a changing set of sources. A change costs a scan of the sources
// that it adds, and of those that mention a name whose effects it touches. The zero value is empty.
type Library struct {
	functions  Functions
	byKey      sourceIndex
	byMention  sourceIndex
	queue      []*Source
	touched    map[string]bool // the keys in which functions may differ from published
	published  Functions
	totalScans int
}

type sourceIndex map[string]map[*Source]struct{}

func (index sourceIndex) add(keys []string, source *Source) {
	for _, key := range keys {
		if index[key] == nil {
			index[key] = map[*Source]struct{}{}
		}
		index[key][source] = struct{}{}
	}
}

func (index sourceIndex) remove(keys []string, source *Source) {
	for _, key := range keys {
		delete(index[key], source)
		if len(index[key]) == 0 {
			delete(index, key)
		}
	}
}

// Add adds a source.
func (l *Library) Add(source *Source) {
	if l.functions == nil {
		l.functions, l.byKey, l.byMention, l.touched = Functions{}, sourceIndex{}, sourceIndex{}, map[string]bool{}
	}
	l.byKey.add(keysOf(source.Name), source)
	l.enqueue(source)
}

// Remove takes away a source that was added.
func (l *Library) Remove(source *Source) {
	l.byKey.remove(keysOf(source.Name), source)
	l.byMention.remove(source.mentions, source)
	source.queued = false
	if source.contributes {
		l.forget(keysOf(source.Name))
	}
}

// forget drops all that may stem from the keys, to be learned anew. Subtracting would
// not do: functions that call each other would keep an effect whose origin is gone.
func (l *Library) forget(keys []string) {
	for len(keys) > 0 {
		key := keys[0]
		keys = keys[1:]
		if l.functions[key] == nil {
			continue
		}
		delete(l.functions, key)
		l.touched[key] = true
		for source := range l.byKey[key] {
			if source.contributes {
				l.enqueue(source)
			}
		}
		for source := range l.byMention[key] {
			if source.contributes {
				keys = append(keys, keysOf(source.Name)...)
			}
		}
	}
}

func (l *Library) enqueue(source *Source) {
	if !source.queued {
		source.queued = true
		l.queue = append(l.queue, source)
	}
}

// Functions returns the names whose use has an effect. The map never changes, and is the same one until the effects do.
func (l *Library) Functions() Functions {
	for len(l.queue) > 0 {
		batch := l.queue
		l.queue = nil
		for _, source := range batch {
			if source.queued {
				source.queued = false
				l.learn(source)
			}
		}
	}
	changed := l.published == nil
	for key := range l.touched {
		changed = changed || !reflect.DeepEqual(l.functions[key], l.published[key])
	}
	clear(l.touched)
	if changed {
		l.published = make(Functions, len(l.functions))
		maps.Copy(l.published, l.functions)
	}
	return l.published
}

func (l *Library) learn(source *Source) {
	summary := l.scan(source)
	summary.Effects |= source.Effects
	source.contributes = !summary.Plain()
	for _, key := range keysOf(source.Name) {
		if !l.functions.merge(key, summary) {
			continue
		}
		l.touched[key] = true
		for user := range l.byMention[key] {
			l.enqueue(user)
		}
	}
}

func (l *Library) scan(source *Source) *Result {
	l.totalScans++
	text := []byte(source.Text)
	if source.Closed {
		return Functions{}.summarize(text, source.Use, nil)
	}
	if source.indexed {
		return l.functions.summarize(text, source.Use, nil)
	}
	mentions := map[string]bool{}
	summary := l.functions.summarize(text, source.Use, mentions)
	source.mentions, source.indexed = slices.Collect(maps.Keys(mentions)), true
	l.byMention.add(source.mentions, source)
	return summary
}
