package wire

import (
	"strconv"
	"strings"
)

// The parameter "options" is a command line for the server process. Besides -c
// and --name=value it knows one-letter switches, which stand for settings.
var (
	plainSwitches = map[byte]Setting{
		'e': {"datestyle", "euro"}, 'F': {"fsync", "false"}, 'i': {"listen_addresses", "*"}, 'l': {"ssl", "true"},
		'O': {"allow_system_table_mods", "true"}, 'P': {"ignore_system_indexes", "true"}, 's': {"log_statement_stats", "true"},
	}
	valueSwitches = map[byte]string{
		'B': "shared_buffers", 'h': "listen_addresses", 'k': "unix_socket_directories",
		'N': "max_connections", 'p': "port", 'S': "work_mem", 'W': "post_auth_delay",
	}
	// For -f and -t the start of the argument chooses the setting.
	choiceSwitches = map[string]Setting{
		"fs": {"enable_seqscan", "false"}, "fi": {"enable_indexscan", "false"}, "fo": {"enable_indexonlyscan", "false"},
		"fb": {"enable_bitmapscan", "false"}, "ft": {"enable_tidscan", "false"}, "fn": {"enable_nestloop", "false"},
		"fm": {"enable_mergejoin", "false"}, "fh": {"enable_hashjoin", "false"},
		"tpa": {"log_parser_stats", "true"}, "tpl": {"log_planner_stats", "true"}, "te": {"log_executor_stats", "true"},
	}
	// Each level of -d above the first adds one of these.
	debugSettings = []Setting{
		{"log_statement", "all"}, {"debug_print_parse", "true"}, {"debug_print_plan", "true"}, {"debug_print_rewritten", "true"},
	}
)

const (
	switchesWithArgument = "BCcDdfhkNprStvW-"
	ignoredSwitches      = "bEjnT" // Postgres accepts these from a client, to no effect
)

func parseOptions(options string) ([]Setting, error) {
	var settings []Setting
	var strays []string // Postgres complains of these only if every switch is valid
	words := splitOptions(options)
	for len(words) > 0 {
		word := words[0]
		words = words[1:]
		if word == "--" {
			strays = append(strays, words...)
			break
		}
		if len(word) < 2 || word[0] != '-' {
			strays = append(strays, word)
			continue
		}
		for letters := word[1:]; letters != ""; {
			letter := letters[0]
			letters = letters[1:]
			if setting, known := plainSwitches[letter]; known {
				settings = append(settings, setting)
				continue
			}
			if strings.IndexByte(ignoredSwitches, letter) >= 0 {
				continue
			}
			if strings.IndexByte(switchesWithArgument, letter) < 0 || letters == "" && len(words) == 0 {
				return nil, invalidArgument(word)
			}
			if letters == "" {
				word, letters, words = words[0], words[0], words[1:]
			}
			added, err := switchSettings(letter, letters, word)
			if err != nil {
				return nil, err
			}
			settings, letters = append(settings, added...), ""
		}
	}
	if len(strays) > 0 {
		return nil, invalidArgument(strays[0])
	}
	return settings, nil
}

// switchSettings translates a switch whose argument was found in word.
func switchSettings(letter byte, argument, word string) ([]Setting, error) {
	switch letter {
	case 'c', '-':
		name, value, found := strings.Cut(argument, "=")
		if !found && letter == 'c' {
			return nil, Errorf("42601", "-c %s requires a value", argument)
		}
		if !found {
			return nil, Errorf("42601", "--%s requires a value", argument)
		}
		switch name {
		case "", "user", "database", "options", "replication":
			// These are no settings, and would mean something else in a start-up packet to Postgres.
			return nil, Errorf("42704", `unrecognized configuration parameter "%s"`, name)
		}
		return []Setting{{strings.ReplaceAll(name, "-", "_"), value}}, nil
	case 'f', 't':
		for prefix, setting := range choiceSwitches {
			if prefix[0] == letter && strings.HasPrefix(argument, prefix[1:]) {
				return []Setting{setting}, nil
			}
		}
		return nil, invalidArgument(word)
	case 'd':
		level, _ := strconv.Atoi(argument) // what is no number counts as 0
		if level <= 0 {
			return []Setting{{"log_min_messages", "notice"}}, nil
		}
		return append([]Setting{{"log_min_messages", "debug" + strconv.Itoa(level)}}, debugSettings[:min(level-1, len(debugSettings))]...), nil
	}
	if name, known := valueSwitches[letter]; known {
		return []Setting{{name, argument}}, nil
	}
	return nil, nil
}

func invalidArgument(word string) error {
	refusal := Errorf("42601", "invalid command-line argument for server process: %s", word)
	refusal.Hint = `Try "postgres --help" for more information.`
	return refusal
}

// splitOptions splits at white space. A backslash makes the next byte ordinary.
func splitOptions(options string) []string {
	var words []string
	var word []byte
	inWord, escaped := false, false
	for _, c := range []byte(options) {
		switch {
		case escaped:
			word, escaped = append(word, c), false
		case c == '\\':
			inWord, escaped = true, true
		case c != ' ' && (c < '\t' || c > '\r'):
			word, inWord = append(word, c), true
		case inWord:
			words, word, inWord = append(words, string(word)), word[:0], false
		}
	}
	if inWord {
		words = append(words, string(word))
	}
	return words
}
