package cli

import (
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"strconv"
	"strings"
)

// A Size is a number of bytes, and a flag value that ParseSize sets.
type Size int64

const sizeUnits = "KMGT"

var sizeSyntax = regexp.MustCompile(`^([0-9]{1,30}(?:\.[0-9]{1,30})?) ?(?:([KMGT])(?:I?B|I)?|B)?$`)

// ParseSize reads 4096, 4K, 4KB and 4KiB alike, in any letter case. Units are
// powers of 1024, up to T. A fraction such as 1.5M must come to whole bytes.
func ParseSize(text string) (Size, error) {
	match := sizeSyntax.FindStringSubmatch(strings.ToUpper(strings.TrimSpace(text)))
	if match == nil {
		return 0, errors.New("want a size such as 4096, 4K or 4KiB")
	}
	n, _ := new(big.Rat).SetString(match[1])
	if unit := match[2]; unit != "" {
		n.Mul(n, big.NewRat(1024<<(10*strings.Index(sizeUnits, unit)), 1))
	}
	switch {
	case !n.IsInt():
		return 0, errors.New("that is no whole number of bytes")
	case !n.Num().IsInt64():
		return 0, errors.New("that size is too large")
	}
	return Size(n.Num().Int64()), nil
}

// Set implements pflag.Value.
func (s *Size) Set(text string) error {
	n, err := ParseSize(text)
	if err == nil {
		*s = n
	}
	return err
}

// Type implements pflag.Value.
func (*Size) Type() string { return "size" }

// String returns the exact size in the largest unit that divides it.
func (s Size) String() string {
	for i := len(sizeUnits); i > 0 && s != 0; i-- {
		if unit := Size(1) << (10 * i); s%unit == 0 {
			return fmt.Sprintf("%d%ciB", s/unit, sizeUnits[i-1])
		}
	}
	return strconv.FormatInt(int64(s), 10)
}

// Bytes rounds a size for people: "512 B", "1.5 MiB".
func Bytes[N ~int | ~int64 | ~uint32 | ~uint64](n N) string {
	return scaled(float64(n), 1024, "B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
}

// Rate rounds bytes per second for people, in powers of 1000: "12.5 MB/s".
func Rate(bytesPerSecond float64) string {
	return scaled(bytesPerSecond, 1000, "B/s", "kB/s", "MB/s", "GB/s", "TB/s")
}

func scaled(n, step float64, units ...string) string {
	for len(units) > 1 && n >= step-0.05 {
		n, units = n/step, units[1:]
	}
	return strings.TrimSuffix(strconv.FormatFloat(n, 'f', 1, 64), ".0") + " " + units[0]
}
