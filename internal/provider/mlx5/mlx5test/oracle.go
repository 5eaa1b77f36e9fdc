package mlx5test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// Oracle runs programs on the installed libmlx5, with a preloaded library in
// place of the kernel.
type Oracle struct{ folder string }

// BuildOracle compiles the provider's testdata/oracle, which is at source. It
// needs gcc, libibverbs-dev and ibverbs-providers.
func BuildOracle(tb testing.TB, source string) Oracle {
	tb.Helper()
	o := Oracle{tb.TempDir()}
	Output(tb, nil, filepath.Join(source, "run"), "build", o.folder)
	return o
}

// Program returns the path of one of the oracle's own programs.
func (o Oracle) Program(name string) string { return filepath.Join(o.folder, name) }

// Run returns a program's output. The options are listed in fake.c.
func (o Oracle) Run(tb testing.TB, options, program string, args ...string) string {
	tb.Helper()
	return Output(tb, nil, o.Program("on-fake"), append([]string{options, program}, args...)...)
}

// Output runs a program with more environment, and ends the test if it fails.
func Output(tb testing.TB, env []string, program string, args ...string) string {
	tb.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(tb.Context(), program, args...)
	cmd.Env, cmd.Stderr = append(os.Environ(), env...), &stderr
	out, err := cmd.Output()
	if err != nil {
		tb.Fatalf("%s %v: %v\n%s%s", program, args, err, out[max(0, len(out)-4000):], &stderr)
	}
	return string(out)
}
