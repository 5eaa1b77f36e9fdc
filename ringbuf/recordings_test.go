package ringbuf_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
)

// A step is one call to libpsrdada, and the ring's state after it.
type step struct {
	title, actor, op string
	args             []int
	result           map[string]int
	blocks, null     bool
	segment          []byte
	sems             [][]uint16
}

type recording struct {
	name  string
	cfg   ringbuf.Config
	steps []step
}

func recordings(t testing.TB, version string) (all []recording) {
	names, err := filepath.Glob("testdata/states/" + version + "/*.txt")
	if len(names) != 12 {
		t.Fatalf("found %d recordings: %v", len(names), err)
	}
	for _, name := range names {
		all = append(all, parseRecording(t, name))
	}
	return all
}

func parseRecording(t testing.TB, name string) recording {
	text, err := os.ReadFile(name)
	check.OK(t, err)
	rec := recording{name: filepath.Base(name)}
	var s *step
	for line := range strings.Lines(string(text)) {
		switch f := strings.Fields(line); {
		case len(f) == 0 || f[0] == "#":
		case f[0] == "ring":
			v := namedNumbers(f)
			rec.cfg = ringbuf.Config{Blocks: v["nbufs"], BlockSize: v["bufsz"], Readers: v["readers"]}
		case f[0] == "step":
			rec.steps = append(rec.steps, step{
				title: strings.TrimSpace(line), actor: f[2], op: f[3], args: numbers[int](f[4:]),
				result: namedNumbers(f), blocks: f[len(f)-1] == "blocks", null: f[len(f)-1] == "null",
			})
			s = &rec.steps[len(rec.steps)-1]
		case f[0] == "sync":
			s.segment, err = hex.DecodeString(f[1])
			check.OK(t, err)
		default:
			s.sems = append(s.sems, numbers[uint16](f))
		}
	}
	return rec
}

func numbers[T int | uint16](fields []string) (all []T) {
	for _, f := range fields {
		if n, err := strconv.Atoi(f); err == nil {
			all = append(all, T(n))
		}
	}
	return all
}

func namedNumbers(fields []string) map[string]int {
	all := map[string]int{}
	for _, f := range fields {
		name, value, _ := strings.Cut(f, "=")
		if n, err := strconv.Atoi(value); err == nil {
			all[name] = n
		}
	}
	return all
}

// segmentAt gives the recorded segment as it would be for another key.
func (s *step) segmentAt(key ringbuf.Key) []byte {
	segment := slices.Clone(s.segment)
	for _, keys := range [][]byte{segment[:36], segment[532:]} {
		for k := range slices.Chunk(keys, 4) {
			binary.LittleEndian.PutUint32(k, binary.LittleEndian.Uint32(k)-uint32(ringbuf.DefaultKey)+uint32(key))
		}
	}
	return segment
}

// A player makes our calls for the library's.
type player struct {
	t       *testing.T
	ring    *ringbuf.Ring
	writer  *ringbuf.Writer
	readers map[string]*ringbuf.Reader
	held    map[string]ringbuf.Block
	ending  bool
	waiting chan ringbuf.Block
}

func (p *player) play(ctx context.Context, s *step) (err error) {
	got := map[string]int{}
	var b ringbuf.Block
	switch reader := p.readers[s.actor]; s.op {
	case "create":
	case "lock_write":
		if p.writer, err = p.ring.LockWriter(ctx); err == nil {
			ringtest.CloseLater(p.t, p.writer)
		}
	case "lock_read":
		if reader, err = p.ring.LockReader(ctx); err == nil {
			ringtest.CloseLater(p.t, reader)
			p.readers[s.actor], got["slot"] = reader, reader.Index()
		}
	case "get_next_write":
		if s.blocks {
			go func() { b, _ := p.writer.Next(ctx); p.waiting <- b }()
			break
		}
		b, err = p.writer.Next(ctx)
		got["block"] = b.Slot
	case "resume":
		got["block"] = (<-p.waiting).Slot
	case "enable_eod":
		p.ending = true
	case "mark_filled":
		if p.ending || s.args[0] < p.ring.BlockSize() {
			p.ending, err = false, p.writer.End(ctx, s.args[0])
		} else {
			err = p.writer.Commit()
		}
	case "disable_sod":
		err = p.writer.Pause()
	case "enable_sod":
		err = p.writer.StartAt(ctx, uint64(s.args[0]), s.args[1])
	case "get_next_read":
		if b, err = reader.Next(ctx); s.null && errors.Is(err, io.EOF) {
			return nil
		} else if s.null {
			return errors.New("there was no end of data")
		}
		p.held[s.actor] = b
		got["block"], got["bytes"] = b.Slot, len(b.Data)
		if len(b.Data) > 0 && &b.Data[0] != &p.ring.Memory()[b.Slot*p.ring.Stride()+s.result["offset"]] {
			return errors.New("the data begins in the wrong place")
		}
	case "mark_cleared":
		if err = reader.Release(); p.held[s.actor].Last {
			got["eod"] = 1
		}
	case "reset":
		if reader == nil {
			return p.writer.Reset(ctx)
		}
		reader.NextTransfer()
	case "unlock_write":
		err = p.writer.Close()
	case "unlock_read":
		err = reader.Close()
	default:
		return errors.New("unknown call")
	}
	for name, want := range s.result {
		if name != "offset" && got[name] != want {
			return fmt.Errorf("got %s=%d: %w", name, got[name], err)
		}
	}
	return err
}

