package dada_test

import (
	"errors"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

func TestFileIsReportedOnlyAfterItsFolderIsSynced(t *testing.T) {
	for _, failure := range []error{nil, unix.EIO} {
		ctx, ring := ringtest.Context(t), ringtest.New(t, small)
		dir := t.TempDir()
		var events []string
		dada.OnSync(t, func(name string) error {
			events = append(events, name)
			if name == dir {
				return failure
			}
			return nil
		})
		w := lockWriter(t, ring)
		check.OK(t, w.WriteHeader(ctx, ringtest.Header(t, start)))
		check.Must(w.Data().Next(ctx))
		check.OK(t, errors.Join(w.Data().MarkGap(ringbuf.Gap{Length: 1}), w.Data().End(ctx, 10)))

		report := func(string, int64) { events = append(events, "reported") }
		err := startDisk(t, ring, dada.DiskConfig{Dir: dir, Single: true, OnFile: report}).Wait(ctx)
		file := filepath.Join(dir, name(0, 0))
		want := []string{file, file + dada.GapsSuffix, dir}
		if failure == nil {
			want = append(want, "reported")
		}
		if !errors.Is(err, failure) || !slices.Equal(events, want) {
			t.Errorf("got %q and %v, want %q and %v", events, err, want, failure)
		}
	}
}
