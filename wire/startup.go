package wire

import (
	"cmp"
	"strings"
)

const (
	latestMinor     = 2
	maxNameLength   = 63
	maxCancelSecret = 256
)

// Startup is what a client asks for in its first packet.
type Startup struct {
	// CancelKey is the process id and secret of a cancel request, as on the
	// wire. If it is not nil, no other field is set.
	CancelKey []byte
	// Minor is the minor protocol version to speak: 0 or 2.
	Minor int
	// User and Database are cut to 63 bytes. Database defaults to User, and is
	// empty only for physical replication, which belongs to no database.
	User, Database string
	// Replication is "true" for physical replication, "database" for logical, and otherwise empty.
	Replication string
	// Settings are in the order in which Postgres applies them: those in the
	// parameter "options", then the other parameters. A name may repeat; the last value counts.
	Settings []Setting
}

// Setting is a run-time parameter and its value.
type Setting struct{ Name, Value string }

// parameters is a start-up packet taken apart, before defaults and checks.
type parameters struct {
	user, database, options, replication string
	settings                             []Setting
	protocolOptions                      []string
}

func parseCancel(key []byte) (*Startup, error) {
	switch secret := len(key) - 4; {
	case secret < 0:
		return nil, Errorf("08P01", "invalid length of cancel request packet")
	case secret == 0 || secret > maxCancelSecret:
		return nil, Errorf("08P01", "invalid length of cancel key in cancel request packet")
	}
	return &Startup{CancelKey: key}, nil
}

func parseParameters(body []byte) (parameters, error) {
	var p parameters
	for len(body) > 1 && body[0] != 0 {
		rawName, rest, _ := CutString(body)
		rawValue, rest, found := CutString(rest)
		if rawName == nil || !found {
			break
		}
		body = rest
		switch name, value := string(rawName), string(rawValue); {
		case name == "user":
			p.user = value
		case name == "database":
			p.database = value
		case name == "options":
			p.options = value
		case name == "replication":
			var err error
			if p.replication, err = parseReplication(value); err != nil {
				return p, err
			}
		case strings.HasPrefix(name, "_pq_."):
			p.protocolOptions = append(p.protocolOptions, name)
		default:
			p.settings = append(p.settings, Setting{name, value})
		}
	}
	// Postgres asks that one byte be left, and not what it is.
	if len(body) != 1 {
		return p, Errorf("08P01", "invalid startup packet layout: expected terminator as last byte")
	}
	return p, nil
}

func parseReplication(value string) (string, error) {
	word := strings.ToLower(value)
	abbreviates := func(full string, least int) bool { return len(word) >= least && strings.HasPrefix(full, word) }
	switch {
	case value == "database":
		return value, nil
	case abbreviates("true", 1), abbreviates("yes", 1), word == "on", word == "1":
		return "true", nil
	case abbreviates("false", 1), abbreviates("no", 1), abbreviates("off", 2), word == "0":
		return "", nil
	}
	refusal := Errorf("22023", `invalid value for parameter "replication": "%s"`, value)
	refusal.Hint = `Valid values are: "false", 0, "true", 1, "database".`
	return "", refusal
}

func (p parameters) startup(minor uint32) (*Startup, error) {
	if p.user == "" {
		return nil, Errorf("28000", "no PostgreSQL user name specified in startup packet")
	}
	settings, err := parseOptions(p.options)
	if err != nil {
		return nil, err
	}
	startup := &Startup{
		User:        cutName(p.user),
		Database:    cutName(cmp.Or(p.database, p.user)),
		Replication: p.replication,
		Settings:    append(settings, p.settings...),
	}
	if p.replication == "true" {
		startup.Database = ""
	}
	// Version 3.1 was never defined; Postgres accepts it and speaks 3.0.
	if minor >= latestMinor {
		startup.Minor = latestMinor
	}
	return startup, nil
}

func cutName(name string) string { return name[:min(len(name), maxNameLength)] }
