package dada

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"unicode/utf8"
)

// ReadHeader reads a header from the named file, which may be a .dada file or
// a header's text alone.
func ReadHeader(name string) (*Header, error) {
	f, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	h, err := readHeader(f, true)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return h, nil
}

// minPadding is more blanks than stand between a key and its value.
const minPadding = 64

// readHeader finds HDR_SIZE in the text at the start of r, and parses that
// much. Padding is usually NULs, but may be spaces with data right behind.
func readHeader(r io.Reader, mayBeTemplate bool) (*Header, error) {
	var text []byte
	for want := int64(DefaultHeaderSize); len(text) < MaxHeaderSize && bytes.IndexByte(text, 0) < 0; want *= 2 {
		more, err := io.ReadAll(io.LimitReader(r, min(want, int64(MaxHeaderSize-len(text)))))
		if err != nil {
			return nil, err
		}
		if len(more) == 0 {
			break
		}
		text = append(text, more...)
	}
	h, err := ParseHeader(text)
	if err != nil {
		return nil, err
	}
	size, err := h.Size()
	if err != nil {
		return nil, err
	}
	if end := bytes.IndexByte(text, 0); end > size || end < 0 && len(text) > size {
		whole := h
		if h, err = ParseHeader(text[:size]); err != nil {
			return nil, err
		}
		// A template may have outgrown its HDR_SIZE, and is then read whole.
		padded := size-len(bytes.TrimRight(text[:size], " \n")) >= minPadding
		if mayBeTemplate && end < 0 && (!padded || utf8.Valid(text) && whole.keys() > h.keys()) {
			return whole, nil
		}
	}
	if h.keys() == 0 {
		return nil, errors.New(`not a DADA header: it has no line of the form "KEY value"`)
	}
	return h, nil
}

// keys counts the lines that give a key a value.
func (h *Header) keys() (n int) {
	for _, l := range h.lines {
		if l.value != "" {
			n++
		}
	}
	return n
}

// A File is a .dada file that is open for reading. Its methods read, seek and
// measure the data alone: all that follows the header, whatever FILE_SIZE says.
type File struct {
	Header *Header

	file       *os.File
	data       *io.SectionReader
	headerSize int64
}

// Open opens a .dada file.
func Open(name string) (_ *File, err error) {
	f, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = fmt.Errorf("%s: %w", name, errors.Join(err, f.Close()))
		}
	}()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, errors.New("not a regular file")
	}
	h, err := readHeader(f, false)
	if err != nil {
		return nil, err
	}
	size, err := h.Size()
	if err != nil {
		return nil, err
	}
	if info.Size() < int64(size) {
		return nil, fmt.Errorf("its %d bytes are fewer than its %s of %d: it is cut short, or a header that was never padded", info.Size(), keyHeaderSize, size)
	}
	return &File{h, f, io.NewSectionReader(f, int64(size), info.Size()-int64(size)), int64(size)}, nil
}

// Read implements io.Reader.
func (f *File) Read(p []byte) (int, error) { return f.data.Read(p) }

// ReadAt implements io.ReaderAt.
func (f *File) ReadAt(p []byte, offset int64) (int, error) { return f.data.ReadAt(p, offset) }

// Seek implements io.Seeker.
func (f *File) Seek(offset int64, whence int) (int64, error) { return f.data.Seek(offset, whence) }

// Size returns the number of bytes of data.
func (f *File) Size() int64 { return f.data.Size() }

// Close closes the file.
func (f *File) Close() error {
	if err := f.file.Close(); !errors.Is(err, os.ErrClosed) {
		return err
	}
	return nil
}
