package rpc

import (
	"context"
	"errors"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestWindowNeverLendsAByteTwice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		e := &endpoint{}
		e.DataBlockSize = rapid.SampledFrom([]int{64, 1000, 8192, 1 << 20}).Draw(t, "block")
		e.dataPool.capacity = rapid.IntRange(1, 600).Draw(t, "capacity")
		w := newWindow(e, heapDomain{}, useLocal)
		var held []lease
		t.Repeat(map[string]func(*rapid.T){
			"take": func(t *rapid.T) {
				size := rapid.IntRange(1, 2*chunkSize).Draw(t, "size")
				l, ok := w.take(size)
				if !ok && len(held) == 0 || ok && (l.length == 0 || len(l.bytes()) > min(size, chunkSize)) {
					t.Fatalf("asked for %d bytes with %d leases out, and got %d", size, len(held), l.length)
				}
				for _, other := range held {
					if other.region == l.region && other.offset < l.offset+l.length && l.offset < other.offset+other.length {
						t.Fatalf("%v overlaps %v", l.span, other.span)
					}
				}
				if ok {
					held = append(held, l)
				}
			},
			"give": func(t *rapid.T) {
				if len(held) > 0 {
					i := rapid.IntRange(0, len(held)-1).Draw(t, "lease")
					w.give(held[i])
					held = append(held[:i], held[i+1:]...)
				}
			},
			"trim": func(*rapid.T) { _ = w.trim() },
		})
		if err := w.close(); err != nil || e.dataPool.inUse() != 0 {
			t.Fatalf("%d blocks are lost: %v", e.dataPool.inUse(), err)
		}
	})
}

func TestRecycledHasRoomForEverySize(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var r recycled
		size := rapid.IntRange(0, 1<<20).Draw(t, "size")
		if b := r.resize(size); len(b) != size || cap(b) != size || r.large != nil && len(*r.large) > size+size/8 {
			t.Fatalf("%d bytes came as %d", size, len(b))
		}
		r.recycle()
	})
}

func TestContextThatWasSeenToEndIsNotReused(t *testing.T) {
	var v invocation
	v.begin(now().add(time.Hour))
	unseen := v.ctx
	v.ctx.cancel(Canceled)
	if v.begin(now().add(time.Hour)); v.ctx != unseen || v.ctx.Err() != nil {
		t.Fatal("a context that nobody watched was not made as new")
	}
	child, cancel := context.WithCancel(v.ctx)
	defer cancel()
	v.ctx.cancel(Canceled)
	v.begin(now().add(time.Millisecond))
	<-child.Done()
	<-v.ctx.Done()
	if !errors.Is(unseen.Err(), context.Canceled) || !errors.Is(v.ctx.Err(), context.DeadlineExceeded) {
		t.Errorf("the old context has %v, and the new one %v", unseen.Err(), v.ctx.Err())
	}
}
