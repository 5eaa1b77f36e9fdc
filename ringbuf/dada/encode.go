package dada

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// String returns the header's text, without padding, in a form that the C
// library reads as this package does.
func (h *Header) String() string {
	var b strings.Builder
	if h.firstLineMisleads() {
		b.WriteString("#\n")
	}
	for _, l := range h.lines {
		text := l.text
		if l.key != "" && l.value == "" { // C would take the next word for its value
			text = strings.TrimSpace(l.key + "\n" + l.comment)
		}
		if plain := hiddenKey.ReplaceAllString(text, "/$1"); plain != text {
			text = plain
			if l.key == "" && parseLine(text).key != "" { // a key may hold a slash
				text = "# " + text
			}
		}
		b.WriteString(text)
		b.WriteByte('\n')
	}
	return b.String()
}

// firstLineMisleads reports whether the C library, for which any prefix of the
// text is a key, would find on the first line a key that isn't there.
func (h *Header) firstLineMisleads() bool {
	if len(h.lines) == 0 {
		return false
	}
	first := h.lines[0]
	mistaken := func(key string) bool {
		return key != "" && (key != first.key || first.value == "") && strings.HasPrefix(first.text, key)
	}
	return slices.ContainsFunc(standardKeys, mistaken) || slices.ContainsFunc(h.lines, func(l line) bool { return mistaken(l.key) })
}

// MarshalBinary returns the header as it begins a .dada file: its text, padded
// with NULs to HDR_SIZE. If the text doesn't fit, HDR_SIZE is raised in the
// result to a multiple of 4096. Standard integers lose their exponents, since
// the C library takes 1.6e9 for 1.
func (h *Header) MarshalBinary() ([]byte, error) { return h.encode(MaxHeaderSize) }

// encode pads the text to HDR_SIZE, after bringing that within limit.
func (h *Header) encode(limit int) ([]byte, error) {
	declared, err := h.Size()
	if err != nil {
		return nil, err
	}
	size, sized := min(declared, limit), h.Clone()
	for _, key := range integerKeys {
		if word, _ := h.word(key); strings.ContainsAny(word, "eE") {
			if n, err := h.Int(key); err == nil {
				sized.putInt(key, n)
			} else if f, err := h.Float(key); err == nil {
				sized.put(key, strconv.FormatFloat(f, 'f', -1, 64))
			}
		}
	}
	for {
		// C reads only the digits at the start, and knows no "unset".
		if word, _ := sized.word(keyHeaderSize); word != strconv.Itoa(size) {
			sized.putInt(keyHeaderSize, int64(size))
		}
		text := sized.String()
		if len(text) < size {
			return append(make([]byte, 0, size), text...)[:size], nil
		}
		if size == limit {
			return nil, fmt.Errorf("the header's %d bytes of text and a NUL don't fit in %d", len(text), limit)
		}
		size = min(limit, (len(text)/DefaultHeaderSize+1)*DefaultHeaderSize)
	}
}
