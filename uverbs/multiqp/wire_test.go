package multiqp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"testing"
	"time"

	"github.com/goverbs/goverbs/testenv"
)

func largeSize() int {
	if testing.Short() {
		return 2 << 20
	}
	return 64 << 20
}

func TestUnderLoss(t *testing.T) {
	a, b := testenv.Devices()
	config := Config{ACKTimeout: 67 * time.Millisecond}
	client, server := connect(t, config, config)
	data, acks := testenv.Impair(t, testenv.Faults{LossPercent: 2}, b), testenv.Impair(t, testenv.Faults{LossPercent: 2}, a)
	mustMove(t, client, server, &stream{size: largeSize()})
	if data.Dropped() == 0 || acks.Dropped() == 0 && !testing.Short() {
		t.Errorf("%d packets of data and %d acknowledgements were dropped", data.Dropped(), acks.Dropped())
	}
	t.Logf("dropped %d and %d; %+v", data.Dropped(), acks.Dropped(), client.Stats())
}

func TestUnequalMTUs(t *testing.T) {
	_, b := testenv.Devices()
	b.SetMTU(t, 1500)
	client, server := connect(t, Config{}, Config{})
	if c, s := client.Stats(), server.Stats(); c.Address.MTU != 4096 || s.Address.MTU != 1024 || c.MTU != 1024 || s.MTU != 1024 {
		t.Fatalf("the ends have %+v and %+v", c, s)
	}
	mustMove(t, client, server, &stream{size: largeSize()})
	mustMove(t, server, client, &stream{size: 300_000})
}

// swapRole sends a stream to its peer, and receives one at the same time.
var swapRole = testenv.NewRole("swap", func(args []string) error {
	const size = 3 << 20
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	defer cancel()
	config := Config{Timeout: time.Minute}
	var conn *Conn
	var err error
	if args[0] == "server" {
		var l *Listener
		if l, err = Listen(ctx, ":18515", config); err != nil {
			return err
		}
		defer l.Close()
		conn, err = l.Accept(ctx)
	} else {
		_, server := testenv.Devices()
		for unreachable := new(net.OpError); ; time.Sleep(100 * time.Millisecond) { // until the server is up
			if conn, err = Dial(ctx, net.JoinHostPort(server.IPv4.String(), "18515"), config); ctx.Err() != nil || !errors.As(err, &unreachable) {
				break
			}
		}
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	sent := background(func() error {
		_, err := conn.Send(ctx, &stream{size: size})
		return err
	})
	n, err := conn.Receive(ctx, &stream{size: size})
	fmt.Printf("%s received %d", testenv.Kernel(), n)
	return errors.Join(err, sent())
})

func TestBetweenTwoKernels(t *testing.T) {
	if testing.Short() || testenv.Kernel() != "6.1" || os.Getenv("GOVERBS_DEVICE") != "" {
		t.Skip("it brings both kernels itself, and so runs once: from 6.1, without -short")
	}
	kernels := []string{"6.1", "6.12"}
	for i, r := range testenv.RunGuests(t,
		testenv.Guest{Kernel: kernels[0], Role: swapRole, Args: []string{"client"}},
		testenv.Guest{Kernel: kernels[1], Role: swapRole, Args: []string{"server"}}) {
		if r.Status != 0 || r.Stdout != kernels[i]+" received 3145728" {
			t.Errorf("%s: %+v", kernels[i], r)
		}
	}
}

func TestDefaultsFitAnOrdinaryMemlockLimit(t *testing.T) {
	if testing.Short() {
		t.Skip("starts two more test binaries")
	}
	server := testenv.Start(t, testenv.Command{Role: swapRole, Args: []string{"server"}, NonRoot: true, Memlock: 8 << 20})
	testenv.Run(t, testenv.Command{Role: swapRole, Args: []string{"client"}, NonRoot: true, Memlock: 8 << 20})
	if r := server.Wait(); r.Status != 0 {
		t.Errorf("got %+v", r)
	}
}
