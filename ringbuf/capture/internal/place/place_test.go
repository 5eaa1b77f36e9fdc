package place

import (
	"bytes"
	"encoding/binary"
	"flag"
	"os"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "1000", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

const packetSize = 8

type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

// A rig is a ring, its reader, and a device that may write to a posted receive
// at any time, and so scribbles on all of them at every step.
type rig struct {
	t failer
	*Placer
	memory                  [][]byte
	opened, committed, read int
	stalled                 bool
	output                  []byte
	posted                  []Target
	arrived                 int64
	marked                  map[int]bool // positions
	bits                    int
}

// A numbering is how a test's packets count themselves.
type numbering struct {
	Bits  int
	Step  uint64
	First *uint64
}

func newRig(t failer, blocks, perBlock, depth int, numbers numbering, drop bool) *rig {
	r := &rig{t: t, bits: numbers.Bits, marked: map[int]bool{}}
	for range blocks {
		r.memory = append(r.memory, bytes.Repeat([]byte{0xee}, perBlock*packetSize))
	}
	r.Placer = New(r, Config{
		Blocks: blocks, BlockSize: perBlock * packetSize, PlaceSize: packetSize, Places: 1, Depth: depth,
		Step: numbers.Step, First: numbers.First, Scratch: make([]byte, (depth/2+1)*packetSize), Drop: drop,
	})
	return r
}

func (r *rig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatalf("%v", err)
	}
}

func (r *rig) Open() (Block, bool, error) {
	if !r.stalled {
		r.drain()
	}
	if r.opened-r.read == len(r.memory) {
		return Block{}, false, nil
	}
	slot := r.opened % len(r.memory)
	r.opened++
	return Block{r.memory[slot], slot}, true, nil
}

func (r *rig) MarkGap(offset, length int) error {
	for at := offset; at < offset+length; at += packetSize {
		r.marked[(r.committed*r.cfg.BlockSize+at)/packetSize] = true
	}
	return nil
}

func (r *rig) Commit() error {
	slot := r.committed % len(r.memory)
	r.committed++
	if r.committed >= r.opened || slices.ContainsFunc(r.posted, func(t Target) bool { return t.Slot == slot }) {
		r.t.Fatalf("committed the last open block, or one with a receive posted")
	}
	return nil
}

func (r *rig) drain() {
	for ; r.read < r.committed; r.read++ {
		block := r.memory[r.read%len(r.memory)]
		r.output = append(r.output, block...)
		copy(block, bytes.Repeat([]byte{0xee}, len(block)))
	}
}

func (r *rig) refill() {
	r.check(r.Publish(false))
	for {
		t, ok, err := r.Post()
		r.check(err)
		if !ok {
			return
		}
		r.posted = append(r.posted, t)
	}
}

const junk = -1

// deliver hands over packets as one batch; packet i holds i+1 and is numbered
// from first on. A full ring holds them back until its reader moves.
func (r *rig) deliver(first uint64, packets ...int) {
	r.refill()
	for _, i := range packets {
		for tries := 0; len(r.posted) == 0; tries++ {
			if tries > 1e6 {
				r.t.Fatalf("no receive is ever posted")
			}
			r.refill()
			if len(r.posted) == 0 {
				r.drain()
			}
		}
		r.scribble()
		data := r.posted[0].Data
		binary.BigEndian.PutUint64(data, uint64(i+1))
		r.posted = r.posted[1:]
		if i == junk {
			r.Discard()
			continue
		}
		r.arrived++
		r.check(r.Arrive(&Packet{Number: first + uint64(i)*r.cfg.Step, Bits: r.bits, Data: data}))
	}
}

func (r *rig) scribble() {
	for _, t := range r.posted {
		binary.BigEndian.PutUint64(t.Data, 0xdddddddddddddddd)
	}
}

