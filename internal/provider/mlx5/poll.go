package mlx5

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

var statuses = map[uint8]work.Status{
	abi.MLX5SyndromeLocalLength:    work.LocalLength,
	abi.MLX5SyndromeLocalQPOp:      work.LocalQPOperation,
	abi.MLX5SyndromeLocalProt:      work.LocalProtection,
	abi.MLX5SyndromeFlush:          work.Flushed,
	abi.MLX5SyndromeMWBind:         work.WindowBind,
	abi.MLX5SyndromeBadResp:        work.BadResponse,
	abi.MLX5SyndromeLocalAccess:    work.LocalAccess,
	abi.MLX5SyndromeRemoteInvalReq: work.RemoteInvalidRequest,
	abi.MLX5SyndromeRemoteAccess:   work.RemoteAccess,
	abi.MLX5SyndromeRemoteOp:       work.RemoteOperation,
	abi.MLX5SyndromeRetryExc:       work.RetryExceeded,
	abi.MLX5SyndromeRNRRetryExc:    work.RNRRetryExceeded,
	abi.MLX5SyndromeRemoteAborted:  work.RemoteAborted,
}

// Poll finds all the ready entries before it reads any, so that one barrier
// serves the batch.
func (c *cq) Poll(into []work.Completion) (n, retired int, err error) {
	ring, first := c.ring, c.consumer
	into = into[:ring.ready(first, len(into))]
	if len(into) == 0 {
		return 0, 0, nil
	}
	readBarrier()
	for ; n < len(into); n++ {
		entry, done := ring.at(first+uint32(n)), &into[n]
		q := c.driver.qps.find(c.keyOf(entry))
		freed := notPosted
		switch kind := entry.OpOwn >> 4; {
		case q == nil:
		case kind == abi.MLX5CQEReq, kind == abi.MLX5CQEReqErr:
			freed = q.completeSend(entry, done)
		case isReceive(entry):
			freed = q.completeRecv(entry, done)
		}
		if freed == notPosted {
			err = strayEntry(entry)
			c.consumer++
			break
		}
		retired += freed
	}
	c.consumer += uint32(n)
	storeAfterReads(&c.record[abi.MLX5RecordConsumer], be32(c.consumer&mask24))
	return n, retired, err
}

// notPosted stands for the slots freed by an entry that matches no request.
const notPosted = -1

func strayEntry(entry *abi.MLX5CQE) error {
	return fmt.Errorf("the card reported a completion that matches no request (kind %d, QP %d, counter %d): see the kernel log",
		entry.OpOwn>>4, entry.SopDropQPN.Get()&mask24, entry.WQECounter.Get())
}

func (c *cq) keyOf(entry *abi.MLX5CQE) uint32 {
	if c.byIndex {
		return entry.SRQNUIdx.Get() & mask24
	}
	return entry.SopDropQPN.Get() & mask24
}

func isReceive(entry *abi.MLX5CQE) bool {
	const kinds = 1<<abi.MLX5CQERespWrImm | 1<<abi.MLX5CQERespSend | 1<<abi.MLX5CQERespSendImm |
		1<<abi.MLX5CQERespSendInv | 1<<abi.MLX5CQERespErr
	return uint16(kinds)>>(entry.OpOwn>>4)&1 != 0
}

// completeSend also frees the slots of the unsignalled sends before this one.
func (q *qp) completeSend(entry *abi.MLX5CQE, done *work.Completion) (freed int) {
	s := &q.send
	posted, retired := s.posted.Load(), s.retired.Load()
	if posted == retired {
		return notPosted
	}
	request := &s.requests[int(entry.WQECounter.Get())&(len(s.requests)-1)]
	count := request.ordinal - retired
	if count-1 >= posted-retired {
		return notPosted
	}
	*done = work.Completion{ID: request.id, Op: request.op, QPN: q.number}
	switch {
	case entry.OpOwn>>4 == abi.MLX5CQEReqErr:
		setFailure(entry, done)
	case request.op == work.OpRead:
		done.Length = entry.ByteCnt.Get()
	case request.op == work.OpCompareSwap, request.op == work.OpFetchAdd:
		done.Length = atomicSize
	}
	s.retired.Store(retired + count)
	return int(count)
}

func (q *qp) completeRecv(entry *abi.MLX5CQE, done *work.Completion) (freed int) {
	var id uint64
	var ok bool
	if q.srq != nil {
		id, ok = q.srq.retire(entry.WQECounter.Get())
	} else {
		id, ok = q.recv.retire()
		freed = 1
	}
	if !ok {
		return notPosted
	}
	*done = work.Completion{ID: id, Op: work.OpRecv, QPN: q.number}
	switch entry.OpOwn >> 4 {
	case abi.MLX5CQERespErr:
		setFailure(entry, done)
		return freed
	case abi.MLX5CQERespWrImm:
		done.Op, done.Flags, done.Imm = work.OpRecvWriteImm, work.HasImm, entry.ImmInvalPKey.Get()
	case abi.MLX5CQERespSendImm:
		done.Flags, done.Imm = work.HasImm, entry.ImmInvalPKey.Get()
	case abi.MLX5CQERespSendInv:
		done.Flags, done.Imm = work.HasInvalidate, entry.ImmInvalPKey.Get()
	}
	done.Length = entry.ByteCnt.Get()
	switch q.kind {
	case abi.QPTUD:
		setSender(entry, done)
	case abi.QPTRawPacket:
		const checked = abi.MLX5CQEL3OK | abi.MLX5CQEL4OK
		if entry.HdsIPExt&checked == checked && entry.L4HdrTypeEtc>>2&3 == abi.MLX5CQEL3IPv4 {
			done.Flags |= work.ChecksumOK
		}
	}
	return freed
}

func setSender(entry *abi.MLX5CQE, done *work.Completion) {
	if done.Flags&work.HasImm == 0 { // the two share a field
		done.PKeyIndex = uint16(entry.ImmInvalPKey.Get())
	}
	sender := entry.FlagsRQPN.Get()
	done.SourceQPN, done.SL = sender&mask24, uint8(sender>>24&0xf)
	done.SourceLID, done.PathBits = entry.SLID.Get(), entry.MLPath&0x7f
	if sender>>28&3 != 0 {
		done.Flags |= work.HasGRH
	}
}

func setFailure(entry *abi.MLX5CQE, done *work.Completion) {
	failure := abi.At[abi.MLX5ErrCQE](abi.Bytes(entry), 0)
	status, known := statuses[failure.Syndrome]
	if !known {
		status = work.General
	}
	done.Status, done.VendorError = status, uint32(failure.VendorErrSynd)
}
