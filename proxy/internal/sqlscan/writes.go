package sqlscan

import (
	"slices"
	"strings"
)

// watchReadWrite sees the words READ WRITE.
func (s *Scanner) watchReadWrite() {
	switch r := &s.result; {
	case s.verb == setVerb && slices.ContainsFunc(s.head, func(t token) bool { return t.is(word, "characteristics") }):
		r.Writes = max(r.Writes, WritesLater)
	case s.verb == setVerb, s.begins:
		r.Writes = WritesNow
	}
}

// classifyReadOnly sees the value of a SET.
func (s *Scanner) classifyReadOnly(setting string, value tokens) {
	if !strings.HasSuffix(setting, "transaction_read_only") {
		return
	}
	on := len(value) == 1 && slices.Contains([]string{"on", "true", "t", "yes", "y", "1"}, strings.ToLower(string(value[0].text)))
	switch r := &s.result; {
	case on:
	case setting == "default_transaction_read_only":
		r.Writes = max(r.Writes, WritesLater)
	case setting == "transaction_read_only":
		r.Writes = WritesNow
	}
}
