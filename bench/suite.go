package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
)

const module = "github.com/goverbs/goverbs/"

// A suite is a set of Go benchmarks that measure goverbs and its peers in turn.
type suite struct {
	name    string
	pkg     string // within the module
	pattern string
	flags   []string
	// kernel is the guest's, or "" for a native suite.
	kernel string
}

// run returns the benchmarks' output for all rounds. A guest boots once, since
// its figures compare only within a boot, so each of its benchmarks measures all
// its contenders. A native suite is run again for each round.
func (s suite) run(ctx context.Context, rounds int) ([]byte, error) {
	runs, count := rounds, 1
	if s.kernel != "" {
		runs, count = 1, rounds
	}
	var output bytes.Buffer
	for range runs {
		args := append([]string{"test", module + s.pkg, "-run", "^$", "-bench", s.pattern, "-count", strconv.Itoa(count), "-timeout", "1h"}, s.flags...)
		cmd := exec.CommandContext(ctx, "go", args...)
		if cmd.Dir = ".."; strings.HasPrefix(s.pkg, "bench/") {
			cmd.Dir = "."
		}
		cmd.Env = append(os.Environ(), "GOVERBS_KERNEL="+s.kernel)
		cmd.Stdout, cmd.Stderr = io.MultiWriter(&output, os.Stderr), os.Stderr
		if err := cmd.Run(); err != nil {
			return nil, fmt.Errorf("suite %s: %w", s.name, err)
		}
	}
	return output.Bytes(), nil
}
