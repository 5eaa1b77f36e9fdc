package wire

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

const testLimit = 16 * MinRing

func smallFlow() Flow {
	return NewFlow(make([]byte, MinRing), make([]byte, MinRing), testLimit, Hello{Limit: testLimit, Ring: Ring{Size: MinRing}})
}

func TestLiesAreRefused(t *testing.T) {
	offer := Message{Kind: Control, Offer: Ring{Size: MinRing}}
	for want, messages := range map[string][]Message{
		"without a credit": make([]Message, maxCredits+1),
		"after the end":    {{Kind: Control, Flags: Finished}, {Length: 1}},
		"4097 bytes":       {{Kind: Control, Length: MinRing + 1}},
		"sent 1 bytes":     {{Length: MinRing}, {Length: 1}},
		"returned 1":       {{Credits: 1}},
		"freed 1":          {{Freed: 1}},
		"not offered":      {{Kind: Control, Flags: Switched}},
		"before the last":  {offer, offer},
		"ring of 65537":    {{Kind: Control, Offer: Ring{Size: testLimit + 1}}},
	} {
		f := smallFlow()
		last := len(messages) - 1
		for _, m := range messages[:last] {
			check.OK(t, f.Receive(m))
		}
		check.Is(t, f.Receive(messages[last]), ErrProtocol, want)
	}
}

func TestFreedBytesAreReportedWhenThePeerRunsShort(t *testing.T) {
	const quarter = MinRing / 4
	for _, test := range []struct{ received, read, reported int }{
		{quarter, quarter, 0}, {2 * quarter, 2 * quarter, 2 * quarter}, {4 * quarter, quarter - 1, 0}, {4 * quarter, quarter, quarter},
	} {
		f := smallFlow()
		check.OK(t, f.Receive(Message{Length: uint32(test.received)}))
		f.In.Consumed(test.read)
		if m, _, _ := f.Next(); int(m.Freed) != test.reported {
			t.Errorf("%+v: %d bytes were reported", test, m.Freed)
		}
	}
}

// end is one side of a simulated connection: a program, a poller and a device.
type end struct {
	Flow
	t      *testing.T
	random *rand.Rand
	peer   *end

	rings    map[uint32][]byte // the registered ones, by key
	key      uint32            // of the ring that was offered last
	offers   int               // still to make
	largest  int               // of a read or write
	unsent   []byte
	reserved []byte
	got      []byte

	wire     []request // on their way
	acked    []int     // the lengths of those that have arrived
	received []Message // that the poller has not seen
}

type request struct {
	Message
	Transfer Transfer
	data     []byte // still in the staging buffer
}

func newEnds(t *testing.T, random *rand.Rand) (ends [2]*end) {
	size := [2]int{MinRing + random.IntN(100), MinRing + random.IntN(100)}
	for i := range ends {
		ring := make([]byte, size[i])
		hello := Hello{Limit: testLimit, Ring: Ring{Size: uint32(size[1-i])}}
		ends[i] = &end{Flow: NewFlow(make([]byte, 3200), ring, testLimit, hello), t: t, random: random, rings: map[uint32][]byte{0: ring}}
		ends[i].largest = 8 << random.IntN(12)
	}
	ends[0].peer, ends[1].peer = ends[1], ends[0]
	return ends
}

// Each step reports whether it did anything.

func (e *end) write() bool {
	switch {
	case len(e.reserved) > 0:
		n := copy(e.reserved, e.unsent)
		e.Out.Wrote(n)
		e.unsent, e.reserved = e.unsent[n:], nil
		return true
	case len(e.unsent) > 0:
		e.reserved = e.Out.Reserve(min(len(e.unsent), 1+e.random.IntN(e.largest)))
		return len(e.reserved) > 0
	case !e.Finished():
		e.Finish()
		return true
	}
	return false
}

func (e *end) read() bool {
	data := e.In.Readable()
	data = data[:min(len(data), 1+e.random.IntN(e.largest))]
	e.got = append(e.got, data...)
	e.In.Consumed(len(data))
	return len(data) > 0
}

func (e *end) post() bool {
	m, transfer, ok := e.Next()
	if ok {
		e.wire = append(e.wire, request{m, transfer, e.Out.staging[transfer.Offset:][:transfer.Length]})
	}
	return ok
}

func (e *end) transmit() bool {
	if len(e.wire) == 0 {
		return false
	}
	r := e.wire[0]
	e.wire, e.acked = e.wire[1:], append(e.acked, len(r.data))
	if len(r.data) > 0 {
		copy(e.peer.rings[r.Transfer.Key][r.Transfer.Addr:][:len(r.data)], r.data)
	}
	switch r.Kind {
	case Data:
		e.peer.received = append(e.peer.received, ParseData(uint32(len(r.data)), r.Imm()))
	case Control:
		e.peer.received = append(e.peer.received, check.Must(ParseControl(r.AppendControl(nil))))
	case SilentData:
	}
	if len(e.peer.received) > Receives {
		e.t.Fatal("a message found no receive")
	}
	return true
}

func (e *end) pollSend() bool {
	if len(e.acked) == 0 {
		return false
	}
	e.Out.Delivered(e.acked[0])
	e.acked = e.acked[1:]
	return true
}

