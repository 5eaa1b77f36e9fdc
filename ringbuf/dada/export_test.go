package dada

import (
	"os"
	"testing"
)

// OnSync puts a function in the place of every sync, for the length of a test.
func OnSync(t *testing.T, sync func(name string) error) {
	original := syncFile
	t.Cleanup(func() { syncFile = original })
	syncFile = func(f *os.File) error { return sync(f.Name()) }
}
