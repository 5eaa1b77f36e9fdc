package mlx5_test

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/internal/testkit/check"
)

const oracle = "testdata/oracle"

// TestReplay plays the transcripts that were recorded with this system's page size.
func TestReplay(t *testing.T) {
	names := map[int][]string{
		4 << 10:  {"current", "old-kernel", "no-wc", "no-scatter", "infiniband"},
		64 << 10: {"page-64k", "page-64k-static"},
	}[os.Getpagesize()]
	if names == nil {
		t.Skipf("no transcript has pages of %d bytes", os.Getpagesize())
	}
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			text := check.Must(os.ReadFile(filepath.Join(oracle, "transcript-"+name+".txt")))
			if completions := replay(t, string(text)); completions < 50 {
				t.Errorf("only %d completions were compared", completions)
			}
		})
	}
}

func differential(t *testing.T, seeds, steps int) {
	libmlx5 := mlx5test.BuildOracle(t, oracle)
	profiles := []string{"current", "write,static-uar,l2-inline", "no-wc,l2-inline", "infiniband", "cqe-v0"}
	for seed := range seeds {
		options := profiles[seed%len(profiles)]
		t.Run(fmt.Sprintf("%d:%s", seed, options), func(t *testing.T) {
			text := libmlx5.Run(t, options+",no-scatter", libmlx5.Program("random"), strconv.Itoa(seed), strconv.Itoa(steps))
			if completions := replay(t, text); completions < steps/5 {
				t.Errorf("only %d completions were compared", completions)
			}
		})
	}
}

// TestDifferential runs seeded random calls through libmlx5 and then through us.
func TestDifferential(t *testing.T) {
	t.Parallel()
	if testing.Short() {
		differential(t, 5, 600)
	} else {
		differential(t, 10, 1500)
	}
}

func TestSoakDifferential(t *testing.T) {
	if os.Getenv("GOVERBS_SOAK") == "" {
		t.Skip("set GOVERBS_SOAK=1")
	}
	differential(t, 200, 10000)
}

// TestTranscriptsAreLibmlx5s records them again. Another release of libmlx5 may
// differ in bytes that mean nothing, so its transcript is played instead.
func TestTranscriptsAreLibmlx5s(t *testing.T) {
	if testing.Short() {
		t.Skip("it runs no code of ours")
	}
	t.Parallel()
	if version := mlx5test.Output(t, nil, "sh", "-c", "readlink /usr/lib/*/libmlx5.so.1"); !strings.Contains(version, ".44.") {
		t.Logf("they were recorded from rdma-core 44, and this is %s: playing a fresh one", version)
		replay(t, mlx5test.Output(t, nil, filepath.Join(oracle, "run"), "show", "no-scatter,extras"))
		return
	}
	mlx5test.Output(t, nil, filepath.Join(oracle, "run"), "check")
}

// TestOnARM64 runs the replay and the stand-in card under qemu-user, with both
// page sizes. That checks the assembly's effect, but not its barriers.
func TestOnARM64(t *testing.T) {
	if runtime.GOARCH == "arm64" || testing.Short() {
		t.Skip("native, or a short run")
	}
	t.Parallel()
	binary := filepath.Join(t.TempDir(), "mlx5.test")
	mlx5test.Output(t, []string{"GOARCH=arm64", "CGO_ENABLED=0"}, "go", "test", "-c", "-o", binary, ".")
	for pageSize, proof := range map[string]string{"4096": "old-kernel", "65536": "page-64k-static"} {
		out := mlx5test.Output(t, nil, "qemu-aarch64", "-p", pageSize, binary, "-test.v", "-test.run", "^TestReplay$|^TestConformance$/^(6.12|static)$")
		for _, passed := range []string{"TestReplay/" + proof, "TestConformance/static"} {
			if !strings.Contains(out, "--- PASS: "+passed) {
				t.Errorf("%s didn't run with pages of %s bytes:\n%s", passed, pageSize, out)
			}
		}
	}
}
