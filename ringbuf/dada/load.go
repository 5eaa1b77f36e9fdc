package dada

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/goverbs/goverbs/ringbuf"
)

// endGrace is how long a stopped writer waits for room to end its transfer.
const endGrace = 2 * time.Second

// LoadConfig holds the options of [LoadFiles].
type LoadConfig struct {
	// Progress, if set, is called as data enters the ring.
	Progress func(sent, total int64)
}

// An extent is one file, as a part of an observation.
type extent struct {
	name            string
	header          *Header
	gaps            []ringbuf.Gap
	offset          int64 // OBS_OFFSET
	planned, length int64 // FILE_SIZE, and the data there is
}

// follows reports whether e goes on where previous ends.
func (e *extent) follows(previous *extent) bool {
	return e.offset == previous.offset+previous.length && sameObservation(e.header, previous.header)
}

// LoadFiles writes .dada files to a ring, as dada_diskdb does, but with all
// their data, whatever FILE_SIZE says, and with their gaps. Files that follow
// one another by OBS_OFFSET, under the same keys and values, become one
// observation. All are checked before any is sent. If ctx ends, so does the
// transfer.
func LoadFiles(ctx context.Context, ring *ringbuf.Ring, names []string, cfg LoadConfig) (err error) {
	extents := make([]*extent, len(names))
	progress := &progressReader{report: cfg.Progress}
	for i, name := range names {
		if extents[i], err = survey(ring, name); err != nil {
			return err
		}
		progress.total += extents[i].length
	}
	w, err := LockWriter(ctx, ring)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, w.Close()) }()
	for len(extents) > 0 {
		n := 1
		for n < len(extents) && extents[n].follows(extents[n-1]) {
			n++
		}
		if err := w.load(ctx, extents[:n], progress); err != nil {
			return err
		}
		extents = extents[n:]
	}
	return nil
}

func survey(ring *ringbuf.Ring, name string) (*extent, error) {
	f, err := Open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	e := &extent{name: name, header: f.Header, length: f.Size()}
	if e.gaps, err = f.Gaps(); err != nil {
		return nil, err
	}
	if err := e.describe(ring); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return e, nil
}

func (e *extent) describe(ring *ringbuf.Ring) (err error) {
	if e.offset, err = e.header.size(keyOffset, 0); err != nil {
		return err
	}
	// These keys only say how to split files, and must not keep a stored one out.
	_, sizeErr := e.header.size(keyFileSize, 0)
	_, resolutionErr := e.header.size(keyResolution, 0)
	_, rateErr := e.header.Float(keyByteRate)
	for key, err := range map[string]error{keyFileSize: sizeErr, keyResolution: resolutionErr, keyByteRate: rateErr} {
		if err != nil && !errors.Is(err, ErrUnset) {
			slog.Warn("leaving a key out of the header", "file", e.name, "reason", err)
			e.header.Delete(key)
		}
	}
	if e.planned, err = e.header.size(keyFileSize, 0); err != nil {
		return err
	}
	e.planned = max(e.planned, e.length)
	e.header.putInt(keyFileSize, e.planned)
	return e.header.Check(ring)
}

func (w *Writer) load(ctx context.Context, extents []*extent, progress *progressReader) (err error) {
	var planned int64
	for _, e := range extents {
		planned += e.planned
	}
	extents[0].header.putInt(keyFileSize, planned)
	if err := w.WriteHeader(ctx, extents[0].header); err != nil {
		return err
	}
	stream := w.data.Stream(ctx)
	for _, e := range extents {
		if err = e.copyTo(stream, progress); err != nil {
			break
		}
	}
	closeErr := stream.Close()
	if closeErr != nil && ctx.Err() != nil { // the stream was between blocks
		grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), endGrace)
		defer cancel()
		closeErr = w.data.End(grace, 0)
		if closeErr != nil {
			closeErr = fmt.Errorf("the ring is full, so its next writer will end this observation: %w", closeErr)
		}
	}
	return errors.Join(err, closeErr)
}

func (e *extent) copyTo(w *ringbuf.WriteStream, progress *progressReader) error {
	f, err := Open(e.name)
	if err != nil {
		return err
	}
	defer f.Close()
	progress.from = f
	err = copyWithGaps(w, progress, e.length, e.gaps)
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("%s: it shrank while it was being read", e.name)
	}
	return err
}

func copyWithGaps(w *ringbuf.WriteStream, r io.Reader, length int64, gaps []ringbuf.Gap) error {
	var done int64
	for _, g := range gaps {
		if _, err := io.CopyN(w, r, g.Offset-done); err != nil {
			return err
		}
		w.SetFiller(true)
		_, err := io.CopyN(w, r, g.Length)
		w.SetFiller(false)
		if err != nil {
			return err
		}
		done = g.End()
	}
	_, err := io.CopyN(w, r, length-done)
	return err
}

type progressReader struct {
	from        io.Reader
	sent, total int64
	report      func(sent, total int64)
}

func (p *progressReader) Read(b []byte) (int, error) {
	n, err := p.from.Read(b)
	p.sent += int64(n)
	if p.report != nil {
		p.report(p.sent, p.total)
	}
	return n, err
}
