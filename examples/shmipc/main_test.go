//go:build linux

package main

import (
	"crypto/sha256"
	"fmt"
	"os/exec"
	"testing"
)

func TestExample(t *testing.T) {
	got, err := exec.CommandContext(t.Context(), "go", "run", ".", "some text").CombinedOutput()
	if want := fmt.Sprintf("\"SOME TEXT\"\n%x\n", sha256.Sum256([]byte("some text"))); err != nil || string(got) != want {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}
