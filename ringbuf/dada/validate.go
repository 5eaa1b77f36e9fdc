package dada

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

var (
	countKeys   = []string{keyHeaderSize, keyOffset, keyFileSize, keyFileNumber, keyResolution, "PICOSECONDS", "NDIM", "NPOL", "NCHAN"}
	measureKeys = []string{keyByteRate, "MJD_START", "FREQ", "CALFREQ", "BW", "TSAMP", "NBIT"}

	// leadingWord finds the key that a line was meant to begin with.
	leadingWord = regexp.MustCompile(`^[^#\w]*(\w+)`)
)

// Validate reports a standard key that a pipeline would misread or miss: a
// time that doesn't exist, or a number that is not plain. Call it before
// recording under a header that a person wrote. Stored files open regardless.
func (h *Header) Validate() error {
	values := maps.Collect(h.All())
	for i, l := range h.lines {
		word := leadingWord.FindStringSubmatch(l.text)
		if l.key == "" && word != nil && slices.Contains(standardKeys, canonical(word[1])) && !strings.ContainsAny(l.text[:1], ";/%!") {
			return fmt.Errorf("header line %d: %+q would be ignored; write %s, a space and the value", i+1, l.text, canonical(word[1]))
		}
		if key, ok := misspeltKey(l); ok && firstWord(values[key]) == "" {
			return fmt.Errorf("header line %d: %+q would be ignored; spell the key %s", i+1, l.text, key)
		}
		if l.key == keyUTCStart && firstWord(l.value) != "" && firstWord(values[keyUTCStart]) == "" {
			return fmt.Errorf("header line %d: %+q would be ignored, since an earlier line leaves %s unset; remove that", i+1, l.text, keyUTCStart)
		}
	}
	_, err := h.UTCStart()
	problems := []error{err}
	for _, key := range countKeys {
		_, err := h.size(key, 0)
		problems = append(problems, err)
	}
	for _, key := range measureKeys {
		_, err := h.Float(key)
		problems = append(problems, err)
	}
	return errors.Join(slices.DeleteFunc(problems, func(err error) bool { return errors.Is(err, ErrUnset) })...)
}

// misspeltKey returns the standard key that a line was meant to set, if it has
// that with other separators, as in "UTC START".
func misspeltKey(l line) (string, bool) {
	words := strings.Fields(strings.ToUpper(l.key + " " + l.value))
	for n := range min(len(words), maxKeyWords) {
		key, standard := keysByLetters[separators.Replace(strings.Join(words[:n+1], ""))]
		if standard && key != l.key {
			return key, true
		}
	}
	return "", false
}

const maxKeyWords = 3 // as in BYTES_PER_SECOND

var (
	separators = strings.NewReplacer("_", "", "-", "", ".", "")

	// keysByLetters has the standard keys of several words, without separators.
	keysByLetters = func() map[string]string {
		keys := map[string]string{}
		for _, key := range standardKeys {
			if letters := separators.Replace(key); letters != key {
				keys[letters] = key
			}
		}
		return keys
	}()
)
