package connectx

import "bytes"

// A UAR is a page of doorbells in the BAR.
const (
	uarSize  = 1 << logAdapterPage
	firstUAR = 16
	uarCount = 8192

	cqDoorbell    = 0x20
	eqDoorbell    = 0x40
	sendDoorbells = 0x800
	sendDoorbell  = 1 << (logRegisterSize - 1) // the size of one

	mask24 = 1<<24 - 1
)

// writeUAR rings a doorbell. As on a card, one that names a queue of another
// page is ignored: that keeps processes apart.
func (c *Card) writeUAR(address uint64, data []byte) {
	page, offset := uint32(address/uarSize), address%uarSize
	switch {
	case offset == eqDoorbell && len(data) >= 4:
		value := be.Uint32(data)
		if e := c.eqs.items[value>>24]; e != nil && e.uar == page {
			e.arm(value & mask24)
		}
	case len(data) < 8:
	case offset == cqDoorbell:
		const solicitedOnly = 1 << 24
		value := be.Uint32(data)
		if q := c.cqs.items[be.Uint32(data[4:])&mask24]; q != nil && q.uar == page {
			q.arm(value&mask24, value&solicitedOnly != 0)
		}
	case offset >= sendDoorbells:
		c.writeSendDoorbell(page, address, data)
	}
}

// writeSendDoorbell takes the first 8 bytes of a WQE, or with BlueFlame all of it.
func (c *Card) writeSendDoorbell(page uint32, address uint64, data []byte) {
	offset := address % sendDoorbell
	register := address - offset
	if offset == 0 {
		delete(c.blueFlame, register)
		number := be.Uint32(data[4:]) >> 8
		q, ok := c.queues.items[number].(interface{ sender() *sendQueue })
		if !ok || q.sender() == nil || q.sender().uar != page {
			c.logf("UAR %d has no send queue %#x to ring", page, number)
			return
		}
		c.blueFlame[register] = q.sender()
		q.sender().ring(be.Uint16(data[1:]))
	} else if s := c.blueFlame[register]; s != nil {
		s.compareCopy(int(offset), data)
	}
}

// compareCopy checks a part of BlueFlame's copy against the WQE in the ring, which
// is the one that ran. A card may run either, so they must be the same.
func (s *sendQueue) compareCopy(offset int, data []byte) {
	w := s.latest
	if w == nil || w.index != s.rung || offset+len(data) > len(w.bytes) || bytes.Equal(w.bytes[offset:][:len(data)], data) {
		return
	}
	// The kernel tests write combining with NOPs that only their copy asks a completion for.
	if w.isNOP() {
		if s.card.WriteCombining {
			s.complete(w, 0)
		}
		return
	}
	s.card.logf("queue %#x: BlueFlame's copy of WQE %d differs from the ring at byte %d", s.number, w.index, offset)
	s.owner.abort()
}
