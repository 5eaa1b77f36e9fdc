package rdmatest

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/testenv"
)

// nuisanceRole has Clients connections. The first is greedy, the second reads a
// stream slowly, and the rest call now and then. Their failures don't count.
var nuisanceRole = newRole("nuisance", func(ctx context.Context, j job, _ *suite.Ledger) error {
	var all sync.WaitGroup
	var clients []*rpc.Client
	for range j.Clients {
		c, err := rpc.Dial(ctx, j.URL, j.Config)
		if err != nil {
			return err
		}
		defer c.Close()
		clients = append(clients, c)
	}
	for i, c := range clients {
		act, copies := func() { occasionalCall(ctx, c) }, 1
		switch i {
		case 0:
			act, copies = func() { _, _ = c.Call(ctx, "echo", make([]byte, j.Size), nil) }, 8
		case 1:
			act = func() { slowStream(ctx, c, j.Size/8) }
		}
		for range copies {
			all.Go(func() {
				for ctx.Err() == nil {
					act()
				}
			})
		}
	}
	fmt.Println("ready")
	all.Wait()
	return nil
})

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}

func occasionalCall(ctx context.Context, c *rpc.Client) {
	_, _ = c.Call(ctx, "echo", make([]byte, 100), nil)
	pause(ctx, 3*time.Second)
}

func slowStream(ctx context.Context, c *rpc.Client, size int) {
	stream, err := c.OpenStream(ctx, "echo")
	if err != nil {
		return
	}
	var sender sync.WaitGroup
	defer sender.Wait()
	defer stream.Close()
	sender.Go(func() {
		for stream.Send(make([]byte, size)) == nil {
			continue
		}
	})
	for _, err := range rpc.Messages(stream.Recv) {
		if err != nil {
			return
		}
		pause(ctx, time.Second)
	}
}

// TestSoakCrowd has a healthy client among 200 connections of greedy, slow and
// stuck ones. All its calls and streams must go on, within the server's bounds.
func TestSoakCrowd(t *testing.T) {
	soak(t)
	testenv.CheckLeaks(t)
	const buffered, size, rounds = 16 << 20, 2 << 20, 12
	from, to := testenv.Devices()
	j := job{URL: urlAt(to.IPv4), Ledger: filepath.Join(t.TempDir(), "ledger"), Size: size}
	j.Config.Client.Source, j.Config.Server.MaxBufferedBytes = from.IPv4.String(), buffered
	ledger, err := suite.OpenLedger(j.Ledger)
	check.OK(t, err)
	defer ledger.Close()
	var server *testenv.Process
	server, j.URL = startServer(t, j.command(t, serverRole))
	nuisance := func(clients int) *testenv.Process {
		j.Clients = clients
		p := testenv.Start(t, j.command(t, nuisanceRole))
		p.WaitFor("ready")
		return p
	}
	busy := nuisance(191)
	healthy := testenv.Start(t, j.command(t, clientRole))
	for round := range rounds {
		stuck := []*testenv.Process{nuisance(4), nuisance(4)}
		time.Sleep(time.Duration(round) * 100 * time.Millisecond)
		for _, p := range stuck {
			p.Signal(syscall.SIGSTOP)
		}
		goal := ledger.Succeeded() + 300
		check.Eventually(t, "the healthy client goes on", func() bool { return ledger.Succeeded() >= goal })
		for _, p := range stuck {
			p.Signal(syscall.SIGKILL)
			p.Wait()
		}
	}
	stop(t, busy)
	stop(t, healthy)
	ledger.Audit(t)
	// The collector lets the heap grow to twice what is live.
	peak := kibibytes(t, server, "VmHWM") << 10
	t.Logf("the server's memory reached %d MiB", peak>>20)
	if peak > 64<<20+2*(2*buffered+6*buffered/4) {
		t.Error("that is beyond its bound")
	}
	check.Eventually(t, "the server's pools have shrunk", func() bool { return kibibytes(t, server, "VmPin") == 0 })
	stop(t, server)
}
