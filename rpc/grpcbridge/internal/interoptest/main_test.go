package main

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// The tests of rpc/internal/rdmatest run the program over rdma://.
func TestInterop(t *testing.T) {
	urls := map[string]string{"tcp": "tcp://127.0.0.1:0"}
	if runtime.GOOS == "linux" {
		urls["shm"] = fmt.Sprintf("shm://interop-%d", os.Getpid())
	}
	for name, url := range urls {
		t.Run(name, func(t *testing.T) {
			var report strings.Builder
			check.OK(t, run(t.Context(), url, rpc.Config{}, &report))
			if strings.Count(report.String(), "passed") != 14 {
				t.Errorf("it printed:\n%s", &report)
			}
		})
	}
}
