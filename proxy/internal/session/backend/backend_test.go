package backend

import (
	"regexp"
	"slices"
	"testing"

	"github.com/pgherald/pgherald/proxy/internal/catalog"
	"github.com/pgherald/pgherald/proxy/internal/session/prepared"
	"github.com/pgherald/pgherald/proxy/internal/session/settings"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

func setOf(name, value string) settings.Set { return settings.Set{}.With(name, value) }

// scene is a backend that one client uses before the next wants it. Both see the same catalog.
type scene struct {
	State
	view        catalog.View
	first, next Client
}

func newScene(strict bool) *scene {
	s := &scene{State: New(Login{}), view: catalog.View{State: catalog.Complete, Edition: 1}}
	s.first = Client{ID: 1, Strict: strict, Catalog: &s.view}
	s.next = Client{ID: 2, Strict: strict, Catalog: &s.view}
	return s
}

// use has a client run a statement with these effects.
func (s *scene) use(c *Client, effects sqlscan.Effects) {
	found := &sqlscan.Result{Count: 1, Effects: effects}
	s.HandTo(c)
	c.Last = &s.State
	s.Runs(c, found)
	s.Ran(found)
	s.Settled(&s.view)
}

var seed = regexp.MustCompile(`setseed\([\d.]+\)`)

// guardSQL returns the statements of the guard for the next client.
func (s *scene) guardSQL() (statements []string) {
	for _, step := range s.HandTo(&s.next).Steps {
		for _, known := range fixed {
			if step.Name == known.Name {
				step = known
			}
		}
		statements = append(statements, seed.ReplaceAllString(step.SQL, "setseed(?)"))
	}
	return statements
}

func block(statements ...string) []string {
	return slices.Concat([]string{beginSQL}, statements, []string{"COMMIT"})
}

func (s *scene) cacheStatement() {
	s.Cache.Store(prepared.Shape{}, prepared.Dialect{}, 0, s.Cache.NewName())
}

var scrubSQL = []string{
	"SET SESSION AUTHORIZATION DEFAULT", "RESET ALL", "CLOSE ALL", "UNLISTEN *", "DISCARD TEMP", "DISCARD SEQUENCES",
	"SELECT pg_catalog.pg_advisory_unlock_all()",
}

func TestWhatIsScrubbed(t *testing.T) {
	discardAll, reseed := []string{"DISCARD ALL"}, block("SELECT pg_catalog.setseed(?)")
	for name, c := range map[string]struct {
		strict  bool
		effects sqlscan.Effects
		then    func(s *scene)
		want    []string
	}{
		"strict":                   {true, 0, func(*scene) {}, discardAll},
		"strict keeps statements":  {true, 0, (*scene).cacheStatement, block(scrubSQL...)},
		"strict keeps plans":       {true, 0, func(s *scene) { s.Wrote() }, block(scrubSQL...)},
		"the same client":          {true, 0, func(s *scene) { s.next = s.first }, nil},
		"it has used another":      {true, 0, func(s *scene) { s.next.ID = s.first.ID }, discardAll},
		"standard":                 {false, 0, func(*scene) {}, nil},
		"computed SQL":             {false, sqlscan.ComputesSQL, func(*scene) {}, slices.Concat(discardAll, reseed)},
		"unread code":              {false, sqlscan.RunsUnread, func(*scene) {}, discardAll},
		"an unsure catalog":        {false, 0, func(s *scene) { s.view.State = catalog.Unsure }, discardAll},
		"a newer catalog":          {false, 0, func(s *scene) { s.view.Edition++ }, discardAll},
		"code that is never named": {false, 0, func(s *scene) { s.view.Untraceable = true }, discardAll},
		"somebody calls currval":   {false, 0, func(s *scene) { s.next.ReadsSequences = true }, block("DISCARD SEQUENCES")},
		"its own reset": {false, 0, func(s *scene) {
			s.next = s.first
			s.next.Cleared = Locks
		}, block("SELECT pg_catalog.pg_advisory_unlock_all()")},
		"its own DISCARD ALL":      {false, 0, func(s *scene) { s.next.ID, s.next.Cleared = s.first.ID, Everything|Plans }, discardAll},
		"settings without a scrub": {false, 0, func(s *scene) { s.next.Settings = setOf("work_mem", "1MB") }, block(`SET "work_mem" TO E'1MB'`)},
		"settings follow the scrub": {true, 0, func(s *scene) {
			s.next.Settings = setOf("work_mem", "1MB")
			s.HasSettings(s.next.Settings)
		}, []string{"DISCARD ALL", "BEGIN", `SET "work_mem" TO E'1MB'`, "COMMIT"}},
	} {
		s := newScene(c.strict)
		s.use(&s.first, c.effects)
		c.then(s)
		if got := s.guardSQL(); !slices.Equal(got, c.want) {
			t.Errorf("%s: %q, want %q", name, got, c.want)
		}
	}
}

func TestANewBackendIsScrubbedOnlyAfterALoginTrigger(t *testing.T) {
	for triggered, want := range map[bool][]string{false: nil, true: {"DISCARD ALL"}} {
		s := newScene(true)
		s.State = New(Login{Triggered: triggered})
		if got := s.guardSQL(); !slices.Equal(got, want) {
			t.Errorf("triggered %v: %q, want %q", triggered, got, want)
		}
	}
}

func TestNamedStatementsAreClosedForAnotherClient(t *testing.T) {
	s := newScene(false)
	s.use(&s.first, 0)
	s.Cache.SetNamed("q", &prepared.Statement[sqlscan.Result]{})
	if h := s.HandTo(&s.first); !h.Returning || len(h.Close) > 0 {
		t.Errorf("for their owner: %+v", h)
	}
	if h := s.HandTo(&s.next); h.Returning || !slices.Equal(h.Close, []string{"q"}) {
		t.Errorf("for another: %+v", h)
	}
}

func TestWhichPlansAreShared(t *testing.T) {
	tenant := func(s *scene) { s.next.Traits.Identity = setOf("app.tenant", "b") }
	for name, c := range map[string]struct {
		strict  bool
		effects sqlscan.Effects
		then    func(s *scene)
		shared  bool
	}{
		"clients that are alike":    {true, 0, func(*scene) {}, true},
		"another tenant":            {true, 0, tenant, false},
		"another tenant, standard":  {false, 0, tenant, true},
		"a tenant that was set":     {true, sqlscan.SetsCustom, func(*scene) {}, false},
		"another dialect":           {false, 0, func(s *scene) { s.next.Dialect = setOf("TimeZone", "Asia/Tokyo") }, false},
		"a dialect that was set":    {false, sqlscan.SetsDialect, func(*scene) {}, false},
		"computed SQL":              {false, sqlscan.ComputesSQL, func(*scene) {}, false},
		"DDL":                       {false, 0, func(s *scene) { s.next.Alterations++ }, false},
		"an impure function":        {false, 0, func(s *scene) { s.view.PrivatePlans = true }, false},
		"an unsure catalog":         {false, 0, func(s *scene) { s.view.State = catalog.Unsure }, false},
		"the client that made them": {true, 0, func(s *scene) { s.next, s.view.PrivatePlans = s.first, true }, true},
	} {
		s := newScene(c.strict)
		s.use(&s.first, c.effects)
		s.cacheStatement() // which rules DISCARD ALL out
		c.then(s)
		if got := s.guardSQL(); slices.Contains(got, "DISCARD PLANS") == c.shared || slices.Contains(got, DiscardAll) {
			t.Errorf("%s: %q, want shared %v", name, got, c.shared)
		}
	}
}

func TestWhichImprintsSuit(t *testing.T) {
	var (
		declares = catalog.View{DeclaresTypes: true}
		byPath   = catalog.View{DeclaresTypes: true, PathMatters: true}
		path     = setOf("search_path", "b")
	)
	for name, c := range map[string]struct {
		view    catalog.View
		effects sqlscan.Effects
		then    func(s *scene)
		suits   bool
	}{
		"a path that does not matter":  {view: declares, then: func(s *scene) { s.next.Traits.Path = path }, suits: true},
		"a type that nothing declares": {then: func(s *scene) { s.view.TypesVersion++ }, suits: true},
		"a changed type":               {view: declares, then: func(s *scene) { s.view.TypesVersion++ }},
		"session mode":                 {view: declares, then: func(s *scene) { s.next.Stay = Session }},
		"a login":                      {view: byPath, then: func(s *scene) { s.next.Stay, s.next.Traits.Path = Visit, path }, suits: true},
		"the same path":                {view: byPath, then: func(*scene) {}, suits: true},
		"another path":                 {view: byPath, then: func(s *scene) { s.next.Traits.Path = path }},
		"a path that was set":          {view: byPath, effects: sqlscan.SetsPath, then: func(*scene) {}},
		"a path that will be set":      {view: byPath, then: func(s *scene) { s.next.Effects = sqlscan.SetsPath }},
		"its own earlier path":         {view: byPath, then: func(s *scene) { s.next.ID, s.next.Traits.Path = s.first.ID, path }, suits: true},
		"used catalog caches":          {then: func(s *scene) { s.next.NeedsUnused = true }},
		"a temporary schema":           {then: (*scene).UsedTemp, suits: true},
		"temp_buffers":                 {then: func(s *scene) { s.UsedTemp(); s.next.Traits.TempBuffers = true }},
		"another's process id":         {then: (*scene).Reveal},
		"its own process id":           {then: func(s *scene) { s.Reveal(); s.next = s.first }, suits: true},
	} {
		s := newScene(true)
		s.view = c.view
		s.use(&s.first, c.effects)
		c.then(s)
		if s.Suits(&s.next) != c.suits {
			t.Errorf("%s: suits is not %v", name, c.suits)
		}
		if unused := New(Login{}); !unused.Suits(&s.next) {
			t.Errorf("%s: a new backend does not suit", name)
		}
	}
}
