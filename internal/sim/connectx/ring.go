package connectx

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// A buffer is the memory of a queue, in the guest's pages. It is checked once,
// as the queue is made.
type buffer struct {
	pages   [][]byte
	logPage uint64
	start   uint64 // in the first page
}

const logAdapterPage = 12

// newBuffer finds size bytes in a list of physical addresses. The page size
// counts from 4 KiB, and the offset in 64ths of a page.
func (c *Card) newBuffer(addresses []byte, logPage, offset, size uint64) (buffer, error) {
	b := buffer{logPage: logAdapterPage + min(logPage, 31)}
	b.start = offset << (b.logPage - 6)
	pageSize := uint64(1) << b.logPage
	for covered := uint64(0); size > 0 && covered < b.start+size; covered += pageSize {
		if len(addresses) < 8 {
			return b, refuse(ifc.StatusBadInpLenErr, "a queue of %d bytes has only %d pages of %d", size, len(b.pages), pageSize)
		}
		address := be.Uint64(addresses)
		page := c.Bus.DMA(address, min(pageSize, b.start+size-covered))
		if page == nil || address%(1<<logAdapterPage) != 0 {
			return b, refuse(ifc.StatusBadParamErr, "a queue has a page at %#x, which is no page of memory", address)
		}
		b.pages = append(b.pages, page)
		addresses = addresses[8:]
	}
	return b, nil
}

// from returns the bytes from an offset to the end of its page.
func (b *buffer) from(offset uint64) []byte {
	offset += b.start
	return b.pages[offset>>b.logPage][offset&(1<<b.logPage-1):]
}

func (b *buffer) read(offset uint64, into []byte) {
	for len(into) > 0 {
		n := copy(into, b.from(offset))
		into = into[n:]
		offset += uint64(n)
	}
}

const entrySize = 64 // of a CQE and an EQE

// publish writes an entry, and last of all the word that makes it the driver's.
func (b *buffer) publish(offset uint64, entry *[entrySize]byte) {
	const last = entrySize - 4
	slot := b.from(offset)
	copy(slot, entry[:last])
	atomic.StoreUint32(word(slot[last:]), binary.NativeEndian.Uint32(entry[last:]))
}

// word lets the atomic operations reach an aligned word that the guest shares.
func word(b []byte) *uint32 { return (*uint32)(unsafe.Pointer(&b[:4][0])) }

// A record is a doorbell record: two counters that the driver keeps in memory.
type record []byte

// The counters of a record.
const (
	receivesPosted = 0
	sendsPosted    = 1
	entriesPolled  = 0 // of a CQ
)

func (c *Card) newRecord(address uint64) (record, error) {
	r := c.Bus.DMA(address, 8)
	if r == nil || address%4 != 0 {
		return nil, refuse(ifc.StatusBadParamErr, "a doorbell record is at %#x, which is no word of memory", address)
	}
	return r, nil
}

func (r record) load(counter int) uint32 {
	var b [4]byte
	binary.NativeEndian.PutUint32(b[:], atomic.LoadUint32(word(r[4*counter:])))
	return be.Uint32(b[:])
}
