package catalog

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

const (
	maxAttempts     = 8 // of a read that trips over a DROP
	maxSettingNames = 64
)

var errCutShort = errors.New("the database has too much code, or relations that are nested too deeply")

// mirror is what has been read of a database. It outlasts the connection, and a read that fails keeps what it has got.
type mirror struct {
	conn     connection
	builtins builtins
	library  sqlscan.Library
	objects  objects
	links    links
	types    types

	hasInterpreter bool

	// These follow from the objects.
	privatePlans bool
	settingNames []string
	foldsForGood bool
}

// builtins is what every backend of the server has.
type builtins struct {
	extensions []string        // the prefixes of settings
	types      map[string]bool // the names of pg_catalog's types
	mutable    map[string]bool // the names of its functions that are not IMMUTABLE
}

// read brings the mirror up to date. The view lacks State and Edition, and after most errors also Functions.
func (m *mirror) read(ctx context.Context, connect func(context.Context) (*pgconn.PgConn, error)) (View, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	var err error
	if m.conn.isOpen() {
		err = m.readPastDrops(ctx)
	}
	if !m.conn.isOpen() {
		err = m.open(ctx, connect)
		if err == nil {
			err = m.readPastDrops(ctx)
		}
	}
	view := View{
		PrivatePlans: m.privatePlans, SettingNames: m.settingNames, extensions: m.builtins.extensions,
		TypesVersion: m.types.version, DeclaresTypes: len(m.types.declared) > 0, PathMatters: m.types.pathMatters,
		FoldsForGood: m.foldsForGood, HasCode: len(m.objects.classes[functionClass].byID) > 0, HasInterpreter: m.hasInterpreter,
	}
	if err == nil || errors.Is(err, errCutShort) {
		view.Functions = m.library.Functions()
	}
	return view, err
}

func (m *mirror) open(ctx context.Context, connect func(context.Context) (*pgconn.PgConn, error)) error {
	m.conn.close()
	pg, err := connect(ctx)
	if err != nil {
		return err
	}
	m.conn = connection{pg: pg, prepared: map[string]string{}}
	results, err := pg.Exec(ctx, sessionSQL).ReadAll()
	if err != nil {
		m.conn.close()
		return err
	}
	lists := row(results[len(results)-1].Rows[0])
	m.builtins = builtins{extensions: strings.Fields(lists.text(0)), types: wordSet(lists.text(1)), mutable: wordSet(lists.text(2))}
	return nil
}

func wordSet(words string) map[string]bool {
	set := map[string]bool{}
	for word := range strings.FieldsSeq(words) {
		set[word] = true
	}
	return set
}

func (m *mirror) readPastDrops(ctx context.Context) error {
	err := m.readChanges(ctx)
	for attempt := 1; attempt < maxAttempts && isDrop(err) && m.conn.isOpen(); attempt++ {
		err = m.readChanges(ctx)
	}
	return err
}

func (m *mirror) readChanges(ctx context.Context) error {
	if err := m.conn.query(ctx, interpreterSQL, func(r row) { m.hasInterpreter = r.flag(0) }); err != nil {
		return err
	}
	changed, objectsErr := m.objects.read(ctx, &m.conn, &m.library)
	if changed {
		m.privatePlans = !allPure(&m.objects, m.builtins.mutable)
		m.settingNames = m.listSettingNames()
		m.types.declare(m.objects.classes[functionClass].byID, m.builtins.types)
		m.links.digest = ""
	}
	// The types are read even if a view or a body could not be printed, for logins wait for them.
	typesErr := m.types.read(ctx, &m.conn)
	if objectsErr != nil {
		return objectsErr
	}
	if typesErr != nil {
		return typesErr
	}
	if err := m.readFolding(ctx); err != nil {
		return err
	}
	return m.links.read(ctx, &m.conn, &m.library)
}

func (m *mirror) readFolding(ctx context.Context) error {
	if !m.privatePlans {
		m.foldsForGood = false
		return nil
	}
	return m.conn.query(ctx, foldingSQL, func(r row) { m.foldsForGood = r.flag(0) })
}

// hasSameTypes reports whether one query shows that neither a function nor a declared type has changed since the last read.
func (m *mirror) hasSameTypes(ctx context.Context) bool {
	if !m.conn.isOpen() {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	return m.types.areCurrent(ctx, &m.conn, m.objects.classes[functionClass].digest)
}

func (m *mirror) listSettingNames() []string {
	names := map[string]bool{}
	for _, class := range []int{functionClass, policyClass} {
		for _, o := range m.objects.classes[class].byID {
			for _, name := range o.settings {
				names[name] = true
			}
		}
	}
	sorted := slices.Sorted(maps.Keys(names))
	return slices.Clip(sorted[:min(len(sorted), maxSettingNames)])
}
