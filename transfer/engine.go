package transfer

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
)

// An Engine holds a process's devices, regions, tickets and Remotes. One engine
// may be both an owner and a holder.
type Engine struct {
	config Config
	ports  []*port // none over TCP
	server *server

	watchers     sync.WaitGroup // of the devices
	watching     context.Context
	stopWatching context.CancelFunc

	mu         sync.Mutex
	closed     bool
	regions    map[*Region]struct{}
	tickets    map[uint64]*Ticket // by number
	lastTicket uint64
	remotes    map[*Remote]struct{}

	closeOnce sync.Once
	closeErr  error
}

// Open opens an engine. Without a usable RDMA device it fails, unless
// [Config.TCP] is set.
func Open(config Config) (*Engine, error) {
	e := &Engine{
		config:  config.withDefaults(),
		regions: map[*Region]struct{}{},
		tickets: map[uint64]*Ticket{},
		remotes: map[*Remote]struct{}{},
	}
	e.server = newServer(e)
	e.watching, e.stopWatching = context.WithCancel(context.Background())
	if err := e.open(); err != nil {
		return nil, failure("open", errors.Join(err, e.Close()))
	}
	return e, nil
}

func (e *Engine) open() (err error) {
	if err := e.config.check(); err != nil {
		return err
	}
	if e.config.Source, err = ifaddr.NameZone(e.config.Source); err != nil {
		return err
	}
	if !e.config.TCP {
		if err := e.openPorts(); err != nil {
			return err
		}
	}
	if e.config.Listen != "" {
		_, err = e.server.start()
	}
	return err
}

// Close ends the batches in flight, revokes all tickets, and closes all regions
// and Remotes.
func (e *Engine) Close() error {
	e.closeOnce.Do(func() { e.closeErr = failure("close", e.close()) })
	return e.closeErr
}

func (e *Engine) close() error {
	e.mu.Lock()
	e.closed = true
	remotes := slices.Collect(maps.Keys(e.remotes))
	regions := slices.Collect(maps.Keys(e.regions))
	e.mu.Unlock()

	// Each Remote may have to wait for a dead owner, so they close together.
	errs := make([]error, len(remotes))
	var closing sync.WaitGroup
	for i, remote := range remotes {
		closing.Go(func() { errs[i] = remote.Close() })
	}
	closing.Wait()

	// The server stops after the tickets are revoked, because holders take a
	// refused connection to mean that no write can land any more.
	for _, region := range regions {
		errs = append(errs, region.Close())
	}
	errs = append(errs, e.server.stop(), e.closePorts())
	return errors.Join(errs...)
}
