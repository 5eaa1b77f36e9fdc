package dada

import (
	"bytes"
	"errors"
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strconv"
	"strings"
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

	// Word processors and web pages leave these in place of a space, or of nothing.
	oddSpace  = regexp.MustCompile(`[\p{Zs}\v\f]`)
	invisible = regexp.MustCompile(`\p{Cf}`)

	// To the C library, a backslash begins a line.
	hiddenKey = regexp.MustCompile(`\\(` + keyPattern + `[ \t])`)
)

// ParseHeader reads the text of a header, which ends at the first NUL. It
// takes any line ending, a byte-order mark, indented keys, "KEY=value", no-break
// spaces, standard keys in lower case and a UTC_START in ISO 8601, and brings
// them to the form that PSRDADA reads.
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
	body := strings.TrimLeftFunc(plainSpaces(text), unicode.IsSpace)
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
	if l.key == keyUTCStart {
		start, _ := dadaTime(l.value)
		l.text = strings.Replace(l.text, l.value, start, 1)
		l.value = start
	}
	return l
}

// plainSpaces leaves only ASCII blanks in a line, up to its comment.
func plainSpaces(text string) string {
	end := strings.IndexByte(text, '#')
	if end < 0 {
		end = len(text)
	}
	return invisible.ReplaceAllString(oddSpace.ReplaceAllString(text[:end], " "), "") + text[end:]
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
	key = canonical(key)
	if key == keyUTCStart {
		value, _ = dadaTime(value)
	}
	h.put(key, value)
	return nil
}

// SetDefault is like Set, unless the key has a value other than "unset".
func (h *Header) SetDefault(key, value string) error {
	if _, err := h.word(key); err == nil {
		return nil
	}
	return h.Set(key, value)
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
