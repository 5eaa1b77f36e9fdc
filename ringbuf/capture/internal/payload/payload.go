// Package payload reads a sender's data in whole packets.
package payload

import (
	"errors"
	"io"
	"log/slog"
)

// Read fills b, and reports whether the data has ended. Unlike io.ReadFull, it
// can't take a reader's own io.ErrUnexpectedEOF for the end.
func Read(data io.Reader, b []byte) (n int, ended bool, err error) {
	for n < len(b) && err == nil {
		var more int
		more, err = data.Read(b[n:])
		n += more
	}
	if errors.Is(err, io.EOF) {
		return n, true, nil
	}
	return n, false, err
}

// ReadPadded fills b, with zeros and a warning where the data ends within it.
// It returns io.EOF if there was no data left.
func ReadPadded(data io.Reader, b []byte) error {
	n, ended, err := Read(data, b)
	switch {
	case ended && n == 0:
		return io.EOF
	case ended && n < len(b):
		slog.Warn("padding the end of the data with zeros", "bytes", len(b)-n)
		clear(b[n:])
	}
	return err
}
