// Package ringtool holds the work of rpctool's ring commands that is not in the
// ring packages: test data, lists of ids, metrics and the log of gaps.
package ringtool

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// maxList is the most ids that a list may have.
const maxList = 1 << 16

var (
	listSpace = regexp.MustCompile(`\s*([-,/])\s*`)
	listEntry = regexp.MustCompile(`^(\w+)(?:-(\w+)(?:/(\w+))?)?$`)
)

// ParseNumber reads a decimal number, or a hexadecimal one after 0x. A leading
// zero doesn't mean octal.
func ParseNumber(text string) (uint64, error) {
	base := 10
	digits, isHex := strings.CutPrefix(strings.ToLower(strings.TrimSpace(text)), "0x")
	if isHex {
		base = 16
	}
	n, err := strconv.ParseUint(digits, base, 64)
	if err != nil {
		return 0, fmt.Errorf("%q is not a whole number such as 26 or 0x1a", text)
	}
	return n, nil
}

// ParseList reads ids and ranges with commas between, such as "3", "0-7",
// "1,3,5" or, for every 256th, "0-768/256".
func ParseList(text string) ([]uint64, error) {
	var list []uint64
	text = listSpace.ReplaceAllString(strings.ReplaceAll(text, "–", "-"), "$1")
	for _, entry := range strings.Fields(strings.ReplaceAll(text, ",", " ")) {
		part := listEntry.FindStringSubmatch(entry)
		if part == nil {
			return nil, fmt.Errorf("%q is not an id, or a range such as 0-7 or 0-768/256", entry)
		}
		first, firstErr := ParseNumber(part[1])
		last, lastErr := ParseNumber(cmp.Or(part[2], part[1]))
		step, stepErr := ParseNumber(cmp.Or(part[3], "1"))
		switch err := cmp.Or(firstErr, lastErr, stepErr); {
		case err != nil:
			return nil, err
		case last < first || step == 0:
			return nil, fmt.Errorf("the range %s must rise", entry)
		case (last-first)/step >= uint64(maxList-len(list)):
			return nil, fmt.Errorf("a list has at most %d ids", maxList)
		}
		for i := range (last-first)/step + 1 {
			list = append(list, first+i*step)
		}
	}
	if len(list) == 0 {
		return nil, errors.New("the list is empty")
	}
	return list, nil
}
