package pingpong

import (
	"bytes"
	"testing"
)

const sample = "0003:000011:9a41f7:00000000000000000000ffffc0000201\x00"

func TestParseEndpoint(t *testing.T) {
	e, err := parseEndpoint([]byte(sample))
	if err != nil || e.LID != 3 || e.QPN != 0x11 || e.PSN != 0x9a41f7 || e.GID.String() != "192.0.2.1" || len(sample) != endpointSize {
		t.Errorf("got %+v, %v", e, err)
	}
}

func FuzzParseEndpoint(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte("GET / HTTP/1.1\r\n"))
	f.Fuzz(func(t *testing.T, text []byte) {
		if e, err := parseEndpoint(text); err == nil && !bytes.EqualFold(formatEndpoint(e), text) {
			t.Errorf("%q came back as %q", text, formatEndpoint(e))
		}
	})
}
