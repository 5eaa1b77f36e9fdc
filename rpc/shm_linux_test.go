package rpc_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/shmipc"
)

var segments atomic.Int32

var overShm = suite.Transport{
	URL: func(tb testing.TB) string {
		name := fmt.Sprintf("rpc-test-%d-%d", os.Getpid(), segments.Add(1))
		tb.Cleanup(func() {
			suite.Eventually(tb, "the segment is removed", func() bool {
				_, err := shmipc.Inspect("", name)
				return errors.Is(err, fs.ErrNotExist)
			})
		})
		return "shm://" + name
	},
	CheckLeaks: checkLeaks,
}

func TestShm(t *testing.T) { suite.Run(t, overShm) }

func TestShmMessageLargerThanTheSegment(t *testing.T) {
	checkLeaks(t)
	_, c := overShm.Pair(t, rpc.Config{})
	const direct, chunk, headers = 64 << 10, 256 << 10, len("echo")
	for _, size := range []int{180, direct - headers, direct - 12, chunk - headers, 2 * chunk} {
		suite.Echo(t, c, size-1)
		suite.Echo(t, c, size)
		suite.Echo(t, c, size+1)
	}
	suite.Echo(t, c, 64<<20)
}

func TestShmAddresses(t *testing.T) {
	checkLeaks(t)
	s := overShm.Serve(t, rpc.Config{})
	if _, err := s.Listen(t.Context(), s.URL); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("a second listener got %v", err)
	}
	_, listen := s.Listen(t.Context(), "shm://../etc")
	_, dial := overShm.TryDial(t, "shm://a/b", rpc.Config{})
	if !errors.Is(listen, rpc.ErrBadURL) || !errors.Is(dial, rpc.ErrBadURL) {
		t.Errorf("bad names gave %v and %v", listen, dial)
	}
	_, err := overShm.TryDial(t, overShm.URL(t), rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(0)}})
	if !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("dialling nobody gave %v", err)
	}
}

func TestShmSuccessorListensWhileAServerDrains(t *testing.T) {
	checkLeaks(t)
	cfg := rpc.Config{Server: rpc.ServerConfig{MaxConnections: 1}}
	old, c := overShm.Pair(t, cfg)
	_, err := overShm.TryDial(t, old.URL, rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(0)}})
	suite.WantText(t, err, "refused", "max_connections")

	held := suite.Go(suite.Context(t), c, "hold", nil)
	old.AwaitHeld(t, 1)
	done := make(chan error, 1)
	go func() { done <- old.Shutdown(suite.Context(t)) }()
	successor, err := rpc.NewServer(cfg)
	suite.Must(t, err)
	defer successor.Close()
	suite.Eventually(t, "the successor listens", func() bool {
		_, err := successor.Listen(t.Context(), old.URL)
		return err == nil
	})
	suite.Eventually(t, "the successor gets the calls", func() bool {
		_, err := c.Call(suite.Context(t), "echo", nil, nil)
		if err != nil && rpc.CodeOf(err) != rpc.Unimplemented {
			t.Fatal(err)
		}
		return err != nil
	})
	old.LetGo()
	suite.Must(t, errors.Join(held.Wait(), <-done))
}

func TestShmListenerJoinsAPreparedSegment(t *testing.T) {
	checkLeaks(t)
	url := overShm.URL(t)
	prepared, err := shmipc.Open(t.Context(), strings.TrimPrefix(url, "shm://"),
		shmipc.Config{Mode: 0o660, Geometry: shmipc.Geometry{Nodes: 4096, Members: 200}})
	suite.Must(t, err)
	defer prepared.Close()
	c := overShm.Dial(t, overShm.ServeAt(t, url, rpc.Config{}).URL, rpc.Config{})
	suite.Echo(t, c, 10)

	suite.Must(t, prepared.Register(1, func(ctx context.Context, _, _ []byte) (int, error) {
		_, err := c.Call(ctx, "echo", nil, nil)
		return 0, err
	}))
	if _, err := prepared.Call(t.Context(), 1, nil, nil); !errors.Is(err, shmipc.ErrNested) {
		t.Errorf("a call under a Bind handler's context gave %v", err)
	}
}

func TestShmClientsThatLeaveAtOnceAreForgotten(t *testing.T) {
	checkLeaks(t)
	s := overShm.Serve(t, rpc.Config{RDMA: rpc.RDMAConfig{CMEventTimeout: rpc.Duration(time.Hour)}})
	for range 20 {
		suite.Must(t, overShm.Dial(t, s.URL, rpc.Config{}).Close())
	}
	suite.Eventually(t, "no connection is left", func() bool { return s.Stats().Connections == 0 })
}
