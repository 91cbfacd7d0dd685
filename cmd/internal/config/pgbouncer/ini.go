package pgbouncer

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/pgherald/pgherald/internal/textfile"
)

const maxIncludeDepth = 10

// setting is a line of the file, or one pair of a line in [databases] or [users].
type setting struct {
	key, value string
	at         string // file:line; "" for a default
}

// section keeps the order of the file. As in PgBouncer, the last value of a key counts.
type section []setting

func (s section) find(key string) (setting, bool) {
	if i := slices.IndexFunc(s, func(other setting) bool { return other.key == key }); i >= 0 {
		return s[i], true
	}
	return setting{key: key}, false
}

func (s section) value(key string) string {
	found, _ := s.find(key)
	return found.value
}

func (s section) with(next setting) section {
	return append(slices.DeleteFunc(slices.Clone(s), func(other setting) bool { return other.key == next.key }), next)
}

// ini is a file with all that it includes.
type ini struct {
	sections map[string]section
	current  string // goes on into an included file, and out of it
}

var (
	sectionLine = regexp.MustCompile(`^\[\s*([^\]]*?)\s*\]\s*([;#].*)?$`)
	settingLine = regexp.MustCompile(`^("(?:[^"]|"")+"|'(?:[^']|'')+'|[\w.*-]+)\s*=\s*(.*)$`)
	pair        = regexp.MustCompile(`^(\w+)\s*=\s*('(?:[^']|'')*'|[^\s']\S*|$)\s*`)
	// placeholder is of envsubst, Jinja, Helm or ERB. In the middle of a word it is more likely a piece of a password.
	placeholder = regexp.MustCompile(`(^|[\s=,/'"])(\$\{[^}]+\}|\{[{%].*[%}]\}|<%.*%>)`)
)

// read never quotes a line in an error, since it may hold a password.
func (f *ini) read(path string, depth int) error {
	lines, err := textfile.Lines(path)
	if err != nil {
		return err
	}
	for i, line := range lines {
		at := fmt.Sprintf("%s:%d", path, i+1)
		if err := f.readLine(strings.TrimSpace(line), at, depth); err != nil {
			return fmt.Errorf("%s: %w", at, err)
		}
	}
	return nil
}

func (f *ini) readLine(line, at string, depth int) error {
	if line == "" || line[0] == ';' || line[0] == '#' {
		return nil
	}
	if placeholder.MatchString(line) {
		return errors.New("this is a template, which PgBouncer would not fill in either; convert the file that is made from it, for instance by envsubst")
	}
	if included, found := strings.CutPrefix(line, "%include"); found {
		if depth == maxIncludeDepth {
			return fmt.Errorf("%%include is nested more than %d deep", maxIncludeDepth)
		}
		err := f.read(strings.TrimSpace(included), depth+1)
		if missing, isMissing := err.(*fs.PathError); isMissing && !filepath.IsAbs(missing.Path) { //nolint:errorlint // only this line's own file
			return fmt.Errorf("%w (as in PgBouncer, the path starts at the working directory)", err)
		}
		return err
	}
	if match := sectionLine.FindStringSubmatch(line); match != nil {
		if f.current = strings.ToLower(match[1]); !slices.Contains([]string{"pgbouncer", "databases", "users", "peers"}, f.current) {
			return fmt.Errorf("PgBouncer has no section [%s]", match[1])
		}
		return nil
	}
	if !utf8.ValidString(line) {
		return errors.New("the line is not in UTF-8; save the file in that encoding")
	}
	for _, r := range line {
		if r > unicode.MaxASCII && (unicode.IsSpace(r) || unicode.Is(unicode.Cf, r)) {
			return fmt.Errorf("unexpected %#U; use plain spaces", r)
		}
	}
	match := settingLine.FindStringSubmatch(line)
	switch {
	case match == nil:
		return errors.New("expected key = value, [section] or %include")
	case f.current == "":
		return errors.New("a setting stands before the first [section]")
	}
	key := unquote(match[1])
	if f.current == "pgbouncer" {
		key = strings.ToLower(key)
	}
	f.sections[f.current] = f.sections[f.current].with(setting{key, match[2], at})
	return nil
}

// pairs reads the value of a line in [databases] or [users].
func (s setting) pairs() (found section, err error) {
	for rest := s.value; rest != ""; {
		match := pair.FindStringSubmatch(rest)
		if match == nil {
			return nil, fmt.Errorf("%s: %s: expected key=value pairs, with single quotes around a value that has spaces, and no comment after them", s.at, s.key)
		}
		value := match[2]
		if strings.HasPrefix(value, "'") {
			value = unquote(value)
		}
		found, rest = found.with(setting{strings.ToLower(match[1]), value, s.at}), rest[len(match[0]):]
	}
	return found, nil
}

func unquote(text string) string {
	if quote := text[:1]; quote == `"` || quote == "'" {
		return strings.ReplaceAll(text[1:len(text)-1], quote+quote, quote)
	}
	return text
}
