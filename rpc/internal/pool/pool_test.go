package pool

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func TestSlabsNeverLendAByteTwice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := Slabs{BlockSize: rapid.SampledFrom([]int{1, 10, 64}).Draw(t, "block")}
		live := map[*Region]bool{}
		var held []Span
		free := func() (blocks int) {
			for region := range live {
				blocks += len(region.Bytes) / p.BlockSize
			}
			for _, s := range held {
				blocks -= (s.Length + p.BlockSize - 1) / p.BlockSize
			}
			return blocks
		}
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				region := &Region{Bytes: make([]byte, p.BlockSize*rapid.IntRange(1, MaxSlabBlocks).Draw(t, "blocks"))}
				region.Free = func() error { delete(live, region); return nil }
				live[region] = true
				p.Add(region)
			},
			"take": func(t *rapid.T) {
				size := rapid.IntRange(1, 80*p.BlockSize).Draw(t, "size")
				s := p.Take(size)
				if (s.Length == 0) != (free() == 0) || s.Length > size {
					t.Fatalf("asked for %d bytes with %d blocks free, and got %d", size, free(), s.Length)
				}
				for _, other := range held {
					if other.Region == s.Region && other.Offset < s.Offset+s.Length && s.Offset < other.Offset+other.Length {
						t.Fatalf("%v overlaps %v", s, other)
					}
				}
				if s.Length > 0 {
					clear(s.Bytes())
					held = append(held, s)
				}
			},
			"give": func(t *rapid.T) {
				if len(held) > 0 {
					i := rapid.IntRange(0, len(held)-1).Draw(t, "which")
					held[i].Give()
					held = slices.Delete(held, i, i+1)
				}
			},
			"trim": func(t *rapid.T) {
				if p.Trim() != nil || slices.ContainsFunc(held, func(s Span) bool { return !live[s.Region] }) {
					t.Fatal("a slab was freed while in use")
				}
			},
		})
	})
}

func TestSemaphoreKeepsItsReserveForThoseWhoHoldNothing(t *testing.T) {
	s := Semaphore{Limit: 10, Reserve: 4}
	granted := make(chan string, 4)
	holder := func(name string) *Holder { return &Holder{Granted: func() { granted <- name }} }
	greedy, modest := holder("greedy"), holder("modest")
	late := holder("late")
	if !s.Acquire(greedy, 6) || s.Acquire(greedy, 1) || !s.Acquire(modest, 4) || s.Acquire(late, 3) || !s.Contended() {
		t.Fatal("the reserve went to the wrong holders")
	}
	s.Release(modest, 4)
	if name := <-granted; name != "late" || s.Used() != 9 {
		t.Fatalf("%s went first, and %d are used", name, s.Used())
	}
	s.Release(greedy, 6)
	if name := <-granted; name != "greedy" || s.Withdraw(greedy) {
		t.Fatalf("%s went next", name)
	}
	if s.Acquire(modest, 11) {
		t.Fatal("more than the limit was granted beside others")
	}
	s.Release(greedy, 1)
	s.Release(late, 3)
	check.Eventually(t, "more than the limit goes alone", func() bool { return len(granted) == 1 && s.Used() == 11 })
}

func TestSemaphoreLeavesItsReserveToThoseWhoHoldLittle(t *testing.T) {
	s := Semaphore{Limit: 1024, Reserve: 128}
	var greedy, poller Holder
	if !s.Acquire(&greedy, 896) || !s.Acquire(&poller, 1) || !s.Acquire(&poller, 1) || s.Acquire(&greedy, 1) {
		t.Error("one long call has cost a connection its part of the reserve")
	}
}
