package mlx5test

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

const hasGRH = 2 << 28 // in MLX5CQE.FlagsRQPN

// route is the kernel's check of a path. On RoCE it also looks for the
// neighbour, and this port is the only one.
func (c *Card) route(global, sourceIndex uint8, destination [16]byte) error {
	switch {
	case global == 0 && !c.config.InfiniBand:
		return unix.EINVAL
	case global != 0 && sourceIndex != 0:
		return unix.ENODATA
	case !c.config.InfiniBand && destination != c.gid() && !netip.AddrFrom16(destination).Unmap().IsMulticast():
		return unix.ETIMEDOUT
	}
	return nil
}

type ah struct{ pd *pd }

// createAH follows mlx5_ib_create_ah.
func (c *context) createAH(cmd command, request abi.CreateAH) (uint32, error) {
	const replySize, fastestRate = 10, 24
	owner, ok := c.objects[request.PDHandle].(*pd)
	path := &request.Attr
	if !ok || path.PortNum != 1 || !c.card.config.InfiniBand && len(cmd.data(abi.AttrUHWOut)) < replySize ||
		!c.card.config.Linux61 && (path.StaticRate == 1 || path.StaticRate > fastestRate) {
		return 0, unix.EINVAL
	}
	if err := c.card.route(path.IsGlobal, path.GRH.SGIDIndex, path.GRH.DGID); err != nil {
		return 0, err
	}
	output(cmd, abi.AttrUHWOut, mlx5abi.CreateAHResp{ResponseLength: replySize, DMAC: [6]byte(c.card.MAC)})
	owner.users++
	return c.add(&ah{owner}), nil
}

func (a *ah) destroy(*context) error {
	a.pd.users--
	return nil
}

func (q *qp) sendDatagram(w *wqe) outcome {
	if w.data.length() > mtu {
		return mlx5abi.SyndromeLocalLength
	}
	card, address := q.card, &w.address
	qpn := address.DQPDCT.Get() & mask24
	arrives := address.RLID.Get() == lid
	if !card.config.InfiniBand {
		const lowestPort = 0xc000
		arrives = address.RMAC == [6]byte(card.MAC) && address.RGID == card.gid() && address.RLID.Get() >= lowestPort
	}
	for _, peer := range card.qps {
		wanted := arrives && peer.number == qpn || qpn == mask24 && peer.groups[address.RGID]
		if wanted && peer.kind == abi.QPTUD && peer.isListening() && peer.attr.QKey == address.Key[0].Get() && peer.hasReceive() {
			q.deliverDatagram(peer, w)
		}
	}
	return success
}

func (q *qp) deliverDatagram(peer *qp, w *wqe) {
	header, present := q.card.routingHeader(&w.address)
	peer.receive(receiveKind(w), append(buffers{header}, w.data...), w.solicit, func(entry *mlx5abi.CQE) {
		sender := q.number
		if present {
			sender |= hasGRH
		}
		if q.card.config.InfiniBand {
			sender |= uint32(w.address.StatRateSL&0xf) << 24
			entry.SLID.Set(lid)
		}
		entry.FlagsRQPN.Set(sender)
		entry.ImmInvalPKey.Set(w.imm)
	})
}

// routingHeader returns the 40 bytes that precede a datagram: a GRH, or on RoCE
// v2 an IPv4 header at the end.
func (c *Card) routingHeader(address *mlx5abi.AV) (header []byte, present bool) {
	header, source := make([]byte, 40), c.gid()
	if c.config.InfiniBand {
		const baseTransport = 0x1b
		binary.BigEndian.PutUint32(header, 6<<28|uint32(address.TClass)<<20|address.GRHGIDFl.Get()&(1<<20-1))
		header[6], header[7] = baseTransport, address.HopLimit
		copy(header[8:], source[:])
		copy(header[24:], address.RGID[:])
		return header, address.GRHGIDFl.Get()&mlx5abi.AVHasGRH != 0
	}
	ip := header[20:]
	ip[0] = 0x45
	ip[1] = address.TClass
	ip[8] = address.HopLimit
	ip[9] = unix.IPPROTO_UDP
	copy(ip[12:], source[12:])
	copy(ip[16:], address.RGID[12:])
	binary.BigEndian.PutUint16(ip[10:], checksum(ip))
	return header, true
}

// checksum is the Internet's, which is 0 over bytes that include their own.
func checksum(data []byte) uint16 {
	var sum uint64
	for i, b := range data {
		sum += uint64(b) << (8 * (1 - i%2))
	}
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	return ^uint16(sum)
}
