package wire

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
)

func TestVersion1Bytes(t *testing.T) {
	const want = "47565354" + "01000000" + "00040000" + "0a0b0c0d" + "1122334455667788"
	if got := hex.EncodeToString(Hello{Size: 256 << 10, Key: 0x0a0b0c0d, Addr: 0x1122334455667788}.Marshal()); got != want {
		t.Errorf("hello is %s, want %s", got, want)
	}
	f := NewFlow(MinRing)
	if err := f.Receive(0x123, 0); err != nil {
		t.Fatal(err)
	}
	f.Consumed(0x123)
	f.Wrote(5)
	f.Finish()
	if got, _ := f.Next(); got != (Message{Length: 5, Imm: 0x81000123}) {
		t.Errorf("after Finish: %#v", got)
	}
	f.Close()
	if got, _ := f.Next(); got != (Message{Offset: 5, Imm: 0xc0000000}) {
		t.Errorf("after Close: %#v", got)
	}
}

func TestBadHello(t *testing.T) {
	later := Hello{Size: MinRing}.Marshal()
	later[4] = 2
	for want, data := range map[string][]byte{
		"not a goverbs stream": make([]byte, 56),
		"other end is not":     []byte(magic),
		"version 2":            later,
		"ring of 4095":         Hello{Size: MinRing - 1}.Marshal(),
		"ring of 1073741825":   Hello{Size: MaxRing + 1}.Marshal(),
	} {
		if _, err := ParseHello(data); !errors.Is(err, ErrProtocol) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestLiesAreRefused(t *testing.T) {
	for want, messages := range map[string][][2]uint32{
		"without a credit": make([][2]uint32, Receives+1),
		"after the end":    {{0, finBit}, {1, 0}},
		"4097 bytes":       {{MinRing + 1, 0}},
		"sent 1 bytes":     {{MinRing, 0}, {1, 0}},
		"returned 1":       {{0, 1 << creditShift}},
		"freed 1":          {{0, 1}},
	} {
		f := NewFlow(MinRing)
		for i, m := range messages {
			err := f.Receive(m[0], m[1])
			if last := i == len(messages)-1; last != errors.Is(err, ErrProtocol) || last && !strings.Contains(err.Error(), want) {
				t.Errorf("%s: message %d gave %v", want, i, err)
			}
		}
	}
}

func TestFreedBytesAreReportedWhenThePeerRunsShort(t *testing.T) {
	const quarter = MinRing / 4
	for _, test := range []struct{ received, read, reported int }{
		{quarter, quarter, 0}, {2 * quarter, 2 * quarter, 2 * quarter}, {4 * quarter, quarter - 1, 0}, {4 * quarter, quarter, quarter},
	} {
		f := NewFlow(MinRing)
		if err := f.Receive(uint32(test.received), 0); err != nil {
			t.Fatal(err)
		}
		f.Consumed(test.read)
		if m, _ := f.Next(); int(m.Imm&freedMask) != test.reported {
			t.Errorf("%+v: %d bytes were reported", test, m.Imm&freedMask)
		}
	}
}

// end is one side of a simulated connection.
type end struct {
	Flow
	out, in      []byte
	unsent       []byte
	got          []byte
	wire, unseen []Message // on their way; arrived but not yet completed
}

// act does one kind of step, if it can.
func (e *end) act(t *testing.T, kind, limit int, peer *end) bool {
	t.Helper()
	switch kind {
	case 0:
		offset, length := e.Writable()
		n := copy(e.out[offset:][:min(length, limit)], e.unsent)
		e.Wrote(n)
		if e.unsent = e.unsent[n:]; len(e.unsent) == 0 && !e.Finished() {
			e.Finish()
			return true
		}
		return n > 0
	case 1:
		offset, length := e.Readable()
		length = min(length, limit)
		e.got = append(e.got, e.in[offset:][:length]...)
		e.Consumed(length)
		return length > 0
	case 2:
		m, ok := e.Next()
		if ok {
			e.wire = append(e.wire, m)
		}
		if len(e.wire) > Receives {
			t.Fatal("more messages than receives")
		}
		return ok
	case 3:
		if len(e.wire) == 0 {
			return false
		}
		m := e.wire[0]
		e.wire, e.unseen = e.wire[1:], append(e.unseen, m)
		copy(peer.in[m.Offset:], e.out[m.Offset:][:m.Length])
		if err := peer.Receive(uint32(m.Length), m.Imm); err != nil {
			t.Fatal(err)
		}
		return true
	default:
		if len(e.unseen) == 0 {
			return false
		}
		e.Delivered(e.unseen[0].Length)
		e.unseen = e.unseen[1:]
		return true
	}
}

// Whatever the order of steps, both streams arrive whole and the ends fall silent.
func TestAnyScheduleDelivers(t *testing.T) {
	seeds := uint64(300)
	if testing.Short() {
		seeds = 30
	}
	for seed := range seeds {
		source := rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)})
		random := rand.New(source)
		size := MinRing + random.IntN(100)
		var ends [2]*end
		var data [2][]byte
		for i := range ends {
			data[i] = make([]byte, random.IntN(8*size))
			_, _ = source.Read(data[i])
			ends[i] = &end{Flow: NewFlow(size), out: make([]byte, size), in: make([]byte, size), unsent: data[i]}
		}
		limit := 8 << random.IntN(10)
		for busy := true; busy; {
			busy = false
			for _, step := range random.Perm(10) {
				for range 1 << random.IntN(7) {
					busy = ends[step%2].act(t, step/2, 1+random.IntN(limit), ends[1-step%2]) || busy
				}
			}
		}
		for i, e := range ends {
			if !bytes.Equal(e.got, data[1-i]) || !e.PeerFinished() || !e.Drained() || e.Undelivered() != 0 {
				t.Fatalf("seed %d: end %d stopped with %d of %d bytes: %+v", seed, i, len(e.got), len(data[1-i]), e.Flow)
			}
		}
	}
}

