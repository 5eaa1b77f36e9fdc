// Package vdif lets package capture receive and send the VLBI Data Interchange
// Format, with legacy headers or any extended data version.
//
// Frames are stored whole, by time and then by thread. A missing frame becomes
// one with a right header and the invalid bit set. UTC_START and OBS_OFFSET come
// from the first frame.
package vdif

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strconv"
	"time"

	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/ringbuf/capture/internal/payload"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

// A Stream describes the frames of a telescope. Their size is the packet's,
// less any bytes that are stripped, such as VTP's 8-byte sequence number.
type Stream struct {
	Threads         []int // ids, from 0 to 1023; stored in ascending order
	FramesPerSecond int   // of each thread
}

func (s Stream) check(packetSize, prefix int) error {
	var problem string
	frameSize := packetSize - prefix
	switch threads := slices.Sorted(slices.Values(s.Threads)); {
	case len(threads) == 0 || threads[0] < 0 || threads[len(threads)-1] > maxThread:
		problem = fmt.Sprintf("VDIF needs the ids of its threads, from 0 to %d", maxThread)
	case len(slices.Compact(threads)) < len(s.Threads):
		problem = "a thread is given twice"
	case s.FramesPerSecond < 1 || s.FramesPerSecond > maxFrames:
		problem = fmt.Sprintf("VDIF needs the frames that each thread has in a second, from 1 to %d", maxFrames)
	case packetSize == 0:
		problem = "VDIF needs the packet size: that of a frame with its header"
	case prefix < 0 || frameSize < headerSize || frameSize%8 != 0:
		problem = fmt.Sprintf("a VDIF frame has a multiple of 8 bytes, at least %d, and not %d", headerSize, frameSize)
	default:
		return nil
	}
	return &capture.ConfigError{Problem: problem}
}

// Configure makes a receiver take this stream. Set its PacketSize, Strip and
// Header first. The header gets BYTES_PER_SECOND, and RESOLUTION if it lacks that.
func (s Stream) Configure(cfg *capture.Config) error {
	if err := s.check(cfg.PacketSize, cfg.Strip); err != nil {
		return err
	}
	f := &format{threads: slices.Sorted(slices.Values(s.Threads)), rate: uint64(s.FramesPerSecond), prefix: cfg.Strip, frameSize: cfg.PacketSize - cfg.Strip}
	for place, id := range f.threads {
		f.placeAfter[id] = uint16(place + 1)
	}
	cfg.Format = &capture.Format{Locate: f.locate, HeaderSize: f.prefix + headerSize, Places: len(f.threads), Clock: f.clock, Fill: f.fill}
	if cfg.Header == nil {
		cfg.Header = new(dada.Header)
	}
	cfg.Header = cfg.Header.Clone()
	setBytes := len(f.threads) * f.frameSize
	rate := setBytes * s.FramesPerSecond
	if given, err := cfg.Header.Float("BYTES_PER_SECOND"); err == nil && given != float64(rate) {
		slog.Warn("replacing the header's BYTES_PER_SECOND with that of the stored frames", "given", given, "stored", rate)
	}
	return errors.Join(
		cfg.Header.SetDefault("HDR_VERSION", "1.0"),
		cfg.Header.SetDefault("RESOLUTION", strconv.Itoa(setBytes)),
		cfg.Header.Set("BYTES_PER_SECOND", strconv.Itoa(rate)),
	)
}

// A format counts time in frames from the first epoch.
type format struct {
	threads           []int
	placeAfter        [maxThread + 1]uint16 // by thread: its place plus one, or 0
	rate              uint64
	prefix, frameSize int

	// The highest frame number so far has been seen in so many seconds, of
	// which this is the latest.
	top, topCount, topSecond uint64
}

// shortSeconds that all end at the same frame show a rate below the one given.
const shortSeconds = 3

var (
	errOtherThread = errors.New("its VDIF thread is not among those given")
	errJunk        = errors.New("it is marked invalid, and has no time")
)

