package mlx5_test

// This file makes a transcript's calls through the public API, and holds the
// memory, doorbells and completions against libmlx5's.

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const payloadAddress, payloadSize = 0x1234560000, 1 << 16

// payloads is the oracle's memory, at its address, since WQEs contain that.
var payloads = sync.OnceValues(func() ([]byte, error) {
	address := uint64(payloadAddress)
	start, err := unix.MmapPtr(-1, 0, *(*unsafe.Pointer)(unsafe.Pointer(&address)), payloadSize,
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED_NOREPLACE)
	if err != nil {
		return nil, err
	}
	mem := unsafe.Slice((*byte)(start), payloadSize)
	for i := range mem {
		mem[i] = byte(i % 251)
	}
	return mem, nil
})

var peerGID = uverbs.GIDOf(netip.MustParseAddr("192.0.2.2"))

type player struct {
	t *testing.T
	recordedKernel

	device  *uverbs.Context
	pd      *uverbs.PD
	mr      *uverbs.MR
	channel *uverbs.Channel
	cq      *uverbs.CQ
	srq     *uverbs.SRQ
	flow    *uverbs.Flow
	window  *uverbs.MW
	domain  *uverbs.XRCDomain
	qps     map[string]*uverbs.QP
	ahs     map[string]*uverbs.AH

	cqName   string
	cqes     int // written so far
	requests map[uint64]posted
	// wqeSize is the meaningful bytes in the last WQE of this step, if it has any.
	wqeSize int
}

type posted struct {
	op work.Op
	qp *uverbs.QP // nil for an SRQ
}

// replay plays a transcript, and returns the number of completions compared.
func replay(t *testing.T, text string) (completions int) {
	p := &player{t: t, qps: map[string]*uverbs.QP{}, ahs: map[string]*uverbs.AH{}, requests: map[uint64]posted{}}
	p.recordedKernel = recordedKernel{
		script: parseTranscript(text), memory: map[string]*shared{}, uars: map[string][]byte{}, fds: map[uint64]uint64{},
		sharesRegister: map[string]bool{},
		fail: func(format string, args ...any) {
			t.Errorf("line %d, %s: %s", p.step.lineNumber, p.step.call, fmt.Sprintf(format, args...))
		},
	}
	defer ioctl.Attach(ioctl.StandIn{Name: t.Name(), Driver: abi.DriverMLX5, Open: func() (ioctl.Kernel, error) { return p, nil }})()
	for _, p.step = range p.script.steps {
		for _, change := range p.step.mem {
			if strings.HasSuffix(change.name, ".sq") {
				copy(p.memory[change.name].theirs[change.offset:], change.data)
			}
		}
		p.wqeSize = 0
		if err := p.call(p.step.call); err != nil {
			p.fail("%v", err)
		}
		if t.Failed() {
			t.FailNow()
		}
		p.compareMemory()
		p.compareDoorbells()
		for _, missing := range p.step.commands {
			p.fail("we didn't send\n%s", describe(missing))
		}
		if len(p.step.mmaps) > 0 {
			p.fail("we didn't map %v", p.step.mmaps)
		}
		p.writeCQEs(p.step.cqes)
		completions += len(p.step.completions)
	}
	if p.device != nil {
		t.Fatal("the transcript ends before the device is closed")
	}
	return completions
}

