//go:build linux

package shmipc

import (
	"bytes"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// livenessPeriod is how often each member looks for dead ones.
const livenessPeriod = 200 * time.Millisecond

// join takes a free entry of the member table. The lock comes first, so an
// entry whose lock is free is always that of a dead member.
func (s *Segment) join() error {
	s.reap()
	for i := range s.size.Members {
		m := s.members[i]
		if m.entry.Load() != 0 {
			continue
		}
		id := newMemberID(s.joins().Add(1), i)
		locked, err := s.file.lock(unix.F_WRLCK, int64(id))
		if err != nil {
			return err
		}
		step(stepLocked)
		if locked && m.entry.CompareAndSwap(0, uint64(id)) {
			step(stepJoined)
			m.pid.Store(uint32(os.Getpid()))
			m.watched.Store(0)
			m.requests.asleep.Store(0)
			m.replies.asleep.Store(0)
			for w := range s.pending(i) {
				s.pending(i)[w].Store(0)
			}
			s.id, s.self = id, m
			return nil
		}
		if err := s.file.unlock(int64(id), 1); err != nil {
			return err
		}
	}
	return fmt.Errorf("all its %d members are taken; raise Geometry.Members", s.size.Members)
}

func (s *Segment) monitor() {
	header := s.header()
	tick := time.NewTicker(livenessPeriod)
	defer tick.Stop()
	for {
		select {
		case <-s.Done():
			return
		case <-tick.C:
		}
		if !bytes.Equal(s.mem[:headerSize], header) || !s.alive(s.id) {
			s.end(corruptf("its superblock was overwritten"))
			return
		}
		s.reap()
		s.client.wakeFinished()
	}
}

// reap retires every member that has died.
func (s *Segment) reap() {
	for i := range s.size.Members {
		entry := s.members[i].entry.Load()
		id := memberID(entry & memberIDMask)
		switch {
		case entry == 0 || id != 0 && id == s.id:
		case id == 0 || id.index() != i || entry&^entryGone != uint64(id):
			s.members[i].entry.CompareAndSwap(entry, 0) // no member wrote this
		case entry&entryGone != 0 || !s.file.held(int64(id), 1):
			s.retire(id)
		}
	}
}

// retire reclaims what a member held, once that will never write again. Every
// step is a compare-and-swap on a word that names the member, so any number of
// processes may do this at once, and die or stop halfway. Calls that a live
// server is still working on stay, with the entry, for a later pass.
func (v *view) retire(id memberID) {
	entry := &v.members[id.index()].entry
	entry.CompareAndSwap(uint64(id), uint64(id)|entryGone)
	step(stepMarkedGone)
	v.unlist(func(e serviceEntry) bool { return e.owner() == id })

	var keptNodes, keptBlocks []run
	for i := range v.nodes {
		n := &v.nodes[i]
		if state := n.load(); state.server() == id && state.open(state.client()) && v.alive(state.client()) {
			v.members[state.client().index()].replies.notify()
		}
		if v.abandon(i, id) {
			keptNodes = append(keptNodes, run{i, 1})
			keptBlocks = append(keptBlocks, n.request.blockRun())
		}
	}
	v.dataMap.releaseAll(id, keptBlocks)
	step(stepReclaimedBlocks)
	v.nodeMap.releaseAll(id, keptNodes)
	step(stepReclaimedNodes)
	for i := range v.size.Slots {
		if owner := &v.slot(i).owner; owner.Load() == uint32(id) {
			owner.CompareAndSwap(uint32(id), 0)
		}
	}
	if len(keptNodes) == 0 {
		entry.CompareAndSwap(uint64(id)|entryGone, 0)
	}
}