func TestStateEqualsRecordings(t *testing.T) {
	for _, rec := range recordings(t, "v1.0")[:10] { // 11 and 12 record faults
		t.Run(rec.name, func(t *testing.T) {
			ctx, ring := ringtest.Context(t), ringtest.New(t, rec.cfg)
			p := player{t: t, ring: ring, readers: map[string]*ringbuf.Reader{}, held: map[string]ringbuf.Block{}, waiting: make(chan ringbuf.Block, 1)}
			for _, s := range rec.steps {
				if err := p.play(ctx, &s); err != nil {
					t.Fatalf("%s: %v", s.title, err)
				}
				// A waiting writer gets to the recorded state in its own time.
				for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(time.Millisecond) {
					sems, err := ring.Sems()
					check.OK(t, err)
					if slices.EqualFunc(sems, s.sems, slices.Equal) && bytes.Equal(ring.Segment(), s.segmentAt(ring.Key())) {
						break
					}
					if time.Now().After(deadline) {
						t.Fatalf("%s:\n got %v %x\nwant %v %x", s.title, sems, ring.Segment(), s.sems, s.segmentAt(ring.Key()))
					}
				}
			}
		})
	}
}

// A delivery is a block as a reader gets it.
type delivery struct {
	slot, size int
	last       bool
}

// A ledger works out from the calls alone what each reader is still owed.
type ledger struct {
	cfg            ringbuf.Config
	filled         int
	paused, ending bool
	published      []delivery
	released       [2]int
	places         map[string]int
}

func (l *ledger) enter(s *step) {
	switch s.op {
	case "lock_read":
		l.places[s.actor] = s.result["slot"]
	case "mark_cleared":
		l.released[l.places[s.actor]]++
	case "disable_sod":
		l.paused = true
	case "enable_eod":
		l.ending = true
	case "enable_sod":
		l.paused = false
		for b, skip := s.args[0], s.args[1]; b < l.filled; b, skip = b+1, 0 {
			l.published = append(l.published, delivery{b % l.cfg.Blocks, l.cfg.BlockSize - skip, false})
		}
	case "mark_filled":
		if !l.paused {
			l.published = append(l.published, delivery{l.filled % l.cfg.Blocks, s.args[0], l.ending || s.args[0] < l.cfg.BlockSize})
		}
		l.filled++
		l.ending = false
	case "reset":
		if s.actor == "W" {
			l.filled = 0
		}
	}
}

// Each recorded state is loaded as if all its processes were killed just then.
func TestTakeOverFromEveryRecordedState(t *testing.T) {
	for _, version := range []string{"v1.0", "v1.1"} {
		for _, rec := range recordings(t, version) {
			l := ledger{cfg: rec.cfg, places: map[string]int{}}
			for i, s := range rec.steps {
				l.enter(&s)
				for _, first := range []string{"writer", "readers"} {
					t.Run(fmt.Sprintf("%s/%s/%d/%s-first", version, rec.name, i, first), func(t *testing.T) {
						ring := ringtest.New(t, rec.cfg)
						copy(ring.Segment(), s.segmentAt(ring.Key()))
						for r, values := range s.sems[1:] {
							check.OK(t, ring.SetSems(r, values))
						}
						takeOver(t, ring, &l, first == "writer")
					})
				}
			}
		}
	}
}

func takeOver(t *testing.T, ring *ringbuf.Ring, l *ledger, writerFirst bool) {
	ctx := ringtest.Context(t)
	if writerFirst {
		check.OK(t, lockWriter(t, ring).Close())
	}
	readers := make([]*ringbuf.Reader, l.cfg.Readers)
	for range readers {
		r := lockReader(t, ring)
		readers[r.Index()] = r
	}
	expect := func(r *ringbuf.Reader, want delivery) ringbuf.Block {
		t.Helper()
		r.NextTransfer()
		b, err := r.Next(ctx)
		check.OK(t, err)
		if got := (delivery{b.Slot, len(b.Data), b.Last}); got != want {
			t.Fatalf("reader %d got %+v, want %+v", r.Index(), got, want)
		}
		check.OK(t, r.Release())
		return b
	}
	for i, r := range readers {
		for _, want := range l.published[l.released[i]:] {
			expect(r, want)
		}
	}
	w := lockWriter(t, ring)
	const more = 10
	for i := range more {
		b, err := w.Next(ctx)
		check.OK(t, err)
		b.Data[0] = byte(i + 1)
		want := delivery{(l.filled + i) % l.cfg.Blocks, l.cfg.BlockSize, false}
		if i < more-1 {
			check.OK(t, w.Commit())
		} else {
			want.size, want.last = 7, true
			check.OK(t, w.End(ctx, 7))
		}
		for _, r := range readers {
			if got := expect(r, want).Data[0]; got != byte(i+1) {
				t.Fatalf("block %d holds the data of block %d", i+1, got)
			}
		}
	}
	for _, r := range readers {
		if _, err := r.Next(ctx); !errors.Is(err, io.EOF) {
			t.Fatalf("after the last block: %v", err)
		}
	}
	wantAtRest(t, ring)
}

func FuzzSyncSegment(f *testing.F) {
	for _, rec := range recordings(f, "v1.1") {
		f.Add(rec.steps[len(rec.steps)/2].segment)
	}
	f.Fuzz(func(t *testing.T, segment []byte) {
		aligned := append(make([]byte, 0, len(segment)+1024), segment...)
		if ringbuf.InspectSegment(aligned) == nil && (len(segment)-528)%5 != 0 {
			t.Errorf("accepted a segment of %d bytes", len(segment))
		}
	})
}
