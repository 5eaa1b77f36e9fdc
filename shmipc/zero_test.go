//go:build linux

package shmipc

import (
	"bytes"
	"context"
	"math/rand/v2"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

// oneNode makes every call use the same node and blocks.
var oneNode = Geometry{Nodes: 1, Blocks: 256, BlockSize: 128}

// registerReveal serves id 2 with a handler that writes nothing, and returns all its room.
func registerReveal(t *testing.T, server *Segment) {
	t.Helper()
	check.OK(t, server.Register(2, func(_ context.Context, _, out []byte) (int, error) { return len(out), nil }))
}

// leaveBytes fills the room of a call of size bytes each way with mark.
func leaveBytes(t *testing.T, s *Segment, size int, mark byte) {
	t.Helper()
	_, err := s.Call(t.Context(), 1, bytes.Repeat([]byte{mark}, size), make([]byte, size))
	check.OK(t, err)
}

// seenInPlace returns what a call's input and output hold if nobody writes them.
func seenInPlace(t *testing.T, s *Segment, size int, skipZeroing bool) (seen []byte) {
	t.Helper()
	look := func(b []byte) { seen = append(seen, b...) }
	check.OK(t, s.CallInPlace(t.Context(), 2, InPlace{InputSize: size, OutputSize: size, Build: look, Read: look, SkipZeroing: skipZeroing}))
	return seen
}

func TestCallsStartFromZeros(t *testing.T) {
	client, server := pair(t, oneNode)
	registerReveal(t, server)
	for _, size := range []int{32, 192, 193, 16 << 10} {
		leaveBytes(t, client, size, 'x')
		out := bytes.Repeat([]byte{'?'}, size)
		_, err := client.Call(t.Context(), 2, nil, out)
		check.OK(t, err)
		if !bytes.Equal(out, make([]byte, size)) {
			t.Errorf("a handler that wrote nothing returned %.40q", out)
		}
		leaveBytes(t, client, size, 'x')
		if seen := seenInPlace(t, client, size, false); !bytes.Equal(seen, make([]byte, 2*size)) {
			t.Errorf("a call in place of %d bytes saw %d old ones", size, bytes.Count(seen, []byte{'x'}))
		}
	}
}

func TestSkipZeroingShowsNoOtherClientsBytes(t *testing.T) {
	client, server := pair(t, oneNode)
	other := mustOpen(t, client.cfg)
	registerReveal(t, server)
	random := rand.New(rand.NewPCG(5, 6))
	sawOwn := false
	for range 600 {
		size := 1 + random.IntN(1<<(5+random.IntN(10)))
		switch random.IntN(3) {
		case 0:
			leaveBytes(t, other, size, 'o')
		case 1:
			leaveBytes(t, client, size, 'c')
		default:
			seen := seenInPlace(t, client, size, true)
			if bytes.Contains(seen, []byte{'o'}) {
				t.Fatalf("a call of %d bytes saw another client's", size)
			}
			sawOwn = sawOwn || bytes.Contains(seen, []byte{'c'})
		}
	}
	if !sawOwn {
		t.Error("zeroing was never skipped")
	}
}
