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
	// WholeFiles sends data that lies beyond a file's FILE_SIZE too. Without
	// it that is left out with a warning, unless the next file's OBS_OFFSET
	// shows that it belongs to the observation.
	WholeFiles bool

	// Progress, if set, is called as data enters the ring.
	Progress func(sent, total int64)
}

// An extent is the part of one file that is to be sent.
type extent struct {
	name            string
	header          *Header
	start           string // UTC_START
	offset          int64  // OBS_OFFSET
	planned, length int64  // FILE_SIZE, and the data there is
	continues       bool   // it goes on where the previous one ends
}

// LoadFiles writes .dada files to a ring, as dada_diskdb does. Files that
// follow one another by UTC_START and OBS_OFFSET become one observation. All
// are checked before any is sent. If ctx ends, so does the transfer.
func LoadFiles(ctx context.Context, ring *ringbuf.Ring, names []string, cfg LoadConfig) (err error) {
	extents, err := survey(ring, names, cfg.WholeFiles)
	if err != nil {
		return err
	}
	progress := &progressReader{report: cfg.Progress}
	for _, e := range extents {
		progress.total += e.length
	}
	w, err := LockWriter(ctx, ring)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, w.Close()) }()
	for len(extents) > 0 {
		n := 1
		for n < len(extents) && extents[n].continues {
			n++
		}
		if err := w.load(ctx, extents[:n], progress); err != nil {
			return err
		}
		extents = extents[n:]
	}
	return nil
}

func survey(ring *ringbuf.Ring, names []string, whole bool) ([]extent, error) {
	extents := make([]extent, len(names))
	for i, name := range names {
		f, err := Open(name)
		if err != nil {
			return nil, err
		}
		e := extent{name: name, header: f.Header, length: f.Size()}
		if err := errors.Join(f.Close(), e.describe(ring)); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		extents[i] = e
	}
	for i := range extents {
		e := &extents[i]
		followedAt := func(length int64) bool {
			return i+1 < len(extents) && length > 0 && extents[i+1].start == e.start && extents[i+1].offset == e.offset+length
		}
		if e.length > e.planned && (whole || followedAt(e.length)) {
			e.planned = e.length
		}
		if e.length > e.planned {
			slog.Warn("leaving out data beyond FILE_SIZE", "file", e.name, "bytes", e.length-e.planned)
			e.length = e.planned
		}
		if followedAt(e.length) {
			extents[i+1].continues = true
		}
	}
	return extents, nil
}

func (e *extent) describe(ring *ringbuf.Ring) (err error) {
	e.start, _ = e.header.Get(keyUTCStart)
	if e.offset, err = e.header.size(keyOffset, 0); err != nil {
		return err
	}
	if e.planned, err = e.header.size(keyFileSize, 0); err != nil {
		return err
	}
	if e.planned == 0 {
		e.planned = e.length
	}
	e.header.putInt(keyFileSize, e.planned)
	return e.header.Check(ring)
}

func (w *Writer) load(ctx context.Context, extents []extent, progress *progressReader) (err error) {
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

func (e *extent) copyTo(w io.Writer, progress *progressReader) error {
	f, err := Open(e.name)
	if err != nil {
		return err
	}
	progress.from = f
	if _, err = io.CopyN(w, progress, e.length); errors.Is(err, io.EOF) {
		err = fmt.Errorf("%s: it shrank while it was being read", e.name)
	}
	return errors.Join(err, f.Close())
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
