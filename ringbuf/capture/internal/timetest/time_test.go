package timetest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/internal/testkit/ringtest/loopback"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

const (
	size     = 32
	utcStart = "2024-05-06-07:08:09"
)

var small = ringbuf.Config{BlockSize: 8 * size, Blocks: 4}

// packet has its number in 8 bytes, a source id in 1, and then its true time
// and the sender's run.
func packet(number uint64, id byte, time int64, run byte) []byte {
	p := append(binary.BigEndian.AppendUint64(nil, number), id)
	p = append(binary.BigEndian.AppendUint64(p, uint64(time)), run)
	return append(p, bytes.Repeat([]byte{0xaa}, size-len(p))...)
}

func packets(from, to uint64) (all [][]byte) {
	for number := from; number < to; number++ {
		all = append(all, packet(number, 0, int64(number), 0))
	}
	return all
}

func joined(from, to uint64) []byte { return slices.Concat(packets(from, to)...) }

// endMark ends a stream of so many packets, before a number if that is not 0.
func endMark(count, next uint64) []byte {
	mark := binary.BigEndian.AppendUint64([]byte("DADAEND1"), count<<8|min(next, 1))
	return binary.BigEndian.AppendUint64(mark, next)
}

func fixed(t *testing.T, width int) capture.Config {
	return capture.Config{PacketSize: size, Sequence: capture.Sequence{Offset: 8 - width, Width: width}, Header: ringtest.Header(t, "UTC_START "+utcStart)}
}

func stamped(width int) capture.Config {
	return capture.Config{PacketSize: size, Sequence: capture.Sequence{Offset: 8 - width, Width: width}, Header: new(dada.Header)}
}

// A story is what some sources sent, and what of it the ring must hold.
type story struct {
	*rand.Rand
	station *loopback.Station
	first   uint64
	step    uint64
	sources int
	now     int64
	runs    []int64        // where each began
	must    map[int64]bool // by position
}

func (s *story) sendStep(time int64, run byte) {
	for _, id := range s.Perm(s.sources) {
		s.station.Send(packet(s.first+uint64(time)*s.step, byte(id), time, run))
	}
}

func (s *story) run(steps int) {
	s.runs = append(s.runs, s.now)
	for range steps {
		s.sendStep(s.now, 0)
		for id := range int64(s.sources) {
			s.must[s.now*int64(s.sources)+id] = true
		}
		s.now++
	}
}

func (s *story) fault() {
	switch s.IntN(8) {
	case 0: // loss
		s.now += 1 + s.Int64N(3)
	case 1: // an outage longer than the ring
		s.now += 100 + s.Int64N(500)
	case 2: // one too long to fill
		s.now += 1<<21 + s.Int64N(1000)
	case 3: // a repeat
		s.sendStep(s.now-1-s.Int64N(3), 0)
	case 4: // two steps change places
		s.sendStep(s.now+1, 0)
		s.sendStep(s.now, 0)
		s.now += 2
	case 5: // a corrupt number
		s.station.Send(packet(s.first+uint64(s.now+1<<22)*s.step, 0, -1, 0))
	case 6: // the sender ends its stream, and later goes on
		s.station.Send(endMark(0, s.first+uint64(s.now)*s.step))
		s.now += s.Int64N(50)
	case 7:
		s.station.Send([]byte("junk"))
	}
}

func TestEveryByteIsAtItsTrueOffsetOrTheRunFails(t *testing.T) { playStories(t, 50) }

func TestSoakTrueOffsets(t *testing.T) {
	if os.Getenv("GOVERBS_SOAK") == "" {
		t.Skip("set GOVERBS_SOAK")
	}
	playStories(t, 1000)
}

func playStories(t *testing.T, count uint64) {
	level := slog.SetLogLoggerLevel(slog.LevelError)
	t.Cleanup(func() { slog.SetLogLoggerLevel(level) })
	for seed := range count {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			playStory(t, rand.New(rand.NewPCG(seed, 1)))
		})
	}
}

