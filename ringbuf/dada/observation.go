package dada

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/goverbs/goverbs/ringbuf"
)

func headerRing(ring *ringbuf.Ring) (*ringbuf.Ring, error) {
	if ring.Headers() == nil {
		return nil, fmt.Errorf("ring %v has no header ring at %v; make both with rpctool ring create or dada_db", ring.Key(), ring.Key()+1)
	}
	return ring.Headers(), nil
}

// inStep reports whether block n of the header ring is the header of transfer
// n, as far as the writers' counts show. Writers leave the header ring's one
// transfer open or end it with each header, but some end it with an empty block.
func inStep(headers, data ringbuf.Status) bool {
	h := headers.Writer
	return (h.Transfers == 0 || h.Transfers == h.Written) && h.Written-data.Writer.Transfers <= 1
}

func statuses(ring *ringbuf.Ring) (headers, data ringbuf.Status, err error) {
	if headers, err = ring.Headers().Status(); err == nil {
		data, err = ring.Status()
	}
	return headers, data, err
}

// A Writer writes observations to a ring. Use it from one goroutine at a time.
type Writer struct {
	ring          *ringbuf.Ring
	headers, data *ringbuf.Writer
}

// LockWriter waits to become the writer of a ring and of its header ring. It
// ends an observation that the last writer left unfinished, so that new data
// never goes under an old header.
func LockWriter(ctx context.Context, ring *ringbuf.Ring) (*Writer, error) {
	headers, err := headerRing(ring)
	if err != nil {
		return nil, err
	}
	w := &Writer{ring: ring}
	if w.headers, err = headers.LockWriter(ctx); err != nil {
		return nil, err
	}
	if w.data, err = ring.LockWriter(ctx); err != nil {
		return nil, errors.Join(err, w.headers.Close())
	}
	if err := w.endAbandoned(ctx); err != nil {
		return nil, errors.Join(err, w.Close())
	}
	return w, nil
}

func (w *Writer) endAbandoned(ctx context.Context) error {
	headers, data, err := statuses(w.ring)
	if err != nil {
		return err
	}
	// A header without data has begun an observation; open blocks without a
	// header have not.
	abandoned := w.data.InTransfer()
	if inStep(headers, data) {
		abandoned = headers.Writer.Written > data.Writer.Transfers
	}
	if orphans := data.Writer.Written - data.Writer.FirstBlock; data.Writer.InTransfer && !abandoned && orphans > 0 {
		return fmt.Errorf("ring %v: %w: its last writer left %d block(s) that have no header", w.ring.Key(), ringbuf.ErrDamaged, orphans)
	}
	if !abandoned {
		return nil
	}
	slog.Warn("ending the observation that the ring's last writer left open", "key", w.ring.Key())
	return w.data.End(ctx, 0)
}

// Data returns the writer of the data ring.
func (w *Writer) Data() *ringbuf.Writer { return w.data }

// Check reports why h could not be written to ring, if it could not.
func (h *Header) Check(ring *ringbuf.Ring) error {
	_, err := h.forRing(ring)
	return err
}

func (h *Header) forRing(ring *ringbuf.Ring) ([]byte, error) {
	headers, err := headerRing(ring)
	if err != nil {
		return nil, err
	}
	if _, err := h.Size(); err != nil {
		return nil, err
	}
	if _, err := planFile(h); err != nil {
		return nil, err
	}
	text, err := h.encode(min(headers.BlockSize(), MaxHeaderSize))
	if err != nil {
		return nil, fmt.Errorf("%w; make the ring with larger header blocks", err)
	}
	return text, nil
}

// WriteHeader publishes the header of an observation: once for each transfer,
// after the last has ended and before its own first block is committed. An
// HDR_SIZE larger than the ring's header blocks is lowered to their size, if
// the text fits.
func (w *Writer) WriteHeader(ctx context.Context, h *Header) error {
	text, err := h.forRing(w.ring)
	if err != nil {
		return err
	}
	headers, data, err := statuses(w.ring)
	if err != nil {
		return err
	}
	if inStep(headers, data) && headers.Writer.Written > data.Writer.Transfers {
		return errors.New("write header: end the last observation's transfer first")
	}
	block, err := w.headers.Next(ctx)
	if err != nil {
		return err
	}
	clear(block.Data[copy(block.Data, text):])
	// A short or last block here would make dada_dbdisk quit after this one.
	return w.headers.Commit()
}

// Close gives up both locks. It does not end a transfer.
func (w *Writer) Close() error { return errors.Join(w.data.Close(), w.headers.Close()) }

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
	start := int((next-1)%uint64(ring.Blocks())) * ring.Stride()
	r.resumed = append(r.resumed, ring.Memory()[start:start+ring.BlockSize()]...)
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
