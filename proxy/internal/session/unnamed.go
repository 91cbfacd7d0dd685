package session

import (
	"regexp"
	"slices"
	"time"

	"github.com/pgherald/pgherald/proxy/internal/session/client"
	"github.com/pgherald/pgherald/proxy/internal/session/input"
	"github.com/pgherald/pgherald/proxy/internal/session/pins"
	"github.com/pgherald/pgherald/proxy/internal/session/pipeline"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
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

// shapeOfUnnamed has the settings that decide which tables a text names, since its parameters take their
// types from those: the path, and the role that is its $user. A client with temporary tables uses no cache.
func (s *preparer) shapeOfUnnamed(m *input.Message) prepared.Shape {
	current := s.client.Settings.Current()
	return prepared.ShapeOfUnnamed(m.Body(), current.Get("search_path"), current.Get(settings.Role), current.Get(settings.Authorization))
}

// bindCached deals with an unnamed Parse together with its Bind, and reports whether it has.
func (s *preparer) bindCached(m *input.Message, text, types []byte) bool {
	bind, alone := m.SoleBind()
	if !alone || !s.tx.Fresh() || s.uncached || s.client.Pins.Held()&pins.Temp != 0 {
		return false
	}
	b, pool := s.backend, s.config.Pool
	shape := s.shapeOfUnnamed(m)
	epoch := uint64(time.Now().UnixNano()/int64(unnamedLife)) + s.config.Catalog.Alterations()
	name := b.Cache.LookUp(shape, s.client.Dialect(), epoch)
	if name == "" {
		key := client.ParseKey(s.client.Settings.Dialect(), string(m.Body()), "")
		if _, repeats := pool.Parsed.Get(key); !repeats {
			if isPlannable(text) && !readsClock(text) {
				pool.Parsed.Put(key, struct{}{})
			}
			return false
		}
		name = b.newStatement(s.config.StatementCache)
		dialect := s.client.Dialect()
		b.Parse(name, string(text), string(types), note{cached: true}, pipeline.Then(func() { b.Cache.Store(shape, dialect, epoch, name) }))
	}
	s.in.Guard()
	s.client.Statements.Unnamed.Sent(nil, m.Body())
	r := request{Hooks: pipeline.Undoing(s.client.Statements.SetPortal(nil, nil)), Note: note{cached: true, unnamed: 1 + len(m.Body())}}
	s.forwardBind(&bind, nil, name, bind.Body()[2:], r)
	m.Include(&bind)
	return true
}

// boundCached follows BindComplete, for which ParseComplete has waited.
func (s *preparer) boundCached(n note) {
	s.pass([]byte("1\x00\x00\x00\x04"))
	s.client.Statements.Unnamed.Answered(nil, n.unnamed-1)
	s.client.Statements.Unnamed.SetOnBackend(false)
	s.in.Confirm()
}

// cachedFailed plays the batch again, unless it was waiting that has failed.
func (s *preparer) cachedFailed(err error) {
	b := s.backend
	b.Skip(s.skipped)
	b.HideRest()
	s.rewind()
	if slices.Contains([]string{"57014", "55P03", "40P01"}, errorCode(err)) {
		s.in.Refuse(err)
		s.client.Statements.Unnamed.Drop()
		return
	}
	m, _ := input.Cut(s.in.Unread())
	b.Cache.Evict(s.shapeOfUnnamed(&m), s.client.Dialect())
	s.uncached = true
}
