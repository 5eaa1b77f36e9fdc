package dada_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

const clean = `# An observation
HDR_SIZE     4096        # bytes
UTC_START    2024-05-06-07:08:09
SOURCE       J0437-4715  # 脉冲星

BW           -400
OBS_ID       unset
`

func values(h *dada.Header) map[string]string { return maps.Collect(h.All()) }

func writeTemp(t *testing.T, content string) string {
	name := filepath.Join(t.TempDir(), "header")
	check.OK(t, os.WriteFile(name, []byte(content), 0o600))
	return name
}

func TestHeaderAsPeopleSaveIt(t *testing.T) {
	want := map[string]string{"HDR_SIZE": "4096", "UTC_START": "2024-05-06-07:08:09", "SOURCE": "J0437-4715", "BW": "-400", "OBS_ID": "unset"}
	for name, text := range map[string]string{
		"clean":             clean,
		"CRLF":              strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":                strings.ReplaceAll(clean, "\n", "\r"),
		"tabs":              strings.ReplaceAll(clean, "  ", "\t"),
		"byte-order mark":   "\ufeff" + strings.TrimPrefix(clean, "# An observation\n"),
		"no final newline":  strings.TrimSpace(clean),
		"indented":          strings.ReplaceAll(clean, "\n", "\n  "),
		"lower case":        strings.NewReplacer("UTC_START", "utc_start", "BW", "Bw").Replace(clean),
		"equals signs":      strings.NewReplacer("BW    ", "BW =", "OBS_ID       ", "OBS_ID=").Replace(clean),
		"no-break spaces":   strings.NewReplacer("BW           ", "BW\u00a0", "SOURCE ", "\u200bSOURCE\u3000", "  # bytes", "\u202f# bytes").Replace(clean),
		"time with a space": strings.Replace(clean, "06-07", "06 07", 1),
		"ISO 8601":          strings.Replace(clean, "06-07:08:09", "06T07:08:09Z # start", 1),
		"ISO 8601, basic":   strings.Replace(clean, "2024-05-06-07:08:09", "20240506T070809Z", 1),
		"time in a zone":    strings.Replace(clean, "06-07:08:09", "05T23:38:09-07:30", 1),
		"repeated key":      clean + "BW 16\n",
		"NULs and data":     clean + strings.Repeat("\x00", 4096-len(clean)) + "\nNCHAN 1\n",
		"spaces and data":   clean + strings.Repeat(" ", 4096-len(clean)) + "\xff\nNCHAN 1\n",
		"cut in a value":    strings.Repeat("#", 4096-len(clean)+3) + "\n" + clean,
		"long, in Latin-1":  strings.Repeat("# caf\xe9\n", 1000) + clean,
		"outgrown":          strings.Repeat("# filler\n", 1000) + clean,
	} {
		h, err := dada.ReadHeader(writeTemp(t, text))
		if name == "outgrown" && err == nil {
			if size := len(marshal(t, h)); size != 12288 {
				t.Errorf("9 KB of text was padded to %d", size)
			}
		}
		if err != nil {
			t.Errorf("%s: %v", name, err)
		} else if diff := cmp.Diff(want, values(h)); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
	for text, want := range map[string]string{"\xff\xfeH\x00": "UTF-16", "": "not a DADA header", "\x89PNG\x00": "not a DADA header", "HDR_SIZE big": `"big"`, "HDR_SIZE 1e12": "not from 1 to"} {
		if _, err := dada.ReadHeader(writeTemp(t, text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v, want %q", text, err, want)
		}
	}
}

func marshal(t *testing.T, h *dada.Header) []byte {
	t.Helper()
	text, err := h.MarshalBinary()
	check.OK(t, err)
	return text
}

func TestSetKeepsOrderAndComments(t *testing.T) {
	h := ringtest.Header(t, clean+"DATA")
	if h.String() != clean+"DATA\n" {
		t.Errorf("reading changed the text to\n%s", h)
	}
	check.OK(t, errors.Join(h.Set("SOURCE", "Vela"), h.Set("nchan", "8")))
	h.Delete("BW")
	want := strings.NewReplacer("J0437-4715  ", "Vela                   ", "BW           -400\n", "").Replace(clean) + "NCHAN        8                      \nDATA\n"
	if diff := cmp.Diff(want, h.String()); diff != "" {
		t.Error(diff)
	}
}

func TestValuesCannotInjectKeys(t *testing.T) {
	var h dada.Header
	for _, value := range []string{"a\nNCHAN 1", `a\NCHAN`, "a\rb", "a b", "a\x00", "#", "", "\x1b[2J", "=1"} {
		if h.Set("SOURCE", value) == nil || h.Set(value, "1") == nil {
			t.Errorf("accepted %q", value)
		}
	}
}

func TestNumbersAndTimes(t *testing.T) {
	h := ringtest.Header(t, "A 1600000000.0\nB 1.6e9\nC 9007199254740993\nD 1.5\nE unset\nF\nG 1e30\nH 12#c\nI NaN\nUTC_START 2022-01-17-06:17:50.998315")
	for key, want := range map[string]int64{"A": 16e8, "B": 16e8, "C": 9007199254740993, "H": 12} {
		if got, err := h.Int(key); got != want {
			t.Errorf("%s: %d, %v", key, got, err)
		}
	}
	for key, unset := range map[string]bool{"D": false, "G": false, "I": false, "E": true, "F": true, "Z": true} {
		if _, err := h.Int(key); err == nil || errors.Is(err, dada.ErrUnset) != unset {
			t.Errorf("%s: %v", key, err)
		}
	}
	if got, err := h.UTCStart(); !got.Equal(time.Date(2022, 1, 17, 6, 17, 50, 998315000, time.UTC)) {
		t.Errorf("UTC_START: %v, %v", got, err)
	}
}

func TestMisreadableValuesAreRefusedByKey(t *testing.T) {
	for _, line := range []string{
		"FILE_SIZE 100 KB", "FILE_SIZE 102 400", "FILE_SIZE 102\u202f400", "FILE_SIZE 102,400", "FILE_SIZE 1 GiB", "FILE_SIZE 2 * 1024",
		"HDR_SIZE 4 096", "OBS_OFFSET -1", "BYTES_PER_SECOND 64 MB/s", "FREQ 1.4 GHz", "FREQ 1400,5", "BW \u2212400", "TSAMP 1 ms", "NCHAN\xa08",
		"UTC_START 2024-13-45-05:06:07", "UTC_START 2024-01-01", "UTC_START 2024-01-01 05:06:07 PM", "UTC_START 01/02/2024 05:06:07",
	} {
		check.Says(t, ringtest.Header(t, line).Validate(), line[:strings.IndexFunc(line, func(r rune) bool { return r == ' ' || r > 'z' })])
	}
	h := ringtest.Header(t, "FILE_SIZE 100 bytes\nFREQ 1400 MHz\nTSAMP 0.5 us\nNBIT 8 bits a sample\nBW unset\n; NPOL 2 3\nUTC_START 2024-01-01T05:06:07,25+01 # x")
	check.OK(t, h.Validate())
	if got := findAsC(h.String(), "UTC_START"); got != "2024-01-01-04:06:07.25" {
		t.Errorf("C finds UTC_START %s", got)
	}
}

// observatoryHeaders finds headers that are not ours to distribute.
func observatoryHeaders() string {
	if dir := os.Getenv("GOVERBS_DADA_HEADERS"); dir != "" {
		return dir
	}
	return "../../../shared/psrdada/headers"
}

func TestObservatoryHeaders(t *testing.T) {
	for name, want := range map[string]map[string]string{
		"effelsberg-asterix":    {"HEADER": "DADA", "OBS_OFFSET": "6400000000", "OBS_ID": "unset", "NCHAN": "1", "DSB": "1"},
		"effelsberg-edd":        {"UTC_START": "2022-01-17-06:17:50.998315", "BYTES_PER_SECOND": "1600000000.0", "UNIX_TIME": "1642400270.998316"},
		"parkes-caspsr-example": {"BW": "-400", "INSTRUMENT": "CASPSR", "RESOLUTION": "4"},
		"gznu-array":            {"NANT": "4", "PKT_TSAMP": "1e-3", "BYTES_PER_SECOND": "2064000000"},
	} {
		t.Run(name, func(t *testing.T) {
			h, err := dada.ReadHeader(filepath.Join(observatoryHeaders(), name+".hdr"))
			if errors.Is(err, os.ErrNotExist) {
				t.Skip("set GOVERBS_DADA_HEADERS to a directory that has it")
			}
			check.OK(t, err)
			for key, value := range want {
				if got, _ := h.Get(key); got != value {
					t.Errorf("%s is %q, want %q", key, got, value)
				}
			}
			check.OK(t, h.Validate())
			check.OK(t, h.Set("FILE_NUMBER", "3"))
			wantCReadsTheSame(t, h)
		})
	}
}

// findAsC looks a key up by the C library's rules.
func findAsC(text, key string) string {
	at := 0
	if !strings.HasPrefix(text, key) {
		at = len(text)
		for _, form := range []string{"\n%s ", "\n%s\t", `\%s `, "\\%s\t"} {
			if i := strings.Index(text, fmt.Sprintf(form, key)); i >= 0 {
				at = min(at, i+1)
			}
		}
	}
	return firstWord(text[min(at+len(key), len(text)):])
}

func firstWord(s string) string {
	word, _, _ := strings.Cut(strings.Join(strings.Fields(s), " "), " ")
	return word
}

func wantCReadsTheSame(t *testing.T, h *dada.Header) {
	t.Helper()
	args, want := []string{h.String()}, ""
	for key, value := range h.All() {
		if got := findAsC(h.String(), key); got != firstWord(value) {
			t.Errorf("by C's rules %s is %q, not %q", key, got, value)
		}
		args, want = append(args, key), want+firstWord(value)+"\n"
	}
	t.Run("libpsrdada", func(t *testing.T) {
		got, err := exec.CommandContext(t.Context(), ringtest.BuildWithLibrary(t, "testdata/get.c"), args...).Output()
		check.OK(t, err)
		if diff := cmp.Diff(want, string(got)); diff != "" {
			t.Error(diff)
		}
	})
}

func TestCReadsWhatWeWrite(t *testing.T) {
	h := ringtest.Header(t, "\ufeffNCHAN_X 5\r\n# \\NBIT 2\r\nEMPTY   # nothing\r\n  NCHAN 1\r\nnbit = 8\r\nLAST 1 # METADATA")
	check.OK(t, h.Set("NEW", "x"))
	wantCReadsTheSame(t, h)
}

func TestIntegersAreWrittenWithoutExponents(t *testing.T) {
	written := string(marshal(t, ringtest.Header(t, "FILE_SIZE 1e9 # bytes\nBYTES_PER_SECOND 1.2345E2\nOBS_OFFSET 9007199254740993e0\nTSAMP 1e-3\nNBIT 8.0")))
	for key, want := range map[string]string{"FILE_SIZE": "1000000000", "BYTES_PER_SECOND": "123.45", "OBS_OFFSET": "9007199254740993", "TSAMP": "1e-3", "NBIT": "8.0"} {
		if got := findAsC(written, key); got != want {
			t.Errorf("C finds %s %s, want %s", key, got, want)
		}
	}
}

func FuzzHeader(f *testing.F) {
	f.Add([]byte(clean), "SOURCE", "Vela")
	f.Add([]byte("NCHAN_X 5\r\n# \\NBIT 2\nE #\n NCHAN=1\nDATA"), "NBIT", "8")
	f.Add([]byte("NCHAN==1\nNPOL = = 2\nNBIT: =8\n"), "BW", "1")
	f.Add([]byte(`B\T 1`), "BW", "1")
	f.Add([]byte(nil), "NBIT", "8e88")
	f.Add([]byte("DATA # follows\nDATA="), "BW", "1")
	f.Fuzz(func(t *testing.T, text []byte, key, value string) {
		h, err := dada.ParseHeader(text)
		if err != nil {
			return
		}
		set := h.Set(key, value) == nil
		written, err := h.MarshalBinary()
		if err != nil {
			return
		}
		again, err := dada.ParseHeader(written)
		check.OK(t, err)
		if size, err := again.Size(); size != len(written) {
			t.Fatalf("wrote %d bytes with HDR_SIZE %d: %v", len(written), size, err)
		}
		if got, _ := again.Get(key); set && got != value && !strings.EqualFold(key, "HDR_SIZE") && !strings.EqualFold(key, "UTC_START") && !strings.ContainsAny(value, "eE") {
			t.Errorf("set %q to %q, and read %q", key, value, got)
		}
		before, after := values(h), values(again)
		delete(before, "HDR_SIZE")
		delete(after, "HDR_SIZE")
		for key := range before {
			if was, err := h.Float(key); err == nil {
				if is, _ := again.Float(key); is == was { // perhaps without its exponent
					after[key] = before[key]
				}
			}
		}
		if len(before) != len(after) || !bytes.Contains(text, []byte(`\`)) && !maps.Equal(before, after) {
			t.Errorf("wrote %q, and read %q", before, after)
		}
	})
}
