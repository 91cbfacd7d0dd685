package admin

import (
	"strings"

	"github.com/pgherald/pgherald/wire"
)

const spaces = " \t\r\n\f\v"

// split cuts text into statements and those into words, leaving out comments and empty statements.
// As in PgBouncer, a database's name keeps its case and needs quotes only for spaces and semicolons.
func split(text string) (statements [][]string, err error) {
	var words []string
	for {
		text = strings.TrimLeft(text, spaces)
		switch {
		case text == "" || text[0] == ';':
			if words != nil {
				statements, words = append(statements, words), nil
			}
			if text == "" {
				return statements, nil
			}
			text = text[1:]
		case strings.HasPrefix(text, "--"):
			_, text, _ = strings.Cut(text, "\n")
		case strings.HasPrefix(text, "/*"):
			var closed bool
			if _, text, closed = strings.Cut(text[2:], "*/"); !closed {
				return nil, wire.Errorf("42601", "unterminated /* comment")
			}
		case text[0] == '"' || text[0] == '\'':
			var word string
			if word, text, err = cutQuoted(text); err != nil {
				return nil, err
			}
			words = append(words, word)
		default:
			end := strings.IndexAny(text, spaces+`;"'`)
			if end < 0 {
				end = len(text)
			}
			words, text = append(words, text[:end]), text[end:]
		}
	}
}

// cutQuoted reads the quoted word at the start of text, in which a doubled quote stands for one.
func cutQuoted(text string) (word, rest string, err error) {
	quote := text[:1]
	var parts []string
	for rest = text; strings.HasPrefix(rest, quote); {
		part, after, closed := strings.Cut(rest[1:], quote)
		if !closed {
			return "", "", wire.Errorf("42601", "unterminated quoted string")
		}
		parts, rest = append(parts, part), after
	}
	return strings.Join(parts, quote), rest, nil
}
