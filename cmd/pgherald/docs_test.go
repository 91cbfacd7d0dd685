package main

import (
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/pgherald/pgherald/cmd/internal/config"
	"github.com/pgherald/pgherald/internal/poolconfig"
)

func readRepositoryFile(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile("../../" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// defaultSettings are those of gateway, which has all that serve has.
func defaultSettings(t *testing.T) []config.Setting {
	t.Helper()
	invoked, err := parse([]string{"gateway", "--upstream=", "--hub="})
	if err != nil {
		t.Fatal(err)
	}
	return config.Settings(invoked.parsed)
}

func TestTheManualListsEverySettingWithItsDefault(t *testing.T) {
	manual := readRepositoryFile(t, "docs/configuration.md")
	var documented, declared []string
	for _, row := range regexp.MustCompile("(?m)^\\| `(\\w+)` \\|([^|]*)\\| (yes|no) \\|").FindAllStringSubmatch(manual, -1) {
		documented = append(documented, row[1]+" = "+strings.Trim(row[2], " `")+", reload: "+row[3])
	}
	for _, setting := range defaultSettings(t) {
		declared = append(declared, setting.Key+" = "+setting.Value+", reload: "+map[bool]string{true: "yes", false: "no"}[setting.Reloadable])
	}
	for _, row := range declared {
		if !slices.Contains(documented, row) {
			t.Errorf("docs/configuration.md lacks %s", row)
		}
	}
	for _, row := range documented {
		if !slices.Contains(declared, row) {
			t.Errorf("docs/configuration.md wrongly has %s", row)
		}
	}

	_, overrides, _ := strings.Cut(manual, "## Overrides")
	for _, table := range []string{poolconfig.Databases, poolconfig.Roles} {
		for key := range poolconfig.Keys(table) {
			wantText(t, overrides, "`"+key+"`")
		}
	}
	for _, field := range reflect.VisibleFields(reflect.TypeFor[databaseOverride]()) {
		if key := field.Tag.Get("toml"); key != "" {
			wantText(t, overrides, "`"+key+"`")
		}
	}
}

func TestTheManualsFilesAreValid(t *testing.T) {
	for _, page := range []string{"clusters", "configuration", "operations", "pgbouncer"} {
		for _, block := range regexp.MustCompile("(?s)```toml\n(.*?)```").FindAllStringSubmatch(readRepositoryFile(t, "docs/"+page+".md"), -1) {
			if _, err := parse([]string{"serve", "--upstream=", "--config", configFile(t, block[1])}); err != nil {
				t.Errorf("docs/%s.md: %v", page, err)
			}
		}
	}
}

func TestThePackagedFileShowsEverySettingWithItsDefault(t *testing.T) {
	uncommented := regexp.MustCompile(`(?m)^#([\w\[])`).ReplaceAllString(readRepositoryFile(t, "packaging/pgherald.toml"), "$1")
	invoked, err := parse([]string{"serve", "--config", configFile(t, uncommented)})
	if err != nil {
		t.Fatal(err)
	}
	for _, setting := range config.Settings(invoked.parsed) {
		if !strings.Contains(setting.Key, ".") {
			wantText(t, uncommented, "\n"+setting.Key+" = ")
		}
		if setting.Default != "" && setting.Value != setting.Default {
			t.Errorf("%s is shown as %s, and its default is %s", setting.Key, setting.Value, setting.Default)
		}
	}
}
