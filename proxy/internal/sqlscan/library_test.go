package sqlscan

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
)

func TestALibraryEqualsLearningEverythingUntilNothingIsNews(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	name := func() string { return []string{"a", "b", "c", "d", "e", "f", "g", "é"}[random.IntN(8)] }
	var library Library
	var sources []*Source
	for step := range 3000 {
		if random.IntN(16) < len(sources) {
			i := random.IntN(len(sources))
			library.Remove(sources[i])
			sources = slices.Delete(sources, i, i+1)
		} else {
			texts := []string{"SELECT %s()", "SELECT %s()", "TABLE %s", "UPDATE %s", "SET app.%s = 1", "EXECUTE 'EXECUTE %s'", `SELECT U&"%s"()`}
			source := &Source{Name: name(), Use: 1 << random.IntN(3), Text: fmt.Sprintf(texts[random.IntN(len(texts))], name())}
			library.Add(source)
			sources = append(sources, source)
		}
		if random.IntN(3) == 0 {
			continue
		}
		want := Functions{}
		for news := true; news; {
			news = false
			for _, source := range sources {
				news = want.LearnUse(source.Name, source.Use, []byte(source.Text)) || news
			}
		}
		if got := library.Functions(); !reflect.DeepEqual(got, want) {
			t.Fatalf("step %d: got %v, want %v", step, got, want)
		}
	}
}

func TestALibraryScansOnlyWhatAChangeTouches(t *testing.T) {
	var library Library
	for i := range 1000 {
		library.Add(&Source{Name: fmt.Sprint("link", i), Use: Called, Text: fmt.Sprintf("SELECT link%d()", i+1)})
	}
	library.Functions()
	for _, c := range []struct {
		name          string
		listed, scans int
	}{{"apart", 1, 1}, {"link3", 5, 4}, {"link1000", 1002, 998}} {
		before := library.totalScans
		library.Add(&Source{Name: c.name, Use: Called, Text: "LISTEN x"})
		if listed := len(library.Functions()); listed != c.listed || library.totalScans-before != c.scans {
			t.Errorf("%s: %d names after %d scans", c.name, listed, library.totalScans-before)
		}
	}
}
