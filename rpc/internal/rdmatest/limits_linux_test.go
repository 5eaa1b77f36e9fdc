package rdmatest

import (
	"fmt"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/testenv"
)

func TestLargestMessage(t *testing.T) {
	testenv.CheckLeaks(t)
	var cfg rpc.Config
	if testing.Short() {
		cfg.Server.MaxMessageSize = 2 << 20
	}
	_, c := overWire().Pair(t, cfg)
	limit := c.Connections()[0].MaxMessageSize
	_, err := c.Call(t.Context(), "echo", make([]byte, limit+1), nil)
	suite.WantError(t, err, rpc.ResourceExhausted, suite.NotSent)
	suite.Echo(t, c, limit)
}

// demanding is a storage system's file, which asks for more than any device or
// ordinary user has: 144 MiB of pools, 128 SGEs, a CQ shorter than the queues,
// and 2 ms to resolve.
func demanding(t *testing.T) rpc.Config {
	cfg, err := rpc.LoadConfig("../../testdata/storage.json")
	check.OK(t, err)
	return cfg
}

func limited(t *testing.T, role testenv.Role, j job, memlock int64) testenv.Command {
	a, _ := testenv.Devices()
	j.Config.Client.Source = a.IPv4.String()
	command := j.command(t, role)
	command.NonRoot, command.Memlock = true, memlock
	return command
}

func TestMessageLargerThanTheMemlockLimit(t *testing.T) {
	_, b := testenv.Devices()
	for _, test := range []struct {
		name    string
		cfg     rpc.Config
		memlock int64
		size    int
		stalls  bool
	}{
		{"demanding", demanding(t), 8 << 20, 16 << 20, false},
		{"defaults", rpc.Config{}, 8 << 20, 16 << 20, false},
		{"no room for data", rpc.Config{}, 20 << 10, 200_000, true},
	} {
		t.Run(test.name, func(t *testing.T) {
			if testing.Short() {
				if test.name == "defaults" {
					t.Skip("left to the full run")
				}
				test.memlock, test.size = max(test.memlock/16, 20<<10), test.size/16
			}
			if b.IsEmulatedCard() && test.stalls {
				// Its rings are locked too, and leave room for no block of this size.
				test.memlock, test.cfg = 128<<10, suite.Both(rpc.EndpointConfig{DataBlockSize: 128 << 10})
			}
			server, url := startServer(t, limited(t, serverRole, job{URL: urlAt(b.IPv4), Config: test.cfg}, test.memlock))
			r := testenv.Run(t, limited(t, clientRole, job{URL: url, Config: test.cfg, Size: test.size}, test.memlock))
			if stalled := !strings.Contains(r.Stdout, "stalls: 0"); stalled != test.stalls {
				t.Errorf("the client reports %s", r.Stdout)
			}
			stop(t, server)
		})
	}
}

func TestMemlockTooLow(t *testing.T) {
	_, b := testenv.Devices()
	s := overWire().Serve(t, rpc.Config{})
	for _, command := range []testenv.Command{
		limited(t, serverRole, job{URL: urlAt(b.IPv4)}, 16<<10), limited(t, clientRole, job{URL: s.URL}, 16<<10),
	} {
		r := testenv.Start(t, command).Wait()
		check.Says(t, fmt.Errorf("%s", r.Stderr), "16384", "ulimit -l")
	}

	limit := int64(32 << 10)
	if b.IsEmulatedCard() {
		limit = 256 << 10 // its rings are locked too
	}
	// A server that has room for few connections tells the next one why.
	server, url := startServer(t, limited(t, serverRole, job{URL: urlAt(b.IPv4)}, limit))
	first := overWire().Dial(t, url, rpc.Config{})
	var err error
	for err == nil {
		_, err = overWire().TryDial(t, url, once(rpc.Config{}))
	}
	check.Says(t, err, "refused", "more bytes", fmt.Sprint("limit of ", limit), "ulimit -l")
	suite.Echo(t, first, 20_000)
	stop(t, server)
}
