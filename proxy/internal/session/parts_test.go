package session

import (
	"go/build"
	"strings"
	"testing"
)

func TestNoPartImportsAnotherOrTheSession(t *testing.T) {
	for _, part := range []string{"channels", "input", "pins", "pipeline", "prepared", "procid", "rewrite", "settings", "txn"} {
		found, err := build.ImportDir(part, 0)
		if err != nil {
			t.Fatal(err)
		}
		for _, path := range append(found.Imports, found.TestImports...) {
			if strings.Contains(path, "/internal/session") || strings.HasSuffix(path, "/internal/catalog") {
				t.Errorf("%s imports %s", part, path)
			}
		}
	}
}
