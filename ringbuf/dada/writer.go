package dada

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/goverbs/goverbs/ringbuf"
)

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

// A PastObservation is one that has been written to a ring.
type PastObservation struct {
	Header *Header
	Size   int64 // bytes of data, or -1 if the ring doesn't record that
}

// Past returns the observations whose headers the ring still holds, from any
// writer, the latest first. A usual ring holds 8.
func (w *Writer) Past() ([]PastObservation, error) {
	headers, data, err := statuses(w.ring)
	if err != nil {
		return nil, err
	}
	var past []PastObservation
	written := headers.Writer.Written
	for age := range min(written, uint64(headers.Blocks)) {
		number := written - 1 - age
		h, err := ParseHeader(blockAt(w.ring.Headers(), number))
		if err != nil {
			continue // another program's block, which describes no observation
		}
		size, known := w.data.TransferSize(number)
		if !known || !inStep(headers, data) {
			size = -1
		}
		past = append(past, PastObservation{h, size})
	}
	return past, nil
}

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
