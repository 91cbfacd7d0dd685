package settings

import "strings"

// OverlayDateStyle returns one value that does what two do in turn, since a later one may give only the style or only the order.
// JDBC sends ISO, behind whatever its user has put in the options.
func OverlayDateStyle(earlier, later string) string {
	style, order := splitDateStyle(earlier)
	laterStyle, laterOrder := splitDateStyle(later)
	if laterStyle == "" {
		later += style
	}
	if laterOrder == "" {
		later += order
	}
	return later
}

// splitDateStyle returns the words for each, with a comma before every word.
func splitDateStyle(value string) (style, order string) {
	for word := range strings.SplitSeq(strings.ToLower(value), ",") {
		switch word = strings.TrimSpace(word); {
		case word == "":
		case word == "iso", word == "sql", word == "german", strings.HasPrefix(word, "postgres"):
			style += "," + word
		default:
			order += "," + word
		}
	}
	if order == "" && style == ",german" {
		order = ",dmy"
	}
	return style, order
}
