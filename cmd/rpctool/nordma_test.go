package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/testenv"
)

// noRDMARole runs every command that needs RDMA, with the rpctool that it is given.
var noRDMARole = testenv.NewRole("no RDMA", func(args []string) error {
	err := errors.Join(os.Chdir(os.TempDir()), os.WriteFile("header", []byte("OBS_OFFSET 0\n"), 0o644), exec.Command(args[0], "ring", "create").Run())
	for _, words := range []string{
		"devices", "selftest", "top", "rxe add rxe0 lo", "rxe del rxe0",
		"serve rdma://0.0.0.0:7471", "call rdma://127.0.0.1:7471 echo", "bench rdma://127.0.0.1:7471",
		"pingpong", "pingpong 127.0.0.1", "rping -s", "rping -c -a 127.0.0.1", "perf write", "perf write 127.0.0.1",
		"multiqp server", "multiqp client 127.0.0.1", "ring capture 0.0.0.0:7480 --header header", "ring send 127.0.0.1:7480 --bytes 1M",
	} {
		cmd := exec.Command(args[0], strings.Fields(words)...)
		said, _ := cmd.CombinedOutput()
		if cmd.ProcessState.ExitCode() != 1 || !strings.Contains(string(said), "no RDMA support loaded") || !strings.Contains(string(said), "modprobe") {
			err = errors.Join(err, fmt.Errorf("rpctool %s: %v: %s", words, cmd.ProcessState, said))
		}
	}
	return err
})

func TestWithoutRDMAEveryCommandSaysWhatToDo(t *testing.T) {
	if testing.Short() || testenv.Kernel() != "6.1" {
		t.Skip("it boots a guest, and one kernel is enough")
	}
	if r := testenv.RunGuests(t, testenv.Guest{NoRDMA: true, Role: noRDMARole, Args: []string{tool(t).Path}})[0]; r.Status != 0 {
		t.Error(r.Stderr)
	}
}