func playStory(t *testing.T, random *rand.Rand) {
	width := []int{4, 6, 8}[random.IntN(3)]
	s := &story{Rand: random, step: 1 + random.Uint64N(3), sources: 1 + random.IntN(2)*2, must: map[int64]bool{}}
	s.first = -random.Uint64N(200) & (math.MaxUint64 >> (64 - 8*width)) // wraps soon
	cfg := fixed(t, width)
	cfg.Sequence.Step = s.step
	if random.IntN(2) == 0 {
		cfg.Sequence.First = &s.first
		s.now = random.Int64N(40)
	}
	if s.sources > 1 {
		cfg.Sources = capture.Sources{Offset: 8, Width: 1, IDs: []uint64{0, 1, 2}}
	}
	s.station = loopback.Start(t, ringbuf.Config{BlockSize: (10 + random.IntN(20)) * size, Blocks: 3 + random.IntN(3)}, cfg)
	s.run(20)
	for range 12 {
		s.fault()
		s.run(20)
	}
	restarts := random.IntN(3) == 0
	if restarts {
		from := s.runs[random.IntN(len(s.runs))]
		for time := range int64(60) {
			s.sendStep(from+time, 1)
		}
	}

	observations, err := s.station.Stop()
	if restarts != errors.Is(err, capture.ErrTimeUnknown) || !restarts && err != nil {
		t.Fatalf("the sender restarted: %v, and the run ended with %v", restarts, err)
	}
	var end int64
	for _, o := range observations {
		if o.Offset < end {
			t.Fatalf("an observation at %d overlaps the last, which ends at %d", o.Offset, end)
		}
		end = o.Offset + int64(len(o.Data))
		s.check(t, o)
	}
	if len(s.must) > 0 {
		t.Errorf("lost the positions %v: %+v", slices.Sorted(maps.Keys(s.must)), s.station.Stats())
	}
}

func (s *story) check(t *testing.T, o loopback.Observation) {
	o.WantStart(t, utcStart, int(o.Offset))
	for at := int64(0); at < int64(len(o.Data)); at += size {
		position := (o.Offset + at) / size
		time, id := position/int64(s.sources), byte(position%int64(s.sources))
		want := make([]byte, size)
		if !slices.ContainsFunc(o.Gaps, func(g ringbuf.Gap) bool { return g.Offset <= at && at < g.End() }) {
			want = packet(s.first+uint64(time)*s.step, id, time, 0)
			delete(s.must, position)
		}
		if got := o.Data[at:][:size]; !bytes.Equal(got, want) {
			t.Fatalf("position %d holds %x, want %x", position, got, want)
		}
	}
}

func TestObservationAfterSilenceIsAtItsTrueOffset(t *testing.T) {
	cfg := fixed(t, 8)
	cfg.IdleTimeout = time.Second
	s := loopback.Start(t, small, cfg)
	s.Send(packets(0, 300)...)
	s.Next().Want(t, joined(0, 300))
	s.Send(packets(1000, 2000)...)
	second := s.StopWithOne()
	second.WantStart(t, utcStart, 1000*size)
	second.Want(t, joined(1000, 2000))
}

func TestNextReceiverKeepsTheTimeOfTheLast(t *testing.T) {
	for width, known := range map[int]bool{8: true, 2: false} {
		first := loopback.Start(t, small, fixed(t, width))
		first.Send(packets(500, 510)...)
		first.StopWithOne().WantStart(t, utcStart, 0)
		second := loopback.StartOn(t, first.Ring, fixed(t, width))
		second.Send(packets(700, 710)...)
		if known {
			second.StopWithOne().WantStart(t, utcStart, 200*size)
			continue
		}
		_, err := second.Stop()
		check.Is(t, err, capture.ErrTimeUnknown, "may have wrapped")
	}
}

// captureAll runs one receiver on a ring, as a process of its own would.
func captureAll(t *testing.T, ring *ringbuf.Ring, cfg capture.Config, sent [][]byte) ([]loopback.Observation, error) {
	t.Helper()
	s := loopback.StartOn(t, ring, cfg)
	s.Send(sent...)
	return s.Stop()
}

func TestNextReceiverRefusesARestartedSender(t *testing.T) {
	for _, first := range []*uint64{nil, new(uint64)} {
		for _, again := range []uint64{0, 30} {
			ring, cfg := ringtest.New(t, small), fixed(t, 8)
			cfg.Sequence.First = first
			check.Must(captureAll(t, ring, cfg, packets(0, 100)))
			check.Must(captureAll(t, ring, stamped(8), packets(0, 3))) // another observation in between
			got, err := captureAll(t, ring, cfg, packets(again, again+50))
			check.Is(t, err, capture.ErrTimeUnknown, "as after a restart")
			if len(got) != 0 {
				t.Errorf("a second observation claims the offset %d", got[0].Offset)
			}
			check.Must(captureAll(t, ring, cfg, packets(100, 110)))[0].WantStart(t, utcStart, 100*size)
		}
	}
}

