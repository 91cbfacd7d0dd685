package settings

import (
	"strconv"
	"strings"
	"time"
)

// Traits are what the settings mean for each of a client's transactions.
type Traits struct {
	IdleTimeout time.Duration
	// TempBuffers is set if they cannot be applied to a backend that has used a temporary table.
	TempBuffers bool
	// TempInPath is set if a new table may be temporary without saying so, and TempFirst if any will.
	TempInPath, TempFirst bool
	// Identity has those by which applications tell their users apart: the role, and custom settings.
	Identity Set
	// Path has those that decide what an unqualified name means.
	Path Set
	// Compiler has those that PL/pgSQL reads when it compiles a function.
	Compiler Set
}

// Traits returns those of the current settings.
func (c *Client) Traits() Traits {
	if c.traitsFrom != c.current {
		c.traitsFrom, c.traits = c.current, traitsOf(c.current)
	}
	return c.traits
}

// IsIdentity reports whether a setting is part of Traits.Identity.
func IsIdentity(name string) bool { return isPrivilege(name) || isCustom(name) }

func traitsOf(set Set) Traits {
	// The first schema of the path that exists gets the new tables.
	path, hasPath := set.Lookup(searchPath)
	before, _, inPath := strings.Cut(path, "pg_temp")
	namesRole := !hasPath || strings.Contains(path, "$user")
	return Traits{
		Identity: set.only(func(name, value string) bool { return IsIdentity(name) && value != afterReset }),
		Compiler: set.only(func(name, value string) bool {
			return strings.HasPrefix(name, "plpgsql.") && value != afterReset || name == "standard_conforming_strings" && value != "on"
		}),
		Path:        set.only(func(name, _ string) bool { return name == searchPath || namesRole && isPrivilege(name) }),
		IdleTimeout: duration(set.Get("idle_session_timeout")), TempBuffers: set.Has("temp_buffers"),
		TempInPath: inPath, TempFirst: inPath && !strings.Contains(before, ","),
	}
}

// duration reads a timeout as SHOW prints it.
func duration(shown string) time.Duration {
	if shown == "" {
		return 0
	}
	digits := strings.TrimRight(shown, "abcdefghijklmnopqrstuvwxyz")
	count, _ := strconv.ParseInt(digits, 10, 64) // Postgres printed it
	unit := time.Millisecond
	switch shown[len(digits):] {
	case "s":
		unit = time.Second
	case "min":
		unit = time.Minute
	case "h":
		unit = time.Hour
	case "d":
		unit = 24 * time.Hour
	}
	return time.Duration(count) * unit
}
