package capture

import (
	"fmt"
	"log/slog"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/ringbuf/capture/internal/place"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

const (
	keyUTCStart = "UTC_START"
	keyOffset   = "OBS_OFFSET"
	keyByteRate = "BYTES_PER_SECOND"

	// For a later receiver, these record the first sequence number under a fixed
	// start, and its OBS_OFFSET unless that is 0.
	keyFirst       = "SEQ_FIRST"
	keyFirstOffset = "SEQ_FIRST_OFFSET"

	// A fixed start that is older than this is taken for that of a replay, of
	// which this host's clock says nothing.
	liveSpan = 7 * 24 * time.Hour

	// clockSlack is how far a sender may be behind this host's clock.
	clockSlack = 2 * time.Second
)

// A timebase gives each observation its true UTC_START and OBS_OFFSET. The time
// comes from one of three places: from packets that carry the date; from a
// UTC_START fixed in the header, and the packets' numbers; or else from this
// host's clock, which stamps each observation.
type timebase struct {
	header    *dada.Header
	format    *Format
	stepBytes int64
	offset    int64 // the header's own OBS_OFFSET
	fixed     bool
	start     time.Time // if fixed

	resume  *place.Resume // where the last numbered stream ended, if fixed
	claimed atomic.Bool   // a stream without numbers has used the fixed start
}

// newTimebase takes the ring's past observations, whose time it may continue.
func newTimebase(cfg *Config, format *Format, placeSize int, past []dada.PastObservation) (*timebase, error) {
	t := &timebase{header: cfg.Header.Clone(), format: format, stepBytes: int64(format.Places) * int64(placeSize)}
	t.header.Delete(keyFirst)
	t.header.Delete(keyFirstOffset)
	t.offset = intOrZero(t.header, keyOffset)
	start, err := t.header.UTCStart()
	if format.Clock != nil {
		if err == nil {
			slog.Warn("the header's UTC_START is not used, since the packets carry the time")
		}
		t.header.Delete("MJD_START") // these would contradict the packets
		t.header.Delete("PICOSECONDS")
		return t, nil
	}
	if err != nil {
		return t, nil // each observation is stamped
	}
	t.fixed = true
	t.start = start
	if format.First != nil {
		if err := t.setFirst(*format.First); err != nil {
			return nil, err
		}
	}
	for _, o := range past {
		if at, err := o.Header.UTCStart(); err == nil && at.Equal(start) && o.Size != 0 {
			return t, t.follow(o, cfg.numbered())
		}
	}
	return t, nil
}

func intOrZero(h *dada.Header, key string) int64 {
	n, _ := h.Int(key)
	return n
}

// follow keeps new data behind an observation that had the same fixed start.
func (t *timebase) follow(last dada.PastObservation, numbered bool) error {
	end := intOrZero(last.Header, keyOffset) + last.Size
	if last.Size > 0 && t.offset >= end { // the header itself says how much later
		return nil
	}
	first, known := t.firstOf(last.Header)
	if !numbered || !known || last.Size < 0 {
		return fmt.Errorf("%w: the ring has already had data under UTC_START %s, and no sequence numbers say how much later the next is; "+
			"give the header a new UTC_START, or leave that unset to stamp each observation", ErrTimeUnknown, t.start.Format("2006-01-02-15:04:05"))
	}
	steps := (end - t.offset + t.stepBytes - 1) / t.stepBytes
	t.resume = &place.Resume{Number: first + uint64(steps)*t.format.Step, Steps: steps, Unwatched: t.format.First == nil}
	return t.setFirst(first)
}

// firstOf returns the number at which time begins: the one given, or else the
// one that an earlier receiver recorded.
func (t *timebase) firstOf(earlier *dada.Header) (number uint64, known bool) {
	if t.format.First != nil {
		return *t.format.First, true
	}
	text, _ := earlier.Get(keyFirst)
	number, err := strconv.ParseUint(text, 10, 64)
	return number, err == nil && intOrZero(earlier, keyFirstOffset) == t.offset
}

func (t *timebase) setFirst(number uint64) error {
	err := t.header.Set(keyFirst, strconv.FormatUint(number, 10))
	if err != nil || t.offset == 0 {
		return err
	}
	return t.header.Set(keyFirstOffset, strconv.FormatInt(t.offset, 10))
}

// stepsDue returns how far a live sender should be by this host's clock, or 0
// if that is not known.
func (t *timebase) stepsDue() float64 {
	rate, err := t.header.Float(keyByteRate)
	age := time.Since(t.start) - clockSlack
	if !t.fixed || err != nil || age < 0 || age > liveSpan {
		return 0
	}
	return (age.Seconds()*rate - float64(t.offset)) / float64(t.stepBytes)
}

// checkUnclaimed says whether a stream without numbers may begin.
func (t *timebase) checkUnclaimed() error {
	if t.claimed.Load() {
		return fmt.Errorf("%w: a second stream without sequence numbers can't begin at the header's UTC_START too; "+
			"leave that unset to stamp each observation, or capture each under its own header", ErrTimeUnknown)
	}
	return nil
}

// claim notes that a stream without numbers has had data.
func (t *timebase) claim() { t.claimed.Store(t.fixed) }

// headerAt returns the header for data that arrived at a time, and lies so many
// bytes after the beginning of its stream's time.
func (t *timebase) headerAt(arrived time.Time, skipped int64) (*dada.Header, error) {
	h := t.header.Clone()
	if !t.fixed {
		h.SetUTCStart(arrived)
		if skipped > 0 {
			slog.Warn("stamping UTC_START in mid-stream; give it in the header to keep the sender's time", "bytes_before", skipped)
		}
		skipped = 0 // the stamp is the time of the ring's first byte
	}
	offset, err := h.Int(keyOffset)
	if err == nil && skipped == 0 {
		return h, nil
	}
	return h, h.Set(keyOffset, strconv.FormatInt(offset+skipped, 10))
}

// headerFor returns the header for a numbered stream that has started.
func (t *timebase) headerFor(p *place.Placer, arrived time.Time) (*dada.Header, error) {
	origin, skipped := p.Origin()
	if t.format.Clock != nil {
		second, steps := t.format.Clock(origin)
		h := t.header.Clone()
		h.SetUTCStart(second)
		return h, h.Set(keyOffset, strconv.FormatInt(steps*t.stepBytes, 10))
	}
	if _, known := t.header.Get(keyFirst); t.fixed && !known {
		if err := t.setFirst(origin); err != nil {
			return nil, err
		}
	}
	return t.headerAt(arrived, skipped*t.stepBytes)
}
