package main

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/testenv"
)

// The root folder holds what docs/guides/containers.md asks for, and nothing else.
func TestRunsUnprivilegedInAnEmptyRoot(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can make device nodes")
	}
	dir := t.TempDir()
	binary, err := os.ReadFile(tool(t).Path)
	err = errors.Join(err, os.Chmod(dir, 0o755),
		os.WriteFile(filepath.Join(dir, "rpctool"), binary, 0o755),
		os.MkdirAll(filepath.Join(dir, "dev/infiniband"), 0o755))
	nodes, _ := filepath.Glob("/dev/infiniband/*")
	for _, path := range nodes {
		var node unix.Stat_t
		if unix.Stat(path, &node) == nil && node.Mode&unix.S_IFMT == unix.S_IFCHR {
			err = errors.Join(err, unix.Mknod(dir+path, unix.S_IFCHR, int(node.Rdev)), os.Chmod(dir+path, 0o666))
		}
	}
	if err != nil {
		t.Fatal(err)
	}
	confined := func(args ...string) testenv.Command {
		return testenv.Command{Path: "/rpctool", Args: args, Root: dir, NonRoot: true, Memlock: 8 << 20}
	}

	a, b := testenv.Devices()
	url := testenv.Start(t, confined("serve", "rdma://"+b.IPv4.String()+":0")).WaitFor("listening on ")
	request := strings.Repeat("large enough for an RDMA Read. ", 2000)
	call := confined("call", url, "echo", "--source", a.IPv4.String())
	call.Stdin = strings.NewReader(request)
	if reply := testenv.Run(t, call).Stdout; reply != request {
		t.Errorf("the reply has %d bytes, and differs from the request of %d", len(reply), len(request))
	}
	if report := testenv.Run(t, confined("doctor")).Stdout; !strings.Contains(report, "is active") {
		t.Error("doctor sees no port")
	}
}
