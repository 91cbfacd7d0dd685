package sqlscan

import "bytes"

// Dialect holds the session's settings that decide where a token ends.
type Dialect struct {
	// BackslashQuotes is set while standard_conforming_strings is off.
	BackslashQuotes bool
	// Encoding is the client_encoding.
	Encoding string
	// Converted is set if that is not the server's.
	Converted bool
}

type lexState uint8

const (
	between lexState = iota
	inWord
	inNumber
	inParameter
	afterDash
	afterSlash
	afterUnicodePrefix
	inLineComment
	inComment
	inCommentStar
	inCommentSlash
	inString
	inStringEscape
	inStringQuote
	inName
	inNameQuote
	inDollarTag
	inDollarString
)

type tokenKind uint8

const (
	none    tokenKind = iota
	word              // folded to lower case
	name              // "quoted"
	literal           // a string
	number
	parameter
	symbol // one byte of punctuation or of an operator
)

type token struct {
	kind       tokenKind
	inexact    bool // text is cut short or has escapes that were not decoded
	start, end int
	text       []byte // valid until the next token
}

func (t *token) is(kind tokenKind, text string) bool { return t.kind == kind && string(t.text) == text }

const (
	maxName    = 63      // Postgres cuts longer names
	maxLiteral = 256     // enough for the name of a setting
	maxBody    = 1 << 20 // of a DO block
	maxTag     = 1 << 10 // of a dollar quote
)

var wordByte = func() (table [256]byte) {
	for c := range 256 {
		switch {
		case c >= 'A' && c <= 'Z':
			table[c] = byte(c) + 'a' - 'A'
		case c >= 'a' && c <= 'z', c >= '0' && c <= '9', c == '_', c == '$', c >= 0x80:
			table[c] = byte(c)
		}
	}
	return table
}()

func isDigit(c byte) bool { return c >= '0' && c <= '9' }

// lexer is the state between two pieces of text.
type lexer struct {
	state     lexState
	offset    int // of the piece being read
	current   token
	limit     int  // of current.text
	escapes   bool // a backslash escapes in the current string, or the one it may continue
	continues bool // the last token was a string
	depth     int  // of comments
	tag       []byte
	matched   int  // bytes of the closing tag seen
	trail     bool // the next byte is the second of a character
}

// Write scans the next piece of the text.
func (s *Scanner) Write(text []byte) {
	switch s.dialect.Encoding {
	case "SJIS", "SHIFT_JIS_2004", "BIG5", "GBK", "UHC", "GB18030", "JOHAB":
		s.writeMasked(text)
	default:
		s.lex(text)
	}
}

// writeMasked hides second bytes that look like ASCII, a backslash for instance.
func (s *Scanner) writeMasked(text []byte) {
	kana := s.dialect.Encoding[0] == 'S'
	masked := bytes.Clone(text)
	for i, c := range masked {
		if s.trail {
			masked[i] |= 0x80
		}
		s.trail = !s.trail && c >= 0x80 && (!kana || c < 0xA1 || c > 0xDF)
	}
	s.lex(masked)
}

// lex has one case for each state. A case that leaves i alone passes the byte on to the next state.
func (s *Scanner) lex(text []byte) {
	for i := 0; i < len(text); {
		c, at := text[i], s.offset+i
		switch s.state {
		case between:
			s.beginToken(c, at)
			if s.state != inWord {
				i++
			}
		case inWord:
			for ; i < len(text) && wordByte[text[i]] != 0; i++ {
				s.keep(wordByte[text[i]])
			}
			if i < len(text) && s.endWord(text[i], s.offset+i) {
				i++
			}
		case inNumber, inParameter:
			if isDigit(c) {
				s.keep(c)
				i++
			} else {
				s.emit(at)
			}
		case afterDash, afterSlash:
			switch {
			case s.state == afterDash && c == '-':
				s.state = inLineComment
				i++
			case s.state == afterSlash && c == '*':
				s.state, s.depth = inComment, 1
				i++
			default:
				s.emit(at)
			}
		case afterUnicodePrefix:
			if s.beginUnicode(c, at) {
				i++
			}
		case inLineComment:
			if c == '\n' || c == '\r' {
				s.state = between
			}
			i++
		case inComment, inCommentStar, inCommentSlash:
			s.comment(c)
			i++
		case inString:
			i += s.stringBody(text[i:])
		case inStringEscape:
			s.keepEscaped(c)
			s.state = inString
			i++
		case inStringQuote:
			if c == '\'' {
				s.keep(c)
				s.state = inString
				i++
			} else {
				s.emit(at)
				s.continues = true
			}
		case inName:
			if c == '"' {
				s.state = inNameQuote
			} else {
				s.keep(c)
			}
			i++
		case inNameQuote:
			if c == '"' {
				s.keep(c)
				s.state = inName
				i++
			} else {
				s.emit(at)
			}
		case inDollarTag:
			if s.dollarTag(c, at) {
				i++
			}
		case inDollarString:
			i += s.dollarBody(text[i:], at)
		}
	}
	s.offset += len(text)
}

