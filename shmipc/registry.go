//go:build linux

package shmipc

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"golang.org/x/sys/unix"
)

// A Handler serves one call. It reads in, writes its output to the start of
// out, and returns the output's size. If that is more than len(out), the caller
// gets a [ShortOutputError] that gives it.
//
// The slices in and out lie in the segment. Like the argument of an [io.Writer],
// they are valid only until the handler returns: copy what you keep. Out starts
// as zeros, unless the caller set [InPlace.SkipZeroing].
//
// The context is the handler's to keep. It has the caller's deadline, and ends
// when the handler returns, or when the caller gives up or dies.
//
// Handlers run concurrently, and calls are taken in no particular order.
type Handler func(ctx context.Context, in, out []byte) (n int, err error)

// Register serves id with h until Withdraw or Close. It fails with
// [ErrRegistered] if a live server has the id; a dead one's is free at once.
// In a segment that another user made, it needs a [Config.Mode] that admits others.
func (s *Segment) Register(id uint32, h Handler) error {
	return s.changeRegistry("register", id, func() error { return s.server.register(id, h) })
}

// Withdraw stops serving id. Handlers that have started run to their end, and
// other calls fail with [ErrUnknownID].
func (s *Segment) Withdraw(id uint32) error {
	return s.changeRegistry("withdraw", id, func() error { return s.server.withdraw(id) })
}

func (s *Segment) changeRegistry(verb string, id uint32, change func() error) error {
	s.server.registryMu.Lock()
	defer s.server.registryMu.Unlock()
	// Close takes the same mutex after ending the segment and before unmapping it.
	err := s.Err()
	if err == nil {
		err = s.guarded(change)
	}
	if err != nil {
		return fmt.Errorf("shmipc: %s id %d on %q: %w", verb, id, s.name, err)
	}
	return nil
}

// register lets the kernel's lock decide who has an id. The table in the
// segment only tells clients where to find it.
func (v *server) register(id uint32, h Handler) error {
	s := v.segment
	if h == nil {
		return errors.New("the handler is nil")
	}
	if v.service(id) != nil {
		return ErrRegistered
	}
	if err := s.file.checkCreator(s.cfg.Mode); err != nil {
		return err
	}
	if locked, err := s.file.lock(unix.F_WRLCK, serviceLocks+int64(id)); err != nil {
		return err
	} else if !locked {
		return ErrRegistered
	}
	step(stepIDLocked)
	s.reap()
	s.unlist(func(e serviceEntry) bool { return e.id() == id })
	v.editServices(func(m services) { m[id] = &service{handler: h} })
	v.startOnce.Do(v.start)
	for probe := range s.size.Services {
		if s.services[(s.firstProbe(id)+probe)%s.size.Services].CompareAndSwap(0, uint64(newServiceEntry(id, s.id))) {
			step(stepRegistered)
			return nil
		}
	}
	return errors.Join(fmt.Errorf("all its %d services are taken; raise Geometry.Services", s.size.Services), v.withdraw(id))
}

func (v *server) withdraw(id uint32) error {
	s := v.segment
	if v.service(id) == nil {
		return fmt.Errorf("in this process, %w", ErrUnknownID)
	}
	s.unlist(func(e serviceEntry) bool { return e == newServiceEntry(id, s.id) })
	step(stepWithdrawn)
	v.editServices(func(m services) { delete(m, id) })
	return s.file.unlock(serviceLocks+int64(id), 1)
}

func (v *server) withdrawAll() {
	v.registryMu.Lock()
	defer v.registryMu.Unlock()
	for id := range *v.services.Load() {
		_ = v.segment.guarded(func() error { return v.withdraw(id) }) // closing the file unlocks it anyway
	}
}

// services is never changed once published, so the poller reads it unlocked.
type services map[uint32]*service

func (v *server) service(id uint32) *service { return (*v.services.Load())[id] }

func (v *server) editServices(edit func(services)) {
	edited := maps.Clone(*v.services.Load())
	edit(edited)
	v.services.Store(&edited)
}

// firstProbe is where the search for id starts: a Fibonacci hash, scaled to the table.
func (v *view) firstProbe(id uint32) int {
	return int(uint64(id*0x9e3779b1) * uint64(v.size.Services) >> 32)
}

// lookup returns the member that serves id, or 0. Entries come and go, so a
// free one doesn't end the search.
func (v *view) lookup(id uint32) memberID {
	i := v.firstProbe(id)
	for range v.services {
		if e := serviceEntry(v.services[i].Load()); e.id() == id && v.alive(e.owner()) {
			return e.owner()
		}
		i++
		if i == len(v.services) {
			i = 0
		}
	}
	return 0
}

func (v *view) unlist(matches func(serviceEntry) bool) {
	for i := range v.services {
		if e := v.services[i].Load(); e != 0 && matches(serviceEntry(e)) {
			v.services[i].CompareAndSwap(e, 0)
		}
	}
}
