package dada_test

import (
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

func TestKeyThatWouldBeIgnoredIsRefused(t *testing.T) {
	for text, want := range map[string]string{
		"UTC START 2024-01-01-05:06:07": "spell the key UTC_START",
		"utc-start 2024-01-01-05:06:07": "spell the key UTC_START",
		"OBSOFFSET 1024":                "spell the key OBS_OFFSET",
		"Bytes per second 64000000":     "spell the key BYTES_PER_SECOND",
		"UTC_START unset\n" + start:     "an earlier line leaves UTC_START unset",
	} {
		check.Says(t, ringtest.Header(t, text).Validate(), want)
	}
	for _, text := range []string{start + "UTC_START unset", start + "UTC-START 1", "# UTC START comes later", "FILE name"} {
		check.OK(t, ringtest.Header(t, text).Validate())
	}
}

func TestStartOnTheSecondHasNoFraction(t *testing.T) {
	for given, want := range map[string]string{"07.000Z": "07", "07,250Z": "07.250"} {
		if got, _ := ringtest.Header(t, "UTC_START 2024-01-01T05:06:"+given).Get("UTC_START"); got != "2024-01-01-05:06:"+want {
			t.Errorf("%s became %s", given, got)
		}
	}
}

func TestStoredFileLoadsWhateverSaysHowToSplitIt(t *testing.T) {
	for _, text := range []string{"FILE_SIZE 100KB", "FILE_SIZE -1", "RESOLUTION -1", "BYTES_PER_SECOND 1,5"} {
		ctx, ring := ringtest.Context(t), ringtest.New(t, small)
		dir, data := t.TempDir(), ringtest.Data(1, 1500)
		check.OK(t, dada.LoadFiles(ctx, ring, []string{ringtest.WriteFile(t, start+text+"\n", data)}, dada.LoadConfig{}))
		check.OK(t, startDisk(t, ring, dada.DiskConfig{Dir: dir, Single: true}).Wait(ctx))
		wantFiles(t, dir, data, name(0, 0))
	}
}