// finish returns which packet each position got, or junk for zeros.
func (r *rig) finish() (got []int) {
	r.scribble()
	r.posted, r.stalled = nil, false
	r.Stop()
	for done := false; !done; {
		var err error
		done, err = r.CatchUp()
		r.check(err)
	}
	n, err := r.Finish()
	r.check(err)
	r.drain()
	for packet := range slices.Chunk(append(r.output, r.memory[r.committed%len(r.memory)][:n]...), packetSize) {
		i := int(binary.BigEndian.Uint64(packet)) - 1
		if r.marked[len(got)] != (i == junk) {
			r.t.Fatalf("position %d holds %d, and is marked as a gap: %v", len(got), i, r.marked[len(got)])
		}
		got = append(got, i)
	}
	if c := r.Counts; c.Placed+c.Late+c.Duplicates+c.Stray+c.Dropped != r.arrived || c.Placed+c.Missing != int64(len(got)) {
		r.t.Fatalf("%+v don't account for %d packets in %d positions", c, r.arrived, len(got))
	}
	return got
}

func (r *rig) want(counts Counts, packets ...int) {
	r.t.Helper()
	if got := r.finish(); !slices.Equal(got, packets) || r.Counts != counts {
		r.t.Fatalf("got %v %+v\nwant %v %+v", got, r.Counts, packets, counts)
	}
}

func between(from, to int) (packets []int) {
	for i := from; i < to; i++ {
		packets = append(packets, i)
	}
	return packets
}

func (r *rig) oneByOne(packets ...int) {
	for _, i := range packets {
		r.deliver(0, i)
	}
}

var counted = numbering{Bits: 64, Step: 1}

func drawRig(t *rapid.T, numbers numbering, drop bool) *rig {
	blocks, perBlock := rapid.IntRange(2, 6).Draw(t, "blocks"), rapid.IntRange(1, 12).Draw(t, "perBlock")
	return newRig(t, blocks, perBlock, rapid.IntRange(1, blocks*perBlock).Draw(t, "depth"), numbers, drop)
}

func TestPacketsInOrderAreNeverCopied(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r, n := drawRig(t, numbering{Bits: rapid.SampledFrom([]int{8, 64}).Draw(t, "bits"), Step: 1}, false), 0
		for _, batch := range rapid.SliceOf(rapid.IntRange(0, 40)).Draw(t, "batches") {
			r.stalled = rapid.Bool().Draw(t, "stalled")
			r.deliver(200, between(n, n+batch)...)
			n += batch
		}
		r.want(Counts{Placed: int64(n)}, between(0, n)...)
	})
}

func TestEveryPacketIsInItsPlaceOrZeroedAndCounted(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		first := rapid.Uint64().Draw(t, "first")
		numbers := numbering{Bits: rapid.SampledFrom([]int{24, 64}).Draw(t, "bits"), Step: rapid.Uint64Range(1, 5).Draw(t, "step"), First: &first}
		drop, orderly := rapid.Bool().Draw(t, "drop"), rapid.Bool().Draw(t, "orderly")
		r, next := drawRig(t, numbers, drop), 1
		r.deliver(first, 0)
		for range rapid.IntRange(0, 40).Draw(t, "events") {
			n := rapid.IntRange(1, 30).Draw(t, "n")
			switch event := rapid.SampledFrom([]string{"run", "run", "loss", "outage", "junk", "old", "stall", "quiet"}).Draw(t, "event"); event {
			case "run":
				r.deliver(first, between(next, next+n)...)
				next += n
			case "loss":
				next += n%3 + 1
			case "outage":
				next += 10 * n
			case "junk":
				r.deliver(first, junk)
			case "old":
				if !orderly {
					r.deliver(first, max(next-n, 0))
				}
			case "stall":
				r.stalled = !r.stalled
			case "quiet":
				r.check(r.Publish(true))
			}
		}
		r.check(r.EndBefore(first + uint64(next)*numbers.Step))
		got, zeros := r.finish(), int64(0)
		for position, i := range got {
			if i == junk {
				zeros++
			} else if i != position {
				t.Fatalf("position %d holds %x", position, i)
			}
		}
		if len(got) != next || zeros != r.Missing || !drop && r.Dropped > 0 || orderly && r.Late+r.Duplicates > 0 {
			t.Fatalf("%d positions of %d, %d zeroed: %+v", len(got), next, zeros, r.Counts)
		}
	})
}

