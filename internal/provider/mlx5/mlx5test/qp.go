package mlx5test

import (
	"cmp"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

type qp struct {
	card           *Card
	context        *context
	kind           uint8
	number         uint32
	userIndex      uint32
	userHandle     uint64
	pd             *pd
	sendCQ, recvCQ *cq
	srq            *srq
	record         *record
	uar            uint32
	register       int // if the kernel chose it, or else -1
	flows          int
	domain         *xrcDomain // of an XRC target
	moreHandles    int
	groups         map[[16]byte]bool

	sendRing, recvRing []byte
	recvStride         int

	attr              abi.QueryQPResp // its PSNs count messages
	sendNext, sendEnd uint16          // in blocks; sendEnd is from the last doorbell
	recvNext          uint16
	giveUp            time.Time // on the send that is being tried again
	afterUMR          bool      // the next WQE needs a fence
}

// checkCreateQP follows mlx5_ib_create_qp and all that it calls, as far as
// pinning memory.
func (c *context) checkCreateQP(cmd command, kind uint8, request *mlx5abi.CreateQP) error {
	const shortest, reservedFrom = 48, 54
	private, capacity := cmd.data(abi.AttrUHWIn), input[abi.QPCap](cmd, abi.AttrCreateQPCap)
	hasRecvQueue := capacity.MaxRecvWR > 0 && cmd.Attr(abi.AttrCreateQPSRQHandle) == nil
	raw := kind == abi.QPTRawPacket
	if opcodesOfKind[kind] == nil {
		return unix.EINVAL
	}
	for _, refused := range []bool{
		raw && !c.userIndexes,                                       // check_valid_flow
		len(private) < shortest,                                     // process_udata_size
		!allZero(private[min(reservedFrom, len(private)):]),         // check_ucmd_data
		request.Flags&^mlx5abi.QPFlagUARPageIndex != 0,              // process_vendor_flags, for this card
		c.userIndexes && request.UIdx >= mlx5abi.NoUserIndex,        // get_qp_user_index
		!c.userIndexes && request.UIdx != mlx5abi.NoUserIndex,       // the same
		capacity.MaxRecvWR > maxRing,                                // set_rq_size
		!hasRecvQueue && request.RQWQECount|request.RQWQEShift != 0, // create_user_qp
		request.SQWQECount > maxRing,                                // the same
		request.SQWQECount&(request.SQWQECount-1) != 0,              // set_user_buf_size
		c.dynamic && request.Flags&mlx5abi.QPFlagUARPageIndex == 0,  // alloc_bfreg
		raw && request.SQWQECount|request.RQWQECount == 0,           // create_raw_packet_qp
		// The kernel leaves the rest to the firmware.
		raw && c.card.config.InfiniBand,
		request.Flags&mlx5abi.QPFlagUARPageIndex != 0 && !c.owns(request.BFRegIndex),
		hasRecvQueue && (request.RQWQEShift < 4 || uint64(1)<<min(request.RQWQEShift, 32) > maxRecvWQE),
		hasRecvQueue && (request.RQWQECount > maxRing || powerOfTwo(request.RQWQECount) != uint64(request.RQWQECount)),
		!raw && request.SQWQECount > 0 && request.RQWQECount<<request.RQWQEShift%mlx5abi.BlockSize != 0,
	} {
		if refused {
			return unix.EINVAL
		}
	}
	return nil
}

func (c *context) createQP(cmd command) error {
	request := input[mlx5abi.CreateQP](cmd, abi.AttrUHWIn)
	q := &qp{
		card: c.card, context: c, kind: input[uint8](cmd, abi.AttrCreateQPType), userIndex: request.UIdx,
		userHandle: input[uint64](cmd, abi.AttrCreateQPUserHandle), uar: request.BFRegIndex, register: -1,
	}
	q.pd, _ = c.objects[cmd.ref(abi.AttrCreateQPPDHandle)].(*pd)
	q.sendCQ, _ = c.objects[cmd.ref(abi.AttrCreateQPSendCQHandle)].(*cq)
	q.recvCQ, _ = c.objects[cmd.ref(abi.AttrCreateQPRecvCQHandle)].(*cq)
	q.srq, _ = c.objects[cmd.ref(abi.AttrCreateQPSRQHandle)].(*srq)
	q.domain, _ = c.objects[cmd.ref(abi.AttrCreateQPXRCDHandle)].(*xrcDomain)
	target := q.kind == abi.QPTXRCTgt
	if (q.domain != nil) != target || (q.pd == nil) != target || (q.sendCQ == nil) != target ||
		(q.recvCQ == nil) != (target || q.kind == abi.QPTXRCIni) {
		return unix.EINVAL
	}
	if err := c.checkCreateQP(cmd, q.kind, &request); err != nil {
		return err
	}
	if err := q.pinRings(&request); err != nil {
		return err
	}
	for _, other := range c.card.qps {
		if c.userIndexes && other.context == c && other.userIndex == q.userIndex && !target && other.domain == nil {
			c.card.fault("two queue pairs have the user index %d", q.userIndex)
		}
	}
	reply := mlx5abi.CreateQPResp{BFRegIndex: 1 << 31}
	if request.Flags&mlx5abi.QPFlagUARPageIndex == 0 {
		q.register = c.chooseRegister()
		uar := q.register / mlx5abi.RegistersPerUAR
		q.uar = c.pages[uar/uarsPerPage()].firstID + uint32(uar%uarsPerPage())
		reply.BFRegIndex = uint32(uar*mlx5abi.RegisterSlots + q.register%mlx5abi.RegistersPerUAR)
	}
	q.number = c.card.newNumber()
	c.card.qps[q.number], c.records[q.record] = q, true
	q.countUses(1)
	cmd.setNew(abi.AttrCreateQPHandle, c.add(q))
	output(cmd, abi.AttrCreateQPRespCap, input[abi.QPCap](cmd, abi.AttrCreateQPCap))
	output(cmd, abi.AttrCreateQPRespQPNum, q.number)
	output(cmd, abi.AttrUHWOut, reply)
	return nil
}

func (q *qp) pinRings(request *mlx5abi.CreateQP) error {
	recvSize, sendSize := uint64(request.RQWQECount)<<request.RQWQEShift, uint64(request.SQWQECount)*mlx5abi.BlockSize
	q.recvStride = 1 << request.RQWQEShift
	var recvErr, sendErr, recordErr error
	if recvSize > 0 {
		q.recvRing, recvErr = pinRing(request.BufAddr, recvSize, false)
	}
	switch {
	case sendSize == 0:
	case q.kind == abi.QPTRawPacket:
		q.sendRing, sendErr = pinRing(request.SQBufAddr, sendSize, false)
	case recvSize == 0:
		q.sendRing, sendErr = pinRing(request.BufAddr, sendSize, false)
	default:
		q.sendRing, sendErr = pin(request.BufAddr+recvSize, sendSize, false)
	}
	q.record, recordErr = q.context.pinRecord(request.DBAddr)
	return cmp.Or(recvErr, sendErr, recordErr)
}

func (q *qp) countUses(change int) {
	if q.register >= 0 {
		q.context.registerUsers[q.register] += change
	}
	if q.domain != nil {
		q.domain.targets += change
		return
	}
	q.pd.users += change
	q.sendCQ.users += change
	if q.recvCQ != nil {
		q.recvCQ.users += change
	}
	if q.srq != nil {
		q.srq.users += change
	}
}

func (q *qp) destroy(c *context) error {
	if err := unused(q.flows + len(q.groups)); err != nil {
		return err
	}
	if q.moreHandles > 0 {
		q.moreHandles--
		return nil
	}
	q.countUses(-1)
	delete(c.records, q.record)
	delete(q.card.qps, q.number)
	return nil
}

// nextStates is where mlx5_ib lets a queue pair go, besides RESET and ERR. It
// has no way to SQD.
var nextStates = map[uint8][]uint8{
	abi.QPSReset: {abi.QPSInit}, abi.QPSInit: {abi.QPSInit, abi.QPSRTR},
	abi.QPSRTR: {abi.QPSRTS}, abi.QPSRTS: {abi.QPSRTS}, abi.QPSSQE: {abi.QPSRTS},
}

// The bits of ModifyQP.AttrMask that the card heeds.
const (
	attrAccess     = 1 << 3
	attrPort       = 1 << 5
	attrQKey       = 1 << 6
	attrPath       = 1 << 7
	attrMTU        = 1 << 8
	attrTimeout    = 1 << 9
	attrRetries    = 1 << 10
	attrRNRRetries = 1 << 11
	attrRecvPSN    = 1 << 12
	attrReadsOut   = 1 << 13
	attrRNRTimer   = 1 << 15
	attrSendPSN    = 1 << 16
	attrReadsIn    = 1 << 17
	attrDestQPN    = 1 << 20
)

func setIf[T any](given uint32, field *T, value T) {
	if given != 0 {
		*field = value
	}
}

// modifyQP makes mlx5_ib_modify_qp's own checks. Those that all drivers share
// are met in the guest, on Soft-RoCE.
func (c *context) modifyQP(request abi.ModifyQP) error {
	q, ok := c.objects[request.QPHandle].(*qp)
	mask, to := request.AttrMask, request.QPState
	if !ok || to != abi.QPSReset && to != abi.QPSErr && !slices.Contains(nextStates[q.attr.QPState], to) ||
		mask&attrPort != 0 && request.PortNum != 1 || request.PKeyIndex >= pkeys ||
		request.MaxRdAtomic > maxReads || request.MaxDestRdAtomic > maxReads {
		return unix.EINVAL
	}
	if mask&attrPath != 0 {
		if err := c.card.route(request.Dest.IsGlobal, request.Dest.SGIDIndex, request.Dest.DGID); err != nil {
			return err
		}
	}
	attr := &q.attr
	setIf(mask&attrAccess, &attr.QPAccessFlags, request.QPAccessFlags)
	setIf(mask&attrPort, &attr.PortNum, request.PortNum)
	setIf(mask&attrQKey, &attr.QKey, request.QKey)
	setIf(mask&attrPath, &attr.Dest, request.Dest)
	setIf(mask&attrMTU, &attr.PathMTU, request.PathMTU)
	setIf(mask&attrTimeout, &attr.Timeout, request.Timeout)
	setIf(mask&attrRetries, &attr.RetryCnt, request.RetryCnt)
	setIf(mask&attrRNRRetries, &attr.RNRRetry, request.RNRRetry)
	setIf(mask&attrRecvPSN, &attr.RQPSN, request.RQPSN)
	setIf(mask&attrReadsOut, &attr.MaxRdAtomic, request.MaxRdAtomic)
	setIf(mask&attrRNRTimer, &attr.MinRNRTimer, request.MinRNRTimer)
	setIf(mask&attrSendPSN, &attr.SQPSN, request.SQPSN)
	setIf(mask&attrReadsIn, &attr.MaxDestRdAtomic, request.MaxDestRdAtomic)
	setIf(mask&attrDestQPN, &attr.DestQPNum, request.DestQPNum)
	switch {
	case to == abi.QPSReset:
		q.attr = abi.QueryQPResp{}
		q.sendNext = 0
		q.sendEnd = 0
		q.recvNext, q.afterUMR = 0, false
		q.giveUp = time.Time{}
	case to == abi.QPSErr:
		q.fail()
	case attr.QPState == abi.QPSReset && q.record.load(mlx5abi.RecordSend)|q.record.load(mlx5abi.RecordRecv) != 0:
		c.card.fault("QP %#x left RESET with work in its record", q.number)
	case attr.QPState == abi.QPSInit && q.kind == abi.QPTRawPacket && q.record.load(mlx5abi.RecordRecv) != 0:
		c.card.fault("raw packet QP %#x had receives in its record before RTR", q.number)
	}
	attr.QPState = to
	return nil
}

func (q *qp) fail() {
	if q.attr.QPState != abi.QPSErr && q.srq != nil {
		q.context.raise(eventLastWQEReached, q.userHandle)
	}
	q.attr.QPState = abi.QPSErr
}

func (c *context) queryQP(request abi.QueryQP) (abi.QueryQPResp, error) {
	if q, ok := c.objects[request.QPHandle].(*qp); ok {
		return q.attr, nil
	}
	return abi.QueryQPResp{}, unix.EINVAL
}

func (c *context) setMember(request abi.Mcast, member bool) error {
	q, ok := c.objects[request.QPHandle].(*qp)
	switch {
	case !ok:
		return unix.EINVAL
	case !member:
		delete(q.groups, request.GID)
	case q.groups == nil:
		q.groups = map[[16]byte]bool{request.GID: true}
	default:
		q.groups[request.GID] = true
	}
	return nil
}

func (q *qp) isReliable() bool {
	return q.kind == abi.QPTRC || q.kind == abi.QPTXRCIni || q.kind == abi.QPTXRCTgt
}

// entry starts a CQE.
func (q *qp) entry(kind uint8, counter uint16, opcode uint8) mlx5abi.CQE {
	entry := mlx5abi.CQE{OpOwn: kind << 4}
	entry.WQECounter.Set(counter)
	entry.SopDropQPN.Set(uint32(opcode)<<24 | q.number)
	receive := kind != mlx5abi.CQEReq && kind != mlx5abi.CQEReqErr
	switch {
	case q.context.userIndexes:
		entry.SRQNUIdx.Set(q.userIndex)
	case receive && q.srq != nil:
		entry.SRQNUIdx.Set(q.srq.number)
	}
	if receive && q.kind == abi.QPTRawPacket { // its receive queue has a number of its own
		entry.SopDropQPN.Set(q.number ^ 0x800000)
	}
	return entry
}

// VendorError is the vendor's syndrome in every failed CQE.
const VendorError = 0x87

func (q *qp) failure(kind uint8, counter uint16, syndrome uint8) mlx5abi.CQE {
	entry := q.entry(kind, counter, 0)
	failure := abi.At[mlx5abi.ErrCQE](abi.Bytes(&entry), 0)
	failure.Syndrome, failure.VendorErrSynd = syndrome, VendorError
	return entry
}
