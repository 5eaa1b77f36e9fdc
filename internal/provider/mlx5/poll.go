package mlx5

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

var statuses = map[uint8]work.Status{
	mlx5abi.SyndromeLocalLength:    work.LocalLength,
	mlx5abi.SyndromeLocalQPOp:      work.LocalQPOperation,
	mlx5abi.SyndromeLocalProt:      work.LocalProtection,
	mlx5abi.SyndromeFlush:          work.Flushed,
	mlx5abi.SyndromeMWBind:         work.WindowBind,
	mlx5abi.SyndromeBadResp:        work.BadResponse,
	mlx5abi.SyndromeLocalAccess:    work.LocalAccess,
	mlx5abi.SyndromeRemoteInvalReq: work.RemoteInvalidRequest,
	mlx5abi.SyndromeRemoteAccess:   work.RemoteAccess,
	mlx5abi.SyndromeRemoteOp:       work.RemoteOperation,
	mlx5abi.SyndromeRetryExc:       work.RetryExceeded,
	mlx5abi.SyndromeRNRRetryExc:    work.RNRRetryExceeded,
	mlx5abi.SyndromeRemoteAborted:  work.RemoteAborted,
}

// Poll finds all the ready entries before it reads any, so that one barrier
// serves the batch.
func (c *cq) Poll(into []work.Completion) (n, retired int, err error) {
	ring := c.ring
	first := c.consumer
	q := c.recent
	into = into[:ring.ready(first, len(into))]
	if len(into) == 0 {
		return 0, 0, nil
	}
	readBarrier()
	// Successful sends and writes of the last queue pair seen take no call.
	for ; n < len(into) && q != nil; n++ {
		entry := ring.at(first + uint32(n))
		if entry.OpOwn>>4 != mlx5abi.CQEReq || c.keyOf(entry) != q.key {
			break
		}
		request, count := q.send.upTo(entry)
		if count == 0 || request.op >= work.OpRead {
			break
		}
		into[n] = work.Completion{ID: request.id, Op: request.op, QPN: q.number}
		q.send.retired.Store(request.ordinal)
		retired += count
	}
	c.consumer = first + uint32(n)
	if n < len(into) {
		return c.pollRest(into, n, retired)
	}
	c.release()
	return n, retired, nil
}

// pollRest fills into from n on, with entries of any kind.
func (c *cq) pollRest(into []work.Completion, n, retired int) (int, int, error) {
	var err error
	for range len(into) - n {
		entry, done := c.ring.at(c.consumer), &into[n]
		c.consumer++
		freed := c.complete(entry, done)
		if freed == notPosted {
			err = strayEntry(entry)
			break
		}
		if freed != postedAgain {
			n, retired = n+1, retired+freed
		}
	}
	c.release()
	return n, retired, err
}

// complete decodes an entry, and returns how many slots that freed.
func (c *cq) complete(entry *mlx5abi.CQE, done *work.Completion) (freed int) {
	q := c.driver.qps.find(c.keyOf(entry))
	c.recent = q
	switch kind := entry.OpOwn >> 4; {
	case q == nil:
		return notPosted
	case kind == mlx5abi.CQEReq, kind == mlx5abi.CQEReqErr:
		return q.completeSend(entry, done)
	case !isReceive(entry):
		return notPosted
	case q.srq != nil:
		return c.completeShared(q, entry, done)
	}
	return q.completeRecv(entry, done)
}

// release lets the card overwrite the entries that have been read.
func (c *cq) release() { storeAfterReads(&c.record[mlx5abi.RecordConsumer], be32(c.consumer&mask24)) }

// These stand for the slots freed by an entry that gives no completion.
const (
	notPosted   = -1 // it matches no request
	postedAgain = -2
)

func strayEntry(entry *mlx5abi.CQE) error {
	return fmt.Errorf("the card reported a completion that matches no request (kind %d, QP %d, counter %d): see the kernel log",
		entry.OpOwn>>4, entry.SopDropQPN.Get()&mask24, entry.WQECounter.Get())
}

func (c *cq) keyOf(entry *mlx5abi.CQE) uint32 {
	if c.byIndex {
		return entry.SRQNUIdx.Get() & mask24
	}
	return entry.SopDropQPN.Get() & mask24
}

