package wholefile

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
)

func TestOnlySuccessReplacesTheFile(t *testing.T) {
	dir := t.TempDir()
	path, link := filepath.Join(dir, "file"), filepath.Join(dir, "link")
	if err := errors.Join(os.WriteFile(path, []byte("old"), 0o600), os.Symlink("file", link)); err != nil {
		t.Fatal(err)
	}
	for _, test := range []struct {
		outcome error
		want    string
	}{{io.ErrUnexpectedEOF, "old"}, {nil, "new"}} {
		err := Write(link, func(w io.Writer) error {
			_, err := io.WriteString(w, "new")
			return errors.Join(err, test.outcome)
		})
		got, _ := os.ReadFile(path)
		info, _ := os.Stat(path)
		entries, _ := os.ReadDir(dir)
		if !errors.Is(err, test.outcome) || string(got) != test.want || info.Mode() != 0o600 || len(entries) != 2 {
			t.Errorf("got %v, %q with mode %v, and %v", err, got, info.Mode(), entries)
		}
	}
	if err := Write(dir, nil); err == nil {
		t.Error("a directory was written to")
	}
}
