// Package config joins the command line, the environment and a TOML file.
//
// A setting is declared once, as a field of a kong command. The field PoolSize
// is the flag --pool-size, the variable PGHERALD_POOL_SIZE and the top-level
// key pool_size, and they win in that order. One file serves every command: a
// key is unknown only if no command has it.
//
// Besides kong's own tags, a field may carry:
//
//	kong:"-" toml:"name"   a table of the file, which has no flag
//	overrides:"roles"      in a table, a poolconfig.Settings: the keys that this kind of table may override
//	min:"1"                the least value of a number or a duration
//	reload:""              a running server takes a new value
//	secret:""              the value is never shown
//
// Parse reports all of a file's faults at once, each with its line.
package config
