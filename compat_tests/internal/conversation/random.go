package conversation

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
)

// Topics are what a random conversation can be about, besides transactions.
var Topics = []string{"listen", "opaque", "savepoints", "errors", "settings", "roles", "statements", "pins", "extended", "pipelines", "reconnects", "answers"}

// RandomSchema must exist in the database of a random conversation, as must the roles other and team.
const RandomSchema = `
	CREATE TABLE nothing(i int PRIMARY KEY);
	CREATE TABLE doomed(i int REFERENCES nothing INITIALLY DEFERRED);
	GRANT INSERT ON doomed TO public`

// Random returns the conversation of a seed. It has at most four clients, so
// it never needs more backends, and no client ever waits for another. Each seed
// keeps to some of the topics: that goes deeper than a little of everything.
func Random(seed uint64, topics []string) Case {
	g := &generator{Rand: rand.New(rand.NewPCG(seed, 0)), flushed: map[string]bool{}}
	for _, topic := range topics {
		if g.IntN(100) < 55 || topic == "listen" && g.IntN(2) == 0 {
			g.topics = append(g.topics, topic)
		}
	}
	clients := []string{"a", "b", "c", "d"}[:2+g.IntN(3)]
	g.lines = []string{"overlap: x y z"}
	if slices.Contains(g.topics, "pins") { // the last play's clients have hung up, but their locks go a moment later
		g.lines = append(g.lines, "until: SELECT count(*) = 0 FROM pg_locks l JOIN pg_database d ON d.oid = l.database"+
			" WHERE locktype = 'advisory' AND datname = current_database()")
	}
	for _, g.client = range clients {
		g.connect()
	}
	for range 15 + g.IntN(45) {
		if g.IntN(3) > 0 {
			g.client = g.pick(clients...)
		}
		g.turn()
	}
	for _, g.client = range clients {
		g.add(" sync")
		g.add(": " + g.pick("COMMIT", "ROLLBACK"))
		g.add(": " + showAll)
		g.add(": " + g.notify("x") + "; " + g.notify("y") + "; " + g.notify("z"))
	}
	for _, g.client = range clients {
		g.add(" wait")
	}
	return Case{Title: fmt.Sprintf("seed %d", seed), Lines: g.lines}
}

// A custom setting that another client once set is empty instead of unknown, hence coalesce.
const showAll = "SELECT current_setting('work_mem'), current_setting('TimeZone'), current_setting('application_name')," +
	" current_setting('search_path'), coalesce(current_setting('app.tenant', true), ''), current_user, session_user"

var mayEnd = regexp.MustCompile(`COMMIT|END|ROLLBACK|ABORT|EXECUTE`)

// neverExecuted stays out of SQL's EXECUTE, under which a savepoint derails Postgres itself, and the other two meet
// documented differences: pg_listening_channels in the middle of a transaction, and a FETCH parsed ahead of its cursor.
var neverExecuted = regexp.MustCompile(`SAVEPOINT|RELEASE|ROLLBACK TO|pg_listening_channels|FETCH`)

type generator struct {
	*rand.Rand
	topics   []string
	client   string
	lines    []string
	payloads int
	flushed  map[string]bool // by client: it has a batch open
}

// choice is one of several things to do; its weight counts only if its topic is on.
type choice struct {
	topic  string
	weight int
	text   func() string
}

func (g *generator) on(topic string) bool { return topic == "" || slices.Contains(g.topics, topic) }

func (g *generator) choose(choices ...choice) string {
	choices = slices.DeleteFunc(choices, func(c choice) bool { return !g.on(c.topic) })
	total := 0
	for _, c := range choices {
		total += c.weight
	}
	draw := g.IntN(total)
	for draw >= choices[0].weight {
		draw, choices = draw-choices[0].weight, choices[1:]
	}
	return choices[0].text()
}

func (g *generator) pick(options ...string) string { return options[g.IntN(len(options))] }

func (g *generator) oneOf(options ...string) func() string {
	return func() string { return g.pick(options...) }
}

