package cli

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/goverbs/goverbs/internal/tool/timing"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]Size{
		"0": 0, "4096": 4096, "4K": 4096, "4k": 4096, "4KiB": 4096, "4kib": 4096, "4KB": 4096, "4Ki": 4096, " 4 KiB ": 4096,
		"010": 10, "12B": 12, "1.5M": 3 << 19, "2g": 2 << 30, "1T": 1 << 40, "9223372036854775807": math.MaxInt64,
	} {
		if got, err := ParseSize(text); got != want || err != nil {
			t.Errorf("ParseSize(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "K", "-1", "4X", "4iB", "1e3", "0x10", "0.5", "1.1K", "1,024", "9223372036854775808", "8388608T"} {
		if got, err := ParseSize(text); err == nil {
			t.Errorf("ParseSize(%q) = %d", text, got)
		}
	}
}

func FuzzParseSize(f *testing.F) {
	f.Add("1.5MiB")
	f.Fuzz(func(t *testing.T, text string) {
		size, err := ParseSize(text)
		if err != nil {
			return
		}
		if again, err := ParseSize(size.String()); size < 0 || again != size || err != nil {
			t.Errorf("%q is %d, whose text %s is %d, %v", text, size, size, again, err)
		}
	})
}

func TestRounding(t *testing.T) {
	got := []string{Bytes(0), Bytes(1023), Bytes(3 << 19), Bytes(1<<20 - 1), Rate(12.5e6), Latency(47123), Latency(999)}
	if want := []string{"0 B", "1023 B", "1.5 MiB", "1 MiB", "12.5 MB/s", "47.1µs", "999ns"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestSafe(t *testing.T) {
	if got, want := Safe("é \"望\"\x1b[2J\n\xff\u202e\u009b"), `é "望"\x1b[2J\n\xff\u202e\u009b`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func FuzzSafe(f *testing.F) {
	f.Add("a\x1b\xff")
	f.Fuzz(func(t *testing.T, text string) {
		if safe := Safe(text); !utf8.ValidString(safe) || strings.ContainsFunc(safe, unicode.IsControl) || Safe(safe) != safe {
			t.Errorf("Safe(%q) = %q", text, safe)
		}
	})
}

func TestTable(t *testing.T) {
	table := NewTable("NAME", ">N", "STATE")
	table.Row("望远镜", 5, Styled{Good, "up"})
	table.Row("a\tb", 1000, "")
	want := "NAME       N  STATE\n望远镜     5  up\na\\tb    1000\n"
	if got := table.Render(new(strings.Builder)); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

func TestExitStatus(t *testing.T) {
	for want, err := range []error{nil, errors.New("x"), fmt.Errorf("wrapped: %w", Usagef("x"))} {
		if got := ExitStatus(err); got != want {
			t.Errorf("%v ends with %d, want %d", err, got, want)
		}
	}
}

func TestHistogramPrint(t *testing.T) {
	var h timing.Histogram
	for _, d := range []time.Duration{1000, 1010, 1020, 1023, 4000} {
		h.Record(d)
	}
	var out strings.Builder
	want := `LATENCY BELOW  COUNT    TOTAL
       1.02µs      4   80.00%  ########################################
       2.05µs      0   80.00%
        4.1µs      1  100.00%  ##########
`
	if err := PrintHistogram(&out, &h); err != nil || out.String() != want || h.Mean() != 1610 {
		t.Errorf("mean %v, error %v, and\n%s", h.Mean(), err, &out)
	}
}

func TestNothingLiveOffATerminal(t *testing.T) {
	var out strings.Builder
	p := ByteProgress(&out, "copy", 10)
	p.Add(10)
	p.Done()
	ctx, cancel := context.WithCancel(t.Context())
	frames := 0
	err := Watch(ctx, &out, time.Millisecond, func() (string, error) {
		frames++
		if frames == 2 {
			cancel()
		}
		return Bad.Paint(&out, "x") + "\n", nil
	})
	if err != nil || !strings.HasPrefix(out.String(), "x\n\nx\n") {
		t.Errorf("got %q, %v", &out, err)
	}
}