func TestPiecesJoinAndNeverOverlap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var list pieces
		var have [40]bool
		for range 30 {
			offset := rapid.IntRange(0, 35).Draw(t, "offset")
			part := have[offset:][:rapid.IntRange(1, 4).Draw(t, "length")]
			overlaps := slices.Contains(part, true)
			if list.overlap(offset, len(part)) != overlaps {
				t.Fatalf("%v and %d bytes at %d overlap: %v", list, len(part), offset, overlaps)
			}
			if !overlaps {
				list.add(offset, len(part))
				copy(part, []bool{true, true, true, true})
			}
		}
		for i := 1; i < len(list); i++ {
			if list[i].from <= list[i-1].to {
				t.Fatalf("%v touch", list)
			}
		}
	})
}

func TestFaultsCostOnlyTheReceivesAlreadyPosted(t *testing.T) {
	for name, c := range map[string]struct {
		arrive []int
		counts Counts
		lost   int
	}{
		"loss":      {slices.Concat(between(0, 5), between(6, 200)), Counts{Placed: 199, Missing: 1, Moved: 8}, 5},
		"duplicate": {slices.Concat(between(0, 5), between(4, 200)), Counts{Placed: 200, Duplicates: 1, Moved: 8}, -1},
		"junk":      {slices.Concat(between(0, 5), []int{junk}, between(5, 200)), Counts{Placed: 200, Moved: 8}, -1},
		"in time":   {slices.Concat(between(0, 5), between(6, 30), []int{5}, between(30, 200)), Counts{Placed: 200, Moved: 17}, -1},
		"too late":  {slices.Concat(between(0, 5), between(6, 150), []int{5}, between(150, 200)), Counts{Placed: 199, Missing: 1, Late: 1, Moved: 16}, 5},
		"corrupt":   {slices.Concat(between(0, 5), []int{9999}, between(5, 200)), Counts{Placed: 200, Stray: 1, Moved: 8}, -1},
	} {
		t.Run(name, func(t *testing.T) {
			r, want := newRig(t, 8, 8, 8, counted, false), between(0, 200)
			if c.lost >= 0 {
				want[c.lost] = junk
			}
			r.oneByOne(c.arrive...)
			r.want(c.counts, want...)
		})
	}
}

func TestOutageLongerThanTheRingLosesNoMore(t *testing.T) {
	r := newRig(t, 4, 4, 8, counted, false)
	r.oneByOne(slices.Concat(between(0, 3), between(1000, 1050))...)
	r.want(Counts{Placed: 53, Missing: 997, Moved: 9}, slices.Concat(between(0, 3), slices.Repeat([]int{junk}, 997), between(1000, 1050))...)
}

func TestLateStartBeginsAtItsPacket(t *testing.T) {
	first := uint64(100)
	r := newRig(t, 4, 4, 1, numbering{Bits: 32, Step: 1, First: &first}, false)
	r.oneByOne(99, 110, 111, 112)
	if _, skipped := r.Origin(); skipped != 10 {
		t.Errorf("skipped %d packets", skipped)
	}
	r.want(Counts{Placed: 3, Late: 1}, 110, 111, 112)
}

func TestRestartIsNoticed(t *testing.T) {
	r := newRig(t, 4, 4, 4, counted, false)
	r.oneByOne(1e6, 1e6+1)
	r.oneByOne(between(0, restartAfter-1)...)
	early := r.Broken()
	r.oneByOne(restartAfter)
	if early != nil || r.Broken() == nil {
		t.Errorf("restarted: %v, then %v", early, r.Broken())
	}
}

func TestFinishOnAFullRingDropsTheRest(t *testing.T) {
	r := newRig(t, 2, 4, 4, counted, true)
	r.stalled = true
	r.oneByOne(between(0, 50)...)
	r.posted = nil
	r.Stop()
	if n, err := r.Finish(); n != 4*packetSize || err != nil || r.Placed != 8 || r.Dropped != 42 {
		t.Errorf("%d bytes, %v, %+v", n, err, r.Counts)
	}
}

func TestCopyToRingAtAnyAlignment(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		src := make([]byte, rapid.IntRange(0, 700).Draw(t, "length"))
		for i := range src {
			src[i] = byte(i%251 + 1)
		}
		offset := rapid.IntRange(0, 130).Draw(t, "offset")
		got, want := make([]byte, 900), make([]byte, 900)
		copyToRing(got[offset:][:len(src)], src)
		copy(want[offset:], src)
		if !bytes.Equal(got, want) {
			t.Fatalf("got %x", got)
		}
	})
}
