package transfer_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/transfer"
	"github.com/goverbs/goverbs/transfer/internal/suite"
	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

func TestBadConfigs(t *testing.T) {
	for says, config := range map[string]transfer.Config{
		"TCP uses no RDMA device": {TCP: true, Devices: []string{"mlx5_0"}},
		"ServiceLevel is 16":      {ServiceLevel: 16},
		"QueuePairs is 9":         {QueuePairs: 9},
		"Timeout is 10ns":         {Timeout: 10},
		"can't be negative":       {MaxPeers: -1},
		"is not HOST:PORT":        {Advertise: []string{"two words"}},
		"an empty name":           {Devices: []string{""}},
	} {
		_, err := transfer.Open(config)
		check.Is(t, err, transfer.ErrInvalid, says)
	}
	_, err := transfer.Open(transfer.Config{TCP: true, Listen: "127.0.0.1"})
	check.Is(t, err, rpc.ErrBadURL)
}

func TestNeverFallsBackOnTCP(t *testing.T) {
	rdma := onStandIn(t)
	_, err := transfer.Open(transfer.Config{Devices: []string{"none_such"}})
	check.Is(t, err, uverbs.ErrNoDevice, "none_such", "can ask for TCP")

	byRDMA, byTCP := suite.NewRig(t, rdma, 1), suite.NewRig(t, overTCP(), 1)
	_, err = byRDMA.Holder.Connect(t.Context(), byTCP.Ticket.String())
	check.Says(t, err, "over TCP, which this end must ask for too")
	_, err = byTCP.Holder.Connect(t.Context(), byRDMA.Ticket.String())
	check.Says(t, err, "the owner moves its data by RDMA")
}

func TestBadRegionsAndParts(t *testing.T) {
	r := suite.NewRig(t, overTCP(), 100)
	_, err := r.Owner.Alloc(0, transfer.Local)
	check.Is(t, err, transfer.ErrInvalid, "at least one byte")
	_, err = r.Owner.Alloc(1, transfer.ReadOnly|transfer.RemoteWrite)
	check.Is(t, err, transfer.ErrInvalid, "ReadOnly")
	_, err = r.Owner.RegisterDMABuf(0, 0, 1, transfer.Local)
	check.Is(t, err, errors.ErrUnsupported, "not TCP")

	for says, parts := range map[string][]transfer.Part{
		"at least one part":            nil,
		"part 0 is empty":              {r.Owned.Part(5, 0)},
		"part 1 is out of bounds":      {r.Owned.All(), r.Owned.Part(1, 100)},
		"no region of this engine":     {r.Local.All()},
		"was registered as Local":      {suite.Random(t, r.Owner, 1, transfer.Local).All()},
		"was registered as RemoteRead": {suite.Random(t, r.Owner, 1, transfer.RemoteRead).All()},
	} {
		_, err := r.Owner.Export(transfer.RemoteWrite, parts...)
		check.Is(t, err, transfer.ErrInvalid, says)
	}
	_, err = r.Owner.Export(transfer.Local, r.Owned.All())
	check.Is(t, err, transfer.ErrInvalid, "RemoteRead, RemoteWrite or both")
}

func TestCutAndForgedTickets(t *testing.T) {
	r := suite.NewRig(t, overTCP(), 1)
	text := r.Ticket.String()
	suite.Export(t, r.Owner, suite.ReadWrite, r.Owned.All())
	_, err := r.Holder.Connect(t.Context(), text[:len(text)-1])
	check.Is(t, err, transfer.ErrBadTicket, "cut short")

	// These have right checksums.
	for _, forge := range []func(*wire.Ticket){
		func(t *wire.Ticket) { t.Secret[0]++ },
		func(t *wire.Ticket) { t.Number++ },
		func(t *wire.Ticket) { t.Number += 100 },
	} {
		ticket := check.Must(wire.ParseTicket(text))
		forge(&ticket)
		_, err := r.Holder.Connect(t.Context(), ticket.Text())
		check.Is(t, err, transfer.ErrBadTicket, "forged")
	}
}

