package catalog

import (
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

// declaration is the type of a PL/pgSQL variable, or the relation whose %TYPE or %ROWTYPE that is.
type declaration struct {
	typeName
	ofRelation bool
}

// typeKeywords start the name of a built-in type that pg_type has under another name.
var typeKeywords = wordSet(`bigint boolean character dec decimal double float int integer national nchar real smallint`)

// cursor walks over tokens. Past their end it finds empty ones.
type cursor []sqlscan.Token

func (c cursor) at(i int) sqlscan.Token {
	if i < 0 || i >= len(c) {
		return sqlscan.Token{}
	}
	return c[i]
}

func (c cursor) from(i int) cursor { return c[min(i, len(c)):] }

// declarationsIn returns the types in all DECLARE sections of a PL/pgSQL source.
func declarationsIn(tokens cursor) (found []declaration) {
	declaring := false
	for len(tokens) > 0 {
		switch word := tokens[0].Keyword(); {
		case word == "declare", word == "begin":
			declaring = word == "declare"
			tokens = tokens[1:]
		case declaring && tokens[0].IsName():
			end := 1
			for end < len(tokens) && tokens[end].Keyword() != ";" {
				end++
			}
			found = appendVariable(found, tokens[1:end])
			tokens = tokens.from(end)
		case word == "." || word == "as": // a word after these is a name
			tokens = tokens.from(2)
		default:
			tokens = tokens[1:]
		}
	}
	return found
}

// appendVariable reads what follows the name of a variable.
func appendVariable(found []declaration, rest cursor) []declaration {
	switch rest.at(0).Keyword() {
	case "alias":
		return found
	case "constant":
		return appendType(found, rest[1:])
	case "no", "scroll", "cursor":
		return appendCursorArguments(found, rest)
	}
	return appendType(found, rest)
}

func appendCursorArguments(found []declaration, rest cursor) []declaration {
	depth := 0
	for i, t := range rest {
		word := t.Keyword()
		switch word {
		case "for", "is":
			return found
		case "(":
			depth++
		case ")":
			depth--
		}
		if depth == 1 && (word == "(" || word == ",") {
			found = appendType(found, rest.from(i+2))
		}
	}
	return found
}

func appendType(found []declaration, rest cursor) []declaration {
	first := rest.at(0).Keyword()
	var parts cursor
	for more := true; more && rest.at(0).IsName(); {
		parts = append(parts, rest[0])
		more = rest.at(1).Keyword() == "."
		rest = rest[1:]
		if more {
			rest = rest[1:]
		}
	}
	ofRelation := rest.at(0).Keyword() == "%"
	if ofRelation && rest.at(1).Keyword() == "type" && len(parts) > 0 {
		parts = parts[:len(parts)-1] // the column, or a variable
	}
	if len(parts) == 0 || len(parts) == 1 && !ofRelation && typeKeywords[first] {
		return found
	}
	name := typeName{schema: wholeCharacters(parts.at(len(parts) - 2)), name: wholeCharacters(parts.at(len(parts) - 1))}
	return append(found, declaration{name, ofRelation})
}

// wholeCharacters drops the part of a character at which a long name was cut, as Postgres does.
func wholeCharacters(name sqlscan.Token) string {
	if name.Inexact {
		return strings.ToValidUTF8(name.Text, "")
	}
	return name.Text
}
