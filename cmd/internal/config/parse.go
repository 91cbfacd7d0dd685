package config

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// fileFlag is the flag that names the file. The grammar must have it.
const fileFlag = "config"

// Parse fills grammar from args, the environment and the file. Parsing again reads the file again.
func Parse(grammar any, args []string, options ...kong.Option) (*kong.Context, error) {
	fromFile := map[*kong.Flag]any{}
	resolver := kong.ResolverFunc(func(_ *kong.Context, _ *kong.Path, flag *kong.Flag) (any, error) {
		return fromFile[flag], nil
	})
	parser, err := kong.New(grammar, append(slices.Clone(options), kong.DefaultEnvars("PGHERALD"), kong.Resolvers(resolver))...)
	if err != nil {
		return nil, err
	}
	// The file's name and the command must be known before kong asks for values.
	traced, err := kong.Trace(parser, args)
	if err != nil {
		return nil, err
	}
	if path := filePath(traced); path != "" && traced.Error == nil {
		file, err := read(path)
		if err != nil {
			return nil, err
		}
		if err := file.apply(traced, fromFile); err != nil {
			return nil, err
		}
	}
	parsed, err := parser.Parse(args)
	if err != nil {
		return nil, err
	}
	for _, flag := range parsed.Flags() {
		if err := checkMinimum(flag.Target, flag.Tag.Get("min")); err != nil {
			return nil, fmt.Errorf("--%s: %w", flag.Name, err)
		}
	}
	return parsed, nil
}

func filePath(traced *kong.Context) string {
	for _, step := range traced.Path {
		if step.Flag != nil && step.Flag.Name == fileFlag {
			return fmt.Sprint(traced.FlagValue(step.Flag))
		}
	}
	return os.Getenv("PGHERALD_CONFIG")
}

// apply checks the file, fills the selected command's tables, and puts the values of its flags into values.
func (f *file) apply(traced *kong.Context, values map[*kong.Flag]any) error {
	known := Keys(traced.Model)
	flags := map[string]*kong.Flag{}
	for _, flag := range traced.Flags() {
		flags[keyOf(flag)] = flag
	}
	selected := map[string]reflect.Value{}
	for node := traced.Selected(); node != nil; node = node.Parent {
		maps.Copy(selected, tables(node.Target))
	}
	for key, value := range f.values {
		at := place{key}
		switch flag := flags[key]; {
		case !slices.Contains(known, key):
			f.unknownKey(at, known)
		case selected[key].IsValid():
			selected[key].SetZero()
			f.decode(at, value, selected[key], rules{})
		case flag != nil:
			f.decode(at, value, reflect.New(flag.Target.Type()).Elem(), rules{enum: flag.Enum, min: flag.Tag.Get("min")})
			if !inEnvironment(flag) {
				values[flag] = asFlagValue(value)
			}
		}
	}
	slices.SortFunc(f.faults, func(a, b fault) int { return a.compare(b) })
	var errs []error
	for _, fault := range f.faults {
		errs = append(errs, fmt.Errorf("%s:%d: %s", f.path, fault.line, fault.text))
	}
	return errors.Join(errs...)
}

// Keys lists the top-level keys and tables that a file may have.
func Keys(app *kong.Application) []string {
	var keys []string
	_ = kong.Visit(app, func(visited kong.Visitable, next kong.Next) error { // the visitor never fails
		switch visited := visited.(type) {
		case *kong.Flag:
			if isSetting(visited) {
				keys = append(keys, keyOf(visited))
			}
		case *kong.Node:
			keys = slices.AppendSeq(keys, maps.Keys(tables(visited.Target)))
		}
		return next(nil)
	})
	slices.Sort(keys)
	return slices.Compact(keys)
}

// tables returns the fields of a struct that have a toml tag, by key.
func tables(target reflect.Value) map[string]reflect.Value {
	found := map[string]reflect.Value{}
	if target = reflect.Indirect(target); target.Kind() == reflect.Struct {
		for key, field := range taggedFields(target.Type()) {
			found[key] = target.FieldByIndex(field.Index)
		}
	}
	return found
}

func isSetting(flag *kong.Flag) bool { return flag.Name != "help" && flag.Name != fileFlag }

func keyOf(flag *kong.Flag) string { return strings.ReplaceAll(flag.Name, "-", "_") }

func inEnvironment(flag *kong.Flag) bool {
	return slices.ContainsFunc(flag.Envs, func(name string) bool {
		_, set := os.LookupEnv(name)
		return set
	})
}

// asFlagValue gives kong a value as it would stand on the command line, so that both are read by the same rules.
func asFlagValue(value any) any {
	list, isList := value.([]any)
	if !isList {
		return fmt.Sprint(value)
	}
	items := make([]string, len(list))
	for i, item := range list {
		items[i] = fmt.Sprint(item)
	}
	return kong.JoinEscaped(items, ',')
}
