package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/goverbs/goverbs/examples/blockstore/blockpb"
	"github.com/goverbs/goverbs/rpc"
)

// A group has a client for each replica. They connect when they are used.
type group []*rpc.Client

func newGroup(urls []string, cfg rpc.Config) (g group, err error) {
	if len(urls) > 1 && cfg.RDMA.ConnectRetries == nil {
		cfg.RDMA.ConnectRetries = new(0) // one failed attempt shows that a replica is down
	}
	for i, url := range urls {
		if slices.Contains(urls[:i], url) {
			g.close()
			return nil, fmt.Errorf("the replica %q is listed twice", url)
		}
		client, err := rpc.NewClient(url, cfg)
		if err != nil {
			g.close()
			return nil, err
		}
		g = append(g, client)
	}
	return g, nil
}

func (g group) close() {
	for _, client := range g {
		client.Close()
	}
}

// write returns once every live replica has the data, if those are a majority.
//
// A replica counts as down only if it can't be reached after the others have
// the data. So it finds the data there when it returns and catches up.
func (g group) write(ctx context.Context, first uint64, data []byte) error {
	in := &blockpb.Blocks{FirstBlock: first, Data: data, Crc32C: blockpb.Checksum(data), Version: clock(), Replicas: uint32(len(g))}
	const maxRounds = 100
	missing := g
	for round := range maxRounds {
		newest, errs := missing.sendAll(patientIf(ctx, round > 0), in)
		var failed group
		down := 0
		for i, err := range errs {
			if err != nil && rpc.CodeOf(err) != rpc.Unavailable {
				return err
			}
			if err != nil {
				failed = append(failed, missing[i])
			}
			if errors.Is(err, rpc.ErrNotSent) {
				down++
			}
		}
		switch {
		case newest >= in.GetVersion(): // another writer was quicker, or its clock is ahead
			in.Version = max(newest+1, clock())
			missing = g
		case len(failed) > 0 && (round == 0 || down < len(missing)):
			missing = failed
		case 2*down >= len(g):
			return fmt.Errorf("%d of %d replicas are down: %s", down, len(g), errors.Join(errs...).Error())
		default:
			return nil
		}
	}
	return fmt.Errorf("other writers or lost connections got in the way %d times", maxRounds)
}

func clock() uint64 { return uint64(time.Now().UnixNano()) }

// patientIf returns a context whose calls pass over a replica that was down at
// the last attempt, unless they are to be patient and try it again.
func patientIf(ctx context.Context, patient bool) context.Context {
	if patient {
		return ctx
	}
	return rpc.FailFast(ctx)
}

// sendAll writes to all replicas at once. It returns the highest version that
// they had, and an error for each.
func (g group) sendAll(ctx context.Context, in *blockpb.Blocks) (uint64, []error) {
	newest, errs := make([]uint64, len(g)), make([]error, len(g))
	var calls sync.WaitGroup
	for i, client := range g {
		calls.Go(func() {
			reply, err := blockpb.Write.Call(ctx, client, in)
			newest[i], errs[i] = reply.GetNewest(), err
		})
	}
	calls.Wait()
	return slices.Max(newest), errs
}

// read asks one replica after another, until one is up and has caught up.
func (g group) read(ctx context.Context, first, count uint64) ([]byte, error) {
	request, err := proto.Marshal(&blockpb.ReadRequest{FirstBlock: first, Blocks: uint32(count)})
	if err != nil {
		return nil, err
	}
	var reply []byte
	start := rand.N(len(g))
	for i := range 2 * len(g) {
		reply, err = g[(start+i)%len(g)].Call(patientIf(ctx, i >= len(g)), blockpb.Read, request, nil)
		if rpc.CodeOf(err) != rpc.Unavailable {
			break
		}
	}
	if err != nil {
		return nil, err
	}
	size := int(count) * blockpb.BlockSize
	if len(reply) != size+4 || blockpb.Checksum(reply[:size]) != binary.LittleEndian.Uint32(reply[size:]) {
		return nil, errors.New("it came back damaged")
	}
	return reply[:size], nil
}

// copyIn stores all of from, starting at a block.
func (g group) copyIn(ctx context.Context, block uint64, from io.Reader) error {
	buffer := make([]byte, blockpb.MaxBlocks*blockpb.BlockSize)
	for ; ; block += blockpb.MaxBlocks {
		n, err := io.ReadFull(from, buffer)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil && !errors.Is(err, io.ErrUnexpectedEOF) {
			return err
		}
		if err := g.write(ctx, block, buffer[:n]); err != nil {
			return fmt.Errorf("the write at block %d: %w", block, err)
		}
		if n < len(buffer) {
			return nil
		}
	}
}

// copyOut copies count blocks, starting at a block.
func (g group) copyOut(ctx context.Context, block, count uint64, to io.Writer) error {
	for end := block + count; block < end; block += blockpb.MaxBlocks {
		data, err := g.read(ctx, block, min(end-block, blockpb.MaxBlocks))
		if err != nil {
			return fmt.Errorf("the read at block %d: %w", block, err)
		}
		if _, err := to.Write(data); err != nil {
			return err
		}
	}
	return nil
}
