package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/goverbs/goverbs/examples/blockstore/blockpb"
	"github.com/goverbs/goverbs/rpc"
)

// write stores all of from, starting at a block.
func write(ctx context.Context, client *rpc.Client, block uint64, from io.Reader) error {
	buffer := make([]byte, blockpb.MaxBlocks*blockpb.BlockSize)
	for ; ; block += blockpb.MaxBlocks {
		n, err := io.ReadFull(from, buffer)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil && !errors.Is(err, io.ErrUnexpectedEOF) {
			return err
		}
		data := buffer[:n]
		_, err = blockpb.Write.Call(ctx, client, &blockpb.WriteRequest{FirstBlock: block, Data: data, Crc32C: blockpb.Checksum(data)})
		switch {
		case errors.Is(err, rpc.ErrNotSent):
			return fmt.Errorf("nothing was written from block %d on: %w", block, err)
		case err != nil:
			return fmt.Errorf("the write at block %d: %w", block, err)
		case n < len(buffer):
			return nil
		}
	}
}

// read copies count blocks, starting at a block.
func read(ctx context.Context, client *rpc.Client, block, count uint64, to io.Writer) error {
	for end := block + count; block < end; block += blockpb.MaxBlocks {
		blocks := min(end-block, blockpb.MaxBlocks)
		reply, err := blockpb.Read.Call(ctx, client, &blockpb.ReadRequest{FirstBlock: block, Blocks: uint32(blocks)})
		if err != nil {
			return fmt.Errorf("the read at block %d: %w", block, err)
		}
		data := reply.GetData()
		if uint64(len(data)) != blocks*blockpb.BlockSize || blockpb.Checksum(data) != reply.GetCrc32C() {
			return fmt.Errorf("the read at block %d came back damaged", block)
		}
		if _, err := to.Write(data); err != nil {
			return err
		}
	}
	return nil
}
