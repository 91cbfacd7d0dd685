package session

import (
	"regexp"
	"slices"
	"time"

	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/wire"
)

// An unnamed statement that repeats can run as a named one of the backend's cache, which spares Postgres
// parsing and planning it. Only a batch of one statement outside a transaction does: if the cached one
// fails at Bind, as after a change of the schema, that batch can be played again as the client sent it.

// unnamedLife is how long such a statement keeps the types that Postgres has inferred for its parameters.
const unnamedLife = 10 * time.Second

var (
	// isPlannable matches the statements that gain by it, and takes no risk with others.
	isPlannable = regexp.MustCompile(`(?i)^(\s|\(|--.*\n|/\*([^*]|\*+[^*/])*\*+/)*(select|insert|update|delete|merge|with|values)\b`).Match
	// readsClock matches a literal that may stand for the time at which it is parsed.
	readsClock = regexp.MustCompile(`(?i)['$][^'$]*\b(now|today|tomorrow|yesterday)\b[^('$]*['$]`).Match
)

// soleBind returns the Bind behind an unnamed Parse, if all of the batch has come and has no other statement.
func soleBind(m *message) (bind message, ok bool) {
	for rest, seen := m.next, 0; len(rest) >= wire.HeaderSize && m.size+len(m.next)-len(rest) < smallWindow/2; seen++ {
		kind, size := wire.Header(rest)
		if size < wire.HeaderSize || size > len(rest) {
			break
		}
		switch body := rest[wire.HeaderSize:size]; {
		case seen == 0 && kind == 'B' && len(body) > 2 && body[0] == 0 && body[1] == 0:
			bind = message{kind: kind, size: size, frame: rest[:size]}
		case seen > 0 && (kind == 'E' || kind == 'H' && len(body) == 0 || kind == 'D' && string(body) == "P\x00"):
		default:
			return bind, seen > 0 && kind == 'S' && len(body) == 0
		}
		rest = rest[size:]
	}
	return bind, false
}

// shapeOfUnnamed has the settings that decide which tables a text names, since its parameters take their
// types from those: the path, and the role that is its $user. A client with temporary tables uses no cache.
func (s preparer) shapeOfUnnamed(m *message) prepared.Shape {
	current := s.settings.Current()
	return prepared.ShapeOfUnnamed(m.body(), current.Get("search_path"), current.Get(settings.Role), current.Get(settings.Authorization))
}

// bindCached deals with an unnamed Parse together with its Bind, and reports whether it has.
func (s preparer) bindCached(m *message, text, types []byte) bool {
	bind, alone := soleBind(m)
	if !alone || s.tx.begun || s.tx.batch != noBatch || s.in.uncached || s.pins.Held()&pins.Temp != 0 {
		return false
	}
	b, pool := s.backend, s.config.Pool
	shape := s.shapeOfUnnamed(m)
	edition := uint64(time.Now().UnixNano()/int64(unnamedLife)) + s.config.Catalog.Alterations()
	name := b.cache.LookUp(shape, s.dialect(), edition)
	if name == "" {
		key := parseKey(s.settings.Dialect(), string(m.body()), "")
		if _, repeats := pool.parsed.get(key); !repeats {
			if isPlannable(text) && !readsClock(text) {
				pool.parsed.put(key, struct{}{})
			}
			return false
		}
		name = b.newStatement(s.config.StatementCache)
		dialect := s.dialect()
		b.Parse(name, string(text), string(types), note{cached: true}, pipeline.Then(func() { b.cache.Store(shape, dialect, edition, name) }))
	}
	s.in.guards++
	s.statements.Unnamed.Sent(nil, m.body())
	r := request{Hooks: pipeline.Undoing(s.statements.SetPortal(nil, nil)), Note: note{cached: true, unnamed: 1 + len(m.body())}}
	s.forwardBind(&bind, nil, name, bind.body()[2:], r)
	m.size += bind.size
	m.frame = m.frame[:m.size]
	return true
}

// boundCached follows BindComplete, for which ParseComplete has waited.
func (s preparer) boundCached(n note) {
	s.pass([]byte("1\x00\x00\x00\x04"))
	s.statements.Unnamed.Answered(nil, n.unnamed-1)
	s.statements.Unnamed.SetOnBackend(false)
	s.in.confirm()
}

// cachedFailed plays the batch again, unless it was waiting that has failed.
func (s preparer) cachedFailed(err error) {
	b := s.backend
	b.Skip(s.skipped)
	b.HideRest()
	s.rewind()
	if slices.Contains([]string{"57014", "55P03", "40P01"}, errorCode(err)) {
		s.in.refusal = err
		s.statements.Unnamed.Drop()
		return
	}
	m, _ := cutMessage(s.in.unread.Bytes())
	b.cache.Evict(s.shapeOfUnnamed(&m), s.dialect())
	s.in.uncached = true
}
