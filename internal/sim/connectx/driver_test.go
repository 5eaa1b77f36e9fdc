package connectx

import (
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

// A driver is the least of one: it sets a card up with one RC QP and one region.
type driver struct {
	t      testing.TB
	card   *Card
	memory []byte
	sent   [][]byte // down the cable

	pd, uar, cq, qp, key uint32
	posted, polled       uint32
}

// Where a driver has things in its memory.
const (
	eqAddress   = 0x1000
	cqAddress   = 0x2000
	rqAddress   = 0x3000
	sqAddress   = rqAddress + 0x400
	cqRecord    = 0x4000
	qpRecord    = 0x4040
	dataAddress = 0x5000
	dataSize    = 0x10000

	logEntries = 4 // of every queue
	entries    = 1 << logEntries
)

func (d *driver) DMA(address, size uint64) []byte {
	if length := uint64(len(d.memory)); address >= length || size > length-address {
		return nil
	}
	return d.memory[address:][:size]
}

func (d *driver) Interrupt(int) {}

type fields map[ifc.Field]uint64

func command(opcode uint64, given fields) []byte {
	in := make([]byte, 0x140)
	opcodeIn.Set(in, opcode)
	for field, value := range given {
		field.Set(in, value)
	}
	return in
}

// try runs a command, and returns its status and the number of what it made.
func (d *driver) try(in []byte) (status uint64, number uint32) {
	out := make([]byte, 0x140)
	d.card.rack.do(func() { d.card.execute(in, out) })
	return statusOut.Get(out), numberOut.Get32(out)
}

func (d *driver) run(in []byte) uint32 {
	d.t.Helper()
	status, number := d.try(in)
	if status != 0 {
		d.t.Fatalf("command %#x has status %#x", opcodeIn.Get(in), status)
	}
	return number
}

func withPage(in []byte, list ifc.Field, address uint64) []byte {
	be.PutUint64(list.From(in), address)
	return in
}

func gidOf(index int) frame.GID { return frame.GID{10: 0xff, 0xff, 192, 0, 2, byte(index + 1)} }
func macOf(index int) frame.MAC { return frame.MAC{2, 5: byte(index + 1)} }

func newDriver(t testing.TB, rack *Rack, index int) *driver {
	d := &driver{t: t, memory: make([]byte, dataAddress+dataSize)}
	d.card = rack.AddCard(Config{Bus: d, MAC: macOf(index), Cable: func(f []byte) { d.sent = append(d.sent, f) }})
	d.pd = d.run(command(ifc.CmdAllocPD, nil))
	d.uar = d.run(command(ifc.CmdAllocUAR, nil))

	eqc := ifc.CreateEQInEQContextEntry.Then
	in := command(ifc.CmdCreateEQ, fields{eqc(ifc.EQCLogEQSize): logEntries, eqc(ifc.EQCUARPage): uint64(d.uar)})
	be.PutUint64(ifc.CreateEQInEventBitmask.From(in), 1<<64-1)
	eq := d.run(withPage(in, ifc.CreateEQInPAS, eqAddress))

	cqc := ifc.CreateCQInCQContext.Then
	d.cq = d.run(withPage(command(ifc.CmdCreateCQ, fields{
		cqc(ifc.CQCLogCQSize): logEntries, cqc(ifc.CQCUARPage): uint64(d.uar), cqc(ifc.CQCCEQNOrAPUElement): uint64(eq), cqc(ifc.CQCDbrAddr): cqRecord,
	}), ifc.CreateCQInPAS, cqAddress))

	mkc := ifc.CreateMKeyInMemoryKeyMKeyEntry.Then
	d.key = d.run(command(ifc.CmdCreateMKey, fields{
		mkc(ifc.MKCPD): uint64(d.pd), mkc(ifc.MKCQPN): anyQP, mkc(ifc.MKCStartAddr): dataAddress, mkc(ifc.MKCLen): dataSize, mkc(ifc.MKCUMREn): 1,
		mkc(ifc.MKCLR): 1, mkc(ifc.MKCLW): 1, mkc(ifc.MKCRR): 1, mkc(ifc.MKCRW): 1, mkc(ifc.MKCA): 1,
	})) << 8

	d.qp = d.run(d.createQP(nil))

	gid, mac := gidOf(index), macOf(index)
	in = command(ifc.CmdSetRoCEAddress, fields{ifc.SetRoCEAddressInRoCEAddress.Then(ifc.RoCEAddrLayoutRoCEVersion): roceV2})
	copy(ifc.SetRoCEAddressInRoCEAddress.From(in), gid[:])
	copy(ifc.SetRoCEAddressInRoCEAddress.Then(ifc.RoCEAddrLayoutSourceMAC4732).From(in), mac[:])
	d.run(in)
	return d
}

// qpc is a field of the context in the commands on a QP, which all have it in the same place.
var qpc = ifc.CreateQPInQPC.Then

func (d *driver) createQP(changes fields) []byte {
	in := command(ifc.CmdCreateQP, fields{
		qpc(ifc.QPCPD): uint64(d.pd), qpc(ifc.QPCUARPage): uint64(d.uar), qpc(ifc.QPCCQNSnd): uint64(d.cq), qpc(ifc.QPCCQNRcv): uint64(d.cq),
		qpc(ifc.QPCLogRQSize): logEntries, qpc(ifc.QPCLogRQStride): 2, qpc(ifc.QPCLogSQSize): logEntries, qpc(ifc.QPCDbrAddr): qpRecord,
	})
	for field, value := range changes {
		field.Set(in, value)
	}
	return withPage(in, ifc.CreateQPInPAS, rqAddress)
}

// connect uses an MTU of 256, and PSNs that soon wrap.
func (d *driver) connect(peer *driver, peerIndex int) {
	const firstPSN = mask24 - 100
	in := command(0, fields{
		numberIn: uint64(d.qp), qpc(ifc.QPCPD): uint64(d.pd), qpc(ifc.QPCRRE): 1, qpc(ifc.QPCRWE): 1, qpc(ifc.QPCRAE): 1,
		qpc(ifc.QPCMTU): 1, qpc(ifc.QPCRemoteQPN): uint64(peer.qp), qpc(ifc.QPCNextRcvPSN): firstPSN, qpc(ifc.QPCNextSendPSN): firstPSN,
		qpc(ifc.QPCRetryCount): 7, qpc(ifc.QPCRNRRetry): 2, qpc(ifc.QPCLogSRAMax): 2, qpc(path(ifc.PathAckTimeout)): 31,
	})
	gid, mac := gidOf(peerIndex), macOf(peerIndex)
	copy(qpc(path(ifc.PathRGIDRIP)).From(in), gid[:])
	copy(qpc(path(ifc.PathRMAC4732)).From(in), mac[:])
	for _, opcode := range []uint64{ifc.CmdRst2InitQP, ifc.CmdInit2RTRQP, ifc.CmdRTR2RTSQP} {
		opcodeIn.Set(in, opcode)
		d.run(in)
	}
}

func newPair(t testing.TB) (a, b *driver) {
	rack := NewRack()
	a, b = newDriver(t, rack, 0), newDriver(t, rack, 1)
	a.connect(b, 1)
	b.connect(a, 0)
	return a, b
}

func (d *driver) data() []byte { return d.memory[dataAddress:] }

func (d *driver) local(offset, length int) []byte {
	return be.AppendUint64(be.AppendUint32(be.AppendUint32(nil, uint32(length)), d.key), dataAddress+uint64(offset))
}

func (d *driver) remote(offset int) []byte {
	return be.AppendUint64(be.AppendUint64(nil, dataAddress+uint64(offset)), uint64(d.key)<<32)
}

// write puts a signalled WQE of one block in the ring, and returns it.
func (d *driver) write(opcode uint32, segments ...[]byte) []byte {
	body := slices.Concat(segments...)
	w := d.memory[sqAddress+d.posted%entries*blockSize:][:segmentSize+len(body)]
	ifc.WQECtrlSegOpmodIdxOpcode.Set32(w, d.posted&0xffff<<8|opcode)
	ifc.WQECtrlSegQPNDS.Set32(w, d.qp<<8|uint32(len(w)/segmentSize))
	ifc.WQECtrlSegFmCeSe.Set(w, flagSignaled)
	copy(w[segmentSize:], body)
	d.posted++
	be.PutUint32(d.memory[qpRecord+4*sendsPosted:], d.posted)
	return w
}

func (d *driver) ring(uar uint32, offset int, data []byte) {
	d.card.WriteBAR(uint64(uar)*uarSize+sendDoorbells+uint64(offset), data)
	d.settle(0)
}

func (d *driver) post(opcode uint32, segments ...[]byte) {
	d.ring(d.uar, 0, d.write(opcode, segments...)[:8])
}

// settle lets some time pass, and the cards do all that they can.
func (d *driver) settle(elapsed time.Duration) {
	rack := d.card.rack
	rack.advance(time.Now().Add(elapsed))
	for len(rack.tasks) > 0 {
		rack.advance(time.Now())
	}
}

const pastAnyTimeout = 24 * time.Hour

// poll returns the syndromes of the new completions.
func (d *driver) poll() (syndromes []uint64) {
	for ; d.polled != d.card.cqs.items[d.cq].produced; d.polled++ {
		entry := d.memory[cqAddress+d.polled%entries*entrySize:]
		var syndrome uint64
		if ifc.CQE64OpOwn.Get(entry)>>4 >= ifc.KindReqErr {
			syndrome = ifc.ErrCQESyndrome.Get(entry)
		}
		syndromes = append(syndromes, syndrome)
	}
	be.PutUint32(d.memory[cqRecord:], d.polled)
	return syndromes
}

// events returns the kinds of all events so far.
func (d *driver) events() (kinds []uint64) {
	for i := range d.card.eqFor(0).produced {
		kinds = append(kinds, ifc.EQEType.Get(d.memory[eqAddress+i*entrySize:]))
	}
	return kinds
}
