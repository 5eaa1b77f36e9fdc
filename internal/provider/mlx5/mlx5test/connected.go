package mlx5test

import (
	"encoding/binary"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

var noDeadline time.Time

// peer returns the queue pair that would accept and acknowledge q's next message.
func (q *qp) peer() *qp {
	peer := q.card.qps[q.attr.DestQPNum]
	kind := q.kind
	if kind == abi.QPTXRCIni {
		kind = abi.QPTXRCTgt
	}
	if peer == nil || peer.kind != kind || !peer.isListening() || q.card.config.InfiniBand && q.attr.Dest.DLID != lid {
		return nil
	}
	if q.isReliable() && (peer.attr.DestQPNum != q.number || peer.attr.RQPSN != q.attr.SQPSN) {
		return nil
	}
	return peer
}

func (q *qp) sendConnected(w *wqe) outcome {
	peer := q.peer()
	if peer != nil && peer.domain != nil && !peer.chooseSRQ(w.srq[0].Get()) {
		return peer.refuse(mlx5abi.SyndromeRemoteInvalReq, eventInvalidRequest)
	}
	needsReceive := w.opcode != mlx5abi.OpRDMAWrite && w.opcode != mlx5abi.OpRDMARead && !w.isAtomic()
	ready := peer != nil && (!needsReceive || peer.hasReceive())
	switch {
	case q.kind == abi.QPTUC:
		if ready {
			peer.respond(w)
		}
		return success
	case peer == nil:
		wait := 4096 * time.Nanosecond << q.attr.Timeout
		return q.retry(q.attr.Timeout == 0, wait*time.Duration(q.attr.RetryCnt+1), mlx5abi.SyndromeRetryExc)
	case !ready:
		const endless = 7
		return q.retry(q.attr.RNRRetry == endless, rnrDelay(peer.attr.MinRNRTimer)*time.Duration(q.attr.RNRRetry), mlx5abi.SyndromeRNRRetryExc)
	}
	q.attr.SQPSN, peer.attr.RQPSN = (q.attr.SQPSN+1)&mask24, (peer.attr.RQPSN+1)&mask24
	return peer.respond(w)
}

// retry returns tryLater until the send has waited that long.
func (q *qp) retry(forever bool, patience time.Duration, failure outcome) outcome {
	if forever {
		q.giveUp = noDeadline
		return tryLater
	}
	if q.giveUp.IsZero() {
		q.giveUp = time.Now().Add(patience)
	}
	if time.Now().Before(q.giveUp) {
		return tryLater
	}
	return failure
}

// rnrDelay rounds the timer's odd codes down.
func rnrDelay(code uint8) time.Duration {
	if code == 0 {
		code = 32
	}
	return 10 * time.Microsecond << (code / 2)
}

// respond is the responder's part. It returns what the requester is told.
func (q *qp) respond(w *wqe) outcome {
	switch {
	case w.isWrite():
		target, result := q.target(w, remoteWrite)
		if result != success {
			return result
		}
		transfer(buffers{target}, w.data)
		if w.opcode == mlx5abi.OpRDMAWriteImm {
			q.receive(mlx5abi.CQERespWrImm, nil, w.solicit, func(entry *mlx5abi.CQE) {
				entry.ByteCnt.Set(uint32(len(target)))
				entry.ImmInvalPKey.Set(w.imm)
			})
		}
		return success
	case w.opcode == mlx5abi.OpRDMARead:
		source, result := q.target(w, remoteRead)
		transfer(w.data, buffers{source})
		return result
	case w.isAtomic():
		return q.runAtomic(w)
	case w.opcode == mlx5abi.OpSendInval && !q.invalidate(w.imm):
		return q.refuse(mlx5abi.SyndromeRemoteAccess, eventAccessError)
	}
	// On RoCE a card sets the GRH bits for every receive, with no header in the buffer.
	switch q.receive(receiveKind(w), w.data, w.solicit, func(entry *mlx5abi.CQE) {
		entry.ImmInvalPKey.Set(w.imm)
		entry.FlagsRQPN.Set(hasGRH)
	}) {
	case success:
		return success
	case mlx5abi.SyndromeLocalLength:
		return mlx5abi.SyndromeRemoteInvalReq
	default:
		return mlx5abi.SyndromeRemoteOp
	}
}

func receiveKind(w *wqe) uint8 {
	switch w.opcode {
	case mlx5abi.OpSendImm:
		return mlx5abi.CQERespSendImm
	case mlx5abi.OpSendInval:
		return mlx5abi.CQERespSendInv
	default:
		return mlx5abi.CQERespSend
	}
}

// target returns the memory that a remote operation names. An empty one needs no key.
func (q *qp) target(w *wqe, access uint32) ([]byte, outcome) {
	if q.attr.QPAccessFlags&access == 0 || access != remoteWrite && q.attr.MaxDestRdAtomic == 0 {
		return nil, q.refuse(mlx5abi.SyndromeRemoteInvalReq, eventInvalidRequest)
	}
	mem, ok := q.resolveRemote(w.remote.RKey.Get(), w.remote.RAddr.Get(), w.data.length(), access)
	if !ok && w.data.length() > 0 {
		return nil, q.refuse(mlx5abi.SyndromeRemoteAccess, eventAccessError)
	}
	return mem, success
}

// refuse fails a reliable responder. An unreliable one only drops the message.
func (q *qp) refuse(syndrome outcome, event uint32) outcome {
	if q.isReliable() {
		q.fail()
		q.context.raise(event, q.userHandle)
	}
	return syndrome
}

func (q *qp) runAtomic(w *wqe) outcome {
	if w.remote.RAddr.Get()%8 != 0 {
		return q.refuse(mlx5abi.SyndromeRemoteInvalReq, eventInvalidRequest)
	}
	word, result := q.target(w, remoteAtomic)
	if result != success {
		return result
	}
	old := make([]byte, 8)
	move(old, word)
	switch value := binary.NativeEndian.Uint64(old); {
	case w.opcode == mlx5abi.OpAtomicFA:
		move(word, binary.NativeEndian.AppendUint64(nil, value+w.atomic.SwapAdd.Get()))
	case value == w.atomic.Compare.Get():
		move(word, binary.NativeEndian.AppendUint64(nil, w.atomic.SwapAdd.Get()))
	}
	transfer(w.data, buffers{old})
	return success
}
