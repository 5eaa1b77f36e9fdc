package dada

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// firstWord returns the part of a value that PSRDADA would convert, or nothing
// if it is unset.
func firstWord(value string) string {
	if end := strings.IndexAny(value, " \t#"); end >= 0 {
		value = value[:end]
	}
	if strings.EqualFold(value, "unset") {
		return ""
	}
	return value
}

// word returns the first word of a key's value.
func (h *Header) word(key string) (string, error) {
	value, _ := h.Get(key)
	word := firstWord(value)
	if word == "" {
		return "", fmt.Errorf("header key %s is %w", key, ErrUnset)
	}
	return word, nil
}

var (
	// decimal has room for any float64 written without its exponent.
	decimal = regexp.MustCompile(`^[+-]?(\d{1,400}(\.\d{0,400})?|\.\d{1,400})([eE][+-]?\d{1,3})?$`)

	// continuation matches a second word that goes on with the number.
	continuation = regexp.MustCompile(`(?i)^([-+.,]?\d|e[-+]?\d|[*×^]|[-+x/]$|x\d|(thousand|million|billion)$)`)

	// scalingUnit matches the units in which a standard key could be given.
	scalingUnit = regexp.MustCompile(`(?i)^[(\[]?(([kmgtp]i?|kilo|mega|giga|tera|[kmgt]ebi|[kg]ibi)(b|bytes?|bits?|bps|hz|hertz)?(/s|/sec)?|bits?/s|bps|hz|[mnuµμ]?s(ecs?)?|(milli|micro|nano)?seconds?)[)\]]?$`)

	// ownUnit matches the unit that PSRDADA and dspsr assume for a key.
	ownUnit = map[string]*regexp.Regexp{
		"FREQ": megahertz, "BW": megahertz,
		"CALFREQ": regexp.MustCompile(`(?i)^\W?hz\W?$`),
		"TSAMP":   regexp.MustCompile(`(?i)^\W?([uµμ]s(ecs?)?|microseconds?)\W?$`),
	}
	megahertz = regexp.MustCompile(`(?i)^\W?mhz\W?$`)
)

// number is like word, but refuses a value whose first word is not the number
// meant, as in "102 400" and "100 KB".
func (h *Header) number(key string) (string, error) {
	word, err := h.word(key)
	if err != nil {
		return "", err
	}
	value, _ := h.Get(key)
	rest := strings.Fields(value[len(word):])
	if len(rest) == 0 {
		return word, nil
	}
	key = canonical(key)
	own := ownUnit[key]
	rescaled := slices.Contains(standardKeys, key) && scalingUnit.MatchString(rest[0]) && (own == nil || !own.MatchString(rest[0]))
	if rescaled || continuation.MatchString(rest[0]) {
		return "", fmt.Errorf("header key %s: %q would be read as %s; write one plain number, with no spaces or unit", key, value, word)
	}
	return word, nil
}

// Int returns a key's value as an integer, which may be written as
// 1600000000.0 or 1.6e9. For a missing value the error matches [ErrUnset].
func (h *Header) Int(key string) (int64, error) {
	word, err := h.number(key)
	if err != nil {
		return 0, err
	}
	return parseInt(key, word)
}

func parseInt(key, word string) (int64, error) {
	if decimal.MatchString(word) {
		if n, ok := new(big.Rat).SetString(word); ok && n.IsInt() && n.Num().IsInt64() {
			return n.Num().Int64(), nil
		}
	}
	return 0, fmt.Errorf("header key %s: %q is not a whole number of at most 63 bits, in plain digits", key, word)
}

// Float returns a key's value as a number. For a missing value the error
// matches [ErrUnset].
func (h *Header) Float(key string) (float64, error) {
	word, err := h.number(key)
	if err != nil {
		return 0, err
	}
	f, err := strconv.ParseFloat(word, 64)
	if err != nil || !decimal.MatchString(word) {
		return 0, fmt.Errorf("header key %s: %q is not a number such as -1400.5", key, word)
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

// Size returns HDR_SIZE, or [DefaultHeaderSize] if that is unset.
func (h *Header) Size() (int, error) {
	// Whatever follows the first word, that is where a stored file's data begins.
	word, err := h.word(keyHeaderSize)
	if err != nil {
		return DefaultHeaderSize, nil
	}
	n, err := parseInt(keyHeaderSize, word)
	if err == nil && (n < 1 || n > MaxHeaderSize) {
		return 0, fmt.Errorf("header key %s: %d is not from 1 to %d", keyHeaderSize, n, MaxHeaderSize)
	}
	return int(n), err
}

const timeLayout = "2006-01-02-15:04:05"

// isoTime matches a date and time in DADA's form or ISO 8601's, with any zone.
var isoTime = regexp.MustCompile(`(?i)^(\d{4})[-/]?(\d\d)[-/]?(\d\d)(?:[-T_]|\s+)(\d\d?):?(\d\d):?(\d\d)([.,]\d{1,30})?\s*(?:Z|UTC?|GMT)?\s*(?:([+-]\d\d):?(\d\d)?)?$`)

// dadaTime writes a time in the one form that PSRDADA reads, and reports
// whether it is a time.
func dadaTime(value string) (string, bool) {
	part := isoTime.FindStringSubmatch(value)
	if part == nil {
		return value, false
	}
	zone := cmp.Or(part[8], "+00") + cmp.Or(part[9], "00")
	t, err := time.Parse("2006 01 02 15 04 05 -0700", strings.Join(part[1:7], " ")+" "+zone)
	if err != nil {
		return value, false
	}
	fraction := strings.Replace(part[7], ",", ".", 1)
	if strings.Trim(fraction, ".0") == "" {
		fraction = ""
	}
	return t.UTC().Format(timeLayout) + fraction, true
}

// UTCStart returns UTC_START. If it is missing the error matches [ErrUnset].
func (h *Header) UTCStart() (time.Time, error) {
	if _, err := h.word(keyUTCStart); err != nil {
		return time.Time{}, err
	}
	value, _ := h.Get(keyUTCStart)
	value, _, _ = strings.Cut(value, "#")
	t, err := time.Parse(timeLayout, value)
	if err != nil {
		return time.Time{}, fmt.Errorf("header key %s: %q is not a time such as 2024-01-31-23:59:59, or one in ISO 8601", keyUTCStart, value)
	}
	return t, nil
}

// SetUTCStart sets UTC_START, in whole seconds as PSRDADA's tools expect it.
func (h *Header) SetUTCStart(t time.Time) { h.put(keyUTCStart, t.UTC().Format(timeLayout)) }

// perFileKeys differ between the files of one observation.
var perFileKeys = []string{keyHeaderSize, keyOffset, keyFileSize, keyFileNumber, "FILE_NAME"}

// sameObservation reports whether two headers describe their data alike.
func sameObservation(a, b *Header) bool {
	first, second := maps.Collect(a.All()), maps.Collect(b.All())
	for _, key := range perFileKeys {
		delete(first, key)
		delete(second, key)
	}
	return maps.Equal(first, second)
}
