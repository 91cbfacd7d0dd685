package rewrite

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/pgherald/pgherald/proxy/internal/pgtext"
	"github.com/pgherald/pgherald/wire"
)

func errorWith(field string) []byte { return wire.Append(nil, 'E', "SERROR\x00", field, "\x00\x00") }

// Each character of the text is unique, so where it has gone can be looked up.
func TestAPositionInTheEditedTextLeadsBackToItsCharacter(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	original := []rune("abcdéfghïjklmñopq€rstuvwxyz")
	offset := func(character int) int { return len(string(original[:character])) }
	for range 500 {
		var edits Edits
		for _, slot := range random.Perm(6)[:random.IntN(5)] {
			if start := 4*slot + random.IntN(2); random.IntN(2) == 0 {
				edits.Replace(offset(start), offset(start+random.IntN(3)), "Ü1234"[:2+random.IntN(5)])
			} else {
				edits.Add(slot, offset(start), 0, []string{"A", "Ö"})
			}
		}
		edited := edits.Apply([]byte(string(original)), "UTF8")
		for at, character := range []rune(edited) {
			was := slices.Index(original, character)
			if was < 0 {
				continue
			}
			if got := edits.RestorePosition(errorWith("P" + strconv.Itoa(at+1))); !bytes.Equal(got, errorWith("P"+strconv.Itoa(was+1))) {
				t.Fatalf("%c of %s was at %d, and the error is %q", character, edited, was+1, got)
			}
		}
	}
}

func TestAddedStatementsKeepTheirOrderAndPurpose(t *testing.T) {
	var edits Edits
	edits.Add(1, 3, 1, []string{"x", "y"})
	edits.Add(1, 3, 2, []string{"z"})
	edits.Replace(0, 1, "A")
	if got := edits.Apply([]byte("a;b;c"), "LATIN1"); got != "A;b;x;y;z;c" {
		t.Errorf("the text is %q", got)
	}
	if edits.Added(0) != 0 || edits.Added(1) != 3 || edits.HasAdded(0, 0) || edits.HasAdded(1, 0) || !edits.HasAdded(1, 2) {
		t.Errorf("the edits are %+v", edits)
	}
}

func TestAnErrorNamesTheClientsStatement(t *testing.T) {
	if got := RestoreName(errorWith(`Mstatement "`+pgtext.Hidden+`17" requires 1`), "$0"); !bytes.Equal(got, errorWith(`Mstatement "$0" requires 1`)) {
		t.Errorf("the error is %q", got)
	}
	malformed := wire.Append(nil, 'E', "M"+pgtext.Hidden+"17")
	if got := RestoreName(malformed, "s"); !bytes.Equal(got, malformed) {
		t.Errorf("a malformed error has become %q", got)
	}
}
