package pgtext

import "strings"

// reservedWords cannot be a bare name in some supported version of Postgres.
var reservedWords = wordSet(`all analyse analyze and any array as asc asymmetric authorization binary both case
	cast check collate collation column concurrently constraint create cross current_catalog current_date current_role
	current_schema current_time current_timestamp current_user default deferrable desc distinct do else end except false
	fetch for foreign freeze from full grant group having ilike in initially inner intersect into is isnull join lateral
	leading left like limit localtime localtimestamp natural not notnull null offset on only or order outer overlaps
	placing primary references returning right select session_user similar some symmetric system_user table tablesample
	then to trailing true union unique user using variadic verbose when where window with`)

// columnWords can be the bare name of a column, but not of a function or a type.
var columnWords = wordSet(`between bigint bit boolean char character coalesce dec decimal exists extract float greatest grouping inout
	int integer interval json json_array json_arrayagg json_exists json_object json_objectagg json_query json_scalar json_serialize
	json_table json_value least merge_action national nchar none normalize nullif numeric out overlay position precision real row
	setof smallint substring time timestamp treat trim values varchar xmlattributes xmlconcat xmlelement xmlexists xmlforest
	xmlnamespaces xmlparse xmlpi xmlroot xmlserialize xmltable`)

func wordSet(words string) map[string]bool {
	set := map[string]bool{}
	for word := range strings.FieldsSeq(words) {
		set[word] = true
	}
	return set
}

// IsReserved reports whether a word in lower case needs quotes to be a name.
func IsReserved(word []byte) bool { return reservedWords[string(word)] }

// IsBare reports whether Postgres prints a name without quotes.
func IsBare(name string) bool {
	return name != "" && len(name) <= MaxName && name[0] > '9' && strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789_") == "" &&
		!reservedWords[name] && !columnWords[name]
}
