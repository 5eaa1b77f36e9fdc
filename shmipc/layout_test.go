//go:build linux

package shmipc

import (
	"encoding/binary"
	"slices"
	"sync/atomic"
	"testing"
	"unsafe"

	"pgregory.net/rapid"
)

// Processes of different releases share segments, so a change to any of these
// figures needs a new layoutVersion.
func TestLayoutOfVersion2(t *testing.T) {
	l := newLayout(Geometry{Align: 64, Members: 128, Services: 256, Slots: 256, MaxBatch: 32, Nodes: 512, Blocks: 4096, BlockSize: 4096})
	if want := (offsets{256, 65792, 67840, 133376, 137472, 138496, 139776, 405504, 17182720}); l.at != want {
		t.Errorf("the regions are at %+v, want %+v", l.at, want)
	}
	var n node
	var m member
	got := []uintptr{
		uintptr(binary.Size(header{})), unsafe.Sizeof(n), unsafe.Offsetof(n.request), unsafe.Offsetof(n.reply), unsafe.Offsetof(n.inline),
		unsafe.Sizeof(m), unsafe.Offsetof(m.requests), unsafe.Offsetof(m.watched), unsafe.Offsetof(m.replies),
		uintptr(newNodeState(1, 2, phaseDone) | flagAsleep), uintptr(newServiceEntry(1, 2)),
	}
	if want := []uintptr{headerSize, 512, 8, 40, 128, 384, 128, 132, 256, 1<<36 | 2<<8 | 7, 1<<32 | 2}; !slices.Equal(got, want) {
		t.Errorf("sizes and offsets are %v, want %v", got, want)
	}
}

func TestEveryChangedHeaderBitIsRefused(t *testing.T) {
	l := newLayout(small.withDefaults())
	if got, err := parseHeader(l.header(), int64(l.at.End)); err != nil || got != l {
		t.Fatalf("got %+v, %v", got, err)
	}
	for bit := range 8 * headerSize {
		raw := l.header()
		raw[bit/8] ^= 1 << (bit % 8)
		if _, err := parseHeader(raw, 1<<40); err == nil {
			t.Errorf("bit %d went unnoticed", bit)
		}
	}
}

func TestBitmapAgainstAModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		total := rapid.SampledFrom([]int{1, 7, 255, 257, 1000, 4099}).Draw(t, "total")
		b := newBitmap(make([]atomic.Uint64, bitmapWords(total)), total)
		model := make([]memberID, total)
		held := map[memberID][]run{}
		available := func(owner memberID, r run) bool {
			for i := r.first >> b.shift << b.shift; i < min(roundUp(r.first+r.count, 1<<b.shift), total); i++ {
				if model[i] != 0 && (model[i] != owner || i >= r.first && i < r.first+r.count) {
					return false
				}
			}
			return true
		}
		mark := func(owner memberID, runs ...run) {
			for _, r := range runs {
				copy(model[r.first:], slices.Repeat([]memberID{owner}, r.count))
			}
		}
		owners, units := rapid.SampledFrom([]memberID{1, 2, 3}), rapid.IntRange(0, total-1)
		t.Repeat(map[string]func(*rapid.T){
			"take": func(t *rapid.T) {
				owner, count := owners.Draw(t, "owner"), 1+units.Draw(t, "count")
				first, ok := b.take(owner, count, units.Draw(t, "hint"), units.Draw(t, "start"))
				if r := (run{first, count}); ok {
					if first+count > total || !available(owner, r) {
						t.Fatalf("took %v", r)
					}
					mark(owner, r)
					held[owner] = append(held[owner], r)
				}
				for first := 0; !ok && first+count <= total; first++ {
					if available(owner, run{first, count}) {
						t.Fatalf("missed the room at %d", first)
					}
				}
			},
			"release": func(t *rapid.T) {
				if owner := owners.Draw(t, "owner"); len(held[owner]) > 0 {
					b.release(owner, held[owner][0])
					mark(0, held[owner][0])
					held[owner] = held[owner][1:]
				}
			},
			"reclaim": func(t *rapid.T) {
				owner := owners.Draw(t, "owner")
				kept := len(held[owner]) / 2
				b.releaseAll(owner, held[owner][:kept])
				mark(0, held[owner][kept:]...)
				held[owner] = held[owner][:kept]
			},
			"": func(t *rapid.T) {
				var surplus [4]int
				b.holders(func(owner memberID, units int) { surplus[owner] += units })
				for _, owner := range model {
					surplus[owner]--
				}
				if [3]int(surplus[1:]) != [3]int{} {
					t.Fatalf("the counts are off by %v", surplus[1:])
				}
			},
		})
	})
}