func (p *player) call(call line) (err error) {
	switch call[0] {
	case "open":
		p.device, err = uverbs.Open(p.t.Name())
	case "alloc_pd":
		p.pd, err = p.device.AllocPD()
	case "reg_mr":
		p.mr, err = p.pd.Register(check.Must(payloads()), uverbs.Access(call.get("access")))
	case "create_comp_channel":
		p.channel, err = p.device.CreateChannel()
	case "create_cq":
		p.cqName = p.step.ret[0]
		p.cq, err = p.device.CreateCQ(uverbs.CQConfig{Entries: int(call.get("cqe")), Channel: p.channel})
	case "resize_cq":
		// The card ends the old ring during the call.
		if cqes := p.step.cqes; len(cqes) > 0 && cqes[0].data[mlx5abi.CQESize-1]>>4 == mlx5abi.CQEResizeCQ {
			p.writeCQEs(cqes[:1])
			p.step.cqes = cqes[1:]
		}
		err = p.cq.Resize(int(call.get("cqe")))
	case "create_srq":
		config := uverbs.SRQConfig{Depth: int(call.get("max_wr")), SGE: int(call.get("max_sge"))}
		if call.has("xrc") {
			config.XRCDomain, config.CQ = p.domain, p.cq
		}
		p.srq, err = p.pd.CreateSRQ(config)
	case "open_xrcd":
		p.domain, err = p.device.OpenXRCDomain(nil)
	case "create_xrc_target":
		p.qps[p.step.ret[0]], err = p.domain.CreateQP()
	case "close_xrcd":
		err = p.domain.Close()
	case "alloc_mw":
		p.window, err = p.pd.AllocMW(uverbs.MWType(call.get("type")))
	case "bind_mw":
		err = p.bind(call)
	case "dealloc_mw":
		err = p.window.Close()
	case "create_qp":
		p.qps[p.step.ret[0]], err = p.pd.CreateQP(p.qpConfig(call))
	case "modify_qp":
		err = p.modify(p.qps[call[1]], call)
	case "create_ah":
		p.ahs[p.step.ret[0]], err = p.pd.CreateAH(pathOf(call))
	case "create_flow":
		p.flow, err = p.qps[call[1]].CreateFlow(uverbs.FlowRule{
			DestMAC: net.HardwareAddr{2, 0xaa, 0xbb, 0xcc, 0xdd, 1}, VLAN: uint16(call.get("vlan")),
			Dest: netip.MustParsePrefix("192.0.2.1/32"), DestPort: 4660,
		})
	case "post_send":
		p.postSend(call[1])
	case "post_recv":
		p.postRecv(call[1])
	case "poll_cq":
		err = p.poll(int(call.getOr("most", 8)))
	case "skip":
		err = p.skip(call[1], int(call.get("sends")))
	case "req_notify_cq":
		err = p.cq.Arm(call.get("solicited") != 0)
	case "get_cq_event":
		check.Must(unix.Write(p.writers[len(p.writers)-1], p.cqUserData))
		_, err = p.channel.Next(p.t.Context())
	case "destroy_qp":
		err = p.qps[call[1]].Close()
	case "destroy_ah":
		err = p.ahs[call[1]].Close()
	case "destroy_flow":
		err = p.flow.Close()
	case "destroy_srq":
		err = p.srq.Close()
	case "destroy_cq,":
		err = errors.Join(p.cq.Close(), p.mr.Close(), p.pd.Close(), p.device.Close())
		p.device = nil
	default:
		err = errors.ErrUnsupported
	}
	return err
}

var qpTypes = map[uint64]uverbs.QPType{
	abi.QPTRC: uverbs.RC, abi.QPTUC: uverbs.UC, abi.QPTUD: uverbs.UD, abi.QPTRawPacket: uverbs.RawPacket, abi.QPTXRCIni: uverbs.XRC,
}

func (p *player) qpConfig(call line) uverbs.QPConfig {
	config := uverbs.QPConfig{
		Type:   qpTypes[call.get("type")],
		SendCQ: p.cq, SignalAll: call.get("sig_all") != 0, InlineSize: int(call.get("inline")),
		SendDepth: int(call.get("send_wr")), SendSGE: int(call.get("send_sge")),
		RecvDepth: int(call.get("recv_wr")), RecvSGE: int(call.get("recv_sge")),
	}
	if config.RecvDepth == 0 {
		config.RecvDepth = -1
	}
	if call.get("srq") != 0 {
		config.SRQ = p.srq
	}
	return config
}

func pathOf(call line) uverbs.Path {
	return uverbs.Path{
		Port: 1, LID: uint16(call.get("dlid")), SL: uint8(call.get("sl")), SourcePathBits: uint8(call.get("path_bits")),
		StaticRate: uint8(call.get("rate")), Global: call.get("global") != 0, GID: peerGID, FlowLabel: uint32(call.get("flow_label")),
		HopLimit: uint8(call.get("hop_limit")), TrafficClass: uint8(call.get("traffic_class")),
	}
}

// modify has the values of the oracle's calls.h.
func (p *player) modify(qp *uverbs.QP, call line) error {
	attr := uverbs.QPAttr{
		State: uverbs.QPState(call.get("state")), Port: 1, QKey: 0x11111111, Access: uverbs.RemoteWrite,
		Path: uverbs.Path{Port: 1, SL: 11, LID: 0x7172, SourcePathBits: 5},
		MTU:  1024, DestQPN: 0x313233, RecvPSN: 0x414243, SendPSN: 0x515253, RNRTimer: 12,
		InitiatorDepth: 4, ResponderResources: 4, Timeout: 14, Retries: 7, RNRRetries: 7,
	}
	if qp.Config().Type == uverbs.RC {
		attr.Access |= uverbs.RemoteRead | uverbs.RemoteAtomic
	}
	if check.Must(p.device.Port(1)).Ethernet {
		attr.Path = uverbs.Path{Port: 1, SL: 3, Global: true, GID: peerGID, FlowLabel: 0x54321, HopLimit: 64, TrafficClass: 0x68}
	}
	return qp.Modify(attr, uverbs.AttrMask(call.get("mask")))
}

