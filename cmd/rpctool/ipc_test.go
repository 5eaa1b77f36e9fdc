package main

import (
	"context"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/shmipc"
)

func TestIPCStatus(t *testing.T) {
	server := check.Must(shmipc.Open(t.Context(), "status", shmipc.Config{}))
	defer server.Close()
	client := check.Must(shmipc.Open(t.Context(), "status", shmipc.Config{Timeout: -1}))
	defer client.Close()
	entered := make(chan struct{})
	for _, id := range []uint32{1, 2, 3, 7} {
		check.OK(t, server.Register(id, func(ctx context.Context, _, _ []byte) (int, error) {
			close(entered)
			<-ctx.Done()
			return 0, nil
		}))
	}
	go func() { _, _ = client.Call(t.Context(), 7, nil, make([]byte, 5000)) }() // Close ends it
	<-entered

	st := decode[struct {
		Services, Owners []struct{ PID int }
		NodesFree        int `json:"nodes_free"`
		NodesTotal       int `json:"nodes_total"`
		BlocksFree       int `json:"blocks_free"`
		BlocksTotal      int `json:"blocks_total"`
	}](t, runTool(t, "ipc", "status", "status", "--json").Stdout)
	if len(st.Services) != 4 || len(st.Owners) != 2 || st.NodesFree != st.NodesTotal-1 || st.BlocksFree != st.BlocksTotal-2 {
		t.Errorf("during a call: %+v", st)
	}
	text := runTool(t, "ipc", "status", "status").Stdout
	if strings.Count(text, "alive") != 2 || !strings.Contains(text, "blocks  4094   4096") || !strings.Contains(text, "1-3,7") {
		t.Errorf("during a call:\n%s", text)
	}
}

func TestIPCStatusFailures(t *testing.T) {
	wantFailure(t, 1, "no process has it open", "ipc", "status", "absent")
	wantFailure(t, 2, "a name is", "ipc", "status", "../x")
}
