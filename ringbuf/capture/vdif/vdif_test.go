package vdif_test

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/internal/testkit/ringtest/loopback"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/ringbuf/capture/vdif"
)

const frameSize = 64

var small = ringbuf.Config{BlockSize: 5 * frameSize, Blocks: 8}

// A frame is built here from the specification's words, and not by the package.
type frame struct {
	invalid, legacy                     bool
	seconds, epoch, number, thread, edv uint32
}

func (f frame) bytes() []byte {
	const station = 0x4566
	words := []uint32{f.seconds, f.epoch<<24 | f.number, 1<<29 | frameSize/8, 1<<26 | f.thread<<16 | station}
	if f.invalid {
		words[0] |= 1 << 31
	}
	if f.legacy {
		words[0] |= 1 << 30
	} else {
		words = append(words, f.edv<<24|16, 0xacabfeed, f.thread, 0)
	}
	b := check.Must(binary.Append(nil, binary.LittleEndian, words))
	if f.invalid {
		return append(b, make([]byte, frameSize-len(b))...)
	}
	return append(b, ringtest.Data(byte(f.number+f.thread), frameSize-len(b))...)
}

func start(t *testing.T, stream vdif.Stream, geometry ringbuf.Config, cfg capture.Config) *loopback.Station {
	t.Helper()
	cfg.PacketSize = cmp.Or(cfg.PacketSize, frameSize)
	check.OK(t, stream.Configure(&cfg))
	return loopback.Start(t, geometry, cfg)
}

func TestFramesAreStoredByTimeAndThreadAndMissingOnesAreInvalid(t *testing.T) {
	for _, model := range []frame{{legacy: true}, {edv: 0}, {edv: 1}, {edv: 2}, {edv: 3}, {edv: 4}, {edv: 0xab}} {
		s := start(t, vdif.Stream{Threads: []int{600, 3}, FramesPerSecond: 10}, small, capture.Config{Header: ringtest.Header(t, "BYTES_PER_SECOND 640")})
		var want []byte
		var gaps []int
		for time := uint32(7); time < 40; time++ { // from the middle of a second
			f := model
			f.epoch = 48
			f.seconds, f.number = 3661+time/10, time%10
			pair := make([][]byte, 2)
			for i, thread := range []uint32{3, 600} {
				f.thread = thread
				f.invalid = time == 10 && i == 0 || time == 39 && i == 1
				pair[i] = f.bytes()
				want = append(want, pair[i]...)
				if f.invalid {
					pair[i], gaps = nil, append(gaps, len(want)-frameSize, frameSize)
				}
			}
			s.Send(slices.DeleteFunc([][]byte{pair[1], pair[0]}, func(b []byte) bool { return b == nil })...)
		}
		o := s.StopWithOne()
		o.WantStart(t, "2024-01-01-01:01:01", 7*2*frameSize)
		o.Want(t, want, gaps...)
		if rate, err := o.Header.Int("BYTES_PER_SECOND"); rate != 10*2*frameSize {
			t.Errorf("BYTES_PER_SECOND is %d: %v", rate, err)
		}
	}
}

func TestEpochsAndLeapSeconds(t *testing.T) {
	const day = 86400
	for _, c := range []struct {
		first, second frame
		start         string
		offset        int
	}{
		{frame{epoch: 48, seconds: 182*day - 1}, frame{epoch: 49}, "2024-06-30-23:59:59", 0},
		{frame{epoch: 33, seconds: 184 * day}, frame{epoch: 34}, "2016-12-31-23:59:59", frameSize}, // 23:59:60
		{frame{epoch: 0, seconds: 8766*day + 5}, frame{epoch: 48, seconds: 1}, "2024-01-01-00:00:00", 0},
	} {
		s := start(t, vdif.Stream{Threads: []int{0}, FramesPerSecond: 1}, small, capture.Config{})
		s.Send(c.first.bytes(), c.second.bytes())
		o := s.StopWithOne()
		o.WantStart(t, c.start, c.offset)
		o.Want(t, slices.Concat(c.first.bytes(), c.second.bytes()))
	}
}

func TestJumpInTimeBeginsAnObservationAtThatTime(t *testing.T) {
	s := start(t, vdif.Stream{Threads: []int{0}, FramesPerSecond: 1000}, small, capture.Config{})
	for _, seconds := range []uint32{7200, 60} {
		for number := range uint32(30) {
			s.Send(frame{epoch: 48, seconds: seconds, number: 500 + number}.bytes())
		}
	}
	got, err := s.Stop()
	if err != nil || len(got) != 2 || len(got[1].Data) != 30*frameSize {
		t.Fatalf("got %d observations, %v, %+v", len(got), err, s.Stats())
	}
	got[1].WantStart(t, "2024-01-01-00:01:00", 500*frameSize)
}

func TestTooLowARateFailsTheRun(t *testing.T) {
	s := start(t, vdif.Stream{Threads: []int{0}, FramesPerSecond: 10}, small, capture.Config{})
	for number := range uint32(20) {
		s.Send(frame{number: number}.bytes())
	}
	_, err := s.Stop()
	check.Is(t, err, capture.ErrTimeUnknown, "more than the 10 frames a second")
}

