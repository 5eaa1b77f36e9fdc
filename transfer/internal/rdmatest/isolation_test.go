package rdmatest

import (
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/transfer"
	"github.com/goverbs/goverbs/transfer/internal/suite"
	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A rawHolder uses a ticket with bare verbs, and so without the checks of a Remote.
type rawHolder struct {
	t       *testing.T
	client  *rpc.Client
	address uverbs.Address
	pd      *uverbs.PD
	cq      *uverbs.CQ
	buffer  *uverbs.MR
	links   uint64
}

func newRawHolder(t *testing.T, owner *transfer.Engine) *rawHolder {
	a, _ := testenv.Devices()
	device := check.Must(uverbs.Open(a.Name))
	client := check.Must(rpc.Dial(t.Context(), "tcp://"+owner.Addrs()[0], rpc.Config{}))
	t.Cleanup(func() {
		check.OK(t, client.Close())
		check.OK(t, device.Close())
	})
	h := &rawHolder{t: t, client: client, address: check.Must(device.Choose(uverbs.Selector{}))}
	h.pd = check.Must(device.AllocPD())
	h.cq = check.Must(device.CreateCQ(uverbs.CQConfig{}))
	h.buffer = check.Must(h.pd.Alloc(4096, uverbs.LocalWrite))
	return h
}

func (h *rawHolder) connect(ticket *transfer.Ticket) (*uverbs.QP, *wire.ConnectReply) {
	qp := check.Must(h.pd.CreateQP(uverbs.QPConfig{SendCQ: h.cq, SignalAll: true}))
	h.links++
	request := wire.ConnectRequest{Endpoint: qp.Endpoint(h.address)}
	request.Path = wire.Path{Holder: wire.Holder{Ticket: ticket.String()}, Generation: h.links}
	reply := check.Must(wire.Connect.Call(h.t.Context(), h.client, &request))
	check.OK(h.t, qp.Connect(request.Endpoint, reply.Endpoint, uverbs.ConnectConfig{}))
	return qp, reply
}

// try moves one byte on a queue pair, which it then closes.
func (h *rawHolder) try(qp *uverbs.QP, op work.Op, addr uint64, key uint32) work.Status {
	defer qp.Close()
	request := work.Send{Op: op, Local: []work.Local{h.buffer.Local(0, 1)}, Remote: work.Remote{Addr: addr, Length: 1, Key: key}}
	check.Must(qp.PostSend([]work.Send{request}))
	done := make([]work.Completion, 1)
	check.Must(h.cq.Wait(h.t.Context(), done))
	return done[0].Status
}

func TestHolderReachesNothingElse(t *testing.T) {
	const offset, length = 100, 50
	owner := suite.Open(t, acrossTheWire(t).Owner)
	region := suite.Random(t, owner, 4096, suite.ReadWrite)
	before := slices.Clone(region.Bytes())
	mine := suite.Export(t, owner, transfer.RemoteRead, region.Part(offset, length))
	theirs := suite.Export(t, owner, suite.ReadWrite, region.All())
	h := newRawHolder(t, owner)

	// The right keys work, so the refusals below are no accident. Knowing the
	// other ticket's key is the best that a guess could do.
	qp, granted := h.connect(mine)
	part := granted.Parts[0]
	if status := h.try(qp, work.OpRead, part.Addr+length-1, part.Keys[0]); status != work.Success || h.buffer.Bytes()[0] != before[offset+length-1] {
		t.Fatalf("reading the ticket's last byte gave %v", status)
	}
	qp, granted = h.connect(theirs)
	other := granted.Parts[0]
	if status := h.try(qp, work.OpRead, other.Addr, other.Keys[0]); status != work.Success {
		t.Fatalf("reading with the other ticket gave %v", status)
	}

	h.buffer.Bytes()[0] = ^before[offset]
	for _, test := range []struct {
		name string
		op   work.Op
		addr uint64
		key  uint32
	}{
		{"the byte before the part", work.OpRead, part.Addr - 1, part.Keys[0]},
		{"the byte after the part", work.OpRead, part.Addr + length, part.Keys[0]},
		{"a write to the part", work.OpWrite, part.Addr, part.Keys[0]},
		{"a read with the other ticket's key", work.OpRead, other.Addr, other.Keys[0]},
		{"a write with the other ticket's key", work.OpWrite, part.Addr, other.Keys[0]},
		{"the other ticket's probe", work.OpRead, granted.Probe.Addr, granted.Probe.Keys[0]},
		{"the next key", work.OpRead, other.Addr, part.Keys[0] + 1<<8},
		{"key 0", work.OpRead, other.Addr, 0},
	} {
		qp, _ := h.connect(mine)
		if status := h.try(qp, test.op, test.addr, test.key); status != work.RemoteAccess {
			t.Errorf("%s gave %v", test.name, status)
		}
	}

	qp, _ = h.connect(theirs)
	check.OK(t, theirs.Revoke())
	if status := h.try(qp, work.OpWrite, part.Addr, other.Keys[0]); status == work.Success {
		t.Error("a write succeeded after the revocation")
	}
	suite.Same(t, "in the end", region.Bytes(), before)
}
