package main

import (
	"context"
	"log"
	"slices"
	"time"

	"github.com/goverbs/goverbs/examples/blockstore/blockpb"
	"github.com/goverbs/goverbs/rpc"
)

// blocksPerStream is how much of the disk one stream compares: 256 MiB.
const blocksPerStream = 1 << 16

// catchUp fetches what the replica has missed, from enough peers to make a
// majority with it. Every acknowledged write is on a majority too, so on one of those.
func (r *replica) catchUp(ctx context.Context) {
	waiting := slices.Clone(r.peers)
	for needed := (len(r.peers) + 1) / 2; needed > 0; {
		peer := waiting[0]
		waiting = waiting[1:]
		err := r.fetchNewer(ctx, peer)
		if err == nil {
			needed--
			continue
		}
		log.Println("catching up:", err)
		waiting = append(waiting, peer)
		select {
		case <-time.After(200 * time.Millisecond):
		case <-ctx.Done():
			return
		}
	}
	r.caughtUp.Store(true)
	log.Println("caught up")
}

func (r *replica) fetchNewer(ctx context.Context, peer *rpc.Client) error {
	for first := uint64(0); first < r.disk.blocks; first += blocksPerStream {
		versions, err := r.disk.read(first, min(blocksPerStream, r.disk.blocks-first), nil)
		if err != nil {
			return err
		}
		for blocks, err := range blockpb.CatchUp.Range(ctx, peer, &blockpb.CatchUpRequest{FirstBlock: first, Versions: versions}) {
			if err != nil {
				return err
			}
			if _, err := r.disk.write(blocks); err != nil {
				return err
			}
		}
	}
	return nil
}

// sendNewer is the peer's side of fetchNewer.
func (r *replica) sendNewer(_ context.Context, stream *rpc.TypedServerStream[blockpb.CatchUpRequest, blockpb.Blocks]) error {
	in, err := stream.Recv()
	if err != nil {
		return err
	}
	first := in.GetFirstBlock()
	if err := r.disk.check(first, uint64(len(in.GetVersions())), blocksPerStream); err != nil {
		return err
	}
	buffer := make([]byte, blockpb.MaxBlocks*blockpb.BlockSize)
	for theirs := range slices.Chunk(in.GetVersions(), blockpb.MaxBlocks) {
		count := uint64(len(theirs))
		ours, err := r.disk.read(first, count, nil)
		if err == nil && !slices.Equal(ours, theirs) {
			ours, err = r.disk.read(first, count, buffer[:count*blockpb.BlockSize])
		}
		if err != nil {
			return err
		}
		// Neighbours of one version travel together.
		for start, end := uint64(0), uint64(0); start < count; start = end {
			newer := false
			for ; end < count && ours[end] == ours[start]; end++ {
				newer = newer || ours[end] > theirs[end]
			}
			if !newer {
				continue
			}
			data := buffer[start*blockpb.BlockSize : end*blockpb.BlockSize]
			if err := stream.Send(&blockpb.Blocks{FirstBlock: first + start, Data: data, Crc32C: blockpb.Checksum(data), Version: ours[start]}); err != nil {
				return err
			}
		}
		first += count
	}
	return nil
}