func (f *format) locate(packet []byte, _ int) (capture.Position, error) {
	h := header(packet[f.prefix:][:legacyHeaderSize])
	place, number := int(f.placeAfter[h.thread()])-1, uint64(h.number())
	if h.frameSize() != f.frameSize || place < 0 || number >= f.rate {
		return capture.Position{}, f.explain(h)
	}
	second := epochStarts[h.epoch()] + uint64(h.seconds())
	if f.top+1 < f.rate && f.endsEarly(second, number) {
		return capture.Position{}, fmt.Errorf("%w: VDIF seconds end after %d frames, and not the %d frames a second that were given",
			capture.ErrTimeUnknown, f.top+1, f.rate)
	}
	return capture.Position{Time: second*f.rate + number, Place: place}, nil
}

// endsEarly notes a frame, and reports whether seconds keep ending at one number.
func (f *format) endsEarly(second, number uint64) bool {
	switch {
	case number > f.top:
		f.top = number
		f.topCount = 1
		f.topSecond = second
	case second <= f.topSecond:
	case f.topCount >= shortSeconds:
		return true
	case number == f.top:
		f.topCount++
		f.topSecond = second
	}
	return false
}

func (f *format) explain(h header) error {
	switch {
	case h.frameSize() != f.frameSize:
		return fmt.Errorf("as VDIF it would be a frame of %d bytes, and it has %d", h.frameSize(), f.frameSize)
	case f.placeAfter[h.thread()] == 0:
		return errOtherThread
	case h.invalid():
		return errJunk
	}
	return fmt.Errorf("%w: a VDIF frame has the number %d, so there are more than the %d frames a second that were given",
		capture.ErrTimeUnknown, h.number(), f.rate)
}

func (f *format) clock(frames uint64) (time.Time, int64) {
	second, extra := utc(frames / f.rate)
	return second, extra*int64(f.rate) + int64(frames%f.rate)
}

func (f *format) fill(frame []byte, at capture.Position, model []byte) {
	h := header(frame)
	copy(h, model[:header(model).size()])
	h.setTime(at.Time/f.rate, uint32(at.Time%f.rate))
	h.setThread(f.threads[at.Place])
	h.setWord(0, h.word(0)|invalidBit)
}

// ConfigureSender makes a sender put its data in frames of this stream, as one
// channel of real 8-bit samples from the given second on. Set its PacketSize and
// HeaderSize first. Frames that exist already need none of this: send them as
// plain packets.
func (s Stream) ConfigureSender(cfg *capture.SendConfig, start time.Time) error {
	if err := s.check(cfg.PacketSize, cfg.HeaderSize); err != nil {
		return err
	}
	if cfg.PacketSize-cfg.HeaderSize == headerSize || start.Before(firstEpoch) {
		return &capture.ConfigError{Problem: "a VDIF frame needs room for data, and a time from the year 2000 on"}
	}
	const (
		version       = 1
		bitsPerSample = 8
	)
	threads, rate := slices.Sorted(slices.Values(s.Threads)), uint64(s.FramesPerSecond)
	prefix, first := cfg.HeaderSize, elapsed(start)
	var count uint64
	cfg.Encoder = func(packet []byte, data io.Reader) (int, error) {
		h := header(packet[prefix:])
		if err := payload.ReadPadded(data, h[headerSize:]); err != nil {
			return 0, err
		}
		clear(packet[:prefix+headerSize])
		frames := count / uint64(len(threads))
		h.setWord(1, uint32(len(epochStarts)-1)<<24) // setTime goes back to the latest that has begun
		h.setWord(2, version<<29|uint32(len(h)/8))
		h.setWord(3, (bitsPerSample-1)<<26)
		h.setTime(first+frames/rate, uint32(frames%rate))
		h.setThread(threads[count%uint64(len(threads))])
		count++
		return len(packet), nil
	}
	return nil
}
