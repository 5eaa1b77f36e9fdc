package rxe

// A slot belongs to the producer until it stores the producer index past it,
// and then to the consumer until that stores the consumer index past it. Go's
// atomic stores and loads give the release and acquire that this needs.

import (
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider/rxe/rxeabi"
	"github.com/goverbs/goverbs/uverbs/work"
)

var (
	ringHeaderSize = len(abi.Bytes(&rxeabi.Queue{}))
	sendHeaderSize = len(abi.Bytes(&rxeabi.SendWQE{}))
	recvHeaderSize = len(abi.Bytes(&rxeabi.RecvWQE{}))
	sgeSize        = len(abi.Bytes(&rxeabi.SGE{}))
)

// ring is a mapped queue. Indices are kept masked, so it holds mask entries.
type ring struct {
	mem    []byte
	header *rxeabi.Queue
	shift  uint32
	mask   uint32
}

// mapRing maps a ring that must have room for count slots of slotSize bytes.
func mapRing(device *ioctl.Device, info rxeabi.MapInfo, count, slotSize int) (ring, error) {
	mem, err := device.Mmap(int64(info.Offset), int(info.Size), unix.PROT_READ|unix.PROT_WRITE)
	if err != nil {
		return ring{}, fmt.Errorf("map a ring of %d bytes: %w", info.Size, err)
	}
	header := abi.At[rxeabi.Queue](mem, 0)
	r := ring{mem: mem, header: header, shift: header.Log2ElemSize, mask: header.IndexMask}
	if int(r.mask) < count || 1<<r.shift < slotSize || ringHeaderSize+(int(r.mask)+1)<<r.shift > len(mem) {
		err := fmt.Errorf("the kernel's ring has %d slots of %d bytes in %d bytes, where %d of %d are needed",
			r.mask, 1<<r.shift, len(mem), count, slotSize)
		return ring{}, errors.Join(err, device.Munmap(mem))
	}
	return r, nil
}

func (r *ring) unmap(device *ioctl.Device) error {
	mem := r.mem
	*r = (ring{})
	if mem == nil {
		return nil
	}
	return device.Munmap(mem)
}

func (r *ring) slot(index uint32) []byte {
	start := ringHeaderSize + int(index)<<r.shift
	return r.mem[start : start+1<<r.shift]
}

func (r *ring) next(index uint32) uint32 { return (index + 1) & r.mask }
func (r *ring) producer() uint32         { return atomic.LoadUint32(&r.header.ProducerIndex) & r.mask }
func (r *ring) consumer() uint32         { return atomic.LoadUint32(&r.header.ConsumerIndex) & r.mask }
func (r *ring) produced(index uint32)    { atomic.StoreUint32(&r.header.ProducerIndex, index) }
func (r *ring) consumed(index uint32)    { atomic.StoreUint32(&r.header.ConsumerIndex, index) }

// putList writes a scatter or gather list after a slot's header.
func putList(dma *rxeabi.DMA, body []byte, list []work.Local) {
	var count, length uint32
	for _, local := range list {
		if local.Length == 0 {
			continue // the kernel would check its key
		}
		*abi.At[rxeabi.SGE](body, int(count)*sgeSize) = rxeabi.SGE{Addr: local.Addr, Length: local.Length, LKey: local.Key}
		count++
		length += local.Length
	}
	*dma = rxeabi.DMA{Length: length, Resid: length, NumSGE: count}
}

func (r *ring) putRecv(index uint32, token token, list []work.Local) {
	slot := r.slot(index)
	wqe := abi.At[rxeabi.RecvWQE](slot, 0)
	wqe.WRID = uint64(token)
	putList(&wqe.DMA, slot[recvHeaderSize:], list)
}
