package catalog

import (
	"context"
	"maps"
	"slices"

	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

const (
	maxDepth = 32 // of relations that lead to each other
	// manyNames is how many names take about as long to look up as a large pg_depend takes to digest.
	manyNames = 1000
)

// knownNames are the functions of extensions and the system views whose effects the scanner knows by their names.
var knownNames = []string{"dblink_connect", "dblink_connect_u", "set_limit", "pg_settings", "pg_prepared_statements"}

// link is a made-up source, which says that the use of a name leads to another name.
type link struct {
	name, text string
	use        sqlscan.Use
}

// links has the ways to the names with an effect that no source shows: triggers, defaults, views, policies and the like.
type links struct {
	sources map[link]*sqlscan.Source
	digest  string // of the catalogs that sources agrees with, or ""
}

func (l *links) read(ctx context.Context, conn *connection, library *sqlscan.Library) error {
	var digest string
	if len(library.Functions()) > manyNames {
		if err := conn.query(ctx, dependenciesSQL, func(r row) { digest = r.text(0) }); err != nil {
			return err
		}
		if digest == l.digest {
			return nil
		}
	}
	l.digest = ""
	if err := l.follow(ctx, conn, library); err != nil {
		return err
	}
	l.digest = digest
	return nil
}

// follow asks for the links to all listed names, and then for those to the names that these have brought in.
func (l *links) follow(ctx context.Context, conn *connection, library *sqlscan.Library) error {
	asked := map[string]bool{}
	names := slices.AppendSeq(slices.Clone(knownNames), maps.Keys(library.Functions()))
	for depth := range maxDepth {
		found := map[link]bool{}
		err := conn.query(ctx, linksSQL, func(r row) { found[link{r.text(0), r.text(1), uses[r.text(2)]}] = true }, array(names))
		if err != nil {
			return err
		}
		if depth == 0 {
			l.keepOnly(found, library)
		}
		l.add(found, library)
		for _, name := range names {
			asked[name] = true
		}
		names = slices.DeleteFunc(slices.Collect(maps.Keys(library.Functions())), func(name string) bool { return asked[name] })
		if len(names) == 0 {
			return nil
		}
	}
	return errCutShort
}

func (l *links) keepOnly(found map[link]bool, library *sqlscan.Library) {
	for old, source := range l.sources {
		if !found[old] {
			delete(l.sources, old)
			library.Remove(source)
		}
	}
}

func (l *links) add(found map[link]bool, library *sqlscan.Library) {
	if l.sources == nil {
		l.sources = map[link]*sqlscan.Source{}
	}
	for fresh := range found {
		if l.sources[fresh] == nil {
			l.sources[fresh] = &sqlscan.Source{Name: fresh.name, Text: fresh.text, Use: fresh.use}
			library.Add(l.sources[fresh])
		}
	}
}
