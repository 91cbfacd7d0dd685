// Package pgtext writes text into the proxy's own SQL, and reads it from the
// answers, in ways that no setting or encoding of a client's can change.
package pgtext

import (
	"crypto/rand"
	"encoding/hex"
	"strings"
)

// MaxName is how many bytes of a name Postgres looks at.
const MaxName = 63

// Equals compares in a way that a search_path cannot change.
const Equals = " OPERATOR(pg_catalog.=) "

// Hidden starts the name of every statement, portal and channel of this process's own.
var Hidden = "pgherald_" + strings.ToLower(rand.Text()[:8]) + "_"

// IsASCII reports whether text is the same in every encoding.
func IsASCII[T string | []byte](text T) bool {
	for i := range len(text) {
		if text[i] >= 0x80 {
			return false
		}
	}
	return true
}

// Fold lowers the ASCII letters of a setting's name, as Postgres does to compare it.
func Fold(name string) string {
	folded := []byte(name)
	for i, c := range folded {
		if c >= 'A' && c <= 'Z' {
			folded[i] = c + 'a' - 'A'
		}
	}
	return string(folded)
}

// Name quotes an identifier.
func Name(name string) string { return `"` + strings.ReplaceAll(name, `"`, `""`) + `"` }

var literalEscapes = strings.NewReplacer(`\`, `\\`, `'`, `''`)

// Value is an ASCII expression for text in the server's encoding. For ASCII text it is a literal.
func Value(text string) string {
	if IsASCII(text) {
		return "E'" + literalEscapes.Replace(text) + "'"
	}
	return "pg_catalog.convert_from(pg_catalog.decode('" + hex.EncodeToString([]byte(text)) + "','hex'),'SQL_ASCII')"
}

// Array is Value for a list.
func Array(texts []string) string {
	values := make([]string, len(texts))
	for i, text := range texts {
		values[i] = Value(text)
	}
	return "ARRAY[" + strings.Join(values, ",") + "]::pg_catalog.text[]"
}

// Hex is an expression that carries text past any client_encoding; FromHex reads its value.
func Hex(expression string) string {
	return "pg_catalog.encode(pg_catalog.convert_to(" + expression + ",'SQL_ASCII'),'hex')"
}

// FromHex reads the value of a Hex expression.
func FromHex(text string) string {
	decoded, _ := hex.DecodeString(text) // Postgres encoded it
	return string(decoded)
}
