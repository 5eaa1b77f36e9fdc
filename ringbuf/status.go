package ringbuf

// Status is a ring's state at one moment.
type Status struct {
	Key       Key `json:"key"`
	Blocks    int `json:"blocks"`
	BlockSize int `json:"block_size"`

	// UsedBlocks counts those that the slowest reader has yet to release.
	// The rest are free, though the writer may have opened some.
	UsedBlocks int   `json:"used_blocks"`
	FreeBlocks int   `json:"free_blocks"`
	UsedBytes  int64 `json:"used_bytes"`
	FreeBytes  int64 `json:"free_bytes"`

	Writer  WriterStatus   `json:"writer"`
	Readers []ReaderStatus `json:"readers"`
}

// WriterStatus describes the writer's side of a ring.
type WriterStatus struct {
	Attached   bool   `json:"attached"`
	PID        int    `json:"pid,omitempty"`
	InTransfer bool   `json:"in_transfer"`
	Transfers  uint64 `json:"transfers"`   // ended so far
	Written    uint64 `json:"written"`     // blocks filled so far
	OpenBlocks int    `json:"open_blocks"` // opened and not yet filled
	FirstBlock uint64 `json:"first_block"` // of the transfer, if it is in one
}

// ReaderStatus describes one reader's place in a ring.
type ReaderStatus struct {
	Attached     bool   `json:"attached"`
	PID          int    `json:"pid,omitempty"`
	InTransfer   bool   `json:"in_transfer"`
	Transfers    uint64 `json:"transfers"`  // finished so far
	NextBlock    uint64 `json:"next_block"` // the number of the first block not released
	UnreadBlocks int    `json:"unread_blocks"`
}

// Status reads the ring's state without disturbing it.
func (r *Ring) Status() (_ Status, err error) {
	if err := r.enter(); err != nil {
		return Status{}, err
	}
	defer func() {
		if left := r.leave(); err == nil {
			err = left
		}
	}()
	m := r.m
	var a audit
	for tries, steady := 0, false; !steady && tries < 8; tries++ {
		if a, steady, err = m.audit(); err != nil {
			return Status{}, err
		}
	}
	s := Status{
		Key: r.key, Blocks: m.blocks, BlockSize: m.blockSize,
		Writer: WriterStatus{
			Attached: a.hasWriter(), InTransfer: a.writing(), Transfers: a.ended, Written: a.filled,
			OpenBlocks: int(min(a.opened-min(a.filled, a.opened), uint64(m.blocks))),
		},
		Readers: make([]ReaderStatus, m.readers),
	}
	if s.Writer.Attached {
		s.Writer.PID = m.locks.lastUser(semWrite)
	}
	if s.Writer.InTransfer {
		s.Writer.FirstBlock = a.firstBlock[a.ended%maxTransfers]
	}
	for i := range s.Readers {
		reader := ReaderStatus{
			Attached: a.hasReader(i), InTransfer: a.reading(i), Transfers: a.finished[i],
			NextBlock: a.next(i), UnreadBlocks: min(a.unread(i), m.blocks),
		}
		if reader.Attached {
			reader.PID = m.sems[i].lastUser(semAttached)
		}
		s.Readers[i], s.UsedBlocks = reader, max(s.UsedBlocks, reader.UnreadBlocks)
	}
	s.FreeBlocks = m.blocks - s.UsedBlocks
	s.UsedBytes, s.FreeBytes = int64(s.UsedBlocks*m.blockSize), int64(s.FreeBlocks*m.blockSize)
	return s, nil
}
