//go:build linux

package shmipc

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func TestTruncationIsAnErrorNotAFault(t *testing.T) {
	if raceDetector {
		t.Skip("atomics then run in the detector's own code, where a fault is fatal")
	}
	for _, keep := range []func(*Segment) uint64{
		func(*Segment) uint64 { return 0 },
		func(s *Segment) uint64 { return s.at.Data },
	} {
		client, server := pair(t, small)
		other := mustOpen(t, client.cfg)
		mustEcho(t, client, 1)
		check.OK(t, os.Truncate(pathOf(client.cfg), int64(keep(client))))
		check.Is(t, receive(t, callAsync(t.Context(), client, 1, 5000)), ErrCorrupt)
		check.Is(t, other.CallBatch(t.Context(), []Call{{ID: 1, Input: make([]byte, 5000)}}), ErrCorrupt)
		check.Is(t, client.Err(), ErrCorrupt)
		_, err := Inspect(client.cfg.Dir, testName)
		check.Is(t, err, ErrCorrupt)
		if keep(client) == 0 {
			receive(t, server.Done())
			check.Is(t, server.Register(2, echo), ErrCorrupt)
		}
	}
}

func TestOverwrittenSuperblockEndsTheSegment(t *testing.T) {
	client, server := pair(t, small)
	stuck := newBlocker(t)
	check.OK(t, server.Register(2, stuck.handle))
	result := callAsync(t.Context(), client, 2, 0)
	receive(t, stuck.entered)
	client.mem[20] ^= 1
	check.Is(t, receive(t, result), ErrCorrupt)
	receive(t, server.Done())
	stuck.release()
	check.OK(t, errors.Join(client.Close(), server.Close()))
	check.OK(t, mustOpen(t, client.cfg).Register(2, echo))
}

func TestFalseSizesAreRefused(t *testing.T) {
	client, server := pair(t, small)
	for _, r := range []request{
		{inputSize: inlineSize + 1}, {outputRoom: 1 << 31}, {inputSize: 1<<32 - 1, outputRoom: 1<<32 - 1},
		{firstBlock: uint32(small.Blocks), blocks: 1}, {firstBlock: 1<<32 - 1, blocks: 2}, {blocks: 1, inputSize: 1025},
	} {
		n := &client.nodes[0]
		r.id = 1
		n.request = r
		n.state.Store(uint64(newNodeState(client.id, server.id, phaseRequested) | flagAsleep))
		client.list(server.id, 0)
		server.self.requests.notify()
		check.Eventually(t, "the server answers", func() bool { return n.load().phase() == phaseDone })
		if n.reply.outcome != outcomeBadRequest {
			t.Errorf("%+v was answered with %+v", r, n.reply)
		}
	}
	for _, r := range []reply{{outcomeOK, 9}, {outcomeFailed, inlineSize + 1}, {0, 0}, {99, 0}} {
		f := flight{server: server.id, node: &client.nodes[0], output: make([]byte, 8)}
		f.node.reply = r
		_, err := client.collect(&f, nil, make([]byte, 8), nil)
		check.Is(t, err, ErrCorrupt)
	}
}

// scribbled writes a patch anywhere outside the header and data blocks of a
// segment in use. Every operation must then return, and write only within the
// caller's buffer. Once all have closed the segment, its name must work again.
// It reports whether a call noticed the patch.
func scribbled(t *testing.T, offset uint32, patch []byte) (noticed bool) {
	cfg := testConfig(t, Geometry{Members: 3, Services: 4, Slots: 2, Nodes: 4, Blocks: 8, BlockSize: 512})
	cfg.Timeout = 5 * time.Millisecond
	open := func() *Segment {
		s, err := Open(context.WithoutCancel(t.Context()), testName, Config{Dir: cfg.Dir, Geometry: cfg.Geometry})
		check.OK(t, err)
		return s
	}
	client, server := open(), open()
	check.OK(t, server.Register(1, echo))
	mustEcho(t, client, 1)
	control := client.mem[headerSize : client.at.Nodes+4*nodeSize]
	scribble := func([]byte) { copy(control[int(offset)%len(control):], patch) }

	ended := make(chan error)
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Millisecond)
		defer cancel()
		buffer := bytes.Repeat([]byte{0xee}, 1000)
		calls := []Call{
			{ID: 1, Input: make([]byte, 900), Output: buffer[:900]},
			{ID: 1, InPlace: &InPlace{Build: scribble}},
		}
		batchErr := client.CallBatch(ctx, calls)
		if calls[0].N > 900 || bytes.Count(buffer[900:], []byte{0xee}) != 100 {
			t.Errorf("an output of %d bytes overran its buffer of 900", calls[0].N)
		}
		scribble(nil)
		inPlaceErr := client.CallInPlace(ctx, 1, InPlace{InputSize: 900, OutputSize: 900, SkipZeroing: true})
		for _, err := range []error{batchErr, inPlaceErr} {
			noticed = noticed || errors.Is(err, ErrCorrupt) || errors.Is(err, ErrUnknownID)
		}
		_, _ = client.Register(2, echo), server.Withdraw(1)
		_, _ = Inspect(cfg.Dir, testName)
		server.reap()
		if s, err := Open(t.Context(), testName, cfg); err == nil {
			_, _ = s.Call(t.Context(), 2, nil, nil)
			_ = s.Close()
		}
		ended <- errors.Join(client.Close(), server.Close())
	}()
	check.OK(t, receive(t, ended))

	fresh := open()
	check.OK(t, fresh.Register(1, echo))
	mustEcho(t, fresh, 1)
	check.OK(t, fresh.Close())
	return noticed
}

func TestScribblesStayInTheSegment(t *testing.T) {
	noticed := 0
	random := rand.New(rand.NewPCG(3, 4))
	for i := range 80 {
		patch := randomBytes(byte(i), 1<<random.IntN(13))
		for j := range patch {
			patch[j] &= []byte{0, 0x07, 0xff}[i%3] // small numbers get past more checks
		}
		if scribbled(t, random.Uint32(), patch) {
			noticed++
		}
	}
	if noticed == 0 {
		t.Error("no patch struck anything in use")
	}
}

func FuzzScribble(f *testing.F) {
	f.Add(uint32(128), []byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, offset uint32, patch []byte) { scribbled(t, offset, patch) })
}

func FuzzHeader(f *testing.F) {
	f.Add(newLayout(small.withDefaults()).header(), int64(1<<30))
	f.Fuzz(func(t *testing.T, raw []byte, size int64) {
		l, err := parseHeader(raw, size)
		if err == nil && (string(l.header()) != string(raw[:headerSize]) || int64(l.at.End) > size || l.size.validate() != nil) {
			t.Errorf("accepted %x as %+v", raw, l)
		}
	})
}
