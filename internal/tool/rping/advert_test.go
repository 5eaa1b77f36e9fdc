package rping

import (
	"bytes"
	"testing"
)

func FuzzAdvert(f *testing.F) {
	f.Add([]byte("0123456789abcdef"))
	f.Add([]byte("short"))
	f.Fuzz(func(t *testing.T, message []byte) {
		remote, err := parseAdvert(message)
		again := make([]byte, advertSize)
		putAdvert(again, remote)
		if (err == nil) != bytes.Equal(again, message) {
			t.Errorf("%x came back as %x, %v", message, again, err)
		}
	})
}
