package mappings

import (
	"strings"
	"testing"
)

const sample = `1000-2000 rw-p 00000000 00:00 0
2000-3000 r--p 00000000 00:00 0
4000-5000 ---p 00000000 00:00 0
5000-6000 r--s 00000000 08:01 7                          /data/my weights
6000-7000 rw-s 00000000 00:01 8                          /memfd:x (deleted)
7000-8000 rw-s 00000000 08:01 9                          /data/out
8000-9000 rw-s 00000000 08:01 9                          /data/short
`

func TestEachCauseIsNamed(t *testing.T) {
	for _, test := range []struct {
		start, end uint64
		write      bool
		want       string
	}{
		{0x1800, 0x2800, true, "is read-only"},
		{0x1800, 0x3001, false, "nothing is mapped at byte 6144"},
		{0x4000, 0x4001, false, "without access"},
		{0x5000, 0x7000, false, `read-only shared mapping of the file "/data/my weights"`},
		{0x6000, 0x8000, true, `shared mapping of the file "/data/out"`},
		{0x7000, 0x9000, true, `past the end of the file "/data/short"`},
		{0x6000, 0x7000, true, "this kind of mapping"},
		{0xa000, 0xb000, true, "nothing is mapped at byte 0"},
	} {
		got := explain(parse(sample), test.start, test.end, test.write, func(address uint64) bool { return address < 0x8800 })
		if !strings.Contains(got, test.want) {
			t.Errorf("%+v gives %q", test, got)
		}
	}
}

func FuzzExplain(f *testing.F) {
	f.Add(sample, uint64(0x1000), uint64(0x9000))
	f.Fuzz(func(t *testing.T, maps string, start, end uint64) {
		if text := explain(parse(maps), start, end, false, func(uint64) bool { return true }); text == "" || strings.ContainsAny(text, "\n\x1b") {
			t.Errorf("got %q", text)
		}
	})
}