// add appends steps of the current client, one for each line of text.
func (g *generator) add(text string) {
	for line := range strings.SplitSeq(text, "\n") {
		// Postgres 18 itself loses track of a transaction in which a simple query follows an open batch.
		if g.flushed[g.client] && (strings.HasPrefix(line, ":") || strings.HasPrefix(line, " query&")) {
			g.add(" sync&")
		}
		if line == " flush" || strings.HasPrefix(line, " sync") {
			g.flushed[g.client] = line == " flush"
		}
		g.lines = append(g.lines, g.client+line)
	}
}

func (g *generator) connect() {
	parameters := ""
	if g.on("settings") {
		parameters = g.pick("", "", "application_name=start", "TimeZone=Asia/Tokyo", "options='-c work_mem=9MB -c app.tenant=start'")
	}
	g.add(strings.TrimRight(" connect: "+parameters, ": "))
}

func (g *generator) turn() {
	g.add(g.choose(
		choice{"", 20, func() string { return ": " + g.query() }},
		choice{"listen", 2, g.oneOf(" wait")},
		// A documented difference: notifications wait for the Sync even if the batch has ended its transaction. Hence the SELECT.
		choice{"extended", 14, func() string {
			return g.batch() + g.pick("\n sync", "\n sync", "\n sync", "\n extended: SELECT 1\n flush")
		}},
		choice{"pipelines", 6, g.pipeline},
		choice{"reconnects", 1, g.oneOf(" close", " drop")},
	))
}

func (g *generator) pipeline() (text string) {
	for range 2 + g.IntN(3) {
		text += g.choose(
			choice{"", 1, func() string { return " query&: " + g.query() + "\n" }},
			choice{"extended", 3, func() string { return g.batch() + "\n sync&\n" }},
		)
	}
	return text + " finish"
}

func (g *generator) query() string {
	statements := make([]string, max(1, g.IntN(6)-1))
	for i := range statements {
		statements[i] = g.choose(
			choice{"", 20, g.statement},
			choice{"listen", 5, func() string { return g.notify(g.channel()) }},
		)
		// A documented difference: behind the end of a failed transaction, EXECUTE may not find its statement.
		if strings.HasPrefix(statements[i], "EXECUTE") && mayEnd.MatchString(strings.Join(statements[:i], " ")) {
			statements[i] = "SELECT 1"
		}
	}
	return strings.Join(statements, "; ")
}

// batch returns extended-protocol steps. A statement that may run twice takes
// its payload as a parameter, so that payloads stay unique.
func (g *generator) batch() string {
	steps := make([]string, 1+g.IntN(3))
	for i := range steps {
		name := g.pick("s", "t")
		steps[i] = g.choose(
			choice{"", 12, func() string { return " extended: " + g.statement() }},
			choice{"listen", 4, func() string {
				return " parse: SELECT pg_notify($1, $2)\n bind: " + g.channel() + "," + g.payload() + "\n execute"
			}},
			choice{"settings", 2, func() string {
				setting, value := g.setting()
				return " parse: SELECT set_config($1, $2, $3)\n bind: " + setting + "," + value + "," + g.pick("f", "f", "t") + "\n execute"
			}},
			choice{"statements", 5, func() string {
				statement := g.statement()
				if neverExecuted.MatchString(statement) {
					return " parse u: " + statement
				}
				return " parse " + g.pick(name, name, "-") + ": " + statement
			}},
			choice{"statements", 7, func() string { return " bind " + g.pick(name, name, name, name, "-", "-", "u") + "\n execute" }},
			choice{"statements", 3, g.oneOf(" describe "+name, " forget "+name, " describe", " bind "+name+" p", " execute 0 p")},
		)
	}
	return strings.Join(steps, "\n")
}

