package hba

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/pgherald/pgherald/internal/textfile"
)

// maxDepth ends a circle of @files.
const maxDepth = 10

// token is a word of the file. In quotes it is never a keyword.
type token struct {
	text   string
	quoted bool
}

func (t token) is(keyword string) bool { return !t.quoted && t.text == keyword }

// line is a list of fields, each a list of tokens that commas join.
type line struct {
	number int
	fields [][]token
}

// Load reads the file, and those that it names with @. It reports every bad line.
func Load(path string) (Rules, error) {
	lines, err := readLines(path, 0)
	if err != nil {
		return nil, err
	}
	var rules Rules
	var faults []error
	for _, l := range lines {
		rule, err := l.rule()
		if err != nil {
			faults = append(faults, fmt.Errorf("%s:%d: %w", path, l.number, err))
		}
		rules = append(rules, rule)
	}
	if len(rules) == 0 {
		return nil, fmt.Errorf("%s has no rules, so nobody could log in", path)
	}
	return rules, errors.Join(faults...)
}

func readLines(path string, depth int) (lines []line, err error) {
	texts, err := textfile.Lines(path)
	if err != nil {
		return nil, err
	}
	for i := 0; i < len(texts); i++ {
		l, text := line{number: i + 1}, texts[i]
		for strings.HasSuffix(text, `\`) && i+1 < len(texts) {
			i++
			text = text[:len(text)-1] + texts[i]
		}
		if l.fields, err = splitFields(text); err == nil {
			err = l.expandFiles(filepath.Dir(path), depth)
		}
		if err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, l.number, err)
		}
		if len(l.fields) > 0 {
			lines = append(lines, l)
		}
	}
	return lines, nil
}

// splitFields follows Postgres: a field goes on after a comma that touches its last word.
func splitFields(text string) (fields [][]token, err error) {
	for continued := false; ; {
		if text = strings.TrimLeft(text, " \t,"); text == "" || text[0] == '#' {
			return fields, nil
		}
		var word token
		if word, text, err = cutToken(text); err != nil {
			return nil, err
		}
		if !continued {
			fields = append(fields, nil)
		}
		fields[len(fields)-1] = append(fields[len(fields)-1], word)
		continued = strings.HasPrefix(text, ",")
	}
}

func cutToken(text string) (word token, rest string, err error) {
	word.quoted = text[0] == '"'
	inQuotes := false
	for i, r := range text {
		switch {
		case r == '"':
			if inQuotes = !inQuotes; inQuotes && i > 0 && text[i-1] == '"' {
				word.text += `"`
			}
		case !inQuotes && strings.ContainsRune(" \t,#", r):
			return word, text[i:], nil
		case !inQuotes && (!unicode.IsPrint(r) || unicode.In(r, unicode.Pi, unicode.Pf)):
			return word, "", fmt.Errorf("unexpected %#U; use plain spaces and straight quotes", r)
		default:
			word.text += string(r)
		}
	}
	if inQuotes {
		return word, "", errors.New("a quote is not closed")
	}
	return word, "", nil
}

// expandFiles replaces each @file by the names in it.
func (l line) expandFiles(dir string, depth int) error {
	for i, field := range l.fields {
		var expanded []token
		for _, word := range field {
			path, isFile := strings.CutPrefix(word.text, "@")
			if !isFile || word.quoted {
				expanded = append(expanded, word)
				continue
			}
			if depth == maxDepth {
				return fmt.Errorf("%s is nested more than %d deep", word.text, maxDepth)
			}
			if !filepath.IsAbs(path) {
				path = filepath.Join(dir, path)
			}
			lines, err := readLines(path, depth+1)
			if err != nil {
				return err
			}
			for _, listed := range lines {
				expanded = append(expanded, slices.Concat(listed.fields...)...)
			}
		}
		l.fields[i] = expanded
	}
	return nil
}

