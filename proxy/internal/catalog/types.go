package catalog

import (
	"context"
	"maps"
	"slices"
)

// typeName is a type or a table as a declaration names it. The schema may be "".
type typeName struct{ schema, name string }

// shape is what a typeName can mean at present.
type shape struct {
	count  uint32 // of the types of that name
	digest string
}

// types follows the types that PL/pgSQL functions declare.
type types struct {
	declared    map[typeName]bool // true if search_path resolves it
	shapes      map[typeName]shape
	version     uint64
	pathMatters bool
}

func (t *types) declare(functions map[uint32]*object, builtin map[string]bool) {
	t.declared = map[typeName]bool{}
	for _, function := range functions {
		for _, d := range function.declares {
			unqualified := d.schema == ""
			if d.schema == "pg_catalog" || d.schema == "pg_temp" || unqualified && !d.ofRelation && builtin[d.name] {
				continue
			}
			t.declared[d.typeName] = t.declared[d.typeName] || unqualified && !function.setsPath
		}
	}
}

// read counts a name that is new as a change too: since the last read a backend may have
// compiled its function, and the type may have changed after that.
func (t *types) read(ctx context.Context, conn *connection) error {
	var shapes map[typeName]shape
	if len(t.declared) > 0 {
		var err error
		shapes, _, err = t.fetch(ctx, conn, shapesSQL)
		if err != nil {
			return err
		}
	}
	changed := t.version == 0
	t.pathMatters = false
	for name, now := range shapes {
		before, known := t.shapes[name]
		changed = changed || !known || before != now
		t.pathMatters = t.pathMatters || t.declared[name] && now.count > 1
	}
	t.shapes = shapes
	if changed {
		t.version++
	}
	return nil
}

// areCurrent reports whether the functions still have that digest, and the types their shapes.
func (t *types) areCurrent(ctx context.Context, conn *connection, functions string) bool {
	shapes, digest, err := t.fetch(ctx, conn, shapesAndFunctionsSQL)
	return err == nil && digest == functions && maps.Equal(shapes, t.shapes)
}

// fetch returns the shapes of the declared types, and the digest of the functions if the query has it.
func (t *types) fetch(ctx context.Context, conn *connection, sql string) (shapes map[typeName]shape, functions string, err error) {
	declared := slices.Collect(maps.Keys(t.declared))
	schemas, names := make([]string, len(declared)), make([]string, len(declared))
	for i, d := range declared {
		schemas[i], names[i] = d.schema, d.name
	}
	shapes = make(map[typeName]shape, len(declared))
	err = conn.query(ctx, sql, func(r row) {
		if position := r.id(0); position > 0 {
			shapes[declared[position-1]] = shape{count: r.id(1), digest: r.text(2)}
		} else {
			functions = r.text(2)
		}
	}, array(schemas), array(names))
	return shapes, functions, err
}
