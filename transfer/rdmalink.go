package transfer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goverbs/goverbs/internal/wait/spin"
	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A chain is posted with one doorbell, and only its last request is signalled.
const (
	chainRequests = 32
	chainSlices   = chainRequests - 1 // a flush may follow them
	chainBytes    = wire.MaxSlice
	windowChains  = 8
)

// An rdmaLink is a connected queue pair.
type rdmaLink struct {
	port   *port
	device *device
	cq     *uverbs.CQ
	qp     *uverbs.QP
	owner  *wire.ConnectReply
	window chainLimits

	spinner     spin.Waiter
	noSpinBytes int

	// The watchdog ends ctx if the device neither completes a request nor fails it.
	ctx      context.Context
	cancel   context.CancelFunc
	watchdog *time.Timer
	patience time.Duration

	requests    [chainRequests]work.Send
	locals      [chainRequests]work.Local
	completions [windowChains]work.Completion
}

func dialRDMA(p *path) (link, error) {
	d := p.local.device.Load()
	if d == nil || !d.complete.Load() {
		return nil, uverbs.ErrDeviceRemoved
	}
	r, tuning := p.remote, d.Tuning()
	l := &rdmaLink{port: p.local, device: d, noSpinBytes: tuning.NoSpinBytes, patience: r.engine.config.Timeout / 2}
	l.spinner.Budget = tuning.Spin
	l.spinner.Hold = tuning.YieldEvery
	l.ctx, l.cancel = context.WithCancel(r.ctx)
	l.watchdog = time.AfterFunc(l.patience, l.cancel)
	l.watchdog.Stop()
	for i := range l.requests {
		l.requests[i].Local = l.locals[i : i+1]
	}

	mtu, err := l.connect(p)
	if err == nil {
		err = l.probe(mtu)
	}
	if err != nil {
		return nil, errors.Join(err, l.close())
	}
	l.window = windowFor(tuning, mtu)
	return l, nil
}

// windowFor keeps within the device's burst, in two chains so that one is always
// on its way.
func windowFor(tuning uverbs.Tuning, mtu uverbs.MTU) chainLimits {
	if tuning.BurstPackets == 0 {
		return chainLimits{slices: chainSlices, bytes: chainBytes, chains: windowChains}
	}
	packets := max(tuning.BurstPackets/2, 1)
	return chainLimits{slices: chainSlices, bytes: min(packets*int(mtu), chainBytes), chains: 2}
}

func (l *rdmaLink) connect(p *path) (uverbs.MTU, error) {
	const depth = windowChains * chainRequests
	r := p.remote
	address, err := l.port.addressFor(l.device, p.owner.GID)
	if err != nil {
		return 0, err
	}
	l.cq, err = lock(func() (*uverbs.CQ, error) {
		return l.device.CreateCQ(uverbs.CQConfig{Entries: depth, Spin: -1})
	})
	if err != nil {
		return 0, err
	}
	l.qp, err = lock(func() (*uverbs.QP, error) {
		return l.device.pd.CreateQP(uverbs.QPConfig{SendCQ: l.cq, SendDepth: depth, RecvDepth: -1})
	})
	if err != nil {
		return 0, err
	}

	local := l.qp.Endpoint(address)
	if l.owner, err = p.connectOwner(wire.ConnectRequest{Port: p.ownerIndex, Endpoint: local, Class: r.class}); err != nil {
		return 0, err
	}
	hasKeys := func(memory wire.Memory, size int) bool { return len(memory.Keys) == wire.Chunks(size) }
	if !slices.EqualFunc(l.owner.Parts, r.sizes, hasKeys) || !hasKeys(l.owner.Probe, wire.ProbeSize) || !l.owner.Endpoint.MTU.Valid() {
		return 0, errors.New("the owner's description of the path makes no sense")
	}
	p.rename(local.GID, l.owner.Endpoint.GID)
	return min(local.MTU, l.owner.Endpoint.MTU), l.qp.Connect(local, l.owner.Endpoint, uverbs.ConnectConfig{
		Access:  uverbs.LocalWrite, // the owner may reach nothing here
		Timeout: r.engine.config.ACKTimeout, TrafficClass: r.class.TOS, SL: r.class.SL,
	})
}

