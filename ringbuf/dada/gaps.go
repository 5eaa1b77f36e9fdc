package dada

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sort"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/ringbuf"
)

// GapsSuffix follows a .dada file's name in the name of its list of gaps. A
// file without gaps has no list.
const GapsSuffix = ".gaps"

const gapsTitle = "# Filler in place of missing data: OFFSET LENGTH, in bytes from the end of the header\n"

// Gaps returns the parts of the file's data that are filler, in ascending
// order, from the list beside it.
func (f *File) Gaps() ([]ringbuf.Gap, error) { return readGaps(f.file.Name(), f.Size()) }

// readGaps returns the gaps in the first size bytes of a file's data.
func readGaps(name string, size int64) ([]ringbuf.Gap, error) {
	text, err := os.ReadFile(name + GapsSuffix)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	gaps, err := parseGaps(string(text), size)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name+GapsSuffix, err)
	}
	return gaps, nil
}

func parseGaps(text string, size int64) ([]ringbuf.Gap, error) {
	var gaps []ringbuf.Gap
	var number int
	var end int64
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		number++
		content, _, _ := strings.Cut(line, "#")
		fields := strings.Fields(content)
		if len(fields) == 0 {
			continue
		}
		g, ok := parseGap(fields)
		if !ok || g.Offset < end {
			return nil, fmt.Errorf("line %d: %q is not the offset and length of a gap after the last", number, strings.TrimSpace(line))
		}
		adjoins := len(gaps) > 0 && g.Offset == end
		end = g.End()
		switch g, inside := g.Within(0, size); {
		case inside && adjoins:
			gaps[len(gaps)-1].Length += g.Length
		case inside:
			gaps = append(gaps, g)
		}
	}
	return gaps, nil
}

func parseGap(fields []string) (ringbuf.Gap, bool) {
	const bits = 62 // so that the sum fits
	if len(fields) != 2 {
		return ringbuf.Gap{}, false
	}
	offset, offsetErr := strconv.ParseUint(fields[0], 10, bits)
	length, lengthErr := strconv.ParseUint(fields[1], 10, bits)
	return ringbuf.Gap{Offset: int64(offset), Length: int64(length)}, offsetErr == nil && lengthErr == nil && length > 0
}

func appendGap(text []byte, g ringbuf.Gap) []byte {
	return fmt.Appendf(text, "%d %d\n", g.Offset, g.Length)
}

// listGaps adds to the file's list. Gaps count from the data's present end.
// They are listed before the filler is written, so none ever stands unlisted.
func (o *output) listGaps(gaps []ringbuf.Gap) error {
	if len(gaps) == 0 {
		return nil
	}
	var text []byte
	if o.gaps == nil {
		list, err := os.OpenFile(o.name+GapsSuffix, os.O_WRONLY|os.O_CREATE|os.O_EXCL, fileMode)
		if err != nil {
			return err
		}
		o.gaps = list
		text = []byte(gapsTitle)
	}
	for _, g := range gaps {
		g.Offset += o.data()
		text = appendGap(text, g)
	}
	_, err := o.gaps.Write(text)
	return err
}

// trimGaps cuts a file's list down to the gaps that begin in the first size
// bytes of its data. It needs no free space, so it works on a full disk.
func trimGaps(name string, size int64) error {
	list := name + GapsSuffix
	text, err := os.ReadFile(list)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	var read, keep int64
	for line := range strings.Lines(string(text)) {
		read += int64(len(line))
		g, ok := parseGap(strings.Fields(line))
		if ok && g.Offset < size && strings.HasSuffix(line, "\n") {
			keep = read
		}
	}
	if keep == 0 {
		return os.Remove(list)
	}
	return os.Truncate(list, keep)
}

// gapsWithin returns the parts of ascending gaps that lie in a range, counted
// from its start.
func gapsWithin(gaps []ringbuf.Gap, offset, length int64) (within []ringbuf.Gap) {
	first := sort.Search(len(gaps), func(i int) bool { return gaps[i].End() > offset })
	for _, g := range gaps[first:] {
		part, ok := g.Within(offset, length)
		if !ok {
			break
		}
		within = append(within, part)
	}
	return within
}
