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

// nativeTurns is how often a native suite runs in a round. They are short, and a
// virtual machine's speed changes from one second to the next.
const nativeTurns = 3

// measure returns each suite's output. Native suites take turns, a run at a
// time. A guest boots once, since its figures compare only within a boot, so each
// of its benchmarks measures all its contenders.
func measure(ctx context.Context, suites []suite, rounds int) (map[string][]byte, error) {
	outputs := map[string][]byte{}
	for left := rounds * nativeTurns; left > 0; left-- {
		for _, s := range suites {
			count := 1
			if s.kernel != "" {
				count = rounds
				if left > 1 {
					continue
				}
			}
			output, err := s.run(ctx, count)
			if err != nil {
				return outputs, fmt.Errorf("suite %s: %w", s.name, err)
			}
			outputs[s.name] = append(outputs[s.name], output...)
		}
	}
	return outputs, nil
}

func (s suite) run(ctx context.Context, count int) ([]byte, error) {
	args := append([]string{"test", module + s.pkg, "-run", "^$", "-bench", s.pattern, "-count", strconv.Itoa(count), "-timeout", "1h"}, s.flags...)
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir = ".."
	if strings.HasPrefix(s.pkg, "bench/") {
		cmd.Dir = "."
	}
	cmd.Env = append(os.Environ(), "GOVERBS_KERNEL="+s.kernel)
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = io.MultiWriter(&output, os.Stderr), os.Stderr
	err := cmd.Run()
	return output.Bytes(), err
}
