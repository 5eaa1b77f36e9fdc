package dada

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/goverbs/goverbs/ringbuf"
)

// A Reader reads observations from a ring. Use it from one goroutine at a time.
type Reader struct {
	ring          *ringbuf.Ring
	headers, data *ringbuf.Reader

	// resumed is the header of an observation that an earlier reader began.
	resumed []byte

	begun bool // ReadHeader has returned a header
}

// LockReader waits to become a reader of a ring and of its header ring. If the
// last reader in its place stopped within an observation, it resumes there.
func LockReader(ctx context.Context, ring *ringbuf.Ring) (*Reader, error) {
	headers, err := headerRing(ring)
	if err != nil {
		return nil, err
	}
	r := &Reader{ring: ring}
	if r.headers, err = headers.LockReader(ctx); err != nil {
		return nil, err
	}
	if r.data, err = ring.LockReader(ctx); err != nil {
		return nil, errors.Join(err, r.headers.Close())
	}
	if err := r.resume(); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// resume fetches the current observation's header from its old block, if the
// last reader had released that.
func (r *Reader) resume() error {
	headers, data, err := statuses(r.ring)
	if err != nil {
		return err
	}
	next, ours := headers.Readers[r.headers.Index()].NextBlock, data.Readers[r.data.Index()]
	released := ours.InTransfer && len(r.headers.Repairs()) == 0
	if inStep(headers, data) {
		released = next == ours.Transfers+1
		if !released && next != ours.Transfers {
			return fmt.Errorf("ring %v: its next header is that of observation %d, and its next data that of observation %d; "+
				"if several readers were starting, start them one at a time, and otherwise %w", r.ring.Key(), next, ours.Transfers, ringbuf.ErrDamaged)
		}
	}
	if !released || next == 0 {
		return nil
	}
	ring := r.ring.Headers()
	r.resumed = bytes.Clone(blockAt(ring, next-1))
	if headers, err = ring.Status(); err != nil {
		return err
	}
	if headers.Writer.Written+uint64(headers.Writer.OpenBlocks) >= next+uint64(ring.Blocks()) {
		return fmt.Errorf("ring %v: %w: the header of the observation that its last reader left unfinished is overwritten", r.ring.Key(), ringbuf.ErrDamaged)
	}
	slog.Warn("resuming the observation that the ring's last reader left unfinished", "key", r.ring.Key())
	return nil
}

// Data returns the reader of the data ring.
func (r *Reader) Data() *ringbuf.Reader { return r.data }

// ReadHeader waits for the next observation to deliver its first block, and
// returns its header. Read Data to io.EOF before calling it again. When an
// observation is resumed, OBS_OFFSET is moved to where its data now begins.
func (r *Reader) ReadHeader(ctx context.Context) (*Header, error) {
	status, err := r.ring.Status()
	if err != nil {
		return nil, err
	}
	if r.begun && status.Readers[r.data.Index()].InTransfer {
		return nil, errors.New("read header: read the last observation's data to its end first")
	}
	text := r.resumed
	if text == nil {
		block, err := r.peekHeader(ctx)
		if err != nil {
			return nil, err
		}
		text = block.Data
	}
	// Until a transfer is under way its header stays in the ring, for the
	// next reader if this one is stopped.
	r.data.NextTransfer()
	first, err := r.data.Peek(ctx)
	if err != nil {
		return nil, err
	}
	h, err := r.parse(text, first.Offset)
	if err != nil {
		return nil, fmt.Errorf("ring %v: %w", r.ring.Key(), err)
	}
	r.begun = true
	if r.resumed != nil {
		r.resumed = nil
		return h, nil
	}
	return h, r.skipHeader(ctx)
}

func (r *Reader) parse(text []byte, skipped int64) (*Header, error) {
	h, err := ParseHeader(text)
	if err != nil {
		return nil, err
	}
	if _, err := h.word(keyHeaderSize); err != nil {
		h.putInt(keyHeaderSize, int64(min(r.ring.Headers().BlockSize(), MaxHeaderSize)))
	}
	if skipped < 0 {
		return nil, fmt.Errorf("%w: it no longer records where the current observation began", ringbuf.ErrDamaged)
	}
	if skipped > 0 {
		offset, err := h.size(keyOffset, 0)
		if err != nil {
			return nil, err
		}
		h.putInt(keyOffset, offset+skipped)
	}
	return h, nil
}

func (r *Reader) peekHeader(ctx context.Context) (ringbuf.Block, error) {
	for {
		r.headers.NextTransfer()
		block, err := r.headers.Peek(ctx)
		if err != nil || len(block.Data) > 0 {
			return block, err
		}
		if err := r.skipHeader(ctx); err != nil {
			return block, err
		}
	}
}

// skipHeader releases the header block that Peek holds.
func (r *Reader) skipHeader(ctx context.Context) error {
	if _, err := r.headers.Next(context.WithoutCancel(ctx)); err != nil {
		return err
	}
	return r.headers.Release()
}

// Close gives up both locks.
func (r *Reader) Close() error { return errors.Join(r.data.Close(), r.headers.Close()) }
