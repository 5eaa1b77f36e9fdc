package timetest

import (
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf/capture"
)

func TestRestartFromTheUpperHalfIsNoJumpAhead(t *testing.T) {
	for _, width := range []int{2, 4, 6} {
		high := uint64(5) << (8*width - 3)
		sent := slices.Concat(packets(high, high+10), packets(0, 100))
		got, err := captureAll(t, ringtest.New(t, small), fixed(t, width), sent)
		check.Is(t, err, capture.ErrTimeUnknown, "as after a restart")
		if len(got) != 1 {
			t.Fatalf("width %d: got %d observations", width, len(got))
		}
		got[0].Want(t, joined(high, high+10))

		got = check.Must(captureAll(t, ringtest.New(t, small), stamped(width), sent))
		got[1].Want(t, joined(0, 100))
	}
}

func TestRestartBackThroughAWrapIsNoJumpAhead(t *testing.T) {
	const wrap = 1 << 48
	_, err := captureAll(t, ringtest.New(t, small), fixed(t, 6), slices.Concat(packets(wrap-50, wrap+50), packets(wrap-50, wrap-10)))
	check.Is(t, err, capture.ErrTimeUnknown, "as after a restart")
}

func TestWideNumbersAroundTheFirst(t *testing.T) {
	const wrap, high = 1 << 48, 3 << 46
	cfg := fixed(t, 6)
	cfg.Sequence.First = new(uint64)
	early := check.Must(captureAll(t, ringtest.New(t, small), cfg, packets(wrap-20, wrap+20)))[0]
	early.WantStart(t, utcStart, 0)
	early.Want(t, joined(wrap, wrap+20))

	late := check.Must(captureAll(t, ringtest.New(t, small), cfg, packets(high, high+20)))[0]
	late.WantStart(t, utcStart, high*size)
}

func TestPacketsThatChangePlacesAfterAnOutageAreKept(t *testing.T) {
	places := uint64(small.Blocks * small.BlockSize / size)
	for next := 8 + places - 2; next < 8+places+4; next++ { // around the farthest jump that is believed at once
		sent := slices.Concat(packets(0, 8), packets(next+1, next+2), packets(next, next+1), packets(next+2, next+5))
		got := check.Must(captureAll(t, ringtest.New(t, small), fixed(t, 8), sent))[0]
		gap := int(next-8) * size
		got.Want(t, slices.Concat(joined(0, 8), make([]byte, gap), joined(next, next+5)), 8*size, gap)
	}
}
