package mem

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/wait/spin"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/pool"
)

const (
	maxBulkRequests = 16
	spareSize       = 1024
)

// A conn is one end of a pair. Both have the same lock.
type conn struct {
	mu     *sync.Mutex
	owner  *owner
	peer   *conn
	source *source
	port   link.Port
	spare  *pool.Region

	started, listed, blocked bool
	err                      error
	inbox, delivered         []byte
	bulkRequests, completed  int
	stuck                    []func() // requests that wait for Hold to end
}

func newPair(client, server *owner) (clientEnd, serverEnd *conn) {
	mu := new(sync.Mutex)
	clientEnd = &conn{mu: mu, owner: client, source: client.join()}
	serverEnd = &conn{mu: mu, owner: server, source: server.join(), peer: clientEnd}
	clientEnd.peer = serverEnd
	serverEnds.Store(serverEnd, nil)
	return clientEnd, serverEnd
}

func (c *conn) Start(sink link.Sink) {
	c.port.Init(c.source.poller, sink, c.owner.counters)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.started = true
	c.notifyLocked()
}

func (c *conn) notifyLocked() {
	if c.started && !c.listed {
		c.listed = true
		c.source.add(c)
	}
}

func (c *conn) Port() *link.Port { return &c.port }
func (c *conn) Bulk() link.Bulk  { return (*bulk)(c) }
func (c *conn) Info() link.Info  { return link.Info{Local: "memory", Remote: "memory"} }

func (c *conn) Idle() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.inbox) == 0 {
		c.inbox = nil
	}
}

func (c *conn) Write(first, second []byte) (int, error) {
	size := len(first) + len(second)
	if size == 0 {
		return 0, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	peer := c.peer
	n := min(size, peer.owner.settings.Receives*peer.owner.settings.MetadataBlockSize-len(peer.inbox))
	if len(c.stuck) > 0 || c.err != nil {
		n = 0
	}
	c.blocked = n < size
	if n > 0 {
		fromFirst := min(n, len(first))
		peer.inbox = append(append(peer.inbox, first[:fromFirst]...), second[:n-fromFirst]...)
		peer.notifyLocked()
		c.owner.counters.Sends.Add(1)
	}
	return n, nil
}

func (c *conn) deliver() {
	c.mu.Lock()
	c.listed = false
	c.inbox, c.delivered = c.delivered[:0], c.inbox
	completed, err := c.completed, c.err
	c.completed = 0
	if c.peer.blocked && len(c.delivered) > 0 {
		c.peer.notifyLocked()
	}
	c.mu.Unlock()
	sink := c.port.Sink()
	sink.Receive(c.delivered)
	if completed > 0 {
		sink.Completed(completed)
	}
	if err != nil {
		sink.Fail(err)
	}
	c.port.Found()
}

func (c *conn) cutLocked(err error) {
	for _, end := range []*conn{c, c.peer} {
		end.err = cmp.Or(end.err, err)
		end.stuck = nil
		end.notifyLocked()
	}
}

func (c *conn) Close() error {
	serverEnds.Delete(c)
	c.mu.Lock()
	c.started = false
	c.cutLocked(link.ErrPeerClosed)
	c.mu.Unlock()
	if c.owner.pollers.Leave(c.source) {
		c.source.poller.Close()
	}
	return nil
}

// bulk is a conn as a [link.Bulk].
type bulk conn

func (b *bulk) Domain() link.Domain { return b.owner.domain }
func (b *bulk) Spins(int) bool      { return true }

func (b *bulk) Spare() pool.Span {
	if b.spare == nil {
		b.spare = &pool.Region{Bytes: make([]byte, spareSize)}
	}
	return pool.Span{Region: b.spare, Length: spareSize}
}

func (*bulk) MaxWrite() int { return math.MaxInt }

func (b *bulk) Room(size int) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.bulkRequests+b.completed >= maxBulkRequests {
		return 0
	}
	return size
}

func (b *bulk) Read(local pool.Span, address uint64, key uint32) {
	b.post(local.Length, address, key, func(remote []byte) {
		target := local.Bytes()
		copy(target, remote)
		if len(target) > 2048 && Slips.Load() > 0 {
			Slips.Add(-1)
			copy(target[1024:2048], target[2048:])
		}
	})
}

func (b *bulk) Write(local pool.Span, address uint64, key uint32) {
	b.post(local.Length, address, key, func(remote []byte) {
		if !Weightless.Load() {
			copy(remote, local.Bytes())
		}
	})
}

func (b *bulk) post(size int, address uint64, key uint32, move func(remote []byte)) {
	c := (*conn)(b)
	runLocked := func() {
		remote := c.peer.owner.domain.reach(address, size, key)
		switch {
		case c.err != nil:
		case remote == nil:
			c.cutLocked(fmt.Errorf("remote access error: key %d", key))
		default:
			move(remote)
			c.bulkRequests--
			c.completed++
			c.notifyLocked()
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.bulkRequests++
	if holding.Load() || len(c.stuck) > 0 {
		c.stuck = append(c.stuck, runLocked)
	} else {
		runLocked()
	}
}

// A source is a list of the links that have something.
type source struct {
	poller        *link.Poller
	wake, stopped chan struct{}
	pending       atomic.Bool
	armed         atomic.Bool

	mu           sync.Mutex
	ready, taken []*conn
}

func (o *owner) join() *source {
	s, _ := o.pollers.Join(nil, func() (*source, error) {
		s := &source{wake: make(chan struct{}, 1), stopped: make(chan struct{})}
		s.poller = link.NewPoller(s, link.PollerConfig{Spin: cmp.Or(o.settings.Spin, spin.DefaultBudget), Client: o.client, CallersPoll: o.client})
		s.poller.Start()
		return s, nil
	})
	return s
}

func (s *source) add(c *conn) {
	s.mu.Lock()
	s.ready = append(s.ready, c)
	s.pending.Store(true)
	s.mu.Unlock()
	if s.armed.Load() && s.armed.Swap(false) {
		select {
		case s.wake <- struct{}{}:
		default:
		}
	}
}

func (s *source) Poll() bool {
	if !s.pending.Load() {
		return false
	}
	s.mu.Lock()
	s.ready, s.taken = s.taken, s.ready
	s.pending.Store(false)
	s.mu.Unlock()
	for _, c := range s.taken {
		c.deliver()
	}
	s.taken = slices.Delete(s.taken, 0, len(s.taken))
	return true
}

func (s *source) Arm()       { s.armed.Store(true) }
func (s *source) Interrupt() { close(s.stopped) }

func (s *source) Sleep() {
	select {
	case <-s.wake:
	case <-s.stopped:
	}
}
