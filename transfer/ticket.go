package transfer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// A Ticket is the owner's side of exported memory. Whoever has its text may use
// that memory, and nothing else.
type Ticket struct {
	engine *Engine
	number uint64
	text   string
	access Access
	parts  []Part

	// memory is held for writing while the parts are registered and revoked,
	// and for reading while they are used.
	memory  sync.RWMutex
	domains []*domain     // by port; nil where there was no device
	revoked chan struct{} // closed once nothing can reach the parts

	mu            sync.Mutex
	sessions      map[uint64]*session // by holder
	notifications [][]byte
	notified      chan struct{} // wakes a Receive

	revokeOnce sync.Once
	revokeErr  error
}

// A domain is a ticket's protection domain on one port. It has only that
// ticket's parts, so its queue pairs reach nothing else, whatever key they try.
type domain struct {
	device *device
	pd     *uverbs.PD
	parts  []wire.Memory
	probe  wire.Memory
}

// Export returns a ticket that gives access to parts of regions. Their regions
// must have been registered with at least that access. Holders name a part by
// its index here.
func (e *Engine) Export(access Access, parts ...Part) (*Ticket, error) {
	t := &Ticket{
		engine: e, access: access, parts: slices.Clone(parts),
		domains:  make([]*domain, len(e.ports)),
		revoked:  make(chan struct{}),
		sessions: map[uint64]*session{},
		notified: make(chan struct{}, 1),
	}
	if err := t.check(); err != nil {
		return nil, failure("export", err)
	}
	if err := t.issue(); err != nil {
		return nil, failure("export", errors.Join(err, t.Revoke()))
	}
	return t, nil
}

func (t *Ticket) check() error {
	switch {
	case t.access == Local || t.access&^remoteAccess != 0:
		return invalidf("a ticket gives RemoteRead, RemoteWrite or both, not %v", t.access)
	case len(t.parts) == 0:
		return invalidf("a ticket needs at least one part")
	case len(t.parts) > MaxParts:
		return limitf("a ticket has at most %d parts, not %d", MaxParts, len(t.parts))
	}
	for i, part := range t.parts {
		switch r := part.region; {
		case r == nil || r.engine != t.engine:
			return invalidf("part %d has no region of this engine", i)
		case part.length == 0:
			return invalidf("part %d is empty", i)
		case !within(part.offset, part.length, r.size):
			return invalidf("part %d is out of bounds: %d bytes at %d, in a region of %d", i, part.length, part.offset, r.size)
		case t.access&^r.access != 0:
			return invalidf("the ticket would give %v, but the region of part %d was registered as %v", t.access, i, r.access)
		}
	}
	return nil
}

func (t *Ticket) issue() error {
	e := t.engine
	addresses, err := e.server.start()
	if err != nil {
		return err
	}
	// A region that closes from now on waits for this lock, in Revoke.
	t.memory.Lock()
	defer t.memory.Unlock()
	if err := e.enterTicket(t); err != nil {
		return err
	}
	content := wire.Ticket{Run: e.server.run, Number: t.number, Addresses: addresses}
	e.server.key.Sign(&content)
	t.text = content.Text()
	return e.onEachDevice(t.registerLocked)
}

func (e *Engine) enterTicket(t *Ticket) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.closed:
		return errEngineClosed
	case len(e.tickets) >= e.config.MaxTickets:
		return limitf("the engine has its %d tickets (Config.MaxTickets); revoke those that are done", len(e.tickets))
	}
	for i, part := range t.parts {
		if part.region.closed.Load() {
			return fmt.Errorf("part %d: %w", i, errRegionClosed)
		}
	}
	for _, part := range t.parts {
		part.region.tickets[t] = struct{}{}
	}
	e.lastTicket++
	t.number = e.lastTicket
	e.tickets[t.number] = t
	return nil
}

