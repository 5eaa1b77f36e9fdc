package connectx

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// A UMR WQE changes a memory key. With it the kernel registers memory, and a
// program binds and invalidates windows. It has a control segment of its own,
// a key's context, and then the translation or a pointer to that.
const (
	umrControlSize = 48
	umrHeaderSize  = umrControlSize + 64

	umrInline       = 1 << 7
	umrMustBeInUse  = 1 << 6
	umrMustBeFree   = 1 << 5
	umrHasOffset    = 1 << 4
	umrMustBeOurs   = 1 << 3
	maxTranslations = 64 << 20 // bytes, enough for 32 GiB of small pages
)

// umrFields are those that the bits of a UMR's mask select.
var umrFields = map[uint64]ifc.Field{
	ifc.MaskLen: ifc.MKCLen, ifc.MaskPageSize: ifc.MKCLogPageSize, ifc.MaskStartAddr: ifc.MKCStartAddr,
	ifc.MaskPD: ifc.MKCPD, ifc.MaskEnRinval: ifc.MKCEnRinval, ifc.MaskKey: ifc.MKCMKey70, ifc.MaskQPN: ifc.MKCQPN,
	ifc.MaskLR: ifc.MKCLR, ifc.MaskLW: ifc.MKCLW, ifc.MaskRR: ifc.MKCRR, ifc.MaskRW: ifc.MKCRW, ifc.MaskA: ifc.MKCA,
	ifc.MaskFree: ifc.MKCFree,
}

func (q *qp) modifyKey(w *wqe) *fault {
	body := w.body()
	if len(body) < umrHeaderSize {
		return &fault{ifc.SyndromeLocalQPOpErr, errors.New("a UMR is too short")}
	}
	key := ifc.WQECtrlSegImm.Get32(w.bytes)
	m := q.card.mkeys.items[key>>8]
	err := q.mayModify(m, ifc.WQEUMRCtrlSegFlags.Get(body))
	if err == nil {
		err = q.translate(m, body)
	}
	if err != nil {
		return &fault{ifc.SyndromeMWBindErr, fmt.Errorf("change key %#x: %w", key, err)}
	}
	mask := ifc.WQEUMRCtrlSegMKeyMask.Get(body)
	for bit, field := range umrFields {
		if mask&bit != 0 {
			field.Set(m.context, field.Get(body[umrControlSize:]))
		}
	}
	return nil
}

func (q *qp) mayModify(m *mkey, flags uint64) error {
	if m == nil || !ifc.MKCUMREn.IsSet(m.context) {
		return errors.New("there is no such key that a WQE may change")
	}
	free := ifc.MKCFree.IsSet(m.context)
	switch {
	case q.kind != ifc.ServiceRegUMR && ifc.MKCPD.Get32(m.context) != q.access().pd:
		return errors.New("it belongs to another PD")
	case flags&umrMustBeFree != 0 && !free:
		return errors.New("it is in use")
	case flags&umrMustBeInUse != 0 && free:
		return errors.New("it is not in use")
	case flags&umrMustBeOurs != 0 && !free && ifc.MKCQPN.Get32(m.context) != q.number:
		return errors.New("it is not bound to this QP")
	}
	return nil
}

// translate stores the part of a key's translation that a UMR brings.
func (q *qp) translate(m *mkey, body []byte) error {
	flags := ifc.WQEUMRCtrlSegFlags.Get(body)
	size := ifc.WQEUMRCtrlSegXltOctowords.Get(body) * segmentSize
	if size == 0 {
		return nil
	}
	var offset uint64
	if flags&umrHasOffset != 0 {
		offset = (ifc.WQEUMRCtrlSegXltOffset4716.Get(body)<<16 | ifc.WQEUMRCtrlSegXltOffset.Get(body)) * segmentSize
	}
	// The driver pads a translation to whole blocks.
	room := (ifc.MKCTranslationsOctwordSize.Get(m.context)*segmentSize + blockSize - 1) &^ (blockSize - 1)
	if offset+size > min(room, maxTranslations) {
		return errors.New("the translation is too long for it")
	}
	data := body[umrHeaderSize:]
	if flags&umrInline == 0 {
		// Linux 5.10 gathers with a key of another PD than its QP's.
		a := q.access()
		a.anyPD = q.kind == ifc.ServiceRegUMR
		var err error
		if data, err = q.card.gather(list{parseSegment(data)}, a, 0, size); err != nil {
			return err
		}
	}
	if missing := int(offset+size) - len(m.translation); missing > 0 {
		m.translation = append(m.translation, make([]byte, missing)...)
	}
	copy(m.translation[offset:][:size], data)
	return nil
}
