package cli

import (
	"context"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// Progress shows how far long work has come, if its writer is a terminal. As an
// io.Writer it counts bytes. It is safe for concurrent use, but takes a lock:
// keep it out of loops that are being timed.
type Progress struct {
	bar  *progressbar.ProgressBar
	stop func() // ends what moves the bar, if anything does
}

// ByteProgress starts a bar for total bytes, or a spinner if total is not positive.
func ByteProgress(stderr io.Writer, what string, total int64) *Progress {
	return newProgress(stderr, what, total, progressbar.OptionShowBytes(true), progressbar.OptionUseIECUnits(true), progressbar.OptionShowCount())
}

// TimeProgress starts a bar that fills by itself over d, or a spinner if d is
// not positive. It leaves the work that is being timed alone.
func TimeProgress(stderr io.Writer, what string, d time.Duration) *Progress {
	p := newProgress(stderr, what, int64(d), progressbar.OptionSetPredictTime(false))
	if p.bar == nil {
		return p
	}
	ctx, cancel := context.WithCancel(context.Background())
	var moving sync.WaitGroup
	p.stop = func() { cancel(); moving.Wait() }
	moving.Go(func() {
		for start := time.Now(); ; {
			select {
			case <-ctx.Done():
				return
			case <-time.After(250 * time.Millisecond):
			}
			if d > 0 {
				p.Set(int64(min(time.Since(start), d-1)))
			} else {
				p.Add(1)
			}
		}
	})
	return p
}

func newProgress(w io.Writer, what string, total int64, options ...progressbar.Option) *Progress {
	if !IsTerminal(w) {
		return &Progress{}
	}
	if total <= 0 {
		total = -1
	}
	return &Progress{bar: progressbar.NewOptions64(total, append(options,
		progressbar.OptionSetWriter(w),
		progressbar.OptionSetDescription(Safe(what)),
		progressbar.OptionSetWidth(20),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionSetSpinnerChangeInterval(0),
		progressbar.OptionClearOnFinish())...)}
}

// Add counts n more bytes or steps.
func (p *Progress) Add(n int64) {
	if p.bar != nil {
		_ = p.bar.Add64(n) // A bar that can't be drawn must not fail the work.
	}
}

// Set says how many bytes or steps are done.
func (p *Progress) Set(n int64) {
	if p.bar != nil {
		_ = p.bar.Set64(n)
	}
}

func (p *Progress) Write(data []byte) (int, error) {
	p.Add(int64(len(data)))
	return len(data), nil
}

// Done removes the bar. It is repeatable.
func (p *Progress) Done() {
	if p.stop != nil {
		p.stop()
	}
	if p.bar != nil {
		_ = p.bar.Finish()
	}
}

// Watch prints what frame returns at every interval, until ctx ends or frame
// fails. On a terminal each frame replaces the last; elsewhere they follow each
// other, with an empty line between them.
func Watch(ctx context.Context, w io.Writer, interval time.Duration, frame func() (string, error)) error {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for separator := ""; ; separator = "\n" {
		text, err := frame()
		if err != nil {
			return err
		}
		if f, ok := w.(*os.File); ok && IsTerminal(f) {
			text = overdraw(f, text)
		} else {
			text = separator + text
		}
		if _, err := io.WriteString(w, text); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
	}
}

// overdraw returns what puts text on the screen without flicker, cut to its size.
func overdraw(terminal *os.File, text string) string {
	const home, noWrap, wrap, clearLine, clearBelow = "\x1b[H", "\x1b[?7l", "\x1b[?7h", "\x1b[K", "\x1b[J"
	lines := strings.Split(strings.TrimSuffix(text, "\n"), "\n")
	if _, height, err := term.GetSize(int(terminal.Fd())); err == nil && height > 2 && len(lines) >= height {
		lines = append(lines[:height-2], "...")
	}
	return home + noWrap + strings.Join(lines, clearLine+"\n") + clearLine + "\n" + wrap + clearBelow
}