func (t *Ticket) registerLocked(p *port, device *device) error {
	pd, err := device.AllocPD()
	if err != nil {
		return err
	}
	d := &domain{device: device, pd: pd}
	if err := d.register(t.parts, t.access); err != nil {
		return errors.Join(err, pd.Close())
	}
	t.domains[p.index] = d
	return nil
}

// restore registers the ticket on a device that has returned.
func (t *Ticket) restore(p *port, device *device) error {
	t.memory.Lock()
	defer t.memory.Unlock()
	if d := t.domains[p.index]; isClosed(t.revoked) || d != nil && d.device == device {
		return nil
	}
	return t.registerLocked(p, device)
}

func (d *domain) register(parts []Part, access Access) error {
	for i, part := range parts {
		chunks, err := part.register(d.pd, access)
		if err != nil {
			return fmt.Errorf("part %d: %w", i, err)
		}
		d.parts = append(d.parts, remoteMemory(chunks...))
	}
	const probeAccess = uverbs.LocalWrite | uverbs.RemoteRead | uverbs.RemoteWrite
	probe, err := lock(func() (*uverbs.MR, error) { return d.pd.Alloc(wire.ProbeSize, probeAccess) })
	if err == nil {
		d.probe = remoteMemory(probe)
	}
	return err
}

func remoteMemory(chunks ...*uverbs.MR) wire.Memory {
	memory := wire.Memory{Addr: chunks[0].Remote(0, 0).Addr}
	for _, chunk := range chunks {
		memory.Keys = append(memory.Keys, chunk.Remote(0, 0).Key)
	}
	return memory
}

// String returns the ticket as one printable word, for [Engine.Connect]. It
// holds a secret: treat it as a password.
func (t *Ticket) String() string { return t.text }

// Receive waits for the next notification from a holder. When it comes, all
// the data of its batch is in place. Those that arrived before a Revoke are
// still returned after it; then the error matches [ErrRevoked].
func (t *Ticket) Receive(ctx context.Context) ([]byte, error) {
	for {
		revoked := isClosed(t.revoked)
		if message, ok := t.nextNotification(); ok {
			return message, nil
		}
		if revoked {
			return nil, failure("receive", ErrRevoked)
		}
		select {
		case <-t.notified:
		case <-t.revoked:
		case <-t.engine.server.failed:
			return nil, failure("receive", t.engine.server.failure)
		case <-ctx.Done():
			return nil, failure("receive", context.Cause(ctx))
		}
	}
}

func (t *Ticket) nextNotification() (message []byte, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.notifications) == 0 {
		return nil, false
	}
	message = t.notifications[0]
	t.notifications[0] = nil
	t.notifications = t.notifications[1:]
	if len(t.notifications) > 0 {
		signal(t.notified)
	}
	return message, true
}

// Revoke ends the ticket. Once it has returned no holder reaches the memory,
// and their batches fail with [ErrRevoked].
func (t *Ticket) Revoke() error {
	t.revokeOnce.Do(func() { t.revokeErr = failure("revoke", t.revoke()) })
	return t.revokeErr
}

func (t *Ticket) revoke() (err error) {
	// Holders are told last: they take the news to mean that no write can land.
	t.memory.Lock()
	for _, d := range t.domains {
		if d != nil {
			err = errors.Join(err, d.pd.Close())
		}
	}
	t.mu.Lock()
	close(t.revoked)
	t.memory.Unlock()
	for _, s := range t.sessions {
		s.endLocked()
	}
	t.mu.Unlock()

	e := t.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.tickets, t.number)
	for _, part := range t.parts {
		delete(part.region.tickets, t)
	}
	return err
}

// useMemory calls use, unless the ticket is revoked. Revoke waits for it.
func (t *Ticket) useMemory(use func() error) error {
	t.memory.RLock()
	defer t.memory.RUnlock()
	if isClosed(t.revoked) {
		return errRefusedRevoked
	}
	return use()
}
