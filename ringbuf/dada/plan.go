package dada

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

const (
	defaultByteRate = 64e6
	secondsPerFile  = 10

	// maxOffset keeps sums of offsets and sizes clear of overflow.
	maxOffset = math.MaxInt64 / 4
)

// A filePlan says how dada_dbdisk would name and size an observation's next file.
type filePlan struct {
	start            string
	offset           int64
	size, resolution int64
}

var unsafeInName = regexp.MustCompile(`^[.-]|[^A-Za-z0-9:._+-]`)

func planFile(h *Header) (p filePlan, err error) {
	p.start = "UNKNOWN"
	if start, _ := h.Get(keyUTCStart); start != "" {
		if word, err := h.word(keyUTCStart); err == nil {
			start = word
		}
		p.start = unsafeInName.ReplaceAllString(start[:min(len(start), 64)], "_")
	}
	if p.offset, err = h.size(keyOffset, 0); err != nil {
		return p, err
	}
	if p.resolution, err = h.size(keyResolution, 1); err != nil {
		return p, err
	}
	if p.size, err = h.size(keyFileSize, 0); err != nil {
		return p, err
	}
	if p.size == 0 {
		rate, err := h.Float(keyByteRate)
		if err != nil && !errors.Is(err, ErrUnset) {
			return p, err
		}
		if rate < 1 {
			rate = defaultByteRate
		}
		p.size = int64(min(rate, maxOffset/secondsPerFile/2)) * secondsPerFile
	}
	if max(p.offset, p.resolution) > maxOffset {
		return p, fmt.Errorf("header keys %s and %s must be at most %d", keyOffset, keyResolution, int64(maxOffset))
	}
	p.size, p.resolution = min(p.size, maxOffset), max(p.resolution, 1)
	p.round()
	return p, nil
}

// round moves the file's end to the nearest multiple of the resolution that
// leaves it some data.
func (p *filePlan) round() {
	over := (p.offset + p.size) % p.resolution
	p.size -= over
	if over > p.resolution/2 || p.size <= 0 {
		p.size += p.resolution
	}
}

// advance plans the file after this one.
func (p *filePlan) advance() {
	p.offset += p.size
	p.round()
}

func (p *filePlan) name(number int) string {
	return fmt.Sprintf("%s_%016d.%06d.dada", p.start, p.offset, number)
}

var nameTail = regexp.MustCompile(`^(\d{16,})\.(\d{6,})\.dada$`)

// parseName undoes name, for any file with this observation's UTC_START.
func (p *filePlan) parseName(name string) (offset int64, number int, ok bool) {
	tail, ours := strings.CutPrefix(name, p.start+"_")
	if !ours {
		return 0, 0, false
	}
	part := nameTail.FindStringSubmatch(tail)
	if part == nil {
		return 0, 0, false
	}
	offset, offsetErr := strconv.ParseInt(part[1], 10, 64)
	number, numberErr := strconv.Atoi(part[2])
	return offset, number, offsetErr == nil && numberErr == nil
}
