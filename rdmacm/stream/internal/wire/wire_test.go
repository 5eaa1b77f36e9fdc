package wire

import (
	"bytes"
	"encoding/hex"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func TestVersion2Bytes(t *testing.T) {
	ring := Ring{Size: 16 << 10, Key: 0x0a0b0c0d, Addr: 0x1122334455667788}
	const ringBytes = "00004000" + "0a0b0c0d" + "1122334455667788"
	if got, want := hex.EncodeToString(Hello{Limit: 256 << 10, Ring: ring}.Marshal()), "47565354"+"02000000"+"00040000"+ringBytes; got != want {
		t.Errorf("the hello is %s, want %s", got, want)
	}
	control := Message{Kind: Control, Flags: Finished | Switched, Credits: 7, Freed: 0x123, Length: 5, Offer: ring}
	if got, want := hex.EncodeToString(control.AppendControl(nil)), "05070000"+"00000123"+"00000005"+ringBytes; got != want {
		t.Errorf("the control message is %s, want %s", got, want)
	}
	data := Message{Flags: Blocked, Credits: 7, Freed: 0x123, Length: 5}
	if data.Imm() != 0x87000123 || ParseData(5, data.Imm()) != data {
		t.Errorf("the immediate data is %#x", data.Imm())
	}
}

func TestBadHello(t *testing.T) {
	first := check.Must(hex.DecodeString("47565354" + "01000000" + "00040000" + "0a0b0c0d" + "1122334455667788" + "00000000"))
	for want, data := range map[string][]byte{
		"not a goverbs stream": make([]byte, 56),
		"other end is not":     []byte(magic),
		"version 1":            first,
		"ring of 4095":         Hello{Limit: MinRing, Ring: Ring{Size: MinRing - 1}}.Marshal(),
		"ring of 4097":         Hello{Limit: MinRing, Ring: Ring{Size: MinRing + 1}}.Marshal(),
		"ring of 1073741825":   Hello{Limit: MaxRing + 1, Ring: Ring{Size: MinRing}}.Marshal(),
	} {
		_, err := ParseHello(data)
		check.Is(t, err, ErrProtocol, want)
	}
}

func FuzzParseHello(f *testing.F) {
	f.Add(Hello{Limit: MaxRing, Ring: Ring{Size: MinRing, Key: 1, Addr: 2}}.Marshal())
	f.Fuzz(func(t *testing.T, data []byte) {
		if why, ok := ParseRefusal(data); ok {
			if again, _ := ParseRefusal(Refusal(why)); again != why {
				t.Errorf("%q came back as %q", why, again)
			}
		}
		h, err := ParseHello(data)
		if err != nil {
			return
		}
		if again, err := ParseHello(h.Marshal()); err != nil || again != h || h.Ring.Size < MinRing || h.Ring.Size > MaxRing {
			t.Errorf("%+v came back as %+v, %v", h, again, err)
		}
	})
}

func FuzzParseControl(f *testing.F) {
	f.Add(bytes.Repeat([]byte{1}, ControlSize))
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := ParseControl(data)
		if err != nil {
			return
		}
		if again, err := ParseControl(m.AppendControl(nil)); err != nil || again != m {
			t.Errorf("%+v came back as %+v, %v", m, again, err)
		}
	})
}
