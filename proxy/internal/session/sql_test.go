package session

import (
	"cmp"
	"encoding/hex"
	"maps"
	"slices"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

// The small Postgres knows the statements of the model, those of the proxy, and three functions:
//
//   - pg_sleep ends only by a cancel request;
//   - mark(client) sets hiddenSetting, which neither the scanner nor the catalog can tell;
//   - probe(client, serial) returns its arguments, the settings, and any mark or named statement of another client.
const (
	sleepSQL      = "SELECT pg_sleep(60)"
	hiddenSetting = "hidden.mark"
)

var (
	defaults    = map[string]string{"role": "none", "statement_timeout": "0", "lock_timeout": "0", "work_mem": "4MB"}
	punctuation = strings.NewReplacer(" E'", " ", `"`, "", "'", "", ",", " ", "(", " ", ")", " ", "DO $$BEGIN ", "", "$$", "")
)

// work is what a transaction has done.
type work struct {
	name     string
	channels map[string]bool
	settings map[string]string
	notes    []notification
}

func (w *work) clone(name string) work {
	return work{name, maps.Clone(w.channels), maps.Clone(w.settings), slices.Clone(w.notes)}
}

func (p *process) show(name string) string {
	settings := p.settings
	if p.work != nil {
		settings = p.work.settings
	}
	if value, isSet := settings[name]; isSet {
		return value
	}
	return cmp.Or(p.startup[name], defaults[name])
}

// run reports whether a statement has succeeded.
func (p *process) run(sql string) bool {
	if p.work == nil {
		p.work = &work{channels: maps.Clone(p.channels), settings: maps.Clone(p.settings)}
	}
	switch {
	case p.refuses(sql):
		return p.fail("25P02")
	case p.interrupted || sql == sleepSQL:
		p.interrupted = false
		return p.fail("57014")
	}
	tag, code := p.execute(sql)
	if code != "" {
		return p.fail(code)
	}
	if strings.HasPrefix(sql, "DO ") {
		tag = "DO"
	}
	p.send('C', tag, end)
	return true
}

// execute returns the command tag, or the code of an error.
func (p *process) execute(sql string) (tag, code string) {
	words := append(strings.Fields(punctuation.Replace(sql)), "", "", "", "")
	verb, name := words[0], words[1]
	switch verb {
	case "BEGIN", "COMMIT", "ROLLBACK", "SAVEPOINT", "RELEASE":
		return p.control(words)
	case "PREPARE", "EXECUTE", "DEALLOCATE":
		return p.named(sql, verb, name)
	case "DISCARD":
		return p.discard(name)
	case "SELECT":
		return p.selectRows(sql, words), ""
	case "FAIL":
		return "", "XX000"
	case "SET", "RESET":
		p.set(words)
	case "SHOW":
		p.row(p.show(name))
	case "LISTEN":
		p.work.channels[name] = true
	case "UNLISTEN":
		maps.DeleteFunc(p.work.channels, func(channel string, _ bool) bool { return name == "*" || name == channel })
	case "NOTIFY":
		p.work.notes = append(p.work.notes, notification{p.id, name, words[2]})
	case "CLOSE":
		return "CLOSE CURSOR ALL", ""
	}
	return verb, ""
}

func (p *process) control(words []string) (tag, code string) {
	verb, name := words[0], words[1]
	if name == "TO" {
		name = words[2]
	}
	at := -1
	for i, savepoint := range p.savepoints {
		if savepoint.name == name {
			at = i
		}
	}
	switch {
	case verb == "BEGIN":
		p.status = 'T'
	case name == "":
		if p.status == 'E' {
			verb = "ROLLBACK"
		}
		p.end(verb == "COMMIT")
	case p.status == 'I':
		return "", "25P01"
	case verb == "SAVEPOINT":
		p.savepoints = append(p.savepoints, p.work.clone(name))
	case at < 0:
		return "", "3B001"
	case verb == "RELEASE":
		p.savepoints = p.savepoints[:at]
	default:
		*p.work, p.savepoints, p.status = p.savepoints[at].clone(""), p.savepoints[:at+1], 'T'
	}
	return verb, ""
}

func (p *process) named(sql, verb, name string) (tag, code string) {
	switch text, exists := p.statements[name]; {
	case verb == "PREPARE" && exists:
		return "", "42P05"
	case verb == "PREPARE":
		_, p.statements[name], _ = strings.Cut(sql, " AS ")
	case name == "ALL":
		p.deallocateAll()
		return "DEALLOCATE ALL", ""
	case !exists || strings.HasPrefix(text, "EXECUTE"):
		return "", "26000"
	case verb == "EXECUTE":
		return p.execute(text)
	default:
		delete(p.statements, name)
	}
	return verb, ""
}

func (p *process) deallocateAll() {
	maps.DeleteFunc(p.statements, func(name, _ string) bool { return name != "" })
}

func (p *process) discard(what string) (tag, code string) {
	if what == "ALL" {
		if p.status != 'I' {
			return "", "25001"
		}
		clear(p.work.channels)
		clear(p.work.settings)
		p.deallocateAll()
		p.end(true)
	}
	return "DISCARD " + what, ""
}

func (p *process) set(words []string) {
	switch name, value := strings.ToLower(words[1]), words[3]; {
	case name == "local": // only the proxy says so, for settings that mean nothing here
	case name == "session":
		delete(p.work.settings, "role")
	case name == "all":
		maps.DeleteFunc(p.work.settings, func(name, _ string) bool { return name != "role" })
	case words[0] == "RESET" || value == "DEFAULT":
		delete(p.work.settings, name)
	default:
		p.work.settings[name] = value
	}
}

func toHex(text string) string { return hex.EncodeToString([]byte(text)) }

// selectRows sends the rows of a SELECT. Those of a read-back start with a letter.
func (p *process) selectRows(sql string, words []string) (tag string) {
	switch words[1] {
	case "FROM":
		if len(p.channels) == 0 {
			return "SELECT 0"
		}
	case "mark":
		p.work.settings[hiddenSetting] = words[2]
	case "probe":
		p.row(words[2], words[3], p.show("application_name"), p.show("work_mem"), p.show("app.tenant"), p.show("role"), p.foreignTo(words[2]))
	case "l":
		for _, channel := range slices.Sorted(maps.Keys(p.channels)) {
			p.row("l", toHex(channel))
		}
	case "n":
		for _, name := range slices.Sorted(maps.Keys(p.statements)) {
			if name != "" && !strings.HasPrefix(name, pgtext.Hidden) {
				p.row("n", "f", toHex(name))
			}
		}
	case "r":
		p.row("r", toHex(p.show("role")), toHex(modelUser), "off")
	case "c":
		if strings.Contains(sql, "app.tenant") {
			p.row("c", toHex("app.tenant"), toHex(p.show("app.tenant")))
		}
	case "CASE":
		for _, name := range []string{"application_name", "work_mem"} {
			if value, isSet := p.work.settings[name]; isSet {
				p.row("s", toHex(name), toHex(value), defaults[name], "f")
			}
		}
	}
	return "SELECT 1"
}

// foreignTo lists what the process has of any other client.
func (p *process) foreignTo(client string) (found string) {
	if mark := p.show(hiddenSetting); mark != "" && mark != client {
		found = "the mark of " + mark
	}
	for name, sql := range p.statements {
		if name != "" && !strings.HasPrefix(name, pgtext.Hidden) && strings.Contains(sql, "probe(") && !strings.Contains(sql, "'"+client+"'") {
			found += " " + name + " AS " + sql
		}
	}
	return found
}
