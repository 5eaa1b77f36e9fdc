package ringtool

import (
	"slices"
	"testing"
)

func TestParseList(t *testing.T) {
	for text, want := range map[string][]uint64{
		"3": {3}, "0-3": {0, 1, 2, 3}, "5, 1,010": {5, 1, 10}, "0 - 1 7": {0, 1, 7}, "0–1": {0, 1}, "0-0x300/256": {0, 256, 512, 768},
		"": nil, "3-1": nil, "-1": nil, "0-4/0": nil, "a": nil, "0-65536": nil, "0-18446744073709551615": nil,
	} {
		if got, err := ParseList(text); !slices.Equal(got, want) || (err != nil) != (want == nil) {
			t.Errorf("%q gave %v, %v", text, got, err)
		}
	}
}

func FuzzParseList(f *testing.F) {
	f.Add("0-7, 0x10-0x40/16")
	f.Fuzz(func(t *testing.T, text string) {
		if list, err := ParseList(text); err == nil && (len(list) == 0 || len(list) > maxList) {
			t.Errorf("%q gave %d ids", text, len(list))
		}
	})
}
