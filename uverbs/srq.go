package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	// Depth is the number of outstanding receives. The default is 64.
	Depth int
	// SGE is the longest Local list. The default is 1.
	SGE int
	// XRCDomain, if set, makes an XRC SRQ. The domain's target queue pairs feed
	// it, and its receives complete on CQ, which only such an SRQ has.
	XRCDomain *XRCDomain
	CQ        *CQ
}

// SRQ is a receive queue that many queue pairs draw on. Any of its receives
// may complete on the RecvCQ of any of them, so each such CQ keeps room for
// its whole depth.
//
// A queue pair that is closed in the middle of a message takes that receive
// with it. To get it back, move the queue pair to ERR and poll first;
// Soft-RoCE on 6.12 keeps it even then. [QP.DroppedReceives] has those that
// were complete, but not yet polled.
type SRQ struct {
	life  lifetime
	pd    *PD
	id    uint64
	xrcCQ *CQ // of an XRC SRQ

	mu      sync.Mutex
	refusal error
	driver  provider.SRQ
	config  SRQConfig
	cqs     map[*CQ]int // how many queue pairs complete there
}

// CreateSRQ makes a shared receive queue.
func (pd *PD) CreateSRQ(config SRQConfig) (*SRQ, error) {
	config.Depth, config.SGE = cmp.Or(config.Depth, 64), cmp.Or(config.SGE, 1)
	srq := &SRQ{pd: pd, config: config, xrcCQ: config.CQ, cqs: map[*CQ]int{}}
	err := config.check(pd.context)
	if err == nil {
		parents := []*lifetime{&pd.life}
		if config.XRCDomain != nil {
			parents = append(parents, &config.XRCDomain.life, &config.CQ.life)
		}
		err = use(func() error { return srq.create(parents) }, parents...)
	}
	if err != nil {
		return nil, pd.context.failure("create an SRQ", err)
	}
	return srq, nil
}

func (config *SRQConfig) check(c *Context) error {
	switch {
	case c.attr.MaxSRQ == 0:
		return errors.ErrUnsupported
	case (config.XRCDomain == nil) != (config.CQ == nil):
		return invalid("XRCDomain and CQ go together")
	case config.XRCDomain != nil:
		if err := cmp.Or(c.owns("XRCDomain", config.XRCDomain.context), c.owns("CQ", config.CQ.context)); err != nil {
			return err
		}
	}
	return cmp.Or(inRange("Depth", config.Depth, 1, c.attr.MaxSRQDepth), inRange("SGE", config.SGE, 1, c.attr.MaxSRQSGE))
}

func (srq *SRQ) create(parents []*lifetime) (err error) {
	c, config := srq.pd.context, &srq.config
	srq.id = c.events.newID()
	request := ioctl.SRQRequest{UserHandle: srq.id, PD: srq.pd.handle, MaxWR: uint32(config.Depth), MaxSGE: uint32(config.SGE)}
	var completions provider.CQ
	if srq.xrcCQ != nil {
		if err := srq.attach(srq.xrcCQ); err != nil {
			return err
		}
		completions = srq.xrcCQ.driver
		request.XRC = true
		request.XRCD, request.CQ = config.XRCDomain.handle, completions.Handle()
	}
	if srq.driver, err = c.driver.CreateSRQ(request, completions); err != nil {
		if srq.xrcCQ != nil {
			srq.detach(srq.xrcCQ)
		}
		return explainRings(err)
	}
	srq.life.rank, srq.life.release = rankQP, srq.release
	c.events.register(srq.id, Event{SRQ: srq})
	srq.life.dependOn(parents...)
	return nil
}

func (srq *SRQ) release(cause error) error {
	srq.mu.Lock()
	srq.refusal = cause
	srq.mu.Unlock()
	srq.pd.context.events.forget(srq.id)
	if cq := srq.xrcCQ; cq != nil {
		defer srq.detach(cq)
		cq.mu.Lock()
		defer cq.mu.Unlock()
	}
	return srq.pd.context.failure("destroy an SRQ", srq.driver.Close())
}

// Number returns the number of an XRC SRQ, which senders put in work.Dest.SRQ.
func (srq *SRQ) Number() uint32 { return srq.driver.Number() }

func noRoomForSRQ(depth int) error {
	return fmt.Errorf("the receive CQ lacks room for all %d receives of the SRQ: %w", depth, work.ErrCQFull)
}

func (srq *SRQ) attach(cq *CQ) error {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	if srq.cqs[cq] == 0 && !cq.reserveAll(srq.config.Depth) {
		return noRoomForSRQ(srq.config.Depth)
	}
	srq.cqs[cq]++
	return nil
}

func (srq *SRQ) detach(cq *CQ) {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	srq.cqs[cq]--
	if srq.cqs[cq] == 0 {
		delete(srq.cqs, cq)
		cq.room.Add(int64(srq.config.Depth))
	}
}

// PostRecv is like [QP.PostRecv].
func (srq *SRQ) PostRecv(requests []work.Recv) (int, error) {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	if srq.refusal != nil {
		return 0, srq.pd.context.failure("post to an SRQ", srq.refusal)
	}
	valid, invalidErr := checkRecvs(requests, srq.config.SGE)
	posted, err := srq.driver.PostRecv(abi.NoEscape(requests[:valid]))
	if errors.Is(err, work.ErrQueueFull) {
		return posted, err
	}
	return posted, srq.pd.context.failure("post to an SRQ", cmp.Or(err, invalidErr))
}

// Config returns the settings in effect.
func (srq *SRQ) Config() SRQConfig {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	return srq.config
}

// SetLimit asks for one [EventSRQLimit] when fewer than limit receives are
// left. The limit is 0 again after it.
func (srq *SRQ) SetLimit(limit int) error {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	err := cmp.Or(srq.refusal, inRange("the limit", limit, 0, srq.config.Depth))
	if err == nil {
		err = srq.driver.SetLimit(limit)
	}
	return srq.pd.context.failure("set an SRQ's limit", err)
}

// Limit asks the device for the limit that is set.
func (srq *SRQ) Limit() (int, error) {
	c := srq.pd.context
	var raw abi.QuerySRQResp
	err := use(func() (err error) {
		raw, err = c.kernel.QuerySRQ(srq.driver.Handle())
		return err
	}, &srq.life)
	return int(raw.SRQLimit), c.failure("query an SRQ", err)
}

// Resize makes the queue deeper, and keeps its receives.
func (srq *SRQ) Resize(depth int) error {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	return srq.pd.context.failure("resize an SRQ", srq.resizeLocked(depth))
}

func (srq *SRQ) resizeLocked(depth int) error {
	err := cmp.Or(srq.refusal, inRange("the depth", depth, srq.config.Depth, srq.pd.context.attr.MaxSRQDepth))
	if err != nil {
		return err
	}
	more := depth - srq.config.Depth
	var reserved []*CQ
	for cq := range srq.cqs {
		if !cq.reserveAll(more) {
			err = noRoomForSRQ(depth)
			break
		}
		reserved = append(reserved, cq)
	}
	if err == nil {
		err = srq.driver.Resize(depth)
	}
	if err != nil {
		for _, cq := range reserved {
			cq.room.Add(int64(more))
		}
		return err
	}
	srq.config.Depth = depth
	return nil
}

// Close closes the SRQ and the queue pairs that use it. The targets of an XRC
// SRQ stay open, and its unpolled completions are dropped.
func (srq *SRQ) Close() error { return srq.life.close() }
