package rxe

import (
	"errors"
	"runtime"
	"sync"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/rxe/rxeabi"
	"github.com/goverbs/goverbs/uverbs/work"
)

// sharedQueue is an SRQ. Its receives complete in any order and on several
// CQs, so their ids are kept in places that a free list hands out.
type sharedQueue struct {
	driver   *driver
	handle   uint32
	index    uint32 // in the queueTable
	slotSize int
	ring     ring
	lost     error // why there is no ring, after a failed Resize

	mu     sync.Mutex
	places []sharedPlace
	free   []uint32
}

type sharedPlace struct {
	id     uint64
	posted bool
}

func (d *driver) CreateSRQ(request ioctl.SRQRequest, _ provider.CQ) (provider.SRQ, error) {
	var reply rxeabi.CreateSRQResp
	handle, err := d.device.CreateSRQ(request, ioctl.Private{Out: abi.Bytes(&reply)})
	if err != nil {
		return nil, err
	}
	srq := &sharedQueue{driver: d, handle: handle, slotSize: recvHeaderSize + int(request.MaxSGE)*sgeSize}
	srq.index = d.queues.add(&queue{srq: srq})
	if srq.ring, err = mapRing(d.device, reply.MI, int(request.MaxWR), srq.slotSize); err != nil {
		return nil, errors.Join(err, srq.Close())
	}
	srq.grow(int(request.MaxWR))
	return srq, nil
}

func (srq *sharedQueue) Handle() uint32 { return srq.handle }
func (*sharedQueue) Number() uint32     { return 0 }

func (srq *sharedQueue) grow(depth int) {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	for len(srq.places) < depth {
		srq.free = append(srq.free, uint32(len(srq.places)))
		srq.places = append(srq.places, sharedPlace{})
	}
}

func (srq *sharedQueue) PostRecv(requests []work.Recv) (int, error) {
	if srq.lost != nil {
		return 0, srq.lost
	}
	srq.mu.Lock()
	defer srq.mu.Unlock()
	n := min(len(requests), len(srq.free))
	index := srq.ring.producer()
	for i := range requests[:n] {
		place := srq.free[len(srq.free)-1-i]
		srq.places[place] = sharedPlace{id: requests[i].ID, posted: true}
		srq.ring.putRecv(index, makeToken(srq.index, place), requests[i].Local)
		index = srq.ring.next(index)
	}
	srq.free = srq.free[:len(srq.free)-n]
	srq.ring.produced(index)
	if n < len(requests) {
		return n, work.ErrQueueFull
	}
	return n, nil
}

func (srq *sharedQueue) retire(place uint32) (request entry, known bool) {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	if int(place) >= len(srq.places) || !srq.places[place].posted {
		return entry{}, false
	}
	srq.places[place].posted = false
	srq.free = append(srq.free, place)
	return entry{id: srq.places[place].id, op: work.OpRecv}, true
}

func (srq *sharedQueue) Resize(depth int) error {
	device := srq.driver.device
	// This reply alone goes to an address inside the request.
	info := new(rxeabi.MapInfo)
	var pinner runtime.Pinner
	pinner.Pin(info)
	defer pinner.Unpin()
	private := &rxeabi.ModifySRQ{MmapInfoAddr: abi.Address(abi.Bytes(info))}
	request := abi.ModifySRQ{SRQHandle: srq.handle, AttrMask: abi.SRQMaxWR, MaxWR: uint32(depth)}
	if err := device.ModifySRQ(request, ioctl.Private{In: abi.Bytes(private)}); err != nil {
		return err
	}
	unmapErr := srq.ring.unmap(device)
	srq.ring, srq.lost = mapRing(device, *info, depth, srq.slotSize)
	if srq.lost == nil {
		srq.grow(depth)
	}
	return errors.Join(srq.lost, unmapErr)
}

func (srq *sharedQueue) SetLimit(limit int) error {
	request := abi.ModifySRQ{SRQHandle: srq.handle, AttrMask: abi.SRQLimit, SRQLimit: uint32(limit)}
	// rxe insists on its part of the request, although only a resize uses it.
	return srq.driver.device.ModifySRQ(request, ioctl.Private{In: abi.Bytes(&rxeabi.ModifySRQ{})})
}

func (srq *sharedQueue) Close() error {
	device := srq.driver.device
	srq.driver.queues.remove(srq.index)
	return errors.Join(device.Destroy(abi.ObjectSRQ, srq.handle), srq.ring.unmap(device))
}
