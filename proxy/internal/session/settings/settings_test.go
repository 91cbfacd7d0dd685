package settings

import (
	"maps"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestASetFollowsAMap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	set, model := Set{}, map[string]string{}
	for range 5000 {
		before, name, value := set, []string{"a", "a.b", "ab", "b", "c"}[random.IntN(5)], []string{"", "x", "y"}[random.IntN(3)]
		want := map[string]string{}
		if old, found := model[name]; random.IntN(3) == 0 {
			set = set.Without(name)
			delete(model, name)
		} else if set, model[name] = set.With(name, value), value; !found || old != value {
			want[name] = value
		}
		if news := maps.Collect(set.Changes(before)); set != Of(model) || !maps.Equal(set.Values(), model) || !maps.Equal(news, want) {
			t.Fatalf("%q with news %v, want %v with %v", set.Key(), news, model, want)
		}
	}
}

type backend struct {
	*pgconn.PgConn
	t *testing.T
}

func connect(t *testing.T) backend {
	return backend{pgtest.Connect(t, pgtest.Shared(t).DSN("postgres")).PgConn(), t}
}

func (b backend) run(statements ...string) (rows [][]string) {
	b.t.Helper()
	results, err := b.Exec(b.t.Context(), strings.Join(statements, ";")).ReadAll()
	if err != nil {
		b.t.Fatalf("%q: %v", statements, err)
	}
	for _, result := range results {
		for _, row := range result.Rows {
			values := make([]string, 5)
			for i, value := range row {
				values[i] = string(value)
			}
			rows = append(rows, values)
		}
	}
	return rows
}

func (b backend) parameters() Set {
	values := map[string]string{}
	for _, name := range []string{"server_version", "is_superuser", "TimeZone"} {
		values[name] = b.ParameterStatus(name)
	}
	return Of(values)
}

// state is what a client could see of the settings that the tests change.
func (b backend) state() string {
	return b.run(`SELECT concat_ws('|', current_user, coalesce(current_setting('app.tenant', true), ''), (SELECT string_agg(name || '=' || setting, '|' ORDER BY name)
		FROM pg_settings WHERE source = 'session' AND name !~ '^transaction_'))`)[0][0]
}

// One backend runs random statements that a Client follows. Another is given the difference, and must end up the same.
func TestASetThatExistsCostsNoAllocation(t *testing.T) {
	from := Set{}.With("application_name", "a name that is longer than a small buffer").With(searchPath, "one")
	want := from.With(searchPath, "two")
	allocations := testing.AllocsPerRun(10, func() {
		if from.With(searchPath, "two") != want {
			t.Error("equal sets differ")
		}
	})
	if allocations > 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func TestTheDialectFollowsOnlyItsOwnParameters(t *testing.T) {
	var c Client
	parameters := Set{}.With("TimeZone", "UTC").With(searchPath, "one")
	for _, step := range []struct{ name, value, zone string }{
		{searchPath, "two", "UTC"}, {"TimeZone", "Asia/Tokyo", "Asia/Tokyo"}, {searchPath, "one", "Asia/Tokyo"}, {"TimeZone", "UTC", "UTC"},
	} {
		parameters = parameters.With(step.name, step.value)
		c.Report(parameters)
		if got := c.Dialect(); got != (Set{}).With("TimeZone", step.zone) {
			t.Errorf("after %s = %s it is %v", step.name, step.value, got.Values())
		}
	}
}

func TestAClientFollowsPostgres(t *testing.T) {
	values := map[string][]string{
		"work_mem": {"'5120kB'", "'6MB'"}, "timezone": {"'asia/tokyo'", "'Europe/Oslo'"}, "app.tenant": {"7", "'é'"}, "statement_timeout": {"60000", "'2min'"},
		"search_path": {`"$user", public`, `"A b", c`, "''"}, "role": {"pg_read_all_data", "NONE"},
	}
	names := []string{"work_mem", "timezone", "app.tenant", "statement_timeout", "search_path", "role"}
	random, source, target := rand.New(rand.NewPCG(2, 1)), connect(t), connect(t)
	var c Client
	c.Start("postgres", Set{})
	c.Report(source.parameters())
	for range 300 {
		before, statements := c.Current(), []string{"BEGIN"}
		for range 1 + random.IntN(3) {
			name := names[random.IntN(len(names))]
			switch sql := "SET " + name + " = " + values[name][random.IntN(2)]; random.IntN(12) {
			case 0:
				statements = append(statements, "RESET ALL")
				c.DidResetAll()
			case 1, 2:
				statements = append(statements, "RESET "+name)
				c.DidReset(name)
			case 3:
				statements = append(statements, "SAVEPOINT s", sql, "ROLLBACK TO s")
				c.DidSet(name, "")
				c.MayUndo()
			case 4:
				statements = append(statements, "SELECT set_config('app.tenant', 'x', false) WHERE "+[]string{"true", "false"}[random.IntN(2)])
				c.MayChange("app.tenant")
			default:
				statements = append(statements, sql)
				c.DidSet(name, "")
			}
		}
		source.run(append(statements, "COMMIT")...)
		c.Observe(source.parameters())
		if show := c.Show(); len(show) > 0 {
			c.Shown(source.run(show...), func(string) bool { return true })
		}
		if c.NeedsReadBack() {
			c.Adopt(source.run(c.ReadBack()...))
		}
		c.Commit()
		if target.run(Difference(before, c.Current())...); target.state() != source.state() {
			t.Fatalf("after %q the client has %q:\ngot  %s\nwant %s", statements, c.Current().Key(), target.state(), source.state())
		}
	}
}

func TestWhatIsCertainIsNotAsked(t *testing.T) {
	var c Client
	c.Start("u", Of(map[string]string{"work_mem": "9MB"}))
	c.current = c.current.With("work_mem", "5MB").With("jit", "off")
	c.DidResetAll()
	if c.Observe(Set{}); len(c.Show()) > 0 || c.NeedsReadBack() {
		t.Errorf("asks %q", c.Show())
	}
	if c.Commit(); c.Current() != c.startup {
		t.Errorf("has %q", c.Current().Key())
	}
	if !c.Observe(Of(map[string]string{"TimeZone": "UTC"})) || !c.NeedsReadBack() {
		t.Error("a parameter has changed for no known reason, and nothing is read back")
	}
}