// probe sends a small packet, and then a full-size one each way.
func (l *rdmaLink) probe(mtu uverbs.MTU) error {
	l.setProbe(0, work.OpRead, 1)
	if err := l.exchange(1); err != nil {
		return fmt.Errorf("a probe got no answer: %w", err)
	}
	l.setProbe(0, work.OpWrite, wire.ProbeSize)
	l.setProbe(1, work.OpRead, wire.ProbeSize)
	if err := l.exchange(2); err != nil {
		return fmt.Errorf("small packets get through, but not those of %d bytes; a switch may have a smaller MTU than both ends: %w", int(mtu), err)
	}
	return nil
}

// setProbe makes request i move bytes that mean nothing.
func (l *rdmaLink) setProbe(i int, op work.Op, length int) {
	offset := 0
	if op == work.OpRead {
		offset = wire.ProbeSize
	}
	l.locals[i] = l.device.probe.Local(offset, length)
	l.requests[i].Op = op
	l.requests[i].Remote = work.Remote{Addr: l.owner.Probe.Addr, Length: uint32(length), Key: l.owner.Probe.Keys[0]}
}

func (l *rdmaLink) exchange(requests int) error {
	if err := l.send(requests); err != nil {
		return err
	}
	_, err := l.wait(make([]chain, 1))
	return err
}

func (l *rdmaLink) limits() chainLimits { return l.window }

func (l *rdmaLink) post(c *chain) error {
	op := work.OpRead
	if c.batch.Op == Write {
		op = work.OpWrite
	}
	items := c.items()
	parts, port := l.owner.Parts, l.port.index
	n := 0
	for i := range items {
		item := &items[i]
		offset, length := c.slice(i, item)
		if length == 0 {
			continue
		}
		local, remote := &item.Local.local.byPort[port], &parts[item.Part]
		here, there := uint64(item.LocalOffset+offset), uint64(item.RemoteOffset+offset)
		l.locals[n] = work.Local{Addr: local.addr.Load() + here, Length: uint32(length), Key: local.keys[here/wire.ChunkSize].Load()}
		request := &l.requests[n]
		request.Op = op
		request.Remote = work.Remote{Addr: remote.Addr + there, Length: uint32(length), Key: remote.Keys[there/wire.ChunkSize]}
		n++
	}
	// A card acknowledges a Write before the bytes have reached memory, and a
	// notification goes another way. The answer to a Read comes after them.
	if op == work.OpWrite && c.batch.Notification != nil {
		l.setProbe(n, work.OpRead, 1)
		n++
	}
	return l.send(n)
}

// send posts the first requests, and signals the last of them.
func (l *rdmaLink) send(requests int) error {
	last := &l.requests[requests-1]
	last.Flags = work.Signaled
	_, err := l.qp.PostSend(l.requests[:requests])
	last.Flags = 0
	return err
}

func (l *rdmaLink) wait(inFlight []chain) (int, error) {
	completions := l.completions[:len(inFlight)]
	n, err := l.cq.Poll(completions)
	if n == 0 && err == nil && l.spinPays(inFlight) {
		l.spinner.Until(func() bool {
			n, err = l.cq.Poll(completions)
			return n > 0 || err != nil
		})
	}
	if n == 0 && err == nil {
		n, err = l.sleep(completions)
	}
	for i := range completions[:n] {
		if status := completions[i].Status; status != work.Success {
			return i, status
		}
	}
	return n, err
}

func (l *rdmaLink) spinPays(inFlight []chain) bool {
	bytes := 0
	for i := range inFlight {
		bytes += inFlight[i].bytes
	}
	return l.noSpinBytes == 0 || bytes < l.noSpinBytes
}

func (l *rdmaLink) sleep(completions []work.Completion) (int, error) {
	l.watchdog.Reset(l.patience)
	n, err := l.cq.Wait(l.ctx, completions)
	l.watchdog.Stop()
	if errors.Is(err, context.Canceled) {
		err = fmt.Errorf("the device completed nothing for %v", l.patience)
	}
	return n, err
}

func (l *rdmaLink) close() error {
	l.cancel()
	if l.cq == nil {
		return nil
	}
	return l.cq.Close() // and its queue pair
}
