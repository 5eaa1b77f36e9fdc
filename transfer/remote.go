package transfer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/transfer/internal/wire"
)

// A Remote is the holder's side of a ticket: another engine's memory, and the
// paths that lead to it.
type Remote struct {
	engine  *Engine
	holder  wire.Holder
	control *control

	// What the owner said. It is set before Connect returns, and then fixed.
	access Access
	sizes  []int
	class  wire.Class

	ctx     context.Context // ends in Close, after the last batch
	cancel  context.CancelFunc
	workers sync.WaitGroup

	notifying chan struct{} // a semaphore of one, which guards the next two
	sequence  uint64
	notifyErr error // of the last notification that was sent

	mu      sync.Mutex
	changed sync.Cond // a batch has ended, a path went up or down, or err was set
	err     error     // why no batch may start, ever again
	paths   []*path
	up      []*path // those that may take chains
	batches map[*Batch]struct{}
	queue   batchQueue // the batches that have something to post

	closeOnce sync.Once
	closeErr  error
}

// Connect opens a ticket, given as the text of [Ticket.String]. It returns once
// a path to the owner works, or fails within twice [Config.Timeout]. The
// context covers only that.
func (e *Engine) Connect(ctx context.Context, ticket string) (*Remote, error) {
	r, err := e.newRemote(ticket)
	if err != nil {
		return nil, failure("connect", err)
	}
	if err := r.connect(ctx); err != nil {
		return nil, failure("connect", errors.Join(err, r.Close()))
	}
	return r, nil
}

func (e *Engine) newRemote(text string) (*Remote, error) {
	ticket, err := wire.ParseTicket(text)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrBadTicket, err)
	}
	addresses, err := dialAddresses(ticket.Addresses, e.config.Source)
	if err != nil {
		return nil, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.closed:
		return nil, errEngineClosed
	case len(e.remotes) >= e.config.MaxPeers:
		return nil, limitf("the engine has its %d Remotes (Config.MaxPeers); close those that are done", len(e.remotes))
	}
	r := &Remote{
		engine:    e,
		holder:    wire.Holder{Ticket: ticket.Text(), ID: randomID()},
		control:   &control{config: &e.config, run: ticket.Run, addresses: addresses, dialing: make(chan struct{}, 1)},
		notifying: make(chan struct{}, 1),
		batches:   map[*Batch]struct{}{},
	}
	r.changed.L = &r.mu
	r.ctx, r.cancel = context.WithCancel(context.Background())
	e.remotes[r] = struct{}{}
	return r, nil
}

func (r *Remote) connect(ctx context.Context) error {
	var offer *wire.OpenReply
	err := r.call(ctx, func(ctx context.Context, client *rpc.Client) (err error) {
		offer, err = wire.Open.Call(ctx, client, &r.holder)
		return err
	})
	if err != nil {
		return err
	}
	paths, err := r.accept(offer)
	if err != nil {
		return err
	}

	config := &r.engine.config
	limited, cancel := context.WithTimeout(ctx, config.Timeout)
	defer cancel()
	defer context.AfterFunc(limited, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.changed.Broadcast()
	})()

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.err != nil {
		return r.err
	}
	r.startLocked(paths)
	for len(r.up) == 0 {
		const enoughFailures = 4
		switch {
		case r.err != nil:
			return r.err
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case limited.Err() != nil, !slices.ContainsFunc(paths, func(p *path) bool { return p.failures < enoughFailures }):
			return r.unreachableLocked()
		}
		r.changed.Wait()
	}
	return nil
}

// accept checks what the owner offers, and returns the paths to it.
func (r *Remote) accept(offer *wire.OpenReply) ([]*path, error) {
	e := r.engine
	switch {
	case offer.TCP && !e.config.TCP:
		return nil, invalidf("the owner moves its data over TCP, which this end must ask for too")
	case !offer.TCP && e.config.TCP:
		return nil, invalidf("this end asks for TCP, but the owner moves its data by RDMA")
	case len(offer.Ports) > wire.MaxPorts || slices.ContainsFunc(offer.Sizes, func(size int) bool { return size <= 0 }):
		return nil, errors.New("the owner's description of the ticket makes no sense")
	}
	r.access = Access(offer.Access)
	r.sizes = offer.Sizes
	r.class = e.config.classWith(offer.Class)

	routes := make([]route, tcpPaths)
	if !e.config.TCP {
		routes = planRoutes(e.ports, offer.Ports, e.config.QueuePairs)
	}
	if len(routes) == 0 {
		return nil, fmt.Errorf("%w: one end is on InfiniBand and the other on RoCE", ErrUnreachable)
	}
	paths := make([]*path, len(routes))
	for i, route := range routes {
		paths[i] = &path{remote: r, index: i, route: route, name: "TCP", wake: make(chan struct{}, 1)}
		if route.local != nil {
			paths[i].name = route.nameWith(route.local.address.GID, route.owner.GID)
		}
	}
	return paths, nil
}

func (r *Remote) startLocked(paths []*path) {
	r.paths = paths
	for _, p := range paths {
		r.workers.Go(p.run)
	}
	r.workers.Go(r.watch)
	r.workers.Go(r.expireBatches)
}

// call calls the owner. An answer that the ticket is of no more use ends the Remote.
func (r *Remote) call(ctx context.Context, call callFunc) error {
	err := r.control.call(ctx, call)
	if isFinal(err) {
		r.fail(err)
	}
	return err
}

// watch keeps a call waiting at the owner. By that the owner knows that the
// holder is there, and the holder learns at once of a revocation or a death.
func (r *Remote) watch() {
	const longestWatch = time.Hour
	for pauses := (backoff{longest: r.engine.config.Timeout / 4}); ; {
		ctx, cancel := context.WithTimeout(r.ctx, longestWatch)
		_, err := r.control.attempt(ctx, func(ctx context.Context, client *rpc.Client) error {
			start := time.Now()
			_, err := wire.Watch.Call(ctx, client, &r.holder)
			if time.Since(start) > pauses.longest {
				pauses.reset()
			}
			return err
		})
		cancel()
		if isFinal(err) {
			r.fail(err)
			return
		}
		if !pauses.wait(r.ctx) {
			return
		}
	}
}

// fail ends all batches, and refuses new ones.
func (r *Remote) fail(cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.err != nil {
		return
	}
	r.err = cause
	for b := range r.batches {
		r.abortLocked(b, cause)
	}
	r.wakeAllLocked()
}

// Sizes returns the size of each of the ticket's parts.
func (r *Remote) Sizes() []int { return slices.Clone(r.sizes) }

// Access returns what the ticket allows.
func (r *Remote) Access() Access { return r.access }

// Close ends the batches in flight, and frees the paths. The ticket stays valid.
func (r *Remote) Close() error {
	r.closeOnce.Do(func() { r.closeErr = failure("close a Remote", r.close()) })
	return r.closeErr
}

func (r *Remote) close() error {
	r.fail(errRemoteClosed)
	r.mu.Lock()
	for len(r.batches) > 0 {
		r.changed.Wait()
	}
	r.mu.Unlock()
	r.cancel()
	r.workers.Wait()
	err := r.control.close(func(ctx context.Context, client *rpc.Client) error {
		_, err := wire.Leave.Call(ctx, client, &r.holder)
		return err
	})

	r.engine.mu.Lock()
	defer r.engine.mu.Unlock()
	delete(r.engine.remotes, r)
	return err
}
