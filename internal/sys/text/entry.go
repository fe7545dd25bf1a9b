package text

import (
	"net/url"
	"strings"
)

// Entry writes fields as "/a~b~c", in characters that every scheduler can carry in a string resource.
// Empty fields are dropped from the end.
func Entry(fields ...string) string {
	escaped := make([]string, len(fields))
	for i, field := range fields {
		escaped[i] = strings.ReplaceAll(url.QueryEscape(field), "~", "%7E")
	}
	return "/" + strings.TrimRight(strings.Join(escaped, "~"), "~")
}

// ReadEntry fills fields from an entry without its "/". Those that are missing or damaged become empty.
func ReadEntry(entry string, fields []string) {
	for i := range fields {
		var field string
		field, entry, _ = strings.Cut(entry, "~")
		fields[i], _ = url.QueryUnescape(field)
	}
}
