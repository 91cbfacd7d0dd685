package conversation

import (
	"slices"
	"strings"
)

// Shrink removes steps, and statements within steps, for as long as the case still fails.
func Shrink(c Case, fails func(Case) bool) Case {
	try := func(lines []string) bool {
		smaller := Case{File: c.File, Title: c.Title, Lines: lines}
		if !fails(smaller) {
			return false
		}
		c = smaller
		return true
	}
	if !try(c.Lines) {
		return c
	}
	// Without its overlap step a case would fail for what it was allowed.
	first := 0
	if strings.HasPrefix(c.Lines[0], "overlap:") {
		first = 1
	}
	for before := ""; before != c.String(); {
		before = c.String()
		for size := max(1, len(c.Lines)/2); size > 0; size /= 2 {
			for end := len(c.Lines); end > first; end -= size {
				try(slices.Concat(c.Lines[:max(first, end-size)], c.Lines[end:]))
			}
		}
		for i := first; i < len(c.Lines); i++ {
			head, text, _ := strings.Cut(c.Lines[i], ": ")
			statements := strings.Split(text, "; ")
			for j := len(statements) - 1; j >= 0 && len(statements) > 1; j-- {
				fewer := slices.Concat(statements[:j], statements[j+1:])
				if try(slices.Concat(c.Lines[:i], []string{head + ": " + strings.Join(fewer, "; ")}, c.Lines[i+1:])) {
					statements = fewer
				}
			}
		}
	}
	return c
}
