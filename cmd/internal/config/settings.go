package config

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/pgherald/pgherald/internal/poolconfig"
)

// Setting is one value in force.
type Setting struct {
	Key            string // dotted, for a key in a table
	Value, Default string
	Reloadable     bool
	Secret         bool // Value must not be shown
}

// Settings lists the selected command's flags and the keys set in its tables, sorted.
func Settings(parsed *kong.Context) []Setting {
	var settings []Setting
	for _, flag := range parsed.Flags() {
		if isSetting(flag) {
			settings = append(settings, Setting{keyOf(flag), format(flag.Target), flag.Default, flag.Tag.Has("reload"), flag.Tag.Has("secret")})
		}
	}
	settings = appendTable(settings, nil, reflect.Indirect(parsed.Selected().Target), Setting{})
	slices.SortFunc(settings, byKey)
	return settings
}

// appendTable adds the keys below value. They inherit the tags of the tables that hold them.
func appendTable(settings []Setting, at place, value reflect.Value, inherited Setting) []Setting {
	switch {
	case value.IsZero():
	case value.Kind() == reflect.Struct:
		for key, field := range taggedFields(value.Type()) {
			_, reloadable := field.Tag.Lookup("reload")
			_, secret := field.Tag.Lookup("secret")
			tags := Setting{Reloadable: inherited.Reloadable || reloadable, Secret: inherited.Secret || secret}
			item := value.FieldByIndex(field.Index)
			if field.overrides && item.CanInt() && item.Int() == poolconfig.None {
				item = reflect.ValueOf("0")
			}
			settings = appendTable(settings, at.key(key), item, tags)
		}
	case value.Kind() == reflect.Map:
		for key, item := range value.Seq2() {
			settings = appendTable(settings, at.key(key.String()), item, inherited)
		}
	case value.Kind() == reflect.Slice && value.Type().Elem().Kind() == reflect.Struct:
		for i := range value.Len() {
			settings = appendTable(settings, at.item(i+1), value.Index(i), inherited)
		}
	default:
		inherited.Key, inherited.Value = at.String(), format(value)
		settings = append(settings, inherited)
	}
	return settings
}

func format(value reflect.Value) string {
	if value = reflect.Indirect(value); !value.IsValid() {
		return ""
	}
	switch value := value.Interface().(type) {
	case []string:
		return strings.Join(value, ",")
	case time.Duration:
		switch {
		case value == 0:
			return "0"
		case value%time.Hour == 0:
			return strings.TrimSuffix(value.String(), "0m0s")
		case value%time.Minute == 0:
			return strings.TrimSuffix(value.String(), "0s")
		}
	}
	return fmt.Sprint(value)
}

// Merge returns what is in force after a reload, and the changed keys that a reload cannot apply.
func Merge(running, fresh []Setting) (merged []Setting, needRestart []string) {
	for _, setting := range running {
		if !setting.Reloadable {
			merged = append(merged, setting)
			if !slices.Contains(fresh, setting) {
				needRestart = append(needRestart, setting.Key)
			}
		}
	}
	for _, setting := range fresh {
		if setting.Reloadable {
			merged = append(merged, setting)
		} else if !slices.Contains(running, setting) {
			needRestart = append(needRestart, setting.Key)
		}
	}
	slices.SortFunc(merged, byKey)
	slices.Sort(needRestart)
	return merged, slices.Compact(needRestart)
}

func byKey(a, b Setting) int { return strings.Compare(a.Key, b.Key) }
