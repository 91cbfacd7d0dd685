package session

import (
	"fmt"
	"slices"

	"pgregory.net/rapid"

	"github.com/pgherald/pgherald/wire"
)

// This file makes up what the clients of the model send.

func oneOf(t *rapid.T, texts ...string) string { return rapid.SampledFrom(texts).Draw(t, "choice") }

// statementName returns one of those that both clients use.
func statementName(t *rapid.T) string { return oneOf(t, "p", "q", "r") }

func (m *model) probeSQL(c *twin) string {
	m.serial++
	return fmt.Sprintf("SELECT probe('%s',%d)", c.name, m.serial)
}

// setSQL has few values, so that the proxy comes to know them. All but those of work_mem name their client.
func (m *model) setSQL(t *rapid.T, c *twin) string {
	name, value := oneOf(t, "application_name", "app.tenant", "work_mem", "role"), c.name+oneOf(t, "1", "2")
	if name == "work_mem" {
		value = oneOf(t, "1MB", "2MB")
	}
	set := "SET " + name + " TO '" + value + "'"
	return oneOf(t, set, set, set, "RESET "+name, "SET "+name+" TO DEFAULT", "RESET ALL")
}

// preparableSQL may be a text that both clients use, which a backend then caches once.
func (m *model) preparableSQL(t *rapid.T, c *twin) string {
	return oneOf(t, m.probeSQL(c), "SHOW application_name", m.setSQL(t, c), "LISTEN x")
}

func (m *model) statement(c *twin) *rapid.Generator[string] {
	return rapid.Custom(func(t *rapid.T) string {
		probe := m.probeSQL(c)
		switch oneOf(t, "channels", "control", "settings", "statements", "channels", "probe") {
		case "channels":
			name := oneOf(t, "x", "y", "z")
			notify := fmt.Sprintf("NOTIFY %s, '%d'", name, m.serial)
			return oneOf(t, "LISTEN "+name, notify, "LISTEN "+name, notify, "UNLISTEN "+name, "UNLISTEN *")
		case "control":
			point := oneOf(t, "s", "t")
			return oneOf(t, "BEGIN", "COMMIT", "ROLLBACK", "SAVEPOINT "+point, "ROLLBACK TO "+point, "RELEASE "+point, "FAIL")
		case "settings":
			return m.setSQL(t, c)
		case "statements":
			name := statementName(t)
			return oneOf(t, "PREPARE "+name+" AS "+probe, "EXECUTE "+name, "DEALLOCATE "+name, "DEALLOCATE ALL")
		}
		if m.marks && rapid.Bool().Draw(t, "marks") {
			m.happened["a function sets something unseen"]++
			return "SELECT mark('" + c.name + "')"
		}
		return probe
	})
}

// batches returns a pipeline of unnamed statements, and of messages about named ones.
func (m *model) batches(t *rapid.T, c *twin, statement *rapid.Generator[string]) (messages []byte) {
	message := rapid.Custom(func(t *rapid.T) []byte {
		switch name := statementName(t); oneOf(t, "unnamed", "unnamed", "unnamed", "unnamed", "parse", "bind", "describe", "close") {
		case "parse":
			return parse(name, m.preparableSQL(t, c))
		case "bind":
			return bindAndExecute(name)
		case "describe":
			return wire.Append(nil, 'D', "S", name, end)
		case "close":
			return wire.Append(nil, 'C', "S", name, end)
		}
		return extended(statement.Draw(t, "sql"))
	})
	for _, batch := range rapid.SliceOfN(rapid.SliceOfN(message, 0, 3), 1, 3).Draw(t, "batches") {
		messages = append(append(messages, slices.Concat(batch...)...), syncMessage...)
	}
	return messages
}