func localsOf(request line) (locals []work.Local) {
	for _, sge := range request.all("sge") {
		parts := strings.Split(sge, ",")
		locals = append(locals, work.Local{Addr: number(parts[0]), Length: uint32(number(parts[1])), Key: uint32(number(parts[2]))})
	}
	return locals
}

var opOfRequest = map[uint64]work.Op{
	abi.WRSend: work.OpSend, abi.WRSendWithImm: work.OpSendImm, abi.WRSendWithInv: work.OpSendInvalidate,
	abi.WRRDMAWrite: work.OpWrite, abi.WRRDMAWriteWithImm: work.OpWriteImm, abi.WRRDMARead: work.OpRead,
	abi.WRAtomicCmpAndSwp: work.OpCompareSwap, abi.WRAtomicFetchAndAdd: work.OpFetchAdd, abi.WRLocalInv: work.OpInvalidate,
}

func (p *player) sendOf(request line) work.Send {
	const checksum = 1 << 4
	flags := request.get("flags")
	send := work.Send{
		ID: request.get("id"), Op: opOfRequest[request.get("opcode")], Imm: uint32(request.get("imm")), Local: localsOf(request),
		Flags:   work.Flags(flags) & (work.Fence | work.Signaled | work.Solicited),
		Remote:  work.Remote{Addr: request.get("raddr"), Key: uint32(request.get("rkey")), Length: work.MaxLength},
		Operand: request.get("compare_add"),
	}
	if send.Op == work.OpCompareSwap {
		send.Compare, send.Operand = send.Operand, request.get("swap")
	}
	if flags&checksum != 0 {
		send.Flags |= work.Checksum
	}
	if flags&abi.SendInline != 0 {
		for _, local := range send.Local {
			send.Inline = append(send.Inline, p.mr.Bytes()[local.Addr-payloadAddress:][:local.Length]...)
		}
		send.Local = nil
	}
	if request.has("srqn") {
		send.Dest = &work.Dest{SRQ: uint32(request.get("srqn"))}
	}
	if request.has("ah") {
		send.Dest = p.ahs["ah"+request.all("ah")[0]].Dest(uint32(request.get("qpn")), uint32(request.get("qkey")))
	}
	return send
}

// comparePost checks that we took as many requests as libmlx5.
func (p *player) comparePost(n int, err error) {
	want := slices.IndexFunc(p.step.requests, func(request line) bool { return request.get("id") == p.step.ret.get("bad_wr") })
	if want < 0 {
		want = len(p.step.requests)
	}
	if n != want || (err != nil) != (p.step.ret != nil) {
		p.fail("we posted %d (%v), and libmlx5 %d %v", n, err, want, p.step.ret)
	}
}

func (p *player) sendCounter(name string) uint16 {
	return binary.BigEndian.Uint16(p.memory[name+".db"].theirs[6:])
}

func (p *player) postSend(name string) {
	var sends []work.Send
	for _, request := range p.step.requests {
		send := p.sendOf(request)
		sends, p.requests[send.ID] = append(sends, send), posted{send.Op, p.qps[name]}
	}
	n, err := p.qps[name].PostSend(sends)
	p.comparePost(n, err)

	ring, block := p.memory[name+".sq"], int(p.sendCounter(name))
	for _, send := range sends[:n] {
		theirs := wqeAt(ring.theirs, block)
		// Inline bytes are padded to a segment with whatever was there before.
		inline := len(send.Inline)
		if inline > 0 && p.qps[name].Config().Type == uverbs.RawPacket {
			inline -= int(binary.BigEndian.Uint16(theirs[28:]))
		}
		p.wqeSize = len(theirs)
		if inline > 0 {
			p.wqeSize -= -(4 + inline) & (mlx5abi.SegmentSize - 1)
		}
		if send.Op == work.OpFetchAdd { // libmlx5 leaves the unused compare field as it was, too
			clear(theirs[40:48])
			if len(p.step.mmio) == 1 && len(p.step.mmio[0].data) > 8 {
				clear(p.step.mmio[0].data[40:48])
			}
		}
		if ours := wqeAt(ring.ours, block); !bytes.HasPrefix(ours, theirs[:p.wqeSize]) {
			p.fail("request %d is\n%x, and libmlx5's\n%x", send.ID, ours, theirs)
		}
		block += (len(theirs) + mlx5abi.BlockSize - 1) / mlx5abi.BlockSize
	}
}

