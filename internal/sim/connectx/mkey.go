package connectx

import (
	"errors"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// An mkey is a memory key: a region, or a window on one. A key as programs know
// it has the mkey's number above an 8-bit variant.
type mkey struct {
	context []byte
	// translation lists the addresses of pages, or ranges of other keys.
	translation []byte
}

const (
	anyQP    = mask24
	klmSize  = 16 // an entry that names a range of another key
	mttSize  = 8  // an entry that names a page
	mttFlags = 0xff
)

func (c *Card) createKey(in, out []byte) error {
	m := &mkey{context: ifc.CreateMKeyInMemoryKeyMKeyEntry.Copy(in), translation: slices.Clone(ifc.CreateMKeyInKLMPASMTT.From(in))}
	if !ifc.MKCFree.IsSet(m.context) {
		if err := c.pds.check(ifc.MKCPD.Get32(m.context)); err != nil {
			return err
		}
	}
	_, err := c.mkeys.add(m, out)
	return err
}

// An access is who uses memory, and for what.
type access struct {
	pd, qp uint32
	right  ifc.Field // the bit that the key must have
	anyPD  bool
	depth  int // of keys within keys
}

func (a access) with(right ifc.Field) access {
	a.right = right
	return a
}

// findKey returns a valid key that the access may name.
func (c *Card) findKey(key uint32, a access) (*mkey, error) {
	m := c.mkeys.items[key>>8]
	if m == nil || ifc.MKCFree.IsSet(m.context) || ifc.MKCMKey70.Get32(m.context) != key&0xff {
		return nil, fmt.Errorf("key %#x is not valid", key)
	}
	if pd := ifc.MKCPD.Get32(m.context); pd != a.pd && !a.anyPD {
		return nil, fmt.Errorf("key %#x belongs to PD %#x, not %#x", key, pd, a.pd)
	}
	if qp := ifc.MKCQPN.Get32(m.context); qp != anyQP && qp != a.qp {
		return nil, fmt.Errorf("key %#x is bound to QP %#x", key, qp)
	}
	return m, nil
}

// authorize checks that a key allows an access to a range.
func (c *Card) authorize(s segment, a access) (*mkey, error) {
	m, err := c.findKey(s.key, a)
	if err != nil {
		return nil, err
	}
	if !a.right.IsSet(m.context) {
		return nil, fmt.Errorf("key %#x lacks the right", s.key)
	}
	start, length := ifc.MKCStartAddr.Get(m.context), ifc.MKCLen.Get(m.context)
	inside := s.addr >= start && s.addr-start <= length && s.length <= length-(s.addr-start)
	if !inside && !ifc.MKCLength64.IsSet(m.context) {
		return nil, fmt.Errorf("%d bytes at %#x are outside the %d at %#x of key %#x", s.length, s.addr, length, start, s.key)
	}
	return m, nil
}

var errUntranslated = errors.New("the key's translation names no memory there")

// visit calls f with each piece of memory behind a range of a key.
func (c *Card) visit(s segment, a access, f func(piece []byte)) error {
	if s.length == 0 {
		return nil
	}
	m, err := c.authorize(s, a)
	if err != nil {
		return err
	}
	start := ifc.MKCStartAddr.Get(m.context)
	switch ifc.MKCAccessMode10.Get(m.context) {
	case ifc.AccessModePA:
		return c.visitPhysical(s.addr, s.length, f)
	case ifc.AccessModeMTT:
		pageSize := uint64(1) << ifc.MKCLogPageSize.Get(m.context)
		return c.visitPages(m.translation, pageSize, s.addr-start+start%pageSize, s.length, f)
	case ifc.AccessModeKLMs:
		return c.visitRanges(m.translation, a, s.addr-start, s.length, f)
	}
	return errUntranslated
}

func (c *Card) visitPhysical(address, length uint64, f func([]byte)) error {
	piece := c.Bus.DMA(address, length)
	if piece == nil {
		return errUntranslated
	}
	f(piece)
	return nil
}

func (c *Card) visitPages(pages []byte, pageSize, offset, length uint64, f func([]byte)) error {
	for length > 0 {
		page, within := offset/pageSize, offset%pageSize
		if page >= uint64(len(pages)/mttSize) {
			return errUntranslated
		}
		entry := be.Uint64(pages[page*mttSize:])
		if entry == 0 {
			return errors.New("a page is not present")
		}
		n := min(length, pageSize-within)
		if err := c.visitPhysical(entry&^mttFlags+within, n, f); err != nil {
			return err
		}
		offset += n
		length -= n
	}
	return nil
}

// visitRanges goes through a window. The region under it needs only local rights.
func (c *Card) visitRanges(entries []byte, a access, offset, length uint64, f func([]byte)) error {
	a.depth++
	if a.depth > maxIndirection {
		return errors.New("keys are nested too deeply")
	}
	switch a.right {
	case ifc.MKCRR:
		a.right = ifc.MKCLR
	case ifc.MKCRW, ifc.MKCA:
		a.right = ifc.MKCLW
	}
	var ranges list
	for ; len(entries) >= klmSize; entries = entries[klmSize:] {
		ranges = append(ranges, segment{key: ifc.KLMKey.Get32(entries), addr: ifc.KLMVA.Get(entries), length: ifc.KLMBCount.Get(entries)})
	}
	return c.visitList(ranges, a, offset, length, f)
}

// invalidate ends a window at the request of a peer.
func (c *Card) invalidate(key uint32, a access) error {
	m, err := c.findKey(key, a)
	if err != nil {
		return err
	}
	if !ifc.MKCEnRinval.IsSet(m.context) {
		return fmt.Errorf("key %#x can't be invalidated by a peer", key)
	}
	ifc.MKCFree.Set(m.context, 1)
	ifc.MKCQPN.Set(m.context, anyQP)
	return nil
}
