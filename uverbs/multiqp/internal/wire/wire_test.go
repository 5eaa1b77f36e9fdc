package wire

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"
)

func sampleHello() *Hello {
	h := &Hello{QPs: 1, Depth: 16, MTU: 1024, LID: 3, GID: [16]byte{15: 1}, TOS: 104, ServiceLevel: 5, Chunk: 65536, Slots: 32, RingAddr: 0x1000, RingKey: 0x77}
	h.Lanes[0].QPN, h.Lanes[0].PSN = 0x11, 0xabcdef
	return h
}

// These bytes are version 2. A change to them needs a new version.
func TestFormats(t *testing.T) {
	chunk := append(make([]byte, ChunkHeader), "data"...)
	Seal(chunk, 5, true)
	report := Report{Delivered: 9, Lanes: [MaxQPs]Lane{{7, 2, Working, Endpoint{0x11, 0xabcdef}}}, Reason: "no"}
	for want, got := range map[string][]byte{
		"474d5150 0002 0001 0010 0400 0003 00000000000000000000000000000001 68 05 00010000 00000020 0000000000001000 00000077 00000011 00abcdef" +
			strings.Repeat("00", 15*8): sampleHello().Append(nil),
		"4c494585 00000001 0000000000000005 64617461":                                                         chunk,
		"0000000000000009 00000007 00000002 04 00000011 00abcdef" + strings.Repeat("00", 15*17) + "0002 6e6f": report.Append(nil),
		"01000000 11000000 0300 00000000000000000000000000000001":                                             AppendQPs(nil, []QP{{0x11, 3, [16]byte{15: 1}}}),
	} {
		if hex.EncodeToString(got) != strings.ReplaceAll(want, " ", "") {
			t.Errorf("got %x, want %s", got, want)
		}
	}
}

func TestUnsealFindsEveryFlippedBit(t *testing.T) {
	chunk := append(make([]byte, ChunkHeader), "data"...)
	Seal(chunk, 5, false)
	if _, _, err := Unseal(chunk, 6); err == nil {
		t.Error("a chunk passed for another")
	}
	for bit := range 8 * len(chunk) {
		flipped := bytes.Clone(chunk)
		flipped[bit/8] ^= 1 << (bit % 8)
		if _, _, err := Unseal(flipped, 5); err == nil {
			t.Errorf("bit %d went unnoticed", bit)
		}
	}
}

// Whatever a parser accepts, its writer must give back.
func FuzzParsers(f *testing.F) {
	chunk := make([]byte, ChunkHeader+3)
	Seal(chunk, 0, true)
	f.Add(chunk)
	f.Add(sampleHello().Append(nil))
	f.Add(AppendQPs(nil, []QP{{QPN: 17}}))
	f.Add((&Report{Reason: "disk full"}).Append(nil))
	f.Fuzz(func(t *testing.T, input []byte) {
		same := func(output []byte) {
			if !bytes.HasPrefix(input, output) {
				t.Errorf("%x came back as %x", input, output)
			}
		}
		if qps, err := ReadQPs(bytes.NewReader(input), 1); err == nil {
			same(AppendQPs(nil, qps))
		}
		if hello, err := ReadHello(bytes.NewReader(input), 1); err == nil {
			same(hello.Append(nil))
		}
		if report, err := ReadReport(bytes.NewReader(input)); err == nil {
			same(report.Append(nil))
		}
		if data, last, err := Unseal(input, 0); err == nil {
			again := append(make([]byte, ChunkHeader), data...)
			Seal(again, 0, last)
			same(again)
		}
	})
}
