package ringbuf

import (
	"errors"
	"fmt"
	"io/fs"

	"golang.org/x/sys/unix"
)

// Destroy removes the ring at key and its header ring, or what
// dada_db left of them. Processes still attached keep their memory, and their
// calls fail with [ErrDestroyed]. If there is no ring the error matches
// fs.ErrNotExist.
func Destroy(key Key) error {
	var found cleanup
	creator, err := found.ring(key, 0)
	if err == nil {
		if _, err = found.ring(key+1, creator); errors.Is(err, fs.ErrNotExist) {
			err = nil
		}
	}
	if err == nil {
		err = found.run()
	}
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		if hadGaps, gapErr := removeGapTable(key); hadGaps || gapErr != nil {
			err = gapErr
		}
	}
	if err != nil {
		return fmt.Errorf("destroy ring %v: %w", key, err)
	}
	return nil
}

// ring lists the objects of the ring at key and returns the process that made
// it. What another process made is left alone: the keys of a ring that failed
// halfway may be those of the ring it collided with.
func (c *cleanup) ring(key Key, creator int32) (int32, error) {
	id, desc, err := findSegment(key)
	if err != nil || creator != 0 && desc.Cpid != creator {
		return 0, err
	}
	s, err := attachSync(id)
	if err != nil {
		return 0, err
	}
	*c = append(*c, segmentRemover(id))
	for slot := range s.blocks {
		if id, block, err := findSegment(s.blockKey(slot)); err == nil && block.Cpid == desc.Cpid && block.Segsz == uint64(s.blockSize) {
			*c = append(*c, segmentRemover(id))
		}
	}
	if set, err := findSems(s.locksKey, lockSems); err == nil {
		*c = append(*c, set.remove)
	}
	for _, key := range s.readerKeys[:s.readers] {
		if set, err := findSems(key, readerSems); err == nil {
			*c = append(*c, set.remove)
		}
	}
	return desc.Cpid, unix.SysvShmDetach(s.segment)
}
