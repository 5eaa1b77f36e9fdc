package rpc_test

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/goverbs/goverbs/rpc/internal/link/mem"
	"github.com/goverbs/goverbs/rpc/internal/link/tcp"
	"github.com/goverbs/goverbs/rpc/internal/suite"
)

func checkLeaks(tb testing.TB) {
	before := goleak.IgnoreCurrent()
	tb.Cleanup(func() { goleak.VerifyNone(tb, before) })
}

var (
	overMemory = suite.Transport{
		URL: func(testing.TB) string { return "mem://test:0" }, CheckLeaks: checkLeaks, Network: mem.Network{}, Bulk: true,
	}
	overTCP = suite.Transport{
		URL: func(testing.TB) string { return "tcp://127.0.0.1:0" }, CheckLeaks: checkLeaks, Network: tcp.Network{},
	}
)

// nativeLinks are those that need no guest.
var nativeLinks = []suite.Transport{overMemory, overTCP}

func TestMemory(t *testing.T) { suite.Run(t, overMemory) }

func TestTCP(t *testing.T) { suite.Run(t, overTCP) }
