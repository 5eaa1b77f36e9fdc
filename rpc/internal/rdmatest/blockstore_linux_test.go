package rdmatest

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/testenv"
)

func TestBlockStoreExample(t *testing.T) {
	program, image := testenv.Build(t, "../../../examples/blockstore"), filepath.Join(t.TempDir(), "disk.img")
	check.OK(t, os.WriteFile(image, make([]byte, 2<<20), 0o600))
	server, url := startServer(t, testenv.Command{Path: program, Args: []string{"serve", "rdma://localhost:0", image}})
	data := string(suite.Pattern(1<<20+4<<10, 0)) // the largest call, and then the smallest
	testenv.Run(t, testenv.Command{Path: program, Args: []string{"write", url, "3"}, Stdin: strings.NewReader(data)})
	if got := testenv.Run(t, testenv.Command{Path: program, Args: []string{"read", url, "3", "257"}}).Stdout; got != data {
		t.Errorf("%d bytes came back, and differ from the %d written", len(got), len(data))
	}
	stop(t, server)
}
