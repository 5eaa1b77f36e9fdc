package rpc

// The rdma:// transport: connection set-up and registered memory.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/memlock"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

type rdmaNetwork struct{}

func cmConfig(cfg RDMAConfig) rdmacm.Config {
	return rdmacm.Config{
		Device:         uverbs.Selector{Device: cfg.Device, Port: cfg.Port, GIDIndex: cfg.GIDIndex},
		ResolveTimeout: time.Duration(cfg.ResolveTimeout),
		EventTimeout:   time.Duration(cfg.CMEventTimeout),
		ACKTimeout:     time.Duration(cfg.ACKTimeout),
		TOS:            cfg.TOS,
		ServiceLevel:   cfg.ServiceLevel,
		ReadDepth:      maxReads,
	}
}

type rdmaDialer struct {
	address string
	config  RDMAConfig
	cm      rdmacm.Config

	mu      sync.Mutex
	domains map[*uverbs.Context]*rdmaDomain
}

func (rdmaNetwork) newDialer(address string, source netip.Addr, cfg RDMAConfig) (dialer, error) {
	d := &rdmaDialer{address: address, config: cfg, cm: cmConfig(cfg), domains: map[*uverbs.Context]*rdmaDomain{}}
	d.cm.Source = source
	return d, checkHostPort(address)
}

func (d *rdmaDialer) dial(ctx context.Context) (activeLink, error) {
	conn, err := rdmacm.Resolve(ctx, d.address, d.cm)
	if errors.Is(err, uverbs.ErrNoRDMA) {
		return nil, permanentError{err}
	}
	if err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	domain := d.domains[conn.Context()]
	if domain == nil {
		if domain, err = newRDMADomain(conn); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		d.domains[conn.Context()] = domain
	}
	return &rdmaLink{conn: conn, config: d.config, domain: domain}, nil
}

func (d *rdmaDialer) close() (err error) {
	for _, domain := range d.domains {
		err = errors.Join(err, domain.close())
	}
	return err
}

type rdmaListener struct {
	listener *rdmacm.Listener
	config   RDMAConfig
}

func (rdmaNetwork) listen(ctx context.Context, address string, server *Server) (linkListener, error) {
	if err := checkHostPort(address); err != nil {
		return nil, err
	}
	e := &server.endpoint
	cm := cmConfig(e.rdma)
	cm.Backlog = server.config.ListenBacklog
	l, err := rdmacm.Listen(ctx, address, cm)
	if err != nil {
		return nil, err
	}
	page := os.Getpagesize()
	if need, limit := (minConnBlocks*e.MetadataBlockSize+page-1)/page*page, memlock.Limit(); need > limit {
		tooLow := &uverbs.MemlockError{Need: uint64(need), Limit: uint64(limit), Err: unix.ENOMEM}
		return nil, errors.Join(fmt.Errorf("not even one connection would fit: %w", tooLow), l.Close())
	}
	return &rdmaListener{l, e.rdma}, nil
}

func (l *rdmaListener) accept(ctx context.Context) (passiveLink, error) {
	conn, err := l.listener.Request(ctx)
	if errors.Is(err, uverbs.ErrDeviceRemoved) {
		return nil, permanentError{err}
	}
	if err != nil {
		return nil, err
	}
	return &rdmaLink{conn: conn, config: l.config}, nil
}

func (l *rdmaListener) address() string { return l.listener.Addr().String() }

func (l *rdmaListener) close() error { return l.listener.Close() }

type rdmaDomain struct {
	pd     *uverbs.PD
	device io.Closer
	limit  int
}

func newRDMADomain(conn *rdmacm.Conn) (*rdmaDomain, error) {
	pd, err := conn.Context().AllocPD()
	if err != nil {
		return nil, err
	}
	return &rdmaDomain{pd: pd, device: conn.Hold(), limit: memlock.Limit()}, nil
}

func (d *rdmaDomain) alloc(size int, use memoryUse) (*region, error) {
	access := uverbs.LocalWrite
	if use == useSource {
		access = uverbs.RemoteRead
	}
	return newRegion(d.pd.Alloc(size, access))
}

func (d *rdmaDomain) register(buf []byte) (*region, error) {
	return newRegion(d.pd.Register(buf, uverbs.LocalWrite|uverbs.RemoteRead))
}

func newRegion(mr *uverbs.MR, err error) (*region, error) {
	if full, ok := errors.AsType[*uverbs.MemlockError](err); ok {
		return nil, permanentError{briefError{err, fmt.Sprintf(
			"the server can't lock %d more bytes with a memlock limit of %d; raise it with ulimit -l", full.Need, full.Limit)}}
	}
	if err != nil {
		return nil, err
	}
	local, remote := mr.Local(0, 0), mr.Remote(0, 0)
	return &region{buf: mr.Bytes(), address: remote.Addr, key: remote.Key, localKey: local.Key, handle: mr}, nil
}

func (d *rdmaDomain) lockLimit() int { return d.limit }

func (d *rdmaDomain) close() error { return errors.Join(d.pd.Close(), d.device.Close()) }