func TestNextReceiverCannotClaimAFixedStart(t *testing.T) {
	ring := ringtest.New(t, small)
	cfg := capture.Config{Mode: capture.ModeUDP, PacketSize: size, ArrivalOrder: true, Header: ringtest.Header(t, "UTC_START "+utcStart)}
	check.Must(captureAll(t, ring, cfg, nil)) // claims nothing
	check.Must(captureAll(t, ring, cfg, packets(0, 10)))
	for _, next := range []capture.Config{cfg, fixed(t, 8)} {
		next.Mode = capture.ModeUDP
		_, err := capture.Listen(t.Context(), loopback.Address, ring, next)
		check.Is(t, err, capture.ErrTimeUnknown, "already had data under UTC_START "+utcStart)
	}

	later := fixed(t, 8)
	check.OK(t, later.Header.Set("OBS_OFFSET", fmt.Sprint(10*size)))
	check.Must(captureAll(t, ring, later, packets(500, 510)))[0].WantStart(t, utcStart, 10*size)
	check.Must(captureAll(t, ring, later, packets(600, 610)))[0].WantStart(t, utcStart, 110*size)
	other := fixed(t, 8) // its OBS_OFFSET is not that of the recorded number
	other.Mode = capture.ModeUDP
	_, err := capture.Listen(t.Context(), loopback.Address, ring, other)
	check.Is(t, err, capture.ErrTimeUnknown)
}

func TestJoiningAfterAWrapFails(t *testing.T) {
	const perSecond = 100 // so 16 bits wrap after 11 minutes
	join := func(age time.Duration) ([]loopback.Observation, error) {
		cfg, number := fixed(t, 2), uint64(age.Seconds()*perSecond)
		cfg.Sequence.First = new(uint64)
		cfg.Header.SetUTCStart(time.Now().Add(-age))
		check.OK(t, cfg.Header.Set("BYTES_PER_SECOND", fmt.Sprint(perSecond*size)))
		return captureAll(t, ringtest.New(t, small), cfg, packets(number, number+20))
	}
	if got := check.Must(join(time.Minute))[0].Offset; got != 60*perSecond*size {
		t.Errorf("joined at %d", got)
	}
	for _, age := range []time.Duration{8 * time.Minute, 12 * time.Minute} {
		got, err := join(age)
		check.Is(t, err, capture.ErrTimeUnknown, "have wrapped since UTC_START")
		if len(got) != 0 {
			t.Errorf("after %v, joined at %d", age, got[0].Offset)
		}
	}
}

func TestPacketFromBeforeTheFirstFailsAFixedStart(t *testing.T) {
	_, err := captureAll(t, ringtest.New(t, small), fixed(t, 8), slices.Concat(packets(1, 2), packets(0, 1), packets(2, 5)))
	check.Is(t, err, capture.ErrTimeUnknown, "began 1 packet(s) before")
}

func TestSilenceThatMayHideAWrap(t *testing.T) {
	send := func(cfg capture.Config, next uint64) ([]loopback.Observation, error) {
		s := loopback.Start(t, small, cfg)
		start := time.Now()
		s.Send(packets(0, 100)...)
		time.Sleep(5*time.Since(start) + time.Millisecond) // 500 packets' worth
		s.Send(packets(next, next+20)...)
		return s.Stop()
	}
	got, err := send(fixed(t, 1), 612)
	if err != nil || len(got) != 1 { // the very next number, so the sender has only paused
		t.Errorf("got %d observations, and %v", len(got), err)
	}
	got, err = send(fixed(t, 1), 620)
	check.Is(t, err, capture.ErrTimeUnknown, "may have wrapped")
	got[0].Want(t, joined(0, 100))

	got, err = send(stamped(1), 620)
	check.OK(t, err)
	got[1].Want(t, joined(620, 640))
}

