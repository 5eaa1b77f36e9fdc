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

	// keyFirst records the sequence number at UTC_START, for a later receiver.
	keyFirst = "SEQ_FIRST"
)

// A timebase gives each observation its true UTC_START and OBS_OFFSET. The time
// comes from one of three places: from packets that carry the date; from a
// UTC_START fixed in the header, and the packets' numbers; or else from this
// host's clock, which stamps each observation.
type timebase struct {
	header *dada.Header
	format *Format
	fixed  bool

	resume  *place.Resume // where the last numbered stream ended, if fixed
	claimed atomic.Bool   // a stream without numbers has used the fixed start
}

// newTimebase takes the last header in the ring, whose time it may continue.
func newTimebase(cfg *Config, format *Format, last *dada.Header) (*timebase, error) {
	t := &timebase{header: cfg.Header.Clone(), format: format}
	t.header.Delete(keyFirst)
	start, err := t.header.UTCStart()
	if err == nil && format.Clock != nil {
		slog.Warn("the header's UTC_START is not used, since the packets carry the time")
	}
	t.fixed = err == nil && format.Clock == nil
	if !t.fixed {
		return t, nil
	}
	if format.First != nil {
		return t, t.setFirst(*format.First)
	}
	if lastStart, err := last.UTCStart(); err != nil || !lastStart.Equal(start) {
		return t, nil
	}
	text, _ := last.Get(keyFirst)
	first, err := strconv.ParseUint(text, 10, 64)
	if err != nil || !cfg.numbered() {
		slog.Warn("the ring's last observation had this UTC_START too; the next is taken to begin at it")
		return t, nil
	}
	t.resume = &place.Resume{Number: first, Unwatched: true}
	return t, t.setFirst(first)
}

func (t *timebase) setFirst(number uint64) error {
	return t.header.Set(keyFirst, strconv.FormatUint(number, 10))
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
func (t *timebase) headerFor(p *place.Placer, arrived time.Time, stepBytes int64) (*dada.Header, error) {
	origin, skipped := p.Origin()
	if t.format.Clock != nil {
		second, steps := t.format.Clock(origin)
		h := t.header.Clone()
		h.SetUTCStart(second)
		return h, h.Set(keyOffset, strconv.FormatInt(steps*stepBytes, 10))
	}
	if _, known := t.header.Get(keyFirst); t.fixed && !known {
		if err := t.setFirst(origin); err != nil {
			return nil, err
		}
	}
	return t.headerAt(arrived, skipped*stepBytes)
}