func (p *player) bind(call line) error {
	name := call[1]
	request := uverbs.Bind{ID: call.get("id"), Flags: work.Flags(call.get("flags")), Range: localsOf(call)[0], Access: uverbs.Access(call.get("access"))}
	p.requests[request.ID] = posted{work.OpBind, p.qps[name]}
	remote, err := p.qps[name].PostBind(p.window, request)
	ring, block := p.memory[name+".sq"], int(p.sendCounter(name))
	ours, theirs := wqeAt(ring.ours, block), wqeAt(ring.theirs, block)
	p.wqeSize = len(theirs)
	if !bytes.Equal(ours, theirs) || uint64(remote.Key) != p.step.ret.get("rkey") {
		p.fail("the bind to key %#x is\n%x, and libmlx5's\n%x", remote.Key, ours, theirs)
	}
	return err
}

func wqeAt(ring []byte, block int) []byte {
	start := block * mlx5abi.BlockSize % len(ring)
	wqe := make([]byte, int(ring[start+7])*mlx5abi.SegmentSize)
	copy(wqe[copy(wqe, ring[start:]):], ring)
	return wqe
}

func (p *player) postRecv(name string) {
	var receives []work.Recv
	for _, request := range p.step.requests {
		receives = append(receives, work.Recv{ID: request.get("id"), Local: localsOf(request)})
		p.requests[request.get("id")] = posted{work.OpRecv, p.qps[name]}
	}
	if qp := p.qps[name]; qp != nil {
		p.comparePost(qp.PostRecv(receives))
	} else {
		p.comparePost(p.srq.PostRecv(receives))
	}
}

func (p *player) poll(most int) error {
	got := make([]work.Completion, most)
	n, err := p.cq.Poll(got)
	var want []work.Completion
	for _, recorded := range p.step.completions {
		want = append(want, p.completionOf(recorded))
	}
	if !slices.Equal(got[:n], want) {
		p.fail("we polled\n%+v, and libmlx5\n%+v", got[:n], want)
	}
	return err
}

// opsOfCompletion gives the operations that each of libibverbs' opcodes stands for.
var opsOfCompletion = map[uint64][]work.Op{
	0: {work.OpSend, work.OpSendImm, work.OpSendInvalidate}, 1: {work.OpWrite, work.OpWriteImm}, 2: {work.OpRead},
	3: {work.OpCompareSwap}, 4: {work.OpFetchAdd}, 5: {work.OpBind}, 6: {work.OpInvalidate},
	128: {work.OpRecv}, abi.WCRecvRDMAWithImm: {work.OpRecvWriteImm},
}

// completionOf keeps the fields that work.Completion gives a meaning.
func (p *player) completionOf(wc line) work.Completion {
	request := p.requests[wc.get("wr_id")]
	want := work.Completion{ID: wc.get("wr_id"), Op: request.op, QPN: uint32(wc.get("qp_num")), Length: uint32(wc.get("byte_len"))}
	for _, qp := range p.qps {
		if request.qp == nil && qp.Number() == want.QPN {
			request.qp = qp
		}
	}
	kind := request.qp.Config().Type
	if kind == uverbs.RawPacket { // libmlx5 passes on the receive queue's own number
		want.QPN = request.qp.Number()
	}
	if wc.has("vendor_err") {
		want.Status, want.VendorError = work.Status(wc.get("status")), uint32(wc.get("vendor_err"))
		return want
	}
	if wc.get("status") != 0 { // not the card's doing: a payload inside the CQE didn't fit
		return want
	}
	if wc.get("opcode") == abi.WCRecvRDMAWithImm {
		want.Op = work.OpRecvWriteImm
	}
	if !slices.Contains(opsOfCompletion[wc.get("opcode")], want.Op) {
		p.fail("a %s completed with opcode %d", want.Op, wc.get("opcode"))
	}
	if want.Op.IsRecv() {
		want.Flags, want.Imm = work.CompletionFlags(wc.get("wc_flags")), uint32(wc.get("imm")|wc.get("rkey"))
	}
	if kind != uverbs.UD || !want.Op.IsRecv() {
		want.Flags &^= work.HasGRH
		return want
	}
	const unprinted = 0xa5a5
	want.SourceQPN = uint32(wc.get("src_qp"))
	want.SL = uint8(wc.get("sl"))
	want.PathBits = uint8(wc.get("dlid_path_bits"))
	want.SourceLID = uint16(wc.getOr("slid", unprinted))
	if want.Flags&work.HasImm == 0 { // or else libmlx5 gives half of the immediate data
		want.PKeyIndex = uint16(wc.getOr("pkey_index", unprinted))
	}
	return want
}

