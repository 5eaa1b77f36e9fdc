package dada

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/ringbuf"
)

// DiskConfig holds the options of a [DiskWriter].
type DiskConfig struct {
	Dir    string // where files go; the working directory by default
	Single bool   // stop after one observation
	Direct bool   // write with O_DIRECT, past the page cache

	// OnFile, if set, is called for each file once it is closed and on disk.
	OnFile func(name string, dataBytes int64)
}

// DiskStats counts a [DiskWriter]'s work.
type DiskStats struct {
	Bytes        int64 `json:"bytes"` // of data, without headers
	Files        int64 `json:"files"`
	Observations int64 `json:"observations"`
	GapBytes     int64 `json:"gap_bytes"` // those of Bytes that are filler
}

// A DiskWriter reads a ring into .dada files, named and split as by
// dada_dbdisk. It releases a block only after writing all of it. When a write
// fails, that block is taken out of the files again and stays in the ring.
// Gaps that the ring's writer marked are listed beside each file: see [File.Gaps].
type DiskWriter struct {
	cfg    DiskConfig
	ring   *ringbuf.Ring
	reader *Reader
	cancel context.CancelFunc
	done   chan struct{}
	err    error

	bytes, files, observations, gapBytes atomic.Int64

	bounce   []byte
	header   *Header
	plan     filePlan
	previous filePlan // of the last file opened
	number   int      // FILE_NUMBER: tells apart files that would share a name
	current  *output

	firstNumber int // FILE_NUMBER of the first file, if that replaces a torn one
}

// StartDiskWriter waits to become a reader of the ring, and then writes it to
// disk in the background. The context covers only that wait.
func StartDiskWriter(ctx context.Context, ring *ringbuf.Ring, cfg DiskConfig) (_ *DiskWriter, err error) {
	cfg.Dir = cmp.Or(cfg.Dir, ".")
	if err := unix.Access(cfg.Dir+"/", unix.R_OK|unix.W_OK|unix.X_OK); err != nil {
		return nil, fmt.Errorf("output directory %s: %w", cfg.Dir, err)
	}
	d := &DiskWriter{cfg: cfg, ring: ring, done: make(chan struct{})}
	if d.reader, err = LockReader(ctx, ring); err != nil {
		return nil, err
	}
	ctx, d.cancel = context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		defer close(d.done)
		defer d.cancel()
		d.err = errors.Join(d.run(ctx), d.closeFile(), d.reader.Close())
	}()
	return d, nil
}

