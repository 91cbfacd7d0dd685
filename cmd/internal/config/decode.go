package config

import (
	"encoding"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pgherald/pgherald/internal/poolconfig"
)

// rules are what a field's tags demand of its value.
type rules struct{ enum, min string }

// decode stores a value of the document in target, and records what does not fit.
func (f *file) decode(at place, value any, target reflect.Value, rules rules) {
	_, isText := target.Addr().Interface().(encoding.TextUnmarshaler)
	switch kind := target.Kind(); {
	case kind == reflect.Pointer:
		target.Set(reflect.New(target.Type().Elem()))
		f.decode(at, value, target.Elem(), rules)
	case kind == reflect.Slice && !isText:
		f.decodeList(at, value, target, rules)
	case (kind == reflect.Struct || kind == reflect.Map) && !isText:
		f.decodeTable(at, value, target)
	default:
		if err := decodeScalar(value, target, rules); err != nil {
			f.failf(at, "%s: %v", at, err)
		}
	}
}

func (f *file) decodeList(at place, value any, target reflect.Value, rules rules) {
	list, isList := value.([]any)
	if !isList {
		if _, isTable := value.(map[string]any); isTable {
			f.failf(at, "%s: expected a list, not a table; a list of tables is written [[%s]]", at, at)
			return
		}
		list = []any{value}
	}
	target.Set(reflect.MakeSlice(target.Type(), len(list), len(list)))
	for i, item := range list {
		f.decode(at.item(i+1), item, target.Index(i), rules)
	}
}

func (f *file) decodeTable(at place, value any, target reflect.Value) {
	table, isTable := value.(map[string]any)
	if !isTable {
		f.failf(at, "%s: expected a table, written [%s]", at, at)
		return
	}
	if target.Kind() == reflect.Map {
		target.Set(reflect.MakeMap(target.Type()))
		for key, item := range table {
			element := reflect.New(target.Type().Elem()).Elem()
			f.decode(at.key(key), item, element, rules{})
			target.SetMapIndex(reflect.ValueOf(key), element)
		}
		return
	}
	fields := taggedFields(target.Type())
	for key, item := range table {
		if field, known := fields[key]; known {
			f.decodeField(at.key(key), item, target.FieldByIndex(field.Index), field)
		} else {
			f.unknownKey(at.key(key), slices.Collect(maps.Keys(fields)))
		}
	}
}

func (f *file) decodeField(at place, value any, target reflect.Value, field tableField) {
	f.decode(at, value, target, rules{field.Tag.Get("enum"), field.Tag.Get("min")})
	if field.overrides && target.CanInt() && target.IsZero() {
		target.SetInt(poolconfig.None)
	}
}

// tableField is where a key of a table is stored.
type tableField struct {
	reflect.StructField
	overrides bool // it is a pool's setting, whose 0 is stored as poolconfig.None
}

func taggedFields(structure reflect.Type) map[string]tableField {
	fields := map[string]tableField{}
	for _, field := range reflect.VisibleFields(structure) {
		if key, _, _ := strings.Cut(field.Tag.Get("toml"), ","); key != "" && key != "-" {
			fields[key] = tableField{StructField: field}
		}
		if table := field.Tag.Get("overrides"); table != "" {
			for key, setting := range poolconfig.Keys(table) {
				setting.Index = slices.Concat(field.Index, setting.Index)
				fields[key] = tableField{StructField: setting, overrides: true}
			}
		}
	}
	return fields
}

func decodeScalar(value any, target reflect.Value, rules rules) error {
	_, isString := value.(string)
	_, isInteger := value.(int64)
	switch value.(type) {
	case []any:
		return errors.New("expected one value, not a list")
	case map[string]any:
		return errors.New("expected one value, not a table")
	}
	// Printing a date or 1.50 would not give back what was written.
	if target.Kind() == reflect.String && !isString && !isInteger {
		return errors.New("expected text in quotes")
	}
	text := fmt.Sprint(value)
	if err := parseScalar(text, target); err != nil {
		return err
	}
	if choices := strings.Split(strings.ReplaceAll(rules.enum, " ", ""), ","); rules.enum != "" && !slices.Contains(choices, text) {
		return fmt.Errorf("%q is not one of %s", text, strings.Join(choices, ", "))
	}
	return checkMinimum(target, rules.min)
}

func parseScalar(text string, target reflect.Value) error {
	var expected string
	var err error
	switch pointer := target.Addr().Interface().(type) {
	case encoding.TextUnmarshaler:
		return pointer.UnmarshalText([]byte(text))
	case *time.Duration:
		expected = `a duration with a unit, such as "30s" or "5m"`
		*pointer, err = time.ParseDuration(text)
	case *bool:
		expected = "true or false"
		*pointer, err = strconv.ParseBool(text)
	case *float64:
		expected = "a number"
		*pointer, err = strconv.ParseFloat(text, 64)
	default:
		switch expected = "a whole number"; {
		case target.CanInt():
			var n int64
			n, err = strconv.ParseInt(text, 10, target.Type().Bits())
			target.SetInt(n)
		case target.CanUint():
			var n uint64
			n, err = strconv.ParseUint(text, 10, target.Type().Bits())
			target.SetUint(n)
		default:
			target.SetString(text)
		}
	}
	if err != nil {
		return fmt.Errorf("%q is not %s", text, expected)
	}
	return nil
}

func checkMinimum(value reflect.Value, minimum string) error {
	if minimum == "" {
		return nil
	}
	least := reflect.New(value.Type()).Elem()
	if err := parseScalar(minimum, least); err != nil {
		return fmt.Errorf("tag min: %w", err)
	}
	if value.Int() < least.Int() {
		return fmt.Errorf("must be at least %s, not %v", minimum, value)
	}
	return nil
}
