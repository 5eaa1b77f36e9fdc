package rpc_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/link/shm"
	"github.com/goverbs/goverbs/rpc/internal/suite"
)

var shmNames atomic.Int32

func socketOf(url string) string {
	return "/dev/shm/goverbs-rpc." + strings.TrimPrefix(url, "shm://") + ".sock"
}

var overShm = suite.Transport{
	URL: func(tb testing.TB) string {
		url := fmt.Sprintf("shm://test-%d-%d", os.Getpid(), shmNames.Add(1))
		tb.Cleanup(func() {
			if left, _ := filepath.Glob(socketOf(url) + "*"); len(left) > 0 {
				tb.Errorf("%q are left", left)
			}
		})
		return url
	},
	CheckLeaks: checkLeaks, Network: shm.Network{},
}

func init() { nativeLinks = append(nativeLinks, overShm) }

func TestShm(t *testing.T) { suite.Run(t, overShm) }

func TestShmMessageLargerThanTheRings(t *testing.T) {
	checkLeaks(t)
	_, c := overShm.Pair(t, rpc.Config{})
	suite.Echo(t, c, 64<<20)
}

func TestShmTakesManyClients(t *testing.T) {
	checkLeaks(t)
	s := overShm.Serve(t, rpc.Config{})
	for range 300 {
		suite.Echo(t, overShm.Dial(t, s.URL, rpc.Config{}), 10)
	}
}

func TestShmLongNameAndStaleSocket(t *testing.T) {
	checkLeaks(t)
	long := overShm.URL(t) + strings.Repeat("x", 170)
	suite.Echo(t, overShm.Dial(t, overShm.ServeAt(t, long, rpc.Config{}).URL, rpc.Config{}), 10)

	url := overShm.URL(t)
	check.OK(t, errors.Join(syscall.Mknod(socketOf(url), syscall.S_IFSOCK|0o600, 0), os.WriteFile(socketOf(url)+".lock", nil, 0o600)))
	suite.Echo(t, overShm.Dial(t, overShm.ServeAt(t, url, rpc.Config{}).URL, rpc.Config{}), 10)
}

func TestShmListenerEndsWhenItsSocketIsRemoved(t *testing.T) {
	checkLeaks(t)
	s := overShm.Serve(t, rpc.Config{})
	l, err := s.Listen(t.Context(), overShm.URL(t))
	check.OK(t, errors.Join(err, os.Remove(socketOf(l.URL()))))
	check.Is(t, l.Wait(), os.ErrNotExist, "was removed")
	check.OK(t, l.Close())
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
	check.Says(t, err, "refused", "max_connections")

	held := suite.Go(suite.Context(t), c, "hold", nil)
	old.AwaitHeld(t, 1)
	done := make(chan error, 1)
	go func() { done <- old.Shutdown(suite.Context(t)) }()
	successor, err := rpc.NewServer(cfg)
	check.OK(t, err)
	defer successor.Close()
	check.Eventually(t, "the successor listens", func() bool {
		_, err := successor.Listen(t.Context(), old.URL)
		return err == nil
	})
	check.Eventually(t, "the successor gets the calls", func() bool {
		_, err := c.Call(suite.Context(t), "echo", nil, nil)
		if err != nil && rpc.CodeOf(err) != rpc.Unimplemented {
			t.Fatal(err)
		}
		return err != nil
	})
	old.LetGo()
	check.OK(t, errors.Join(held.Wait(), <-done))
}

func TestShmClientsThatLeaveAtOnceAreForgotten(t *testing.T) {
	checkLeaks(t)
	s := overShm.Serve(t, rpc.Config{RDMA: rpc.RDMAConfig{CMEventTimeout: rpc.Duration(time.Hour)}})
	for range 20 {
		check.OK(t, overShm.Dial(t, s.URL, rpc.Config{}).Close())
	}
	check.Eventually(t, "no connection is left", func() bool { return s.Stats().Connections == 0 })
}
