package pgbouncer

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// remark is not a fault: it comes with a value, or with nil to leave the key out.
type remark struct {
	text   string
	missed bool
}

func (r remark) Error() string { return r.text }

var trailingComment = regexp.MustCompile(`\s[;#]`)

func readText(text string) (any, error) {
	if text == "" {
		return nil, nil
	}
	return text, nil
}

func readList(text string) (any, error) {
	if names := splitList(text); len(names) > 0 {
		return names, nil
	}
	return nil, nil
}

func splitList(text string) []string {
	return strings.Fields(strings.ReplaceAll(text, ",", " "))
}

func readCount(text string) (any, error) {
	// Base 0, as in PgBouncer, to which 010 is 8.
	count, err := strconv.ParseInt(text, 0, 32)
	if err != nil || count < 0 {
		return nil, fmt.Errorf("%q is not a whole number of 0 or more", text)
	}
	return int(count), nil
}

func readPositive(text string) (any, error) {
	count, err := readCount(text)
	if count == 0 {
		return nil, errors.New("must be at least 1")
	}
	return count, err
}

func readSwitch(text string) (any, error) {
	count, err := readCount(text)
	if err != nil {
		return nil, fmt.Errorf("%q is not 0 or 1", text)
	}
	return count != 0, nil
}

func readPoolSize(text string) (any, error) {
	const largestMaxConnections = 1<<18 - 1
	count, err := readCount(text)
	if count == 0 {
		return largestMaxConnections, remark{text: "0 is no limit, so max_server_connections bounds the pool"}
	}
	return count, err
}

func readStatements(text string) (any, error) {
	count, err := readCount(text)
	if count == 0 {
		return nil, remark{text: "left out: prepared statements always work"}
	}
	return count, err
}

func readPoolMode(text string) (any, error) {
	switch mode := strings.ToLower(text); mode {
	case "session", "transaction":
		return mode, nil
	case "statement":
		return "transaction", remark{"there is no statement mode; in transaction mode, BEGIN is not refused", true}
	}
	return nil, fmt.Errorf("%q is not session, transaction or statement", text)
}

func parseSeconds(text string) (float64, error) {
	seconds, err := strconv.ParseFloat(text, 64)
	if err != nil || math.IsNaN(seconds) || seconds < 0 || seconds > math.MaxInt64/float64(time.Second) {
		return 0, fmt.Errorf("%q is not a number of seconds", text)
	}
	return seconds, nil
}

func readSeconds(text string) (any, error) {
	seconds, err := parseSeconds(text)
	return strconv.FormatFloat(seconds, 'f', -1, 64) + "s", err
}

func readLifetime(text string) (any, error) {
	lifetime, err := readSeconds(text)
	if err == nil && lifetime == "0s" {
		return "1ms", remark{`to PgBouncer 0 means that a backend is used once, so this became "1ms"; write 0 if you meant never to close one`, true}
	}
	return lifetime, err
}

func readReusePort(text string) (any, error) {
	shared, err := readSwitch(text)
	if shared == true {
		return true, remark{"one pgherald uses all cores, so keep this only to replace a running process: with it, a stop waits for all clients", true}
	}
	return shared, err
}