func (g *generator) statement() string {
	channel, savepoint, name := g.channel(), g.pick("p", "q"), g.pick("s", "t")
	lock := fmt.Sprintf("(%d)", g.client[0])
	return g.choose(
		choice{"", 2, func() string { return fmt.Sprintf("SELECT %d", g.IntN(3)) }},
		choice{"", 6, g.oneOf("BEGIN")},
		choice{"", 9, g.oneOf("COMMIT", "COMMIT", "COMMIT", "COMMIT", "END", "ROLLBACK", "ROLLBACK", "ABORT", "COMMIT AND CHAIN", "ROLLBACK AND CHAIN")},
		choice{"", 1, g.oneOf("DISCARD ALL", "DISCARD PLANS", "SELECT 1")},
		choice{"answers", 12, g.oneOf("SET work_mem = '5MB'", "SET work_mem = 'lots'", "SET TimeZone = 'asia/tokyo'", "SET app.tenant = 7", "SET DateStyle = German",
			"SET DateStyle = 'ISO, YMD'", "SET DateStyle = SQL", "SET search_path = a, public", "RESET work_mem", "RESET TimeZone", "RESET app.tenant", "RESET ALL",
			"DISCARD ALL", "CLOSE ALL", "DISCARD TEMP", "SET ROLE other", "RESET ROLE", "SET SESSION AUTHORIZATION DEFAULT", "SELECT pg_advisory_unlock_all()", showAll)},
		choice{"savepoints", 6, g.oneOf("SAVEPOINT "+savepoint, "SAVEPOINT "+savepoint, "ROLLBACK TO "+savepoint, "RELEASE "+savepoint)},
		choice{"errors", 3, g.oneOf("SELECT 1/0", "SELEC", "TABLE missing", "INSERT INTO public.doomed VALUES (1)")},
		choice{"listen", 8, g.oneOf("LISTEN " + channel)},
		choice{"listen", 3, g.oneOf("UNLISTEN "+channel, "UNLISTEN "+channel, "UNLISTEN *")},
		choice{"opaque", 4, g.oneOf("DO $$BEGIN LISTEN "+channel+";END$$", "DO $$BEGIN UNLISTEN "+channel+";END$$",
			"SELECT * FROM pg_listening_channels() ORDER BY 1")},
		choice{"settings", 7, g.set},
		choice{"settings", 4, g.oneOf(showAll)},
		choice{"roles", 4, g.oneOf("SET ROLE other", "SET ROLE team", "SET LOCAL ROLE other", "RESET ROLE",
			"SET SESSION AUTHORIZATION other", "RESET SESSION AUTHORIZATION", "SELECT current_user, session_user")},
		choice{"statements", 3, func() string { return fmt.Sprintf("PREPARE %s AS SELECT %d", name, g.IntN(3)) }},
		choice{"statements", 3, g.oneOf("EXECUTE "+name, "EXECUTE "+name, "DEALLOCATE "+name, "DEALLOCATE ALL")},
		choice{"pins", 6, g.oneOf("SELECT pg_advisory_lock"+lock, "SELECT pg_try_advisory_lock"+lock, "SELECT pg_advisory_unlock"+lock, "SELECT pg_advisory_unlock_all()",
			"CREATE TEMP TABLE IF NOT EXISTS scratch(i int)", "DROP TABLE IF EXISTS scratch", "SELECT to_regclass('scratch')", "DISCARD TEMP",
			"DECLARE c CURSOR WITH HOLD FOR SELECT generate_series(1, 9)", "FETCH c", "CLOSE c")},
	)
}

func (g *generator) set() string {
	name, value := g.setting()
	return g.pick("SET "+name+" = '"+value+"'", "SET SESSION "+name+" TO '"+value+"'", "SET LOCAL "+name+" = '"+value+"'",
		"SELECT set_config('"+name+"', '"+value+"', false)", g.pick("RESET "+name, "SET "+name+" TO DEFAULT", "RESET ALL"))
}

func (g *generator) setting() (name, value string) {
	switch name = g.pick("work_mem", "TimeZone", "application_name", "search_path", "app.tenant"); name {
	case "work_mem":
		return name, g.pick("5MB", "6MB", "7MB", "lots")
	case "TimeZone":
		return name, g.pick("UTC", "Asia/Tokyo", "Europe/Oslo")
	}
	return name, g.pick("one", "two", g.client)
}

func (g *generator) channel() string { return g.pick("x", "x", "y", "y", "z") }

func (g *generator) payload() string {
	g.payloads++
	return fmt.Sprint(g.payloads)
}

func (g *generator) notify(channel string) string {
	return "NOTIFY " + channel + ", '" + g.payload() + "'"
}
