package rpc

// The mem:// transport joins a client and a server in one process. It holds
// the engine to a card's rules: a Send needs a posted receive, only a polled
// completion frees the send queue, and a Read needs a key of the peer's domain.

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
)

func init() { transports["mem"] = linkTransport{memNetwork{}} }

var (
	memListeners sync.Map // by address
	memPorts     atomic.Int32
	memKeys      atomic.Uint32
	memLinks     sync.Map // the clients' ends that are open

	// MemSoftware makes new links pass for Soft-RoCE. MemSlips is how many Reads
	// are still to succeed with a packet out of place, as they can there.
	MemSoftware atomic.Bool
	MemSlips    atomic.Int32

	// MemRulesBroken counts what a card would have punished.
	MemRulesBroken atomic.Int64
)

// CutMemLinks breaks every connection, and returns how many there were.
func CutMemLinks() (n int) {
	memLinks.Range(func(l, _ any) bool {
		l.(*memLink).cut(errors.New("the link was cut"))
		n++
		return true
	})
	return n
}

// HoldMemReads keeps Reads from being carried out until resume is called.
func HoldMemReads() (held func() int, resume func()) {
	memHold.Lock()
	defer memHold.Unlock()
	memHold.on = true
	held = func() int {
		memHold.Lock()
		defer memHold.Unlock()
		return len(memHold.reads)
	}
	return held, func() {
		memHold.Lock()
		defer memHold.Unlock()
		for _, read := range memHold.reads {
			read()
		}
		memHold.on, memHold.reads = false, nil
	}
}

var memHold struct {
	sync.Mutex
	on    bool
	reads []func()
}

const memMTU = 1024

type memNetwork struct{}

type memDomain struct{ readable sync.Map }

type memRegistration struct {
	domain *memDomain
	key    uint32
}

func (r memRegistration) Close() error {
	r.domain.readable.Delete(r.key)
	return nil
}

func (d *memDomain) alloc(size int, use memoryUse) (*region, error) {
	if use == useLocal {
		return &region{buf: make([]byte, size)}, nil
	}
	return d.register(make([]byte, size))
}

func (d *memDomain) register(buf []byte) (*region, error) {
	key := memKeys.Add(1)
	d.readable.Store(key, buf)
	return &region{buf: buf, key: key, handle: memRegistration{d, key}}, nil
}

func (d *memDomain) lockLimit() int { return math.MaxInt }

type memDialer struct {
	address string
	domain  memDomain
}

func (memNetwork) newDialer(address string, _ netip.Addr, _ RDMAConfig) (dialer, error) {
	return &memDialer{address: address}, nil
}

func (d *memDialer) dial(context.Context) (activeLink, error) {
	l, ok := memListeners.Load(d.address)
	if !ok {
		return nil, syscall.ECONNREFUSED
	}
	wire := new(memWire)
	client := &memLink{memWire: wire, domain: &d.domain, wake: make(chan struct{}, 1), listener: l.(*memListener)}
	server := &memLink{memWire: wire, domain: new(memDomain), wake: make(chan struct{}, 1), peer: client}
	client.peer, wire.answer = server, make(chan []byte, 1)
	return client, nil
}

func (d *memDialer) close() error { return nil }

type memListener struct {
	name     string
	requests chan *memLink
	closed   chan struct{}
}

func (memNetwork) listen(_ context.Context, address string, _ *Server) (linkListener, error) {
	if host, ok := strings.CutSuffix(address, ":0"); ok {
		address = host + ":" + strconv.Itoa(int(memPorts.Add(1)))
	}
	l := &memListener{address, make(chan *memLink), make(chan struct{})}
	if _, taken := memListeners.LoadOrStore(address, l); taken {
		return nil, syscall.EADDRINUSE
	}
	return l, nil
}

