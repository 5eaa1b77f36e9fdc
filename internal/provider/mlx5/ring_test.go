package mlx5

// These tests write CQEs by hand, for what the stand-in card can't be made to do.

import (
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

// newShared returns a queue pair with the receives 10, 11 and 12 in the first
// slots of its SRQ, and its CQ, whose next entry is at index.
func newShared(t *testing.T, index uint32) (*qp, *cq) {
	// Mapped like the real ones, so that the race detector leaves them alone.
	mem, err := mapRing(4096)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unmapRing(mem) })
	c := &cq{driver: &driver{}, ring: view[mlx5abi.CQE](mem[:4*mlx5abi.CQESize]), record: abi.At[record](mem, 1024), consumer: index}
	for i := range c.ring {
		c.ring[i].OpOwn = mlx5abi.CQEInvalid << 4
	}
	s := &srq{record: abi.At[record](mem, 2048), ring: make([]segment, 8), stride: 2, slots: make([]srqSlot, 4), room: 3}
	for slot := range uint16(3) {
		s.link(slot + 1)
	}
	for id := range uint64(3) {
		if _, err := s.PostRecv([]work.Recv{{ID: 10 + id, Local: []work.Local{{Addr: 0x1000 * id, Length: 64, Key: 7}}}}); err != nil {
			t.Fatal(err)
		}
	}
	q := &qp{kind: abi.QPTRC, number: 5, key: 5, srq: s}
	q.send.requests = make([]sendRequest, 1)
	c.driver.qps.add(q)
	return q, c
}

func entryOf(kind uint8, qpn uint32, counter uint16) mlx5abi.CQE {
	entry := mlx5abi.CQE{OpOwn: kind << 4}
	entry.SopDropQPN.Set(qpn)
	entry.WQECounter.Set(counter)
	return entry
}

func pollIDs(t *testing.T, c *cq) (ids []uint64) {
	t.Helper()
	got := make([]work.Completion, 4)
	n, _, err := c.Poll(got)
	if err != nil {
		t.Error(err)
	}
	for _, done := range got[:n] {
		ids = append(ids, done.ID)
	}
	return ids
}

// A slot that is filled again while the card still counts its old entry can
// overrun the CQ.
func TestEntryIsReleasedBeforeItsSharedSlot(t *testing.T) {
	for name, take := range map[string]func(*qp, *cq){
		"poll":  func(_ *qp, c *cq) { pollIDs(t, c) },
		"clean": func(q *qp, c *cq) { c.clean(q) },
	} {
		q, c := newShared(t, 0)
		c.ring.put(0, entryOf(mlx5abi.CQERespSend, 5, 1))
		q.srq.mu.Lock() // holds up the freeing of the slot
		done := make(chan struct{})
		go func() { take(q, c); close(done) }()
		for deadline := time.Now().Add(30 * time.Second); atomic.LoadUint32(&c.record[mlx5abi.RecordConsumer]) != be32(1); time.Sleep(time.Millisecond) {
			if time.Now().After(deadline) {
				t.Errorf("%s frees the slot first", name)
				break
			}
		}
		q.srq.mu.Unlock()
		<-done
		if q.srq.room != 1 {
			t.Errorf("%s freed %d slots", name, q.srq.room)
		}
	}
}

func TestPageFaultPostsASharedReceiveAgain(t *testing.T) {
	q, c := newShared(t, 0)
	fault := entryOf(mlx5abi.CQERespErr, 5, 1)
	failure := abi.At[mlx5abi.ErrCQE](abi.Bytes(&fault), 0)
	failure.Syndrome, failure.VendorErrSynd = mlx5abi.SyndromeRemoteAborted, mlx5abi.VendorSyndromePageFault
	c.ring.put(0, fault)
	c.ring.put(1, entryOf(mlx5abi.CQERespSend, 5, 0))
	if ids := pollIDs(t, c); !slices.Equal(ids, []uint64{10}) {
		t.Errorf("polled %v, want only the receive after the fault", ids)
	}
	s := q.srq
	if posted := be32(s.record[mlx5abi.RecordRecv]); posted != 4 || s.room != 1 || !slices.Equal(s.scatterList(3), s.scatterList(1)) {
		t.Errorf("%d were posted, %d have room, and the new slot holds %x", posted, s.room, s.scatterList(3))
	}
	c.ring.put(2, entryOf(mlx5abi.CQERespSend, 5, 3))
	if ids := pollIDs(t, c); !slices.Equal(ids, []uint64{11}) {
		t.Errorf("polled %v, want the receive that faulted", ids)
	}
}

func TestConsumerIndexWraps(t *testing.T) {
	for _, last := range []uint32{1<<24 - 1, 1<<32 - 1} {
		_, c := newShared(t, last)
		for i := range uint32(3) {
			c.ring.put(last+i, entryOf(mlx5abi.CQERespSend, 5, uint16(i)))
		}
		if ids, index := pollIDs(t, c), be32(c.record[mlx5abi.RecordConsumer]); !slices.Equal(ids, []uint64{10, 11, 12}) || index != 2 {
			t.Errorf("from %#x: polled %v, and the record holds %#x", last, ids, index)
		}
	}
}

func TestStrayEntryIsAnErrorAndIsSkipped(t *testing.T) {
	for name, stray := range map[string]mlx5abi.CQE{
		"unknown queue pair": entryOf(mlx5abi.CQERespSend, 6, 0),
		"unknown kind":       entryOf(9, 5, 0),
		"no send queue":      entryOf(mlx5abi.CQEReq, 5, 0),
		"free slot":          entryOf(mlx5abi.CQERespSend, 5, 3),
		"no such slot":       entryOf(mlx5abi.CQERespSend, 5, 4),
	} {
		_, c := newShared(t, 0)
		c.ring.put(0, entryOf(mlx5abi.CQERespSend, 5, 0))
		c.ring.put(1, stray)
		c.ring.put(2, entryOf(mlx5abi.CQERespSend, 5, 2))
		got := make([]work.Completion, 4)
		if n, _, err := c.Poll(got); n != 1 || got[0].ID != 10 || err == nil || !strings.Contains(err.Error(), "matches no request") {
			t.Errorf("%s: polled %v, %v", name, got[:n], err)
		}
		if ids := pollIDs(t, c); !slices.Equal(ids, []uint64{12}) {
			t.Errorf("%s: then polled %v", name, ids)
		}
	}
}
