package ringbuf

import (
	"context"
	"errors"
	"io"
)

// Stream returns an io.Writer for one transfer, whose waits end with ctx.
// Closing it ends the transfer and leaves w open. Until then, use w only
// through it, from one goroutine at a time.
func (w *Writer) Stream(ctx context.Context) *WriteStream {
	return &WriteStream{ctx: ctx, w: w}
}

// A WriteStream writes one transfer as a stream of bytes.
type WriteStream struct {
	ctx    context.Context
	w      *Writer
	block  []byte // open, if not nil
	used   int
	filler bool
	closed bool
}

// SetFiller says whether what is written from now on is marked as a [Gap].
func (s *WriteStream) SetFiller(filler bool) { s.filler = filler }

// room returns the unfilled part of the open block.
func (s *WriteStream) room() ([]byte, error) {
	if s.closed {
		return nil, errClosed
	}
	if err := s.w.usable(); err != nil {
		return nil, err
	}
	if s.block == nil {
		b, err := s.w.Next(s.ctx)
		if err != nil {
			return nil, err
		}
		s.block, s.used = b.Data, 0
	}
	return s.block[s.used:], nil
}

func (s *WriteStream) wrote(n int) error {
	if s.filler && n > 0 {
		if err := s.w.MarkGap(Gap{int64(s.used), int64(n)}); err != nil {
			return err
		}
	}
	s.used += n
	if s.used < len(s.block) {
		return nil
	}
	s.block, s.used = nil, 0
	return s.w.Commit()
}

// Write implements io.Writer.
func (s *WriteStream) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		var room []byte
		if room, err = s.room(); err == nil {
			n := copy(room, p[written:])
			written += n
			err = s.wrote(n)
		}
	}
	return written, err
}

// ReadFrom lets io.Copy read straight into the blocks.
func (s *WriteStream) ReadFrom(r io.Reader) (total int64, _ error) {
	for {
		room, err := s.room()
		if err != nil {
			return total, err
		}
		n, readErr := r.Read(room)
		total += int64(n)
		if err := s.wrote(n); err != nil || errors.Is(readErr, io.EOF) {
			return total, err
		}
		if readErr != nil {
			return total, readErr
		}
	}
}

// Close ends the transfer.
func (s *WriteStream) Close() error {
	if s.closed {
		return nil
	}
	err := s.w.End(s.ctx, s.used)
	s.closed = err == nil
	return err
}

// Stream returns an io.Reader for the rest of the current transfer, or for the
// next one if that has ended. Its waits end with ctx. Until it returns io.EOF,
// use r only through it, from one goroutine at a time.
func (r *Reader) Stream(ctx context.Context) io.Reader {
	r.NextTransfer()
	return &readStream{ctx: ctx, r: r}
}

type readStream struct {
	ctx   context.Context
	r     *Reader
	rest  []byte // a block is held while this is not empty
	ended bool
}

func (s *readStream) fill() error {
	for len(s.rest) == 0 {
		if s.ended {
			return io.EOF
		}
		b, err := s.r.Next(s.ctx)
		if err != nil {
			return err
		}
		s.rest, s.ended = b.Data, b.Last
		if err := s.consumed(0); err != nil {
			return err
		}
	}
	return s.r.usable()
}

func (s *readStream) consumed(n int) error {
	s.rest = s.rest[n:]
	if len(s.rest) > 0 {
		return nil
	}
	return s.r.Release()
}

func (s *readStream) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	if err := s.fill(); err != nil {
		return 0, err
	}
	n := copy(p, s.rest)
	return n, s.consumed(n)
}

// WriteTo lets io.Copy write straight from the blocks.
func (s *readStream) WriteTo(w io.Writer) (total int64, _ error) {
	for {
		if err := s.fill(); errors.Is(err, io.EOF) {
			return total, nil
		} else if err != nil {
			return total, err
		}
		n, err := w.Write(s.rest)
		total += int64(n)
		if err = errors.Join(err, s.consumed(n)); err != nil {
			return total, err
		}
	}
}