func isReceive(entry *mlx5abi.CQE) bool {
	const kinds = 1<<mlx5abi.CQERespWrImm | 1<<mlx5abi.CQERespSend | 1<<mlx5abi.CQERespSendImm |
		1<<mlx5abi.CQERespSendInv | 1<<mlx5abi.CQERespErr
	return uint16(kinds)>>(entry.OpOwn>>4)&1 != 0
}

// upTo returns the request that an entry names, and counts it and the
// unsignalled ones before it. The count is 0 if it isn't outstanding.
func (s *sendQueue) upTo(entry *mlx5abi.CQE) (request *sendRequest, count int) {
	retired := s.retired.Load()
	outstanding := s.posted.Load() - retired
	request = s.requestAt(uint32(entry.WQECounter.Get()))
	if request.ordinal-retired > outstanding {
		return nil, 0
	}
	return request, int(request.ordinal - retired)
}

func (q *qp) completeSend(entry *mlx5abi.CQE, done *work.Completion) (freed int) {
	request, count := q.send.upTo(entry)
	if count == 0 {
		return notPosted
	}
	*done = work.Completion{ID: request.id, Op: request.op, QPN: q.number}
	switch {
	case entry.OpOwn>>4 == mlx5abi.CQEReqErr:
		setFailure(entry, done)
	case request.op == work.OpRead:
		done.Length = entry.ByteCnt.Get()
	case request.op == work.OpCompareSwap, request.op == work.OpFetchAdd:
		done.Length = atomicSize
	}
	q.send.retired.Store(request.ordinal)
	return count
}

func (q *qp) completeRecv(entry *mlx5abi.CQE, done *work.Completion) (freed int) {
	id, ok := q.recv.retire()
	if !ok {
		return notPosted
	}
	q.decodeRecv(entry, done)
	done.ID = id
	return 1
}

// completeShared releases the entry before the SRQ's slot. A CQ has room for
// each slot once, and another goroutine may fill a free one at any moment.
func (c *cq) completeShared(q *qp, entry *mlx5abi.CQE, done *work.Completion) (freed int) {
	slot := entry.WQECounter.Get()
	q.decodeRecv(entry, done)
	if q.kind == abi.QPTXRCTgt { // q stands for every target of the domain
		done.QPN = entry.SopDropQPN.Get() & mask24
	}
	c.release()
	// The card has used up the receive on a page that wasn't present. The kernel
	// fetches that, and the sender tries again.
	if done.Status == work.RemoteAborted && done.VendorError == mlx5abi.VendorSyndromePageFault {
		if !q.srq.postAgain(slot) {
			return notPosted
		}
		return postedAgain
	}
	var ok bool
	if done.ID, ok = q.srq.retire(slot); !ok {
		return notPosted
	}
	return 0
}

// decodeRecv fills in all but the ID.
func (q *qp) decodeRecv(entry *mlx5abi.CQE, done *work.Completion) {
	*done = work.Completion{Op: work.OpRecv, QPN: q.number}
	switch entry.OpOwn >> 4 {
	case mlx5abi.CQERespErr:
		setFailure(entry, done)
		return
	case mlx5abi.CQERespWrImm:
		done.Op = work.OpRecvWriteImm
		done.Flags = work.HasImm
		done.Imm = entry.ImmInvalPKey.Get()
	case mlx5abi.CQERespSendImm:
		done.Flags, done.Imm = work.HasImm, entry.ImmInvalPKey.Get()
	case mlx5abi.CQERespSendInv:
		done.Flags, done.Imm = work.HasInvalidate, entry.ImmInvalPKey.Get()
	}
	done.Length = entry.ByteCnt.Get()
	switch q.kind {
	case abi.QPTUD:
		setSender(entry, done)
	case abi.QPTRawPacket:
		const checked = mlx5abi.CQEL3OK | mlx5abi.CQEL4OK
		if entry.HdsIPExt&checked == checked && entry.L4HdrTypeEtc>>2&3 == mlx5abi.CQEL3IPv4 {
			done.Flags |= work.ChecksumOK
		}
	}
}

func setSender(entry *mlx5abi.CQE, done *work.Completion) {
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

func setFailure(entry *mlx5abi.CQE, done *work.Completion) {
	failure := abi.At[mlx5abi.ErrCQE](abi.Bytes(entry), 0)
	status, known := statuses[failure.Syndrome]
	if !known {
		status = work.General
	}
	done.Status, done.VendorError = status, uint32(failure.VendorErrSynd)
}
