package sqlscan

// Token is one token of a source. An operator of several bytes is as many tokens.
type Token struct {
	// Text is unquoted, and for a word in lower case. It is empty for a number.
	Text string
	// Inexact is set if Text is cut short, or has escapes that were not decoded.
	Inexact bool
	kind    tokenKind
}

// Tokens splits the source of a function, for questions other than its effects.
func Tokens(source []byte) []Token {
	var tokens []Token
	s := Scanner{tokenized: &tokens}
	s.Write(source)
	s.endText()
	return tokens
}

// Keyword returns the text of a word without quotes or of a symbol, and otherwise "".
func (t Token) Keyword() string {
	if t.kind == word || t.kind == symbol {
		return t.Text
	}
	return ""
}

// IsName reports whether t is a word, with or without quotes.
func (t Token) IsName() bool { return t.kind == word || t.kind == name }

// IsString reports whether t is a string literal.
func (t Token) IsString() bool { return t.kind == literal }

// IsSymbol reports whether t is punctuation or part of an operator.
func (t Token) IsSymbol() bool { return t.kind == symbol }
