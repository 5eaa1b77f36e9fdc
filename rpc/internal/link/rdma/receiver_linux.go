package rdma

import (
	"errors"
	"math"
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/fabric/budget"
	"github.com/goverbs/goverbs/internal/kernel/memlock"
	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// How many receives an SRQ may grow to, unless one connection asks for more. A
// client has an SRQ for each server, and on a card their rings are locked memory.
const (
	sharedReceives     = 512
	cardClientReceives = 128
)

// inSoftware tells whether this host's processors move a device's packets.
func inSoftware(device *uverbs.Context) bool { return device.Tuning().NoSpinBytes > 0 }

// A receiver is a shared receive queue. A receive is posted again as soon as
// its bytes are copied, so no peer can hold one. If all are taken, senders' devices
// pause and try again.
type receiver struct {
	key   receiverKey
	srq   *uverbs.SRQ
	depth int

	blocks []pool.Span // only the first count are in use
	// A receive's ID is its block's index, and above that its number in the order of posting.
	posted, completed atomic.Uint64

	mu      sync.Mutex
	count   int
	links   int
	regions []*pool.Region

	// The poller's.
	again  []work.Recv
	locals []work.Local
}

const indexBits = 16

func (h *hub) holdReceiver(p *poller, d *domain) (*receiver, error) {
	key := receiverKey{p, d}
	return h.receivers.Get(key, func() (*receiver, error) {
		limits := d.key.device.Attr()
		depth := sharedReceives
		if h.client && !inSoftware(d.key.device) {
			depth = cardClientReceives
		}
		depth = min(max(depth, h.Receives), h.MaxRecvWR, limits.MaxSRQDepth, limits.MaxCQEntries/4)
		depth, sge := affordable(depth, min(h.MaxRecvSGE, limits.MaxSRQSGE))
		r := &receiver{key: key, depth: depth}
		r.blocks = make([]pool.Span, r.depth)
		if err := p.reserve(r.depth); err != nil {
			return nil, err
		}
		err := budget.Essential(func() (err error) {
			r.srq, err = d.pd.CreateSRQ(uverbs.SRQConfig{Depth: r.depth, SGE: sge})
			return err
		})
		if err != nil {
			p.unreserve(r.depth)
			return nil, err
		}
		return r, nil
	})
}

// join posts receives for a further link, and returns that link's credits.
func (r *receiver) join() (credits int, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.links++
	err = r.growLocked()
	return min(r.key.domain.hub.Receives, r.count), err
}

// slowRetries makes a new link's peer wait longer for a receive, the more links
// there are. In software, a crowd's retries would otherwise leave the poller no
// processor on which to post receives again.
func (r *receiver) slowRetries(qp *uverbs.QP) {
	const (
		minCrowd   = 8
		timer640us = 12 // each two steps double it
		timer328ms = 30
	)
	r.mu.Lock()
	links := r.links
	r.mu.Unlock()
	if links < minCrowd {
		return
	}
	doublings := bits.Len(uint(links)) - 1
	timer := min(timer640us+2*doublings, timer328ms)
	// It fails only once the connection has ended.
	_ = qp.Modify(uverbs.QPAttr{RNRTimer: uint8(timer)}, uverbs.AttrRNRTimer)
}

func (r *receiver) leave() error {
	r.mu.Lock()
	r.links--
	if r.links > 0 {
		_ = r.growLocked() // the others go on with what there is
	}
	r.mu.Unlock()
	if !r.key.domain.hub.receivers.Put(r.key) {
		return nil
	}
	err := r.srq.Close()
	r.key.poller.unreserve(r.depth)
	for _, region := range r.regions {
		err = errors.Join(err, region.Free())
	}
	return err
}

func (r *receiver) growLocked() error {
	d := r.key.domain
	size := d.hub.receiveSize()
	if r.count == 0 {
		region, err := d.allocEssential(wire.MinReceives * size)
		if err != nil {
			return err
		}
		if err := r.addLocked(region); err != nil {
			return err
		}
	}
	// Few connections send at the same moment.
	wanted := d.hub.Receives * int(math.Sqrt(float64(r.links)))
	// A queue pair that fails can take a receive with it.
	if waiting := int(r.posted.Load() - r.completed.Load()); waiting < r.count/4 {
		wanted = max(wanted, r.count+wire.MinReceives)
	}
	// Posted receives can't be given back, so they may use only a quarter of the limit.
	more := min(min(wanted, r.depth)-r.count, (memlock.Limit()/4-memlock.Used())/size, (d.hub.metadataLimit()/2-d.hub.metadata.Used())/size)
	if more <= 0 {
		return nil
	}
	region, err := d.alloc(&d.hub.metadata, d.hub.metadataLimit(), more*size, uverbs.LocalWrite)
	if err != nil {
		return nil // fewer receives are only slower
	}
	return r.addLocked(region)
}

func (r *receiver) addLocked(region *pool.Region) error {
	r.regions = append(r.regions, region)
	size := r.key.domain.hub.receiveSize()
	var receives []work.Recv
	for offset := 0; offset < len(region.Bytes); offset += size {
		r.blocks[r.count] = pool.Span{Region: region, Offset: offset, Length: size}
		receives = append(receives, work.Recv{ID: r.nextID(r.count), Local: []work.Local{local(r.blocks[r.count])}})
		r.count++
	}
	_, err := r.srq.PostRecv(receives)
	return err
}

func (r *receiver) nextID(index int) uint64 { return r.posted.Add(1)<<indexBits | uint64(index) }

// consume returns the memory of a completed receive, which repost gives back.
func (r *receiver) consume(id uint64) []byte {
	r.completed.Store(id >> indexBits)
	index := int(id & (1<<indexBits - 1))
	r.again = append(r.again, work.Recv{ID: r.nextID(index)})
	r.locals = append(r.locals, local(r.blocks[index]))
	return r.blocks[index].Bytes()
}

func (r *receiver) repost() error {
	if len(r.again) == 0 {
		return nil
	}
	for i := range r.again {
		r.again[i].Local = r.locals[i : i+1]
	}
	_, err := r.srq.PostRecv(r.again)
	r.again, r.locals = r.again[:0], r.locals[:0]
	return err
}

func local(s pool.Span) work.Local {
	return work.Local{Addr: s.Address(), Length: uint32(s.Length), Key: s.Region.LocalKey}
}