func (e *end) pollReceive() bool {
	if len(e.received) == 0 {
		return false
	}
	check.OK(e.t, e.Receive(e.received[0]))
	e.received = e.received[1:]
	for key := range e.rings {
		if key != 0 && key != e.key && !e.In.Offering() {
			delete(e.rings, key)
		}
	}
	return true
}

// resize grows or shrinks a buffer, now and then.
func (e *end) resize() bool {
	if e.random.IntN(50) != 0 {
		return false
	}
	if e.Out.Idle() {
		e.Out.SetStaging(make([]byte, 1+e.random.IntN(testLimit)))
	}
	if e.In.Offering() || e.offers == 0 {
		return false
	}
	e.offers--
	e.key = 0
	if size := e.In.WantedSize(); size > 0 {
		e.key = uint32(e.offers + 1)
		e.rings[e.key] = make([]byte, size)
	}
	e.In.Offer(e.rings[e.key], e.key, 0)
	return true
}

// run takes bursts of steps in a random order, until none has anything to do.
func run(random *rand.Rand, steps ...func() bool) {
	for busy := true; busy; {
		busy = false
		for _, i := range random.Perm(len(steps)) {
			for range 1 << random.IntN(7) {
				busy = steps[i]() || busy
			}
		}
	}
}

func (e *end) steps() []func() bool {
	return []func() bool{e.write, e.read, e.post, e.transmit, e.pollSend, e.pollReceive, e.resize}
}

func forSeeds(t *testing.T, test func(*rand.Rand, func(size int) []byte)) {
	seeds := 500
	if testing.Short() {
		seeds = 30
	}
	for seed := range seeds {
		source := rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)})
		test(rand.New(source), func(size int) []byte {
			data := make([]byte, size)
			check.Must(source.Read(data))
			return data
		})
		if t.Failed() {
			t.Fatalf("that was seed %d", seed)
		}
	}
}

// Whatever the order of steps, both streams arrive whole and the ends fall silent.
func TestAnyScheduleDelivers(t *testing.T) {
	grown := 0
	forSeeds(t, func(random *rand.Rand, randomBytes func(int) []byte) {
		ends := newEnds(t, random)
		var data [2][]byte
		for i, e := range ends {
			data[i] = randomBytes(random.IntN(min(3*testLimit, 500*e.largest)))
			e.unsent, e.offers = data[i], random.IntN(30)
		}
		run(random, append(ends[0].steps(), ends[1].steps()...)...)
		for i, e := range ends {
			if !bytes.Equal(e.got, data[1-i]) || !e.PeerFinished() || !e.Drained() || e.Out.Undelivered() != 0 || e.In.Offering() {
				t.Errorf("end %d stopped with %d of %d bytes", i, len(e.got), len(data[1-i]))
			}
			if e.key != 0 {
				grown++
			}
		}
	})
	if grown == 0 {
		t.Error("no ring grew")
	}
}

func TestAllThatFitsReachesAStoppedPeer(t *testing.T) {
	forSeeds(t, func(random *rand.Rand, randomBytes func(int) []byte) {
		ends := newEnds(t, random)
		sender, stopped := ends[0], ends[1]
		data := randomBytes(sender.Out.RingSize())
		sender.unsent = data
		run(random, sender.write, sender.post, sender.transmit, sender.pollSend)
		sender.Close()
		run(random, sender.post, sender.transmit, sender.pollSend)
		if len(sender.unsent) > 0 || !sender.Drained() || sender.Out.Undelivered() != 0 {
			t.Error("the sender needs its peer's process")
		}
		run(random, stopped.pollReceive, stopped.read)
		if !bytes.Equal(stopped.got, data) || !stopped.PeerClosed() {
			t.Errorf("%d of %d bytes arrived", len(stopped.got), len(data))
		}
	})
}

// No sequence of messages makes an end touch memory outside its buffers, which would panic.
func FuzzReceive(f *testing.F) {
	f.Add([]byte{0, 0, 4, 0, 0, 0, 0, 0, 0xff, 0x88, 0, 0, 16, 0, 0, 0x20, 0, 1, 0x84, 1, 0, 0, 0, 16, 0, 0, 9})
	f.Fuzz(func(t *testing.T, script []byte) {
		flow := smallFlow()
		for ; len(script) >= 9; script = script[9:] {
			number := func(at int) uint32 { return uint32(binary.BigEndian.Uint16(script[at:])) }
			m := Message{Flags: Flags(script[0]) & Blocked, Credits: script[1], Length: number(2), Freed: number(4)}
			if script[0]&0x80 != 0 {
				m.Kind, m.Flags = Control, Flags(script[0])
				m.Offer.Size = number(6)
			}
			_ = flow.Receive(m)
			if size := flow.In.WantedSize(); size > 0 {
				flow.In.Offer(make([]byte, size), 1, 0)
			}
			flow.In.Consumed(min(len(flow.In.Readable()), int(script[8])<<4))
			flow.Out.Wrote(len(flow.Out.Reserve(int(script[8]) << 4)))
			for _, data, ok := flow.Next(); ok; _, data, ok = flow.Next() {
				if data.Offset+data.Length > MinRing || int(data.Addr)+data.Length > flow.Out.RingSize() {
					t.Fatalf("it sends %+v", data)
				}
				flow.Out.Delivered(data.Length)
			}
			if flow.credits < 0 || flow.credits > maxCredits || flow.In.Unread() > testLimit {
				t.Fatalf("it has %d credits and %d unread bytes", flow.credits, flow.In.Unread())
			}
		}
	})
}
