package rdmatest

import (
	"bytes"
	"context"
	"net/netip"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// A survivor is a client and its server, each with memory that was registered
// before a card failed.
type survivor struct {
	server *suite.Server
	client *rpc.Client
	cache  []byte
	buffer *rpc.Buffer
}

// newSurvivor's server listens on every address, and so outlives a device.
func newSurvivor(t *testing.T, from, to netip.Addr) *survivor {
	tr := between(from, to)
	s := &survivor{server: tr.ServeAt(t, "rdma://0.0.0.0:0", rpc.Config{}), cache: suite.Pattern(100_000, 1)}
	check.Must(s.server.Register(s.cache))
	s.server.Handle("cache", func(context.Context, *rpc.Request) ([]byte, error) { return s.cache, nil })
	port := netip.MustParseAddrPort(s.server.URL[len("rdma://"):]).Port()
	s.client = tr.Dial(t, "rdma://"+netip.AddrPortFrom(to, port).String(), rpc.Config{})
	s.buffer = check.Must(s.client.NewBuffer(len(s.cache)))
	return s
}

func (s *survivor) wantZeroCopyRead(t *testing.T) {
	t.Helper()
	clear(s.buffer.Bytes())
	reply, err := s.client.Call(suite.Context(t), "cache", nil, s.buffer.Bytes())
	if err != nil || !bytes.Equal(reply, s.cache) {
		t.Fatalf("a wrong reply of %d bytes: %v", len(reply), err)
	}
	if client, server := s.client.Stats().DataPoolBytes, s.server.Stats().DataPoolBytes; client+server > 0 {
		t.Errorf("the client took %d bytes to copy through, and the server %d", client, server)
	}
}

// One card fails under a client and under a server at once, since the kernel
// takes seconds over each failure.
func TestRecoveryFromACardsFatalError(t *testing.T) {
	doomed, healthy := testenv.Devices()
	if !doomed.IsEmulatedCard() {
		t.Skip("set GOVERBS_CARD=mlx5")
	}
	testenv.CheckLeaks(t)
	clientLosesCard, serverLosesCard := newSurvivor(t, doomed.IPv4, healthy.IPv4), newSurvivor(t, healthy.IPv4, doomed.IPv4)
	survivors := []*survivor{clientLosesCard, serverLosesCard}
	bound := check.Must(serverLosesCard.server.Listen(t.Context(), urlAt(doomed.IPv4)))
	var held []*rpc.Call
	for _, s := range survivors {
		s.wantZeroCopyRead(t)
		held = append(held, suite.Go(suite.Context(t), s.client, "hold", nil))
		s.server.AwaitHeld(t, 1)
	}

	repair := doomed.Fail(t)
	for i, s := range survivors {
		// The Buffer is in a call that the card never completes.
		_, err := s.client.Call(suite.Context(t), "sink", s.buffer.Bytes(), nil)
		if rpc.CodeOf(err) != rpc.Unavailable {
			t.Errorf("a call over the failed card gave %v", err)
		}
		suite.WantError(t, held[i].Wait(), rpc.Unavailable, suite.MayHaveRun)
		check.OK(t, s.buffer.Wait(suite.Context(t)))
		s.server.AwaitHeld(t, 0)
	}
	check.Is(t, bound.Wait(), uverbs.ErrDeviceRemoved)

	repair()
	for _, s := range survivors {
		check.Eventually(t, "the client connects by itself", func() bool { return s.client.State() == rpc.Ready })
		s.wantZeroCopyRead(t)
	}
	for _, s := range survivors { // only now, since the clients share the pool that this copies through
		suite.Echo(t, s.client, 300_000)
		if n := s.server.Started.Load(); n != 1 {
			t.Errorf("the held call ran %d times", n)
		}
	}
}
