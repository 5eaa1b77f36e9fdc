package main

import (
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/shmipc"
	"github.com/goverbs/goverbs/testenv"
)

func TestIPCStatusAcrossAKilledServer(t *testing.T) {
	server, url := startServer(t, "serve", "shm://status")
	client, err := rpc.Dial(t.Context(), url, rpc.Config{})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	call := &rpc.Call{Method: "sleep", Request: []byte("1h"), Reply: make([]byte, 5000)}
	client.Go(t.Context(), call)
	testenv.Eventually(t, "the server has the call", func() bool {
		st, err := shmipc.Inspect("", "status")
		return err == nil && st.Owners[0].InService == 2 && st.BlocksFree < st.BlocksTotal
	})

	st := decode[struct {
		Services, Owners []struct{ PID int }
		NodesFree        int `json:"nodes_free"`
		NodesTotal       int `json:"nodes_total"`
		BlocksFree       int `json:"blocks_free"`
		BlocksTotal      int `json:"blocks_total"`
	}](t, runTool(t, "ipc", "status", "status", "--json").Stdout)
	if len(st.Services) == 0 || len(st.Owners) != 2 || st.NodesFree != st.NodesTotal-2 || st.BlocksFree != st.BlocksTotal-2 {
		t.Errorf("with a connection and a call: %+v", st)
	}

	server.Signal(syscall.SIGKILL)
	if err := call.Wait(); rpc.CodeOf(err) != rpc.Unavailable {
		t.Errorf("the call to the killed server gave %v", err)
	}
	startServer(t, "serve", url)
	if reply, err := client.Call(t.Context(), "echo", []byte("again"), nil); err != nil || string(reply) != "again" {
		t.Errorf("after the restart: %q, %v", reply, err)
	}
	if text := runTool(t, "ipc", "status", url).Stdout; strings.Count(text, "alive") != 2 || !strings.Contains(text, "blocks  4096   4096") {
		t.Errorf("after the restart:\n%s", text)
	}
}

func TestIPCStatusFailures(t *testing.T) {
	wantFailure(t, 1, "no process has it open", "ipc", "status", "absent")
	wantFailure(t, 2, "a name is", "ipc", "status", "../x")
}