func TestRestartUnderStampsLosesNothing(t *testing.T) {
	s := loopback.Start(t, small, stamped(8))
	s.Send(slices.Concat(packets(0, 300), packets(0, 1000))...)
	got, err := s.Stop()
	if err != nil || len(got) != 2 || s.Stats().Late+s.Stats().Duplicates != 0 {
		t.Fatalf("got %d observations, %v, %+v", len(got), err, s.Stats())
	}
	got[0].Want(t, joined(0, 300))
	got[1].Want(t, joined(0, 1000))
}

func TestDelayedBurstIsNoRestart(t *testing.T) {
	s := loopback.Start(t, small, fixed(t, 8))
	s.Send(slices.Concat(packets(0, 10), packets(40, 300), packets(10, 40), packets(300, 310))...)
	s.StopWithOne().Want(t, slices.Concat(joined(0, 10), make([]byte, 30*size), joined(40, 310)), 10*size, 30*size)
}

func TestLossBeforeTheFirstPacketFailsAFixedStart(t *testing.T) {
	s := loopback.Start(t, small, fixed(t, 8))
	s.Send(append(packets(2, 5), endMark(5, 5))...)
	_, err := s.Stop()
	check.Is(t, err, capture.ErrTimeUnknown, "began 2 packet(s) before", "--seq-first")
}

func TestArrivalOrderIsAskedForByName(t *testing.T) {
	cfg := capture.Config{Mode: capture.ModeUDP, PacketSize: size, Header: ringtest.Header(t, "UTC_START "+utcStart)}
	for _, refused := range []capture.Config{{Mode: capture.ModeUDP}, {Mode: capture.ModeRaw}, {Mode: capture.ModeUD, Static: &capture.Peer{}}} {
		refused.Header = cfg.Header
		_, err := capture.Listen(t.Context(), loopback.Address, ringtest.New(t, small), refused)
		check.Says(t, err, "--arrival-order")
	}
	cfg.ArrivalOrder = true
	s := loopback.Start(t, small, cfg)
	s.Send(slices.Concat(packets(3, 5), packets(0, 2), [][]byte{endMark(0, 0)}, packets(5, 6))...)
	got, err := s.Stop()
	check.Is(t, err, capture.ErrTimeUnknown, "a second stream")
	got[0].Want(t, slices.Concat(joined(3, 5), joined(0, 2)))
}

func TestImpossibleStartIsRefusedBeforeCapture(t *testing.T) {
	cfg := fixed(t, 8)
	cfg.Mode, cfg.Header = capture.ModeUDP, ringtest.Header(t, "UTC_START 2024-13-45-05:06:07")
	_, err := capture.Listen(t.Context(), loopback.Address, ringtest.New(t, small), cfg)
	check.Says(t, err, "UTC_START", "2024-13-45")
}

// Each socket holds far more than the ring before any is read.
func TestSourcesAreInterleavedAndASilentOneIsFilled(t *testing.T) {
	const steps = 200
	release := make(chan struct{})
	cfg := stamped(8)
	cfg.Sequence, cfg.MoreAddresses = capture.Sequence{}, []string{loopback.Address, loopback.Address}
	cfg.Format = &capture.Format{Places: 3, Locate: func(p []byte, address int) (capture.Position, error) {
		<-release
		return capture.Position{Time: binary.BigEndian.Uint64(p), Place: address}, nil
	}}
	var reported int64
	cfg.OnGap = func(_ string, g ringbuf.Gap) { reported += g.Length }
	s := loopback.Start(t, small, cfg)
	var want []byte
	var gaps []int
	for id := range 3 {
		for time := range steps - id%2*150 {
			s.SendTo(id, packet(uint64(time), byte(id), 0, 0))
		}
	}
	close(release)
	for position := range 3 * steps {
		if position%3 == 1 && position/3 >= 50 {
			want, gaps = append(want, make([]byte, size)...), append(gaps, position*size, size)
		} else {
			want = append(want, packet(uint64(position/3), byte(position%3), 0, 0)...)
		}
	}
	s.StopWithOne().Want(t, want, gaps...)
	if s.Stats().Missing != 150 || reported != 150*size {
		t.Errorf("%d bytes of gaps were reported: %+v", reported, s.Stats())
	}
}

