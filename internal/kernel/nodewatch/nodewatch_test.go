package nodewatch

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// newNode makes a file and holds it open, as a context does its device node.
func newNode(t *testing.T) string {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "uverbs0"))
	check.OK(t, err)
	t.Cleanup(func() { check.OK(t, file.Close()) })
	return file.Name()
}

func startWatch(t *testing.T, path string) (removed <-chan struct{}, stop func()) {
	t.Helper()
	done := make(chan struct{})
	stop, err := Watch(path, func() { close(done) }) // a second call would panic
	check.OK(t, err)
	t.Cleanup(stop)
	return done, stop
}

func await(t *testing.T, removed <-chan struct{}) {
	t.Helper()
	select {
	case <-removed:
	case <-time.After(time.Minute):
		t.Fatal("the removal was not reported")
	}
}

func TestOnlyTheWatchersOfARemovedNodeHear(t *testing.T) {
	doomed, spared := newNode(t), newNode(t)
	first, _ := startWatch(t, doomed)
	second, _ := startWatch(t, doomed)
	stopped, stop := startWatch(t, doomed)
	other, _ := startWatch(t, spared)
	stop()
	check.OK(t, os.Chmod(spared, 0o600))
	check.OK(t, os.Remove(doomed))
	await(t, first)
	await(t, second)
	select {
	case <-stopped:
		t.Error("a stopped watch was told")
	case <-other:
		t.Error("a change of mode passed for a removal")
	case <-time.After(10 * time.Millisecond):
	}
	check.OK(t, os.Remove(spared))
	await(t, other)
}

func TestAnotherNodeUnderTheNameIsARemoval(t *testing.T) {
	path := newNode(t)
	removed, _ := startWatch(t, path)
	check.OK(t, os.Rename(newNode(t), path))
	await(t, removed)
}

func TestTheLastWatchTakesTheInstanceWithIt(t *testing.T) {
	for range 2 {
		path := newNode(t)
		removed, stop := startWatch(t, path)
		check.OK(t, os.Remove(path))
		await(t, removed)
		stop()
		if shared.file != nil {
			t.Fatal("the inotify instance is still open")
		}
	}
}

func TestAMissingNodeIsAnError(t *testing.T) {
	if _, err := Watch(filepath.Join(t.TempDir(), "none"), nil); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v", err)
	}
}
