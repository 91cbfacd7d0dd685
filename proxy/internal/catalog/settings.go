package catalog

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/proxy/internal/sqlscan"
)

var (
	customSetting = regexp.MustCompile(`^[a-zA-Z_][\w$]*(\.[a-zA-Z_][\w$]*)+$`)
	// settingInTree matches a call of current_setting on a constant, and has its bytes as numbers, without the four of its length.
	settingInTree = regexp.MustCompile(`:funcid (?:2077|3294) [^{]*(?:\{RELABELTYPE :arg )?\{CONST [^\[}]*\[ (?:-?\d+ ){4}([\d ]*)\]`)
)

// settingsInSource returns the custom settings that a function names in calls of current_setting.
func settingsInSource(tokens []sqlscan.Token) (names []string) {
	for i := 0; i+3 < len(tokens); i++ {
		if !tokens[i].IsName() || tokens[i].Text != "current_setting" || tokens[i+1].Keyword() != "(" {
			continue
		}
		argument, next := tokens[i+2], tokens[i+3].Keyword()
		whole := next == ")" || next == "," || next == ":"
		if whole && argument.IsString() && !argument.Inexact && customSetting.MatchString(argument.Text) {
			names = append(names, pgtext.Fold(argument.Text))
		}
	}
	return names
}

// settingsInTree does so for a policy. It reads the stored tree, because printing that would wait for a lock on the table.
func settingsInTree(tree []byte) (names []string) {
	for _, match := range settingInTree.FindAllSubmatch(tree, -1) {
		var name []byte
		for number := range strings.FieldsSeq(string(match[1])) {
			value, _ := strconv.ParseUint(number, 10, 8) // a failure gives a byte that no name has
			name = append(name, byte(value))
		}
		if customSetting.Match(name) {
			names = append(names, pgtext.Fold(string(name)))
		}
	}
	return names
}
