package pgbouncer

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// document is the file being written. A TOML encoder would neither keep this order nor place these comments.
type document struct {
	warnings, remarks []string
	top               table
	tables            []*table
}

type table struct {
	heading string
	entries []entry
}

type entry struct {
	key     string
	value   any // string, []string, int or bool
	comment string
}

func (t *table) index(key string) int {
	return slices.IndexFunc(t.entries, func(e entry) bool { return e.key == key })
}

func (t *table) get(key string) any {
	if i := t.index(key); i >= 0 {
		return t.entries[i].value
	}
	return nil
}

// set does nothing for nil.
func (t *table) set(key string, value any) {
	switch i := t.index(key); {
	case value == nil:
	case i >= 0:
		t.entries[i] = entry{key: key, value: value}
	default:
		t.entries = append(t.entries, entry{key: key, value: value})
	}
}

func (t *table) comment(key, text string) { t.entries[t.index(key)].comment = text }

var bareKey = regexp.MustCompile(`^[\w-]+$`)

func (d *document) table(kind, name string) *table {
	if !bareKey.MatchString(name) {
		name = quote(name)
	}
	t := &table{heading: kind + "." + name}
	d.tables = append(d.tables, t)
	return t
}

func (d *document) note(s setting, r remark) {
	text := s.key + ": " + r.text
	if s.at != "" {
		text = s.at + ": " + text
	}
	notes := &d.remarks
	if r.missed {
		notes = &d.warnings
	}
	if !slices.Contains(*notes, text) { // a global setting is read once for each cluster
		*notes = append(*notes, text)
	}
}

func (d *document) render() string {
	var out strings.Builder
	out.WriteString("# Converted from PgBouncer's configuration. Check it with: pgherald doctor --config FILE\n")
	writeNotes(&out, "To check before you switch:", d.warnings)
	writeNotes(&out, "Nothing to do for these:", d.remarks)
	for _, t := range append([]*table{&d.top}, d.tables...) {
		if len(t.entries) == 0 {
			continue
		}
		out.WriteString("\n")
		if t.heading != "" {
			fmt.Fprintf(&out, "[%s]\n", t.heading)
		}
		for _, e := range t.entries {
			fmt.Fprintf(&out, "%s = %s", e.key, literal(e.value))
			if e.comment != "" {
				out.WriteString("  # " + e.comment)
			}
			out.WriteString("\n")
		}
	}
	return out.String()
}

var controls = regexp.MustCompile(`[\x00-\x1f\x7f]`)

func writeNotes(out *strings.Builder, title string, notes []string) {
	if len(notes) > 0 {
		fmt.Fprintf(out, "#\n# %s\n", title)
	}
	for _, note := range notes {
		for line := range strings.Lines(note) {
			fmt.Fprintf(out, "#   %s\n", controls.ReplaceAllString(line, ""))
		}
	}
}

func literal(value any) string {
	switch value := value.(type) {
	case string:
		return quote(value)
	case []string:
		items := make([]string, len(value))
		for i, item := range value {
			items[i] = quote(item)
		}
		return "[" + strings.Join(items, ", ") + "]"
	}
	return fmt.Sprint(value)
}

func quote(text string) string {
	text = strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(text)
	return `"` + controls.ReplaceAllStringFunc(text, func(control string) string { return fmt.Sprintf(`\u%04X`, control[0]) }) + `"`
}
