package rdmacm

import (
	"strings"
	"unicode/utf8"
)

// RejectText shortens a reason to at most size bytes, for the private data of
// [Conn.Reject]. It keeps the whole clauses that fit. If those are less than half
// of size, it keeps whole words and marks the cut with "...".
func RejectText(text string, size int) string {
	const mark = "..."
	if len(text) <= size {
		return text
	}
	if size < len(mark) {
		return ""
	}
	end := -1
	for _, separator := range []string{"; ", ": ", ". ", " (", "\n"} {
		end = max(end, strings.LastIndex(text[:min(size+len(separator), len(text))], separator))
	}
	if end >= size/2 {
		return text[:end]
	}
	end = size - len(mark)
	if space := strings.LastIndexByte(text[:end+1], ' '); space >= size/2 {
		end = space
	}
	for end > 0 && !utf8.RuneStart(text[end]) {
		end--
	}
	return text[:end] + mark
}
