package echo

import (
	"bytes"
	"context"
	"testing"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestEchoUnderLoss(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()

	server, err := rpc.NewServer(rpc.Config{})
	if err != nil {
		t.Fatal(err)
	}
	defer server.Close()
	server.Handle("echo", func(_ context.Context, r *rpc.Request) ([]byte, error) { return r.Payload, nil })
	listener, err := server.Listen(t.Context(), "rdma://"+b.IPv4.String()+":0")
	if err != nil {
		t.Fatal(err)
	}

	var cfg rpc.Config
	cfg.Client.Source = a.IPv4.String() // so that the connection crosses the wire
	client, err := rpc.Dial(t.Context(), listener.URL(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()

	loss := testenv.Impair(t, testenv.Faults{LossPercent: 2})
	defer loss.Clear()
	request := bytes.Repeat([]byte("goverbs "), 8192)
	testenv.Eventually(t, "a packet to be lost", func() bool {
		reply, err := client.Call(t.Context(), "echo", request, nil)
		if err != nil || !bytes.Equal(reply, request) {
			t.Fatalf("got %d bytes, %v", len(reply), err)
		}
		return loss.Dropped() > 0
	})
}
