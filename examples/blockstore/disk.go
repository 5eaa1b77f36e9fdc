package main

import (
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/examples/blockstore/blockpb"
	"github.com/goverbs/goverbs/rpc"
)

// A disk is an image, and beside it a file with the version of each block.
type disk struct {
	blocks uint64

	mu              sync.RWMutex
	image, versions *os.File
}

const versionSize = 8

func openDisk(path string) (_ *disk, err error) {
	d := new(disk)
	defer func() {
		if err != nil {
			d.close()
		}
	}()
	if d.image, err = os.OpenFile(path, os.O_RDWR, 0); err != nil {
		return nil, err
	}
	size, err := d.image.Seek(0, io.SeekEnd) // unlike Stat, it knows a block device's
	if err != nil {
		return nil, err
	}
	d.blocks = uint64(size) / blockpb.BlockSize
	if d.versions, err = os.OpenFile(path+".versions", os.O_RDWR|os.O_CREATE|os.O_SYNC, 0o600); err != nil {
		return nil, err
	}
	return d, d.versions.Truncate(int64(d.blocks * versionSize))
}

func (d *disk) close() {
	d.image.Close()
	d.versions.Close()
}

func (d *disk) check(first, count, limit uint64) error {
	switch {
	case count < 1 || count > limit:
		return rpc.Errorf(rpc.InvalidArgument, "a call takes 1 to %d blocks, not %d", limit, count)
	case first > d.blocks || count > d.blocks-first:
		return rpc.Errorf(rpc.OutOfRange, "%d blocks from block %d on don't fit in the store's %d", count, first, d.blocks)
	}
	return nil
}

// read fills data, which may be nil, and returns the versions of count blocks.
func (d *disk) read(first, count uint64, data []byte) ([]uint64, error) {
	d.mu.RLock()
	defer d.mu.RUnlock()
	_, dataErr := d.image.ReadAt(data, int64(first*blockpb.BlockSize))
	versions, err := d.versionsLocked(first, count)
	return versions, errors.Join(dataErr, err)
}

func (d *disk) versionsLocked(first, count uint64) ([]uint64, error) {
	versions := make([]uint64, count)
	return versions, binary.Read(io.NewSectionReader(d.versions, int64(first*versionSize), int64(count*versionSize)), binary.LittleEndian, versions)
}

// write stores those blocks that are newer than the disk's, and returns the
// highest version that it had.
func (d *disk) write(in *blockpb.Blocks) (newest uint64, err error) {
	first, data := in.GetFirstBlock(), in.GetData()
	count := uint64(len(data) / blockpb.BlockSize)
	if len(data)%blockpb.BlockSize != 0 {
		return 0, rpc.Errorf(rpc.InvalidArgument, "%d bytes are not whole blocks of %d", len(data), blockpb.BlockSize)
	}
	if err := d.check(first, count, blockpb.MaxBlocks); err != nil {
		return 0, err
	}
	if blockpb.Checksum(data) != in.GetCrc32C() {
		return 0, rpc.Errorf(rpc.DataLoss, "the data doesn't match its checksum")
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	versions, err := d.versionsLocked(first, count)
	if err != nil {
		return 0, err
	}
	newest = slices.Max(versions)
	for i := range count {
		if versions[i] < in.GetVersion() {
			versions[i] = in.GetVersion()
			if _, err := d.image.WriteAt(data[i*blockpb.BlockSize:][:blockpb.BlockSize], int64((first+i)*blockpb.BlockSize)); err != nil {
				return 0, err
			}
		}
	}
	// The versions go last. After a crash before that, catching up fetches the blocks again.
	if err := d.image.Sync(); err != nil {
		return 0, err
	}
	return newest, binary.Write(io.NewOffsetWriter(d.versions, int64(first*versionSize)), binary.LittleEndian, versions)
}