// Wait waits until the writer has stopped, and returns the failure if there
// was one. If ctx ends first, the writer goes on.
func (d *DiskWriter) Wait(ctx context.Context) error {
	select {
	case <-d.done:
		return d.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Shutdown waits until the ring holds nothing more for this writer or ctx
// ends, and then closes it.
func (d *DiskWriter) Shutdown(ctx context.Context) error {
	for {
		status, err := d.ring.Status()
		if err != nil || status.Readers[d.reader.data.Index()].UnreadBlocks == 0 {
			return errors.Join(err, d.Close())
		}
		select {
		case <-d.done:
			return d.err
		case <-ctx.Done():
			return errors.Join(ctx.Err(), d.Close())
		case <-time.After(5 * time.Millisecond):
		}
	}
}

// Close stops after the block in hand, and flushes all that was taken from the
// ring. The next reader resumes with the rest.
func (d *DiskWriter) Close() error {
	d.cancel()
	<-d.done
	return d.err
}

// Stats returns the counters.
func (d *DiskWriter) Stats() DiskStats {
	return DiskStats{Bytes: d.bytes.Load(), Files: d.files.Load(), Observations: d.observations.Load(), GapBytes: d.gapBytes.Load()}
}

func (d *DiskWriter) run(ctx context.Context) (err error) {
	if d.cfg.Direct {
		if d.bounce, err = unix.Mmap(-1, 0, bounceSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS); err != nil {
			return fmt.Errorf("map a buffer for O_DIRECT: %w", err)
		}
		defer func() { err = errors.Join(err, unix.Munmap(d.bounce)) }()
	}
	for {
		if err := d.writeObservation(ctx); errors.Is(err, context.Canceled) {
			return nil
		} else if err != nil {
			return err
		}
		d.observations.Add(1)
		if d.cfg.Single {
			return nil
		}
	}
}

func (d *DiskWriter) writeObservation(ctx context.Context) (err error) {
	if d.header, err = d.reader.ReadHeader(ctx); err != nil {
		return err
	}
	if d.plan, err = planFile(d.header); err != nil {
		return err
	}
	for {
		block, err := d.reader.data.Next(ctx)
		if errors.Is(err, io.EOF) {
			return d.closeFile()
		} else if err != nil {
			return err
		}
		gaps, err := d.reader.data.Gaps()
		if err == nil && d.bytes.Load() == 0 {
			err = d.discardTorn(block.Data)
		}
		if err == nil {
			err = d.writeBlock(block.Data, gaps)
		}
		if err != nil {
			return fmt.Errorf("%w; block %d and all after it remain in the ring", err, block.Number)
		}
		if err := d.reader.data.Release(); err != nil {
			return err
		}
		d.bytes.Add(int64(len(block.Data)))
		for _, g := range gaps {
			d.gapBytes.Add(g.Length)
		}
	}
}

// writeBlock writes all of a block or none of it. Files are reported only
// afterwards, since a failure takes some of them back.
func (d *DiskWriter) writeBlock(data []byte, gaps []ringbuf.Gap) error {
	first, firstLength := d.current, int64(0)
	if first != nil {
		firstLength = first.length
	}
	closed, err := d.spread(data, gaps)
	if err == nil {
		for _, o := range closed {
			d.report(o)
		}
		return nil
	}
	if d.current != nil {
		err = errors.Join(err, d.current.close())
		closed, d.current = append(closed, d.current), nil
	}
	for _, o := range closed {
		if o != first {
			err = errors.Join(err, cutOutput(o.name, o.dataFrom, 0))
			continue
		}
		o.length = firstLength
		err = errors.Join(err, cutOutput(o.name, o.dataFrom, o.data()))
		d.report(o)
	}
	return err
}

// spread writes data to as many files as it takes, and returns those it closed.
func (d *DiskWriter) spread(data []byte, gaps []ringbuf.Gap) (closed []*output, err error) {
	for done := int64(0); done < int64(len(data)); {
		if d.current == nil {
			if err := d.openFile(); err != nil {
				return closed, err
			}
		}
		o := d.current
		n := min(int64(len(data))-done, d.plan.size-o.data())
		if err := o.listGaps(gapsWithin(gaps, done, n)); err != nil {
			return closed, err
		}
		if err := o.write(data[done:][:n], d.bounce); err != nil {
			return closed, err
		}
		done += n
		if o.data() == d.plan.size {
			closed, d.current = append(closed, o), nil
			d.plan.advance()
			if err := o.close(); err != nil {
				return closed, err
			}
		}
	}
	return closed, nil
}

func (d *DiskWriter) openFile() error {
	d.number++
	if d.plan.start != d.previous.start || d.plan.offset != d.previous.offset {
		d.number = d.firstNumber
	}
	d.firstNumber = 0
	d.previous = d.plan
	header, err := d.fileHeader(d.number)
	if err != nil {
		return err
	}
	d.current, err = createOutput(filepath.Join(d.cfg.Dir, d.plan.name(d.number)), header, d.cfg.Direct)
	return err
}

func (d *DiskWriter) fileHeader(number int) ([]byte, error) {
	d.header.putInt(keyOffset, d.plan.offset)
	d.header.putInt(keyFileNumber, int64(number))
	d.header.putInt(keyFileSize, d.plan.size)
	return d.header.MarshalBinary()
}

func (d *DiskWriter) closeFile() error {
	o := d.current
	if o == nil {
		return nil
	}
	d.current = nil
	if err := o.close(); err != nil {
		return err
	}
	d.report(o)
	return nil
}

func (d *DiskWriter) report(o *output) {
	d.files.Add(1)
	if d.cfg.OnFile != nil {
		d.cfg.OnFile(o.name, o.data())
	}
}
