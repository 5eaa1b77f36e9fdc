package connectx

import (
	"testing"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

// FuzzPackets sends a QP with requests in flight any packets that have a right CRC.
// Each is three bytes: its operation, its PSN, and its size or syndrome.
func FuzzPackets(f *testing.F) {
	for op := range byte(24) {
		f.Add([]byte{op, 0, 64, op, 1, 64, op, 0, 0}, uint32(256))
		f.Add([]byte{byte(frame.WriteFirst), 0, 64, op, 1, 0x60, op, 4, 2}, uint32(1<<32-1))
	}
	f.Fuzz(func(t *testing.T, script []byte, length uint32) {
		a, b := newPair(t)
		a.set(Switches{UseCable: true})
		a.post(ifc.OpcodeRDMARead, b.remote(0), a.local(0, 1000))
		a.post(ifc.OpcodeSend, a.local(0, 1000))
		peer := b.card.qpFor(b.qp)
		for ; len(script) >= 3; script = script[3:] {
			p := frame.Packet{
				Route: peer.route, Op: frame.Op(script[0] % 32), DestQP: a.qp, PSN: uint32(peer.nextPSN) + uint32(int8(script[1])), AckRequest: true,
				Addr: dataAddress, RKey: a.key, Imm: a.key, Length: length, Syndrome: script[2], Payload: make([]byte, 4*int(script[2])),
			}
			a.card.Receive(p.Frame())
			a.card.Receive(script)
		}
		stillWorks(t, a)
	})
}
