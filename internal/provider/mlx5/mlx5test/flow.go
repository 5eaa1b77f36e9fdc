package mlx5test

import (
	"cmp"
	"encoding/binary"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

type flow struct {
	qp       *qp
	priority uint16
	specs    []flowSpec
}

type flowSpec struct {
	kind        uint32
	value, mask []byte
}

// createFlow follows ib_uverbs_ex_create_flow and mlx5_ib_create_flow.
func (c *context) createFlow(cmd command, request abi.CreateFlow) (abi.CreateFlowResp, error) {
	const lastPriority, specHeader = 15, 8
	q, ok := c.objects[request.QPHandle].(*qp)
	attr, rest := request.FlowAttr, cmd.data(abi.AttrCoreIn)[len(abi.Bytes(&request)):]
	if !ok || q.kind != abi.QPTRawPacket || len(q.recvRing) == 0 || request.CompMask != 0 ||
		attr.Type != 0 || attr.Flags != 0 || attr.Port != 1 || int(attr.Size) != len(rest) {
		return abi.CreateFlowResp{}, unix.EINVAL
	}
	if attr.Priority > lastPriority {
		return abi.CreateFlowResp{}, unix.ENOMEM
	}
	rule := &flow{qp: q, priority: attr.Priority}
	for len(rest) >= specHeader {
		kind, size := binary.NativeEndian.Uint32(rest), int(binary.NativeEndian.Uint16(rest[4:]))
		half := (size - specHeader) / 2
		if size > len(rest) || half <= 0 || half%4 != 0 {
			break
		}
		filters := slices.Clone(rest[specHeader:size])
		rule.specs, rest = append(rule.specs, flowSpec{kind, filters[:half], filters[half:]}), rest[size:]
	}
	if len(rest) > 0 || len(rule.specs) != int(attr.NumOfSpecs) {
		return abi.CreateFlowResp{}, unix.EINVAL
	}
	q.flows++
	c.card.flows = append(c.card.flows, rule)
	slices.SortStableFunc(c.card.flows, func(a, b *flow) int { return cmp.Compare(a.priority, b.priority) })
	return abi.CreateFlowResp{FlowHandle: c.add(rule)}, nil
}

func (f *flow) destroy(c *context) error {
	f.qp.flows--
	c.card.flows = slices.DeleteFunc(c.card.flows, func(other *flow) bool { return other == f })
	return nil
}

// headers holds a frame's fields, laid out as the filter of each kind of
// specification that it has a header for.
type headers struct {
	filters    map[uint32][]byte
	ipOK, l4OK bool
}

func parseFrame(frame []byte) headers {
	const ethernetSize, ipSize, udpSize = 14, 20, 8
	found := headers{filters: map[uint32][]byte{}}
	if len(frame) < ethernetSize+4 {
		return found
	}
	ethernet := abi.EthFilter{DstMAC: [6]byte(frame), SrcMAC: [6]byte(frame[6:]), EtherType: [2]byte(frame[12:])}
	packet := frame[ethernetSize:]
	if binary.BigEndian.Uint16(ethernet.EtherType[:]) == unix.ETH_P_8021Q {
		ethernet.VLANTag = [2]byte(packet)
		ethernet.EtherType = [2]byte(packet[2:])
		packet = packet[4:]
	}
	found.filters[abi.FlowSpecEth] = abi.Bytes(&ethernet)
	if binary.BigEndian.Uint16(ethernet.EtherType[:]) != unix.ETH_P_IP || len(packet) < ipSize {
		return found
	}
	ip := abi.IPv4Filter{SrcIP: [4]byte(packet[12:]), DstIP: [4]byte(packet[16:])}
	found.filters[abi.FlowSpecIPv4] = abi.Bytes(&ip)
	start, end := int(packet[0]&0xf)*4, int(binary.BigEndian.Uint16(packet[2:]))
	found.ipOK = start <= len(packet) && checksum(packet[:start]) == 0
	if packet[9] != unix.IPPROTO_UDP || start+udpSize > len(packet) {
		return found
	}
	udp := packet[start:]
	found.filters[abi.FlowSpecUDP] = abi.Bytes(&abi.PortFilter{SrcPort: [2]byte(udp), DstPort: [2]byte(udp[2:])})
	pseudoHeader := slices.Concat(packet[12:20], []byte{0, unix.IPPROTO_UDP}, udp[4:6])
	found.l4OK = start+udpSize <= end && end <= len(packet) &&
		(allZero(udp[6:8]) || checksum(append(pseudoHeader, packet[start:end]...)) == 0)
	return found
}

func (f *flow) matches(found headers) bool {
	for _, spec := range f.specs {
		fields, present := found.filters[spec.kind]
		if !present {
			return false
		}
		for i := range min(len(fields), len(spec.mask)) {
			if (fields[i]^spec.value[i])&spec.mask[i] != 0 {
				return false
			}
		}
	}
	return true
}

// Inject has an Ethernet frame arrive from the wire, and reports whether a
// receive took it. That receive's CQE is written by the time it returns. Frames
// that raw packet queue pairs send arrive the same way, with their checksums
// as they were.
func (c *Card) Inject(frame []byte) (delivered bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.step()
	return c.steer(frame)
}

func (c *Card) steer(frame []byte) bool {
	found := parseFrame(frame)
	at := slices.IndexFunc(c.flows, func(f *flow) bool { return f.matches(found) })
	if at < 0 {
		c.stats.Unmatched++
		return false
	}
	q := c.flows[at].qp
	if !q.isListening() || !q.hasReceive() {
		c.stats.NoReceive++
		return false
	}
	c.stats.Delivered++
	q.receive(mlx5abi.CQERespSend, buffers{frame}, false, func(entry *mlx5abi.CQE) {
		if found.filters[abi.FlowSpecIPv4] != nil {
			entry.L4HdrTypeEtc = mlx5abi.CQEL3IPv4 << 2
		}
		if found.ipOK {
			entry.HdsIPExt |= mlx5abi.CQEL3OK
		}
		if found.l4OK {
			entry.HdsIPExt |= mlx5abi.CQEL4OK
		}
	})
	return true
}
