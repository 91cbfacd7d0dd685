package catalog

import (
	"context"
	"strconv"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

const (
	maxSource  = 1 << 20  // of one function; a longer one counts as doing anything
	maxSources = 64 << 20 // of all objects
)

// anyCode stands for a source that is too long to scan.
const anyCode = "DO 'EXECUTE x'; SELECT set_config(x, x, false)"

// The classes of objects that hold code.
const (
	functionClass = iota
	ruleClass
	policyClass
	operatorClass
	castClass
	domainCheckClass
	classCount
)

// version changes whenever what is fetched of an object may have.
type version struct {
	row   uint32 // its xmin
	names uint32 // see classQuery
}

// object is one row of a catalog that holds code.
type object struct {
	version version
	name    string
	source  *sqlscan.Source // nil if it can have no effect
	size    int

	body     body
	folded   bool          // it is an IMMUTABLE function, whose result the planner may put into a plan
	declares []declaration // of a PL/pgSQL function
	setsPath bool          // it is a function with a SET clause for search_path
	settings []string      // the custom settings that it reads
}

type class struct {
	digest string // of the list of versions that byID agrees with, or ""
	byID   map[uint32]*object
}

// objects has the user's objects that hold code, and fetches only those whose version has changed.
type objects struct {
	classes [classCount]class
	size    int
}

// read reports whether any object has changed, also if it fails.
func (o *objects) read(ctx context.Context, conn *connection, library *sqlscan.Library) (changed bool, err error) {
	var known, digests [classCount]string
	var versions [classCount]map[uint32]version
	for i, c := range o.classes {
		known[i] = c.digest
	}
	err = conn.query(ctx, versionsSQL, func(r row) {
		class, ids, rows, names := r.id(0), r.ids(2), r.ids(3), r.ids(4)
		digests[class], versions[class] = r.text(1), make(map[uint32]version, len(ids))
		for i, id := range ids {
			versions[class][id] = version{row: rows[i], names: names[i]}
		}
	}, known[:]...)
	for i := 0; i < classCount && err == nil; i++ {
		if versions[i] == nil {
			continue
		}
		changed = true
		o.classes[i].digest = ""
		err = o.update(ctx, conn, library, i, versions[i])
		if err == nil {
			o.classes[i].digest = digests[i]
		}
	}
	return changed, err
}

// update makes a class agree with the versions. An object keeps its old source until the new one has arrived.
func (o *objects) update(ctx context.Context, conn *connection, library *sqlscan.Library, class int, versions map[uint32]version) error {
	if o.classes[class].byID == nil {
		o.classes[class].byID = map[uint32]*object{}
	}
	byID := o.classes[class].byID
	for id := range byID {
		if _, exists := versions[id]; !exists {
			o.remove(library, byID, id)
		}
	}
	var wanted []string
	for id, now := range versions {
		if old := byID[id]; old == nil || old.version != now {
			wanted = append(wanted, strconv.FormatUint(uint64(id), 10))
		}
	}
	if len(wanted) == 0 {
		return nil
	}
	var incomplete error
	err := conn.query(ctx, classQueries[class].fetch, func(r row) {
		id := r.id(idColumn)
		if r[nameColumn] == nil || r[textColumn] == nil {
			incomplete = errDropped
			return
		}
		o.remove(library, byID, id)
		if o.size > maxSources {
			incomplete = errCutShort
			return
		}
		fetched := newObject(class, r)
		fetched.version = versions[id]
		byID[id] = fetched
		o.size += fetched.size
		if fetched.source != nil {
			library.Add(fetched.source)
		}
	}, array(wanted))
	if err != nil {
		return err
	}
	return incomplete
}

func (o *objects) remove(library *sqlscan.Library, byID map[uint32]*object, id uint32) {
	old := byID[id]
	if old == nil {
		return
	}
	delete(byID, id)
	o.size -= old.size
	if old.source != nil {
		library.Remove(old.source)
	}
}

// The columns of a query that fetches objects. Only functions have them all, and policies have their trees in the fifth.
const (
	idColumn = iota
	nameColumn
	textColumn
	useColumn
	languageColumn
	immutableColumn
	setClauseColumn
	computedDefaultColumn
	jobSchemaColumn
	treesColumn = languageColumn
)

var uses = map[string]sqlscan.Use{"called": sqlscan.Called, "written": sqlscan.Written, "named": sqlscan.Named}

func newObject(class int, r row) *object {
	o := &object{name: r.text(nameColumn), size: len(r[nameColumn]) + len(r[textColumn])}
	source := &sqlscan.Source{Name: o.name, Text: r.text(textColumn), Use: uses[r.text(useColumn)]}
	switch class {
	case functionClass:
		o.readFunction(r, source)
	case ruleClass:
		source.Closed = true
	case policyClass:
		source.Closed = true
		o.settings = settingsInTree(r[treesColumn])
	default:
		source.Name = unnamedCode
		o.body = readBody(sqlscan.Tokens(r[textColumn]))
	}
	if len(r[textColumn]) > maxSource {
		source.Text = anyCode
		o.body.impure = true
	}
	if source.Text != "" || source.Effects != 0 {
		o.source = source
	}
	return o
}

func (o *object) readFunction(r row, source *sqlscan.Source) {
	language, immutable := r.text(languageColumn), r.flag(immutableColumn)
	o.folded = immutable
	switch language {
	case "sql", "plpgsql", "aggregate":
		tokens := sqlscan.Tokens(r[textColumn])
		o.body, o.settings = readBody(tokens), settingsInSource(tokens)
		o.folded = immutable && language != "aggregate"
		if language == "plpgsql" && !r.flag(jobSchemaColumn) { // a migration that changes its types also replaces its functions
			o.declares = declarationsIn(tokens)
		}
	case "c", "internal":
		o.folded, o.body.impure = false, !immutable
		if !immutable {
			source.Effects = sqlscan.RunsUnread
		}
	default:
		source.Effects, o.body.impure = sqlscan.ComputesSQL, true
	}
	o.body.computedDefault = r.flag(computedDefaultColumn)
	for clause := range strings.Lines(r.text(setClauseColumn)) {
		setting, value, _ := strings.Cut(clause, "=")
		var set sqlscan.Result
		set.AddSetting(setting)
		source.Effects |= set.Effects & sqlscan.SetsDialect
		o.setsPath = o.setsPath || setting == "search_path"
		if setting == "search_path" && strings.HasPrefix(value, "pg_temp") {
			source.Effects |= sqlscan.Pins // what it creates is temporary
		}
	}
}