func TestSenderAndSilentThreadBehindAPrefix(t *testing.T) {
	const prefix = 8
	s := start(t, vdif.Stream{Threads: []int{0, 1}, FramesPerSecond: 3}, small, capture.Config{PacketSize: prefix + frameSize, Strip: prefix})
	cfg := capture.SendConfig{Mode: capture.ModeUDP, PacketSize: prefix + frameSize, HeaderSize: prefix}
	check.OK(t, vdif.Stream{Threads: []int{0, 9}, FramesPerSecond: 3}.ConfigureSender(&cfg, time.Date(2024, 7, 1, 0, 0, 5, 0, time.UTC)))
	data := ringtest.Data(1, 2*4*32)
	check.Must(capture.Send(t.Context(), s.Addr().String(), bytes.NewReader(data), cfg))
	o := s.StopWithOne()
	o.WantStart(t, "2024-07-01-00:00:05", 0)
	last := check.Must(binary.Append(nil, binary.LittleEndian, []uint32{6, 49 << 24, 1<<29 | frameSize/8, 7 << 26, 0, 0, 0, 0}))
	filler := bytes.Clone(last)
	filler[3], filler[14] = 0x80, 1
	ringtest.Equal(t, o.Data[6*frameSize:], slices.Concat(last, data[6*32:7*32], filler, make([]byte, 32)))
	if got := s.Stats(); got.Missing != 4 || got.Stray != 4 {
		t.Errorf("%+v", got)
	}
}

// The recording is from the baseband project, and not ours to distribute.
func TestRecordingOfTheEVN(t *testing.T) {
	const size = 5032
	file, err := os.ReadFile(cmp.Or(os.Getenv("GOVERBS_VDIF_SAMPLE"), "../../../../shared/vdif/sample.vdif"))
	if errors.Is(err, fs.ErrNotExist) {
		t.Skip("set GOVERBS_VDIF_SAMPLE to baseband's sample.vdif")
	}
	check.OK(t, err)
	stream := vdif.Stream{Threads: []int{0, 1, 2, 3, 4, 5, 6, 7}, FramesPerSecond: 1600}
	s := start(t, stream, ringbuf.Config{BlockSize: 8 * size}, capture.Config{PacketSize: size})
	frames := slices.Collect(slices.Chunk(file, size))
	s.Send(frames...)
	var want []byte
	for _, i := range []int{4, 0, 5, 1, 6, 2, 7, 3, 12, 8, 13, 9, 14, 10, 15, 11} {
		want = append(want, frames[i]...)
	}
	o := s.StopWithOne()
	o.WantStart(t, "2014-06-16-05:56:07", 0)
	o.Want(t, want)
}

func FuzzFrame(f *testing.F) {
	f.Add(frame{epoch: 63, seconds: 5, number: 9, thread: 3}.bytes())
	f.Add(frame{legacy: true, thread: 600}.bytes())
	cfg := capture.Config{PacketSize: frameSize}
	check.OK(f, vdif.Stream{Threads: []int{3, 600}, FramesPerSecond: 10}.Configure(&cfg))
	f.Fuzz(func(t *testing.T, b []byte) {
		b = append(b, make([]byte, frameSize)...)[:frameSize]
		at, err := cfg.Format.Locate(b, 0)
		if err != nil {
			return
		}
		filler := make([]byte, frameSize)
		cfg.Format.Fill(filler, at, b)
		if again, err := cfg.Format.Locate(filler, 0); err != nil || again.Time != at.Time || again.Place != at.Place {
			t.Errorf("the filler for %+v is at %+v: %v", at, again, err)
		}
	})
}

func TestRateAboveTheSendersFails(t *testing.T) {
	for given, want := range map[int]error{5: nil, 8: capture.ErrTimeUnknown} {
		s := start(t, vdif.Stream{Threads: []int{0}, FramesPerSecond: given}, small, capture.Config{})
		for time := range uint32(30) {
			if time != 4 && time != 9 { // a second's last frame may just be lost
				s.Send(frame{epoch: 48, seconds: time / 5, number: time % 5}.bytes())
			}
		}
		if _, err := s.Stop(); !errors.Is(err, want) {
			t.Errorf("with %d frames a second given, got %v", given, err)
		}
	}
}

func TestHeaderKeepsNoOtherStart(t *testing.T) {
	header := ringtest.Header(t, "UTC_START 2020-01-01-00:00:00\nMJD_START 58849.0\nPICOSECONDS 5000")
	s := start(t, vdif.Stream{Threads: []int{0}, FramesPerSecond: 1}, small, capture.Config{Header: header})
	s.Send(frame{epoch: 48}.bytes())
	o := s.StopWithOne()
	o.WantStart(t, "2024-01-01-00:00:00", 0)
	for _, key := range []string{"MJD_START", "PICOSECONDS"} {
		if value, ok := o.Header.Get(key); ok {
			t.Errorf("%s is still %s", key, value)
		}
	}
}
