package grh

import (
	"encoding/hex"
	"net/netip"
	"strings"
	"testing"
)

const (
	ipv4Header = "45b8005400004000" + "4011b5dd" + "c0000201" + "c0000202"
	ipv6Header = "6b85432100201140" + "20010db8000000000000000045000001" + "20010db8000000000000000000000002"
)

func unhex(tb testing.TB, text string) []byte {
	tb.Helper()
	raw, err := hex.DecodeString(text)
	if err != nil {
		tb.Fatal(err)
	}
	return raw
}

func TestParse(t *testing.T) {
	gid := func(text string) [16]byte { return netip.MustParseAddr(text).As16() }
	four := Header{Source: gid("192.0.2.1"), Destination: gid("192.0.2.2"), TrafficClass: 0xb8, OverUDP: true}
	for name, test := range map[string]struct {
		raw  string
		want Header
	}{
		"IPv4":                         {strings.Repeat("00", 20) + ipv4Header, four},
		"IPv4 after junk like IPv6":    {strings.Repeat("66", 20) + ipv4Header, four},
		"IPv6 with a byte like IPv4's": {ipv6Header, Header{gid("2001:db8::4500:1"), gid("2001:db8::2"), 0x54321, 0xb8, true}},
	} {
		if got, err := Parse(unhex(t, test.raw)); err != nil || got != test.want {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
	for _, raw := range [][]byte{nil, make([]byte, size), unhex(t, ipv6Header)[:size-1]} {
		if _, err := Parse(raw); err == nil {
			t.Errorf("%x was accepted", raw)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(unhex(f, ipv6Header))
	f.Add(unhex(f, strings.Repeat("00", 20)+ipv4Header))
	f.Fuzz(func(t *testing.T, raw []byte) {
		header, err := Parse(raw)
		if err != nil {
			return
		}
		if again, _ := Parse(raw[:size]); again != header || header.FlowLabel >= 1<<20 {
			t.Errorf("got %+v, and %+v without the payload", header, again)
		}
	})
}
