package vdif

import (
	"encoding/binary"
	"time"
)

const (
	legacyHeaderSize = 16
	headerSize       = 32

	maxThread = 1<<10 - 1
	maxFrames = 1 << 24 // a second

	invalidBit = 1 << 31
	legacyBit  = 1 << 30
)

// A header is the start of a frame: little-endian words of 32 bits.
type header []byte

func (h header) word(i int) uint32       { return binary.LittleEndian.Uint32(h[4*i:]) }
func (h header) setWord(i int, w uint32) { binary.LittleEndian.PutUint32(h[4*i:], w) }

func (h header) invalid() bool   { return h.word(0)&invalidBit != 0 }
func (h header) seconds() uint32 { return h.word(0) & (legacyBit - 1) }
func (h header) epoch() uint32   { return h.word(1) >> 24 & 0x3f }
func (h header) number() uint32  { return h.word(1) & (maxFrames - 1) }
func (h header) frameSize() int  { return 8 * int(h.word(2)&0xffffff) }
func (h header) thread() int     { return int(h.word(3) >> 16 & maxThread) }

func (h header) size() int {
	if h.word(0)&legacyBit != 0 {
		return legacyHeaderSize
	}
	return headerSize
}

// setTime takes a second as elapsed counts them. It keeps the header's epoch,
// unless that is later.
func (h header) setTime(second uint64, number uint32) {
	epoch := h.epoch()
	for epochStarts[epoch] > second {
		epoch--
	}
	h.setWord(0, h.word(0)&(invalidBit|legacyBit)|uint32(second-epochStarts[epoch]))
	h.setWord(1, epoch<<24|number)
}

func (h header) setThread(id int) { h.setWord(3, h.word(3)&^(maxThread<<16)|uint32(id)<<16) }

// A frame counts seconds from the start of a half year, leap seconds included.
// Here all are counted from the first such epoch.
var (
	firstEpoch = date(2000, time.January)

	// A leap second came just before each of these. None is planned.
	leaps = []time.Time{
		date(2006, time.January), date(2009, time.January), date(2012, time.July), date(2015, time.July), date(2017, time.January),
	}

	epochStarts = func() (starts [64]uint64) {
		for epoch := range starts {
			starts[epoch] = elapsed(firstEpoch.AddDate(0, 6*epoch, 0))
		}
		return starts
	}()
)

func date(year int, month time.Month) time.Time {
	return time.Date(year, month, 1, 0, 0, 0, 0, time.UTC)
}

// elapsed returns the seconds from the first epoch to t.
func elapsed(t time.Time) uint64 {
	seconds := uint64(t.Unix() - firstEpoch.Unix())
	for _, leap := range leaps {
		if !t.Before(leap) {
			seconds++
		}
	}
	return seconds
}

// utc undoes elapsed. It returns a leap second as one second after 23:59:59.
func utc(seconds uint64) (t time.Time, extra int64) {
	unix := firstEpoch.Unix() + int64(seconds)
	for _, leap := range leaps {
		if unix == leap.Unix() {
			return leap.Add(-time.Second), 1
		}
		if unix > leap.Unix() {
			unix--
		}
	}
	return time.Unix(unix, 0).UTC(), 0
}