func TestLimits(t *testing.T) {
	ends := overTCP()
	ends.Owner.MaxTickets = 1
	ends.Owner.MaxPeers = 1
	ends.Holder.MaxPeers = 1
	r := suite.NewRig(t, ends, 1)

	_, err := r.Owner.Export(suite.ReadWrite, r.Owned.All())
	check.Is(t, err, transfer.ErrLimit, "MaxTickets")
	_, err = r.Owner.Export(suite.ReadWrite, make([]transfer.Part, transfer.MaxParts+1)...)
	check.Is(t, err, transfer.ErrLimit, "parts")
	check.Is(t, r.Remote.Read(t.Context(), make([]transfer.Item, transfer.MaxItems+1)...), transfer.ErrLimit, "items")
	long := transfer.Batch{Op: transfer.Read, Notification: make([]byte, transfer.MaxNotification+1)}
	check.Is(t, r.Remote.Do(t.Context(), &long), transfer.ErrLimit, "notification")
	_, err = r.Holder.Connect(t.Context(), r.Ticket.String())
	check.Is(t, err, transfer.ErrLimit, "Remotes")
	second := suite.Open(t, ends.Holder)
	_, err = second.Connect(t.Context(), r.Ticket.String())
	check.Is(t, err, transfer.ErrLimit, "holders")

	// What is given up makes room.
	check.OK(t, r.Remote.Close())
	check.Eventually(t, "room for another holder", func() bool {
		_, err := second.Connect(t.Context(), r.Ticket.String())
		return err == nil
	})
	check.OK(t, r.Ticket.Revoke())
	suite.Connect(t, r.Holder, suite.Export(t, r.Owner, suite.ReadWrite, r.Owned.All()).String())
}

func TestTheMostPartsFitTheControlMessages(t *testing.T) {
	r := suite.NewRig(t, onStandIn(t), transfer.MaxParts)
	parts, items := make([]transfer.Part, transfer.MaxParts), make([]transfer.Item, transfer.MaxParts)
	for i := range parts {
		parts[i] = r.Owned.Part(i, 1)
		items[i] = transfer.Item{Local: r.Local, LocalOffset: i, Part: i, Length: 1}
	}
	remote := suite.Connect(t, r.Holder, suite.Export(t, r.Owner, suite.ReadWrite, parts...).String())
	check.OK(t, remote.Read(t.Context(), items...))
	suite.Same(t, "after the read", r.Local.Bytes(), r.Owned.Bytes())
}

func TestNotificationsWaitForAnOwnerThatIsBehind(t *testing.T) {
	r := suite.NewRig(t, overTCP(), 1)
	batch := transfer.Batch{Op: transfer.Read, Notification: []byte{}}
	for range transfer.MaxWaitingNotifications {
		check.OK(t, r.Remote.Do(t.Context(), &batch))
	}
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	check.Is(t, r.Remote.Do(ctx, &batch), context.DeadlineExceeded)

	r.Remote.Go(t.Context(), &batch)
	check.Must(r.Ticket.Receive(t.Context()))
	check.OK(t, batch.Wait())
}

// Over TCP the owner makes the checks that a card would.
func TestOwnerChecksSlicesOverTCP(t *testing.T) {
	r := suite.NewRig(t, overTCP(), 300)
	ticket := suite.Export(t, r.Owner, transfer.RemoteRead, r.Owned.Part(100, 100))
	client := check.Must(rpc.Dial(t.Context(), "tcp://"+r.Owner.Addrs()[0], rpc.Config{}))
	defer client.Close()
	path := wire.Path{Holder: wire.Holder{Ticket: ticket.String()}, Generation: 1}
	call := func(method string, slice wire.Slice, data ...byte) ([]byte, error) {
		chain := wire.Chain{Path: path, Slices: []wire.Slice{slice}}
		return client.Call(t.Context(), method, append(chain.Append(nil), data...), nil)
	}
	check.Must(wire.Connect.Call(t.Context(), client, &wire.ConnectRequest{Path: path}))
	suite.Same(t, "in a good read", check.Must(call(wire.ReadMethod, wire.Slice{Length: 100})), r.Owned.Bytes()[100:200])

	for _, slice := range []wire.Slice{{Length: 101}, {Offset: 1<<64 - 1, Length: 1}, {Part: 1, Length: 1}} {
		_, err := call(wire.ReadMethod, slice)
		check.Says(t, err, "out of bounds")
	}
	_, err := call(wire.WriteMethod, wire.Slice{Length: 1}, 7)
	check.Says(t, err, "allows only RemoteRead")

	check.Must(wire.Fence.Call(t.Context(), client, &path))
	_, err = call(wire.ReadMethod, wire.Slice{Length: 1})
	check.Says(t, err, "closed that connection")
	_, err = wire.Connect.Call(t.Context(), client, &wire.ConnectRequest{Path: path})
	check.Says(t, err, "closed that connection")
}

func TestUnwritableMemoryIsAnErrorOverTCP(t *testing.T) {
	t.Parallel()
	ends := overTCP()
	ends.Holder.Timeout = 2 * time.Second
	r := suite.NewRig(t, ends, 4096)
	check.OK(t, unix.Mprotect(r.Owned.Bytes(), unix.PROT_READ))
	check.Says(t, r.Remote.Write(t.Context(), r.Whole()), "read-only")
	check.OK(t, r.Remote.Read(t.Context(), r.Whole()))
}