func (s *Scanner) beginToken(c byte, at int) {
	switch {
	case c == ' ' || c >= '\t' && c <= '\r' && c != '\v': // a vertical tab is space only from Postgres 16 on
	case c == '\v':
		s.result.Incomplete = true
	case c == '\'':
		// A string that continues another on a new line keeps its kind.
		s.openString(at, s.continues && s.escapes || !s.continues && s.dialect.BackslashQuotes)
	case c == '"':
		s.open(inName, name, at, maxName)
	case c == '$':
		s.open(inDollarTag, symbol, at, 1)
		s.keep(c)
		s.tag = append(s.tag[:0], c)
	case isDigit(c):
		s.open(inNumber, number, at, 0)
		if s.signal.step == inTarget {
			s.limit = maxLiteral
			s.keep(c)
		}
	case wordByte[c] != 0:
		s.open(inWord, word, at, maxName)
	default:
		s.open(between, symbol, at, 1)
		s.keep(c)
		switch c {
		case '-':
			s.state = afterDash
		case '/':
			s.state = afterSlash
		default:
			s.emit(at + 1)
		}
	}
}

func (s *Scanner) open(state lexState, kind tokenKind, at, limit int) {
	s.state, s.limit = state, limit
	s.current.kind, s.current.inexact, s.current.start, s.current.text = kind, false, at, s.current.text[:0]
}

func (s *Scanner) openString(at int, escapes bool) {
	s.open(inString, literal, at, s.literalLimit())
	s.escapes = escapes
}

func (s *Scanner) keep(c byte) {
	if len(s.current.text) < s.limit {
		s.current.text = append(s.current.text, c)
	} else {
		s.current.inexact = true
	}
}

func (s *Scanner) keepAll(text []byte) {
	if room := s.limit - len(s.current.text); len(text) > room {
		text, s.current.inexact = text[:room], true
	}
	s.current.text = append(s.current.text, text...)
}

// keepEscaped decodes just enough for a body's words and quotes to stay apart.
func (s *Scanner) keepEscaped(c byte) {
	s.current.inexact = true
	switch c {
	case 'n', 'r':
		c = '\n'
	case 't', 'f':
		c = ' '
	}
	s.keep(c)
}

func (s *Scanner) emit(end int) {
	s.state, s.continues, s.current.end = between, false, end
	s.accept(&s.current)
}

// endWord reports whether next belongs to a string or a name that the word is the prefix of.
func (s *Scanner) endWord(next byte, at int) bool {
	if len(s.current.text) == 1 {
		prefix := s.current.text[0]
		switch {
		case next == '\'' && (prefix == 'e' || prefix == 'b' || prefix == 'x'):
			s.openString(s.current.start, prefix == 'e')
			return true
		case next == '&' && prefix == 'u':
			s.state = afterUnicodePrefix
			return true
		}
	}
	s.emit(at)
	return false
}

func (s *Scanner) beginUnicode(c byte, at int) bool {
	switch c {
	case '\'':
		s.openString(s.current.start, false)
	case '"':
		s.open(inName, name, s.current.start, maxName)
		s.result.Effects |= ComputesSQL // the name may be that of any function
	default:
		s.emit(at - 1)
		s.beginToken('&', at-1)
		return false
	}
	s.current.inexact = true
	return true
}

func (s *Scanner) comment(c byte) {
	switch {
	case s.state == inCommentStar && c == '/':
		s.state = inComment
		if s.depth--; s.depth == 0 {
			s.state = between
		}
	case s.state == inCommentSlash && c == '*':
		s.state = inComment
		s.depth++
	case c == '*':
		s.state = inCommentStar
	case c == '/':
		s.state = inCommentSlash
	default:
		s.state = inComment
	}
}

// stringBody returns how many bytes it used.
func (s *Scanner) stringBody(text []byte) int {
	var end int
	if s.escapes {
		end = bytes.IndexAny(text, `'\`)
	} else {
		end = bytes.IndexByte(text, '\'')
	}
	if end < 0 {
		s.keepAll(text)
		return len(text)
	}
	s.keepAll(text[:end])
	s.state = inStringQuote
	if text[end] == '\\' {
		s.state = inStringEscape
	}
	return end + 1
}

// dollarTag reports whether it used c.
func (s *Scanner) dollarTag(c byte, at int) bool {
	switch {
	case len(s.tag) == 1 && isDigit(c):
		s.open(inParameter, parameter, s.current.start, 5)
		return false
	case c == '$':
		s.tag, s.matched = append(s.tag, c), 0
		s.open(inDollarString, literal, s.current.start, s.literalLimit())
	case wordByte[c] == 0:
		s.emit(at) // a syntax error
		return false
	case len(s.tag) < maxTag:
		s.tag = append(s.tag, c)
	default:
		s.result.Effects |= everything
	}
	return true
}

// dollarBody returns how many bytes it used.
func (s *Scanner) dollarBody(text []byte, at int) int {
	if text[0] == s.tag[s.matched] {
		if s.matched++; s.matched == len(s.tag) {
			s.emit(at + 1)
		}
		return 1
	}
	s.keepAll(s.tag[:s.matched])
	s.matched = 0
	end := bytes.IndexByte(text, '$')
	if end < 0 {
		end = len(text)
	}
	s.keepAll(text[:end])
	return end
}

// endText closes the token that the end of the text ends.
func (s *Scanner) endText() {
	switch s.state {
	case between, inLineComment:
	case inComment, inCommentStar, inCommentSlash, inString, inStringEscape, inName, inDollarString:
		s.result.Incomplete = true
	default:
		s.emit(s.offset)
	}
}
