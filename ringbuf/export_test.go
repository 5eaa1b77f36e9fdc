package ringbuf

// The semaphores of a reader's set, for tests that stage a peer's death.
const (
	SemStartAck = semStartAck
	SemEndAck   = semEndAck
	SemFull     = semFull
	SemClear    = semClear
)

// Segment returns the sync segment itself.
func (r *Ring) Segment() []byte { return r.m.segment }

// Sems returns the lock semaphores, and then each reader's.
func (r *Ring) Sems() (all [][]uint16, err error) {
	a, _, err := r.m.audit()
	all = append(all, a.locks[:lockSems])
	for i := range r.m.readers {
		all = append(all, a.sems[i][:])
	}
	return all, err
}

// SetSems sets a reader's semaphores, with its place vacant.
func (r *Ring) SetSems(reader int, values []uint16) error {
	v := semValues(values)
	v[semAttached] = 1
	return r.m.sems[reader].setValues(v)
}

// AddSem changes one of a reader's semaphores.
func (r *Ring) AddSem(reader, sem, delta int) error { return r.m.sems[reader].add(sem, delta) }

// HasSleeper reports whether someone waits on one of a reader's semaphores.
func (r *Ring) HasSleeper(reader, sem int) bool { return r.m.sems[reader].hasSleeper(sem) }

// Hurry makes the next blocks count as passing at a fast pace.
func (w *Writer) Hurry() { w.pace = pace{fast: true} }

// Hurry makes the next blocks count as passing at a fast pace.
func (r *Reader) Hurry() { r.pace = pace{fast: true} }

// Die gives up the lock and nothing else, as the kernel does for a dead writer.
func (w *Writer) Die() error {
	w.closed.Store(true)
	if err := w.m.locks.unlock(semWrite); err != nil {
		return err
	}
	return w.ring.leave()
}

// Die gives up the locks and nothing else, as the kernel does for a dead reader.
func (r *Reader) Die() error {
	r.held, r.announced = false, false
	return r.Close()
}

// InspectSegment puts a sync segment through all that only reads it.
func InspectSegment(segment []byte) error {
	s, err := parseSync(segment)
	if err != nil {
		return err
	}
	a := audit{progress: s.progress()}
	for r := range s.readers {
		a.owed(r)
	}
	s.blockKey(s.blocks - 1)
	return nil
}

// DestroyAsDadaDB removes what PSRDADA knows of a ring.
func DestroyAsDadaDB(key Key) error {
	var found cleanup
	for _, k := range []Key{key, key + 1} {
		if _, err := found.ring(k, 0); err != nil {
			return err
		}
	}
	return found.run()
}