// skip runs sends that the transcript leaves out, and does to libmlx5's memory
// what they did.
func (p *player) skip(name string, count int) error {
	qp := p.qps[name]
	ring := p.memory[name+".sq"].theirs
	cq := p.memory[p.cqName].theirs
	for range count {
		counter := p.sendCounter(name)
		control := mlx5abi.CtrlSeg{FmCeSe: mlx5abi.CtrlSignaled}
		control.OpmodIdxOpcode.Set(uint32(counter)<<8 | mlx5abi.OpSend)
		control.QPNDS.Set(qp.Number()<<8 | 1)
		copy(ring[int(counter)*mlx5abi.BlockSize%len(ring):], abi.Bytes(&control))
		binary.BigEndian.PutUint16(p.memory[name+".db"].theirs[6:], counter+1)
		if _, err := qp.PostSend([]work.Send{{Flags: work.Signaled}}); err != nil {
			return err
		}

		at := p.cqes * mlx5abi.CQESize
		entry := mlx5abi.CQE{OpOwn: uint8(at / len(cq) % 2)}
		entry.SopDropQPN.Set(mlx5abi.OpSend<<24 | qp.Number())
		entry.WQECounter.Set(counter)
		p.writeCQEs([]row{{p.cqName, at % len(cq), abi.Bytes(&entry)}})
		binary.BigEndian.PutUint32(p.memory[p.cqName+".db"].theirs, uint32(p.cqes))
		if n, err := p.cq.Poll(make([]work.Completion, 2)); n != 1 || err != nil {
			return errors.Join(fmt.Errorf("%d completions came of send %d", n, counter), err)
		}
	}
	p.takeStores()
	return nil
}

func (p *player) writeCQEs(entries []row) {
	for _, entry := range entries {
		ring := p.memory[entry.name]
		copy(ring.ours[entry.offset:], entry.data)
		copy(ring.theirs[entry.offset:], entry.data)
		if lap := p.cqes * mlx5abi.CQESize / len(ring.theirs); int(entry.data[mlx5abi.CQESize-1])%2 == lap%2 {
			p.cqes++
		}
	}
}

// compareMemory covers every byte of every record and ring, but for the send
// rings, whose sizes differ, and the half of an SRQ that libmlx5 keeps aside.
func (p *player) compareMemory() {
	for _, change := range p.step.mem {
		copy(p.memory[change.name].theirs[change.offset:], change.data)
	}
	for name, memory := range p.memory {
		if strings.HasSuffix(name, ".sq") || bytes.HasPrefix(memory.theirs, memory.ours) {
			continue
		}
		at := 0
		for memory.ours[at] == memory.theirs[at] {
			at++
		}
		at &^= mlx5abi.BlockSize - 1
		p.fail("%s +%#x is\n%.64x, and libmlx5's\n%.64x", name, at, memory.ours[at:], memory.theirs[at:])
	}
}

func (p *player) compareDoorbells() {
	ours := p.takeStores()
	if !slices.EqualFunc(ours, p.step.mmio, func(a, b row) bool {
		// On a register that the kernel may give out twice, libmlx5 takes a lock
		// and uses BlueFlame. We ring plainly, and so need no second half.
		if p.step.call[0] == "post_send" && p.sharesRegister[p.step.call[1]] {
			const half = 256
			b.offset, b.data = b.offset&^half, b.data[:8]
		}
		meaningful := min(max(p.wqeSize, 8), len(b.data))
		return a.name == b.name && a.offset == b.offset && len(a.data) == len(b.data) && bytes.HasPrefix(a.data, b.data[:meaningful])
	}) {
		p.fail("we rang\n%x, and libmlx5\n%x", ours, p.step.mmio)
	}
}
