package pgtext_test

import (
	"testing"

	"github.com/pgherald/pgherald/internal/testkit/pgtest"
	"github.com/pgherald/pgherald/proxy/internal/pgtext"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestKeywordsCoverThoseOfPostgres(t *testing.T) {
	rows, _ := pgtest.Connect(t, pgtest.Shared(t).DSN("postgres")).Query(t.Context(),
		"SELECT word, catcode IN ('R', 'T'), quote_ident(word) = word FROM pg_get_keywords()")
	count := 0
	for ; rows.Next(); count++ {
		var word string
		var reserved, bare bool
		if err := rows.Scan(&word, &reserved, &bare); err != nil {
			t.Fatal(err)
		}
		if reserved && !pgtext.IsReserved([]byte(word)) || !bare && pgtext.IsBare(word) {
			t.Errorf("%s needs quotes", word)
		}
	}
	if rows.Err() != nil || count == 0 {
		t.Fatal(count, rows.Err())
	}
}
