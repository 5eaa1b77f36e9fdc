package dada

import (
	"bytes"
	"errors"
	"fmt"
	"iter"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

const (
	// DefaultHeaderSize is the size of a header that has no HDR_SIZE.
	DefaultHeaderSize = 4096

	// MaxHeaderSize is the largest header that is read or written.
	MaxHeaderSize = 4 << 20
)

// ErrUnset means that a header lacks a key, or that its value is empty or the
// placeholder "unset".
var ErrUnset = errors.New("not set")

// The keys that this package acts on.
const (
	keyHeaderSize = "HDR_SIZE"
	keyUTCStart   = "UTC_START"
	keyOffset     = "OBS_OFFSET"
	keyFileSize   = "FILE_SIZE"
	keyFileNumber = "FILE_NUMBER"
	keyByteRate   = "BYTES_PER_SECOND"
	keyResolution = "RESOLUTION"
)

// standardKeys are those that PSRDADA and dspsr look for, in capitals only.
var standardKeys = []string{
	keyHeaderSize, keyUTCStart, keyOffset, keyFileSize, keyFileNumber, keyByteRate, keyResolution,
	"HEADER", "HDR_VERSION", "OBS_ID", "MJD_START", "PICOSECONDS", "TELESCOPE", "RECEIVER", "INSTRUMENT", "SOURCE",
	"RA", "DEC", "MODE", "FREQ", "CALFREQ", "BW", "TSAMP", "NBIT", "NDIM", "NPOL", "NCHAN",
}

// integerKeys are those that the C library reads only as far as their digits go.
var integerKeys = []string{keyOffset, keyFileSize, keyFileNumber, keyByteRate, keyResolution, "PICOSECONDS", "NBIT", "NDIM", "NPOL", "NCHAN"}

// A Header is lines of the form "KEY value # comment". It keeps their order,
// their spacing and the comments. Where a key is repeated the first counts, as
// in PSRDADA. The zero value is an empty header.
type Header struct {
	lines []line
}

type line struct {
	text       string
	key, value string // key is empty in comments, blank lines and the like
	comment    string // from the # on
}

const keyPattern = `[A-Za-z_][A-Za-z0-9_.\-/\[\]]*`

var (
	validKey = regexp.MustCompile(`^` + keyPattern + `$`)
	keyLine  = regexp.MustCompile(`^(` + keyPattern + `)([ \t]*=[= \t]*|:[ \t][= \t]*|[ \t]+|$)`)
	comment  = regexp.MustCompile(`(^|[ \t])#`)
	newlines = strings.NewReplacer("\r\n", "\n", "\r", "\n")

	// To the C library, a backslash begins a line.
	hiddenKey = regexp.MustCompile(`\\(` + keyPattern + `[ \t])`)
)

// ParseHeader reads the text of a header, which ends at the first NUL. It
// takes any line ending, a byte-order mark, indented keys, "KEY=value", and
// standard keys in lower case, and brings them to the form that PSRDADA reads.
func ParseHeader(text []byte) (*Header, error) {
	if bytes.HasPrefix(text, []byte("\xff\xfe")) || bytes.HasPrefix(text, []byte("\xfe\xff")) {
		return nil, errors.New("the header is in UTF-16; save it as UTF-8 or ASCII")
	}
	text, _, _ = bytes.Cut(text, []byte{0})
	if len(text) > MaxHeaderSize {
		return nil, fmt.Errorf("the header has more than %d bytes of text", MaxHeaderSize)
	}
	h := new(Header)
	clean := strings.TrimRight(newlines.Replace(strings.TrimLeft(string(text), "\ufeff")), " \t\n")
	for text := range strings.Lines(clean) {
		h.lines = append(h.lines, parseLine(strings.TrimSuffix(text, "\n")))
	}
	return h, nil
}

func parseLine(text string) line {
	body := strings.TrimLeftFunc(text, unicode.IsSpace)
	match := keyLine.FindStringSubmatch(body)
	if match == nil {
		return line{text: text}
	}
	l := line{key: canonical(match[1]), value: body[len(match[0]):]}
	separator := match[2]
	if strings.ContainsAny(separator, "=:") {
		separator = " "
	}
	l.text = l.key + separator + l.value
	if at := comment.FindStringIndex(l.value); at != nil {
		l.value, l.comment = l.value[:at[0]], l.value[at[1]-1:]
	}
	l.value = strings.TrimSpace(l.value)
	if l.value == "" && isDataMark(l.text) {
		return line{text: l.text}
	}
	return l
}

// isDataMark recognises the line with which some headers end.
func isDataMark(text string) bool {
	text, _, _ = strings.Cut(text, "#")
	return strings.TrimSpace(text) == "DATA"
}

func canonical(key string) string {
	if upper := strings.ToUpper(key); slices.Contains(standardKeys, upper) {
		return upper
	}
	return key
}

func (h *Header) find(key string) int {
	key = canonical(key)
	return slices.IndexFunc(h.lines, func(l line) bool { return l.key == key && key != "" })
}

// Get returns a key's value as it is written, without its comment.
func (h *Header) Get(key string) (value string, ok bool) {
	if i := h.find(key); i >= 0 {
		return h.lines[i].value, true
	}
	return "", false
}

// All yields each key once, with its value, in the header's order.
func (h *Header) All() iter.Seq2[string, string] {
	return func(yield func(key, value string) bool) {
		seen := map[string]bool{"": true}
		for _, l := range h.lines {
			if !seen[l.key] && !yield(l.key, l.value) {
				return
			}
			seen[l.key] = true
		}
	}
}

// word returns the part of a value that PSRDADA would convert.
func (h *Header) word(key string) (string, error) {
	word, _ := h.Get(key)
	if end := strings.IndexAny(word, " \t#"); end >= 0 {
		word = word[:end]
	}
	if word == "" || strings.EqualFold(word, "unset") {
		return "", fmt.Errorf("header key %s is %w", key, ErrUnset)
	}
	return word, nil
}

// decimal has room for any float64 written without its exponent.
var decimal = regexp.MustCompile(`^[+-]?(\d{1,400}(\.\d{0,400})?|\.\d{1,400})([eE][+-]?\d{1,3})?$`)

// Int returns a key's value as an integer, which may be written as
// 1600000000.0 or 1.6e9. For a missing value the error matches [ErrUnset].
func (h *Header) Int(key string) (int64, error) {
	word, err := h.word(key)
	if err != nil {
		return 0, err
	}
	if decimal.MatchString(word) {
		if n, ok := new(big.Rat).SetString(word); ok && n.IsInt() && n.Num().IsInt64() {
			return n.Num().Int64(), nil
		}
	}
	return 0, fmt.Errorf("header key %s: %q is not a whole number of at most 63 bits", key, word)
}

// Float returns a key's value as a number. For a missing value the error
// matches [ErrUnset].
func (h *Header) Float(key string) (float64, error) {
	word, err := h.word(key)
	if err != nil {
		return 0, err
	}
	f, err := strconv.ParseFloat(word, 64)
	if err != nil || !decimal.MatchString(word) {
		return 0, fmt.Errorf("header key %s: %q is not a number", key, word)
	}
	return f, nil
}

// size returns a key's value as a number of bytes, or fallback if it is unset.
func (h *Header) size(key string, fallback int64) (int64, error) {
	n, err := h.Int(key)
	switch {
	case errors.Is(err, ErrUnset):
		return fallback, nil
	case err == nil && n < 0:
		return 0, fmt.Errorf("header key %s: %d is negative", key, n)
	}
	return n, err
}

const timeLayout = "2006-01-02-15:04:05"

// UTCStart returns UTC_START. If it is missing the error matches [ErrUnset].
func (h *Header) UTCStart() (time.Time, error) {
	word, err := h.word(keyUTCStart)
	if err != nil {
		return time.Time{}, err
	}
	t, err := time.Parse(timeLayout, word)
	if err != nil {
		return time.Time{}, fmt.Errorf("header key %s: %q is not a time such as 2024-01-31-23:59:59", keyUTCStart, word)
	}
	return t, nil
}

// SetUTCStart sets UTC_START, in whole seconds as PSRDADA's tools expect it.
func (h *Header) SetUTCStart(t time.Time) { h.put(keyUTCStart, t.UTC().Format(timeLayout)) }

// Set gives a key a value, keeping its place and its comment if it has them.
// The value must be one word, since PSRDADA reads no more, and must hold no
// backslash or #, which would begin a new key or a comment.
func (h *Header) Set(key, value string) error {
	if !validKey.MatchString(key) {
		return fmt.Errorf("header key %q must be a letter followed by letters, digits or underscores", key)
	}
	unsafe := func(r rune) bool { return r == '\\' || r == '#' || unicode.IsSpace(r) || !unicode.IsPrint(r) }
	if value == "" || value[0] == '=' || strings.ContainsFunc(value, unsafe) {
		return fmt.Errorf("header key %s: value %q must be one word, without backslashes, # or a leading =", key, value)
	}
	h.put(canonical(key), value)
	return nil
}

func (h *Header) putInt(key string, n int64) { h.put(key, strconv.FormatInt(n, 10)) }

// put spaces the line as the C library does, so that our files equal its own.
func (h *Header) put(key, value string) {
	l := line{key: key, value: value, text: fmt.Sprintf("%-12s %-20s   ", key, value)}
	if i := h.find(key); i >= 0 {
		l.comment = h.lines[i].comment
		l.text += l.comment
		h.lines[i] = l
		return
	}
	end := slices.IndexFunc(h.lines, func(l line) bool { return isDataMark(l.text) })
	if end < 0 {
		end = len(h.lines)
	}
	h.lines = slices.Insert(h.lines, end, l)
}

// Delete removes every line that has the key.
func (h *Header) Delete(key string) {
	key = canonical(key)
	h.lines = slices.DeleteFunc(h.lines, func(l line) bool { return l.key == key && key != "" })
}

// Clone returns a copy that can be changed on its own.
func (h *Header) Clone() *Header { return &Header{slices.Clone(h.lines)} }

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

// Size returns HDR_SIZE, or [DefaultHeaderSize] if that is unset.
func (h *Header) Size() (int, error) {
	n, err := h.size(keyHeaderSize, DefaultHeaderSize)
	if err == nil && (n == 0 || n > MaxHeaderSize) {
		return 0, fmt.Errorf("header key %s: %d is not from 1 to %d", keyHeaderSize, n, MaxHeaderSize)
	}
	return int(n), err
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