func (l *memListener) accept(ctx context.Context) (passiveLink, error) {
	select {
	case link := <-l.requests:
		return link, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l *memListener) address() string { return l.name }

func (l *memListener) close() error {
	memListeners.Delete(l.name)
	close(l.closed)
	return nil
}

type memWire struct {
	mu      sync.Mutex
	request []byte
	answer  chan []byte
}

type memLink struct {
	*memWire
	peer     *memLink
	listener *memListener
	domain   *memDomain
	wake     chan struct{}
	ready    atomic.Bool

	err           error
	depth         int
	receives      queue[span]
	events        queue[memEvent]
	posted, freed int // work requests
}

type memEvent struct {
	event
	frees int
}

func (l *memLink) open(sends, receives int) (linkTraits, error) {
	l.depth = sends
	return linkTraits{domain: l.domain, sends: sends, receives: receives, software: MemSoftware.Load()}, nil
}

func (l *memLink) connect(ctx context.Context, hello []byte) ([]byte, error) {
	l.request = hello
	select {
	case l.listener.requests <- l.peer:
		answer := <-l.answer
		memLinks.Store(l, nil)
		return answer, nil
	case <-l.listener.closed:
		return nil, syscall.ECONNREFUSED
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l *memLink) hello(context.Context) ([]byte, error) { return l.request, nil }

func (l *memLink) accept(_ context.Context, hello []byte) error {
	l.answer <- hello
	return nil
}

func (l *memLink) reject(refusal []byte) { l.answer <- refusal }

func (l *memLink) receive(blocks []span) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, block := range blocks {
		l.receives.push(block)
	}
	return nil
}

func (l *memLink) signal() {
	if !l.ready.Swap(true) {
		select {
		case l.wake <- struct{}{}:
		default:
		}
	}
}

func (l *memLink) complete(ev memEvent) {
	l.events.push(ev)
	l.signal()
}

func (l *memLink) broken(rule string) {
	MemRulesBroken.Add(1)
	l.cutLocked(errors.New(rule))
}

func (l *memLink) post(ops []op) error {
	for _, o := range ops {
		if o.read {
			l.postRead(o)
		} else {
			l.postSend(o)
		}
	}
	return nil
}

func (l *memLink) takeSlot() int {
	if l.posted++; l.posted-l.freed > l.depth && l.err == nil {
		l.broken("the send queue overflowed")
	}
	return l.posted
}

func (l *memLink) postSend(o op) {
	l.mu.Lock()
	defer l.mu.Unlock()
	slot := l.takeSlot()
	switch {
	case l.err != nil || l.peer.err != nil:
	case l.peer.receives.len() == 0:
		l.broken("the receiver was not ready")
	case l.peer.receives.at(0).length < o.local.length:
		l.broken("a Send was too long")
	default:
		n := copy(l.peer.receives.pop().bytes(), o.local.bytes())
		l.peer.complete(memEvent{event: event{kind: eventReceived, length: n}})
		if o.signal {
			l.complete(memEvent{event{kind: eventSent, count: o.count}, slot})
		}
	}
}

func (l *memLink) postRead(o op) {
	l.mu.Lock()
	slot := l.takeSlot()
	l.mu.Unlock()
	read := func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		found, _ := l.peer.domain.readable.Load(o.key)
		source, _ := found.([]byte)
		switch {
		case l.err != nil || l.peer.err != nil:
		case o.address > uint64(len(source)) || len(source)-int(o.address) < o.local.length:
			l.cutLocked(fmt.Errorf("remote access error: key %d", o.key))
		default:
			target := o.local.bytes()
			copy(target, source[o.address:])
			if len(target) > 2*memMTU && MemSlips.Load() > 0 {
				MemSlips.Add(-1)
				copy(target[memMTU:2*memMTU], target[2*memMTU:])
			}
			l.complete(memEvent{event{kind: eventRead}, slot})
		}
	}
	memHold.Lock()
	defer memHold.Unlock()
	if memHold.on {
		memHold.reads = append(memHold.reads, read)
	} else {
		read()
	}
}

func (l *memLink) poll(events []event) (n int, err error) {
	if !l.ready.Load() {
		return 0, nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for ; n < len(events) && l.events.len() > 0; n++ {
		ev := l.events.pop()
		events[n], l.freed = ev.event, max(l.freed, ev.frees)
	}
	if l.events.len() > 0 {
		return n, nil
	}
	l.ready.Store(l.err != nil)
	return n, l.err
}

func (l *memLink) wait(events []event) (int, error) {
	for {
		if n, err := l.poll(events); n > 0 || err != nil {
			return n, err
		}
		<-l.wake
	}
}

func (l *memLink) end(err error) {
	if l.err == nil {
		l.err = err
	}
	l.signal()
}

func (l *memLink) cut(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cutLocked(err)
}

func (l *memLink) cutLocked(err error) {
	l.end(err)
	l.peer.end(err)
}

func (l *memLink) interrupt() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.end(net.ErrClosed)
}

func (l *memLink) close() error {
	memLinks.Delete(l)
	l.cut(errPeerClosed)
	return nil
}

func (l *memLink) free() error { return nil }

func (l *memLink) describe() ConnectionInfo {
	return ConnectionInfo{Local: "memory", Remote: "memory", MTU: memMTU}
}
