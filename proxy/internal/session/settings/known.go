package settings

import (
	"strings"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

// selfContained has built-in settings that any role may set, and whose values are valid whatever the catalog holds.
var selfContained = func() map[string]bool {
	set := map[string]bool{}
	for name := range strings.FieldsSeq(`application_name array_nulls backslash_quote bytea_output check_function_bodies client_encoding
		client_min_messages constraint_exclusion cursor_tuple_fraction datestyle default_statistics_target default_transaction_deferrable
		default_transaction_isolation default_transaction_read_only effective_cache_size escape_string_warning extra_float_digits
		from_collapse_limit geqo hash_mem_multiplier idle_in_transaction_session_timeout idle_session_timeout intervalstyle jit
		join_collapse_limit lock_timeout maintenance_work_mem max_parallel_workers_per_gather plan_cache_mode row_security search_path
		standard_conforming_strings statement_timeout synchronous_commit timezone transaction_timeout work_mem xmloption`) {
		set[name] = true
	}
	return set
}()

// SelfContained reports whether a statement that Postgres has once accepted for a built-in setting would be accepted again.
func SelfContained(name string) bool {
	return selfContained[name] || !isCustom(name) && (strings.HasPrefix(name, "enable_") || strings.HasSuffix(name, "_cost"))
}

// CanReset reports whether the parameters that follow a RESET are known. That of the name "" is DISCARD ALL.
func (c *Client) CanReset(name string) bool {
	switch name {
	case Role, "":
		return !c.startup.Has(Role) && !c.current.Has(Authorization)
	case Authorization:
		return !c.current.Has(Role) && !c.current.Has(Authorization)
	}
	return true
}

// Predict ends a transaction that no backend has run, and returns the parameters that one would have reported.
func (c *Client) Predict(before Set) Set {
	c.Commit()
	parameters := c.told
	follow := func(name, _ string) bool {
		if reported := reportedAs[name]; reported != "" && parameters.Has(reported) {
			value, isSet := c.current.Lookup(name)
			if !isSet || name == Role {
				value = c.greeted.Get(reported)
			}
			parameters = parameters.With(reported, value)
		}
		return true
	}
	c.current.Changes(before)(follow)
	before.Changes(c.current)(follow)
	c.settled = parameters
	return parameters
}

// reportedAs has the parameter that a setting decides, if there is one.
var reportedAs = func() map[string]string {
	names := map[string]string{Role: "is_superuser"}
	for name := range strings.FieldsSeq(`application_name client_encoding DateStyle default_transaction_read_only IntervalStyle
		scram_iterations search_path standard_conforming_strings TimeZone`) {
		names[pgtext.Fold(name)] = name
	}
	return names
}()
