package catalog

import (
	"slices"
	"strings"
)

// dialectOnly are the built-in functions that are not IMMUTABLE, but depend on nothing
// except the settings for which sqlscan reports SetsDialect. Clients that differ in those share no plans anyway.
var dialectOnly = wordSet(`
	to_char to_date to_number to_timestamp format concat concat_ws quote_literal quote_nullable array_to_string length
	convert convert_from convert_to date time timetz timestamp timestamptz timezone date_part date_trunc date_add date_subtract
	extract overlaps make_timestamptz generate_series money numeric text xml xmlagg xml_is_well_formed
	to_json to_jsonb row_to_json array_to_json json_agg jsonb_agg json_object_agg jsonb_object_agg
	json_build_array json_build_object jsonb_build_array jsonb_build_object
	json_to_record jsonb_to_record json_to_recordset jsonb_to_recordset
	json_populate_record jsonb_populate_record json_populate_recordset jsonb_populate_recordset
	jsonb_path_exists_tz jsonb_path_match_tz jsonb_path_query_tz jsonb_path_query_array_tz jsonb_path_query_first_tz
	to_tsvector to_tsquery plainto_tsquery phraseto_tsquery websearch_to_tsquery json_to_tsvector jsonb_to_tsvector ts_headline`)

// impliedOperators can run where no symbol shows them: for IN, CASE, BETWEEN, LIKE, ORDER BY and so on.
var impliedOperators = wordSet(`= <> < > <= >= ~ !~ ~~ !~~ ~~* !~~*`)

// allPure reports whether every IMMUTABLE function is known to give each client the same result.
func allPure(all *objects, mutableBuiltins map[string]bool) bool {
	var folded []*object
	for _, function := range all.classes[functionClass].byID {
		if function.folded {
			folded = append(folded, function)
		}
	}
	if len(folded) == 0 {
		return true
	}
	w := purityWalk{mutableBuiltins: mutableBuiltins, unvisited: map[string][]*object{}, operators: map[string][]*object{}}
	for _, function := range all.classes[functionClass].byID {
		w.unvisited[function.name] = append(w.unvisited[function.name], function)
	}
	// Casts and domains are taken to run in every body, since it would take a parser to tell where.
	w.queue = folded
	for _, class := range []int{operatorClass, castClass, domainCheckClass} {
		for _, o := range all.classes[class].byID {
			if class == operatorClass && !impliedOperators[o.name] {
				w.operators[o.name] = append(w.operators[o.name], o)
			} else {
				w.queue = append(w.queue, o)
			}
		}
	}
	return w.findsAllPure()
}

// purityWalk visits all that a body may run. A name stands for all functions or operators that have it.
type purityWalk struct {
	mutableBuiltins map[string]bool
	unvisited       map[string][]*object // functions
	operators       map[string][]*object // that are unvisited
	queue           []*object
}

func (w *purityWalk) findsAllPure() bool {
	for ; len(w.queue) > 0; w.queue = w.queue[1:] {
		body := w.queue[0].body
		if body.impure {
			return false
		}
		for _, name := range body.calls {
			callees := w.unvisited[name]
			if w.mutableBuiltins[name] && !dialectOnly[name] || slices.ContainsFunc(callees, hasComputedDefault) {
				return false
			}
			w.queue = append(w.queue, callees...)
			delete(w.unvisited, name)
		}
		for symbol, operators := range w.operators {
			if strings.Contains(body.operators, symbol) {
				w.queue = append(w.queue, operators...)
				delete(w.operators, symbol)
			}
		}
	}
	return true
}

func hasComputedDefault(function *object) bool { return function.body.computedDefault }