func TestOneSourceEndingLeavesTheOthersGoing(t *testing.T) {
	cfg := stamped(8)
	cfg.Sources, cfg.MoreAddresses = capture.Sources{Offset: 8, Width: 1, IDs: []uint64{7, 5}}, []string{loopback.Address}
	s := loopback.Start(t, small, cfg)
	s.SendTo(1, packet(0, 5, 0, 0))
	s.SendTo(0, packet(0, 7, 0, 0), packet(0, 9, 0, 0), endMark(1, 1))
	check.Eventually(t, "the packets are taken", func() bool { return s.Stats().Packets == 2 && s.Stats().Stray == 1 })
	time.Sleep(400 * time.Millisecond)
	s.SendTo(1, packet(1, 5, 0, 0), endMark(2, 2))
	s.Next().Want(t, slices.Concat(packet(0, 7, 0, 0), packet(0, 5, 0, 0), make([]byte, size), packet(1, 5, 0, 0)), 2*size, size)
}

func TestSenderKeepsNumbersOutOfItsData(t *testing.T) {
	s := loopback.Start(t, small, stamped(8))
	cfg := capture.SendConfig{Mode: capture.ModeUDP, PacketSize: size, Sequence: capture.Sequence{Width: 8}}
	send := func(data []byte) error {
		_, err := capture.Send(t.Context(), s.Addr().String(), bytes.NewReader(data), cfg)
		return err
	}
	check.Says(t, send(ringtest.Data(1, size)), "would overwrite", "--strip 8")
	check.OK(t, send(joined(0, 3))) // these have their numbers already
	s.Next().Want(t, joined(0, 3))
	cfg.Overwrite = true
	check.OK(t, send(packet(7, 0, 0, 0)))
	s.Next().Want(t, joined(0, 1))
}

func TestStopOnAFullRingCountsWhatWasQueued(t *testing.T) {
	const count = 100
	cfg := stamped(8)
	cfg.Mode = capture.ModeUDP
	receiver := check.Must(capture.Listen(t.Context(), loopback.Address, ringtest.New(t, small), cfg))
	ringtest.CloseLater(t, receiver)
	check.Must(capture.Send(t.Context(), receiver.Addr().String(), bytes.NewReader(joined(0, count)),
		capture.SendConfig{Mode: capture.ModeUDP, PacketSize: size, Sequence: cfg.Sequence}))
	stopped, stop := context.WithCancel(t.Context())
	stop()
	check.OK(t, receiver.Run(stopped))
	if got := receiver.Stats(); got.Packets != 32 || got.Dropped != count-32 {
		t.Errorf("of %d packets: %+v", count, got)
	}
}

// A recorder keeps what is logged.
type recorder struct {
	mu   sync.Mutex
	text strings.Builder
}

func (r *recorder) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.text.Write(p)
}

func (r *recorder) count(text string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return strings.Count(r.text.String(), text)
}

func TestLossIsLoggedWhileItHappensAtABoundedRate(t *testing.T) {
	var logged recorder
	log.SetOutput(&logged)
	defer log.SetOutput(os.Stderr)
	start, s := time.Now(), loopback.Start(t, small, stamped(8))
	var number uint64
	check.Eventually(t, "loss is logged", func() bool {
		s.Send(packets(number, number+1)...)
		number += 2
		return logged.count("losing packets missing=") > 0
	})
	if lines := logged.count("\n"); float64(lines) > time.Since(start).Seconds() {
		t.Errorf("%d lines in %v", lines, time.Since(start))
	}
}

func TestNoAllocationForEachPacket(t *testing.T) {
	const count = 20000
	ring, cfg := ringtest.New(t, ringbuf.Config{BlockSize: count * size, Blocks: 2}), stamped(8)
	cfg.Mode, cfg.Single = capture.ModeUDP, true
	receiver := check.Must(capture.Listen(t.Context(), loopback.Address, ring, cfg))
	ringtest.CloseLater(t, receiver)
	check.Must(capture.Send(t.Context(), receiver.Addr().String(), bytes.NewReader(make([]byte, count*(size-8))),
		capture.SendConfig{Mode: capture.ModeUDP, PacketSize: size, HeaderSize: 8, Sequence: cfg.Sequence}))
	stopped, stop := context.WithCancel(t.Context())
	stop()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	check.OK(t, receiver.Run(stopped))
	runtime.ReadMemStats(&after)
	got := receiver.Stats().Packets
	if got < count/2 {
		t.Skipf("the socket held only %d packets: raise net.core.rmem_max", got)
	}
	if allocations := int64(after.Mallocs - before.Mallocs); allocations > got/10 {
		t.Errorf("%d allocations for %d packets", allocations, got)
	}
}