func FuzzParseHello(f *testing.F) {
	f.Add(Hello{Size: MinRing, Key: 1, Addr: 2}.Marshal())
	f.Fuzz(func(t *testing.T, data []byte) {
		if why, ok := ParseRefusal(data); ok {
			if again, _ := ParseRefusal(Refusal(why, len(data))); again != why {
				t.Errorf("%q came back as %q", why, again)
			}
		}
		h, err := ParseHello(data)
		if err != nil {
			return
		}
		if again, err := ParseHello(h.Marshal()); err != nil || again != h || h.Size < MinRing || h.Size > MaxRing {
			t.Errorf("%+v came back as %+v, %v", h, again, err)
		}
	})
}

// No sequence of messages makes an end touch memory outside its rings.
func FuzzReceive(f *testing.F) {
	f.Add([]byte{0, 4, 0, 0, 0, 0, 0xff, 0, 0, 0, 0, 0, 1, 0x81, 0, 0, 16, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		flow := NewFlow(MinRing)
		inside := func(offset, length int) int {
			if offset < 0 || length < 0 || offset+length > MinRing {
				t.Fatalf("%d bytes at %d: %+v", length, offset, flow)
			}
			return length
		}
		for ; len(script) >= 7; script = script[7:] {
			before := flow
			if flow.Receive(uint32(binary.BigEndian.Uint16(script)), binary.BigEndian.Uint32(script[2:])) != nil && flow != before {
				t.Fatal("a refused message changed the state")
			}
			flow.Consumed(min(inside(flow.Readable()), int(script[6])<<4))
			flow.Wrote(min(inside(flow.Writable()), int(script[6])<<4))
			for m, ok := flow.Next(); ok; m, ok = flow.Next() {
				flow.Delivered(inside(m.Offset, m.Length))
			}
			if flow.credits < 0 || flow.credits > Receives || flow.received-flow.consumed > MinRing {
				t.Fatalf("%+v", flow)
			}
		}
	})
}