// next takes a field that must be one word.
func (l *line) next(what string) (string, error) {
	if len(l.fields) == 0 {
		return "", fmt.Errorf("the line ends before the %s", what)
	}
	if len(l.fields[0]) != 1 {
		return "", fmt.Errorf("expected one %s, not a list", what)
	}
	word := l.fields[0][0].text
	l.fields = l.fields[1:]
	return word, nil
}

func (l *line) nextOf(what string, choices ...string) (string, error) {
	word, err := l.next(what)
	if err == nil && !slices.Contains(choices, word) {
		err = fmt.Errorf("the %s %q is not one of %s", what, word, strings.Join(choices, ", "))
	}
	return word, err
}

func (l line) rule() (r Rule, err error) {
	r.Line = l.number
	if r.kind, err = l.nextOf("connection type", "local", "host", "hostssl", "hostnossl"); err != nil {
		return r, err
	}
	if len(l.fields) < 2 {
		return r, errors.New("the line ends before the database and the user")
	}
	r.databases, r.users, l.fields = l.fields[0], l.fields[1], l.fields[2:]
	for _, name := range slices.Concat(r.databases, r.users) {
		if err := checkName(name); err != nil {
			return r, err
		}
	}
	if r.kind != "local" {
		if r.network, err = l.network(); err != nil {
			return r, err
		}
	}
	if r.Method, err = l.nextOf("method", Trust, Reject, SCRAM, MD5, Password, Cert, Peer); err != nil {
		if slices.Contains([]string{"ldap", "pam", "radius"}, r.Method) {
			err = fmt.Errorf("%w; write password, and put %s into the pg_hba.conf of Postgres, which then checks it", err, r.Method)
		}
		return r, err
	}
	for _, option := range slices.Concat(l.fields...) {
		// The value is not quoted in the error: other methods' options hold passwords.
		name, value, _ := strings.Cut(option.text, "=")
		if name != "clientcert" || value != VerifyCA && value != VerifyFull {
			return r, fmt.Errorf("the option %q is not supported, only clientcert=%s and clientcert=%s", name, VerifyCA, VerifyFull)
		}
		r.ClientCert = value
	}
	if r.Method == Peer && r.kind != "local" {
		return r, errors.New("peer needs the connection type local")
	}
	if r.Method == Cert {
		r.ClientCert = VerifyFull
	}
	if r.ClientCert != "" && r.kind != "hostssl" {
		return r, errors.New("client certificates need the connection type hostssl")
	}
	return r, nil
}

func checkName(name token) error {
	lower := strings.ToLower(name.text)
	switch {
	case strings.HasPrefix(name.text, "/"):
		return fmt.Errorf("%s: regular expressions are not supported; list the names, or put them in an @file", name.text)
	case name.quoted:
	case strings.HasPrefix(name.text, "+"), lower == "samerole", lower == "samegroup":
		return fmt.Errorf("%s: groups of roles are not supported; list the names, or put them in an @file", name.text)
	case lower != name.text && slices.Contains([]string{"all", "sameuser", "replication"}, lower):
		return fmt.Errorf(`%[1]s is ambiguous: write %[2]s for the keyword, or "%[1]s" for a name`, name.text, lower)
	}
	return nil
}

func (l *line) network() (netip.Prefix, error) {
	text, err := l.next("address")
	if err != nil || text == "all" {
		return netip.Prefix{}, err
	}
	if network, err := netip.ParsePrefix(text); err == nil {
		return network, nil
	}
	address, err := netip.ParseAddr(text)
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("the address %q is not all or a range such as 10.0.0.0/8; host names, samehost and samenet are not supported", text)
	}
	maskText, _ := l.next("mask")
	mask, _ := netip.ParseAddr(maskText)
	ones, bits := net.IPMask(mask.AsSlice()).Size() // 0 bits for whatever is no mask
	if bits != address.BitLen() {
		return netip.Prefix{}, fmt.Errorf("the address %s needs a length, as in %[1]s/%d, or a mask", text, address.BitLen())
	}
	return netip.PrefixFrom(address, ones), nil
}
