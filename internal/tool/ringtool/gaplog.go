package ringtool

import (
	"errors"
	"fmt"
	"os"

	"github.com/goverbs/goverbs/ringbuf"
)

// A GapLog appends a capture's gaps to a file, for rings whose readers don't
// record them. Each line is "UTC_START OFFSET LENGTH".
type GapLog struct {
	file   *os.File
	failed func()
	err    error
}

// OpenGapLog opens or makes the file. It calls failed if a gap can't be written.
func OpenGapLog(name string, failed func()) (*GapLog, error) {
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	return &GapLog{file: file, failed: failed}, nil
}

// Add is a capture.Config.OnGap.
func (l *GapLog) Add(utcStart string, gap ringbuf.Gap) {
	_, err := fmt.Fprintln(l.file, utcStart, gap.Offset, gap.Length)
	if err != nil && l.err == nil {
		l.err = fmt.Errorf("recording a gap: %w", err)
		l.failed()
	}
}

// Close returns the first failure, if there was one.
func (l *GapLog) Close() error { return errors.Join(l.err, l.file.Close()) }
