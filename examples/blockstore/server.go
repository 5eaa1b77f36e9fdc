package main

import (
	"context"
	"io"
	"log"
	"os"
	"time"

	"github.com/goverbs/goverbs/examples/blockstore/blockpb"
	"github.com/goverbs/goverbs/rpc"
)

func serve(ctx context.Context, url, image string, cfg rpc.Config) error {
	s, err := openStore(image)
	if err != nil {
		return err
	}
	defer s.image.Close()
	server, err := rpc.NewServer(cfg)
	if err != nil {
		return err
	}
	defer server.Close()
	blockpb.Read.Handle(server, s.read)
	blockpb.Write.Handle(server, s.write)
	listener, err := server.Listen(ctx, url)
	if err != nil {
		return err
	}
	log.Println("listening on", listener.URL())

	<-ctx.Done()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	return server.Shutdown(ctx)
}

type store struct {
	image  *os.File
	blocks uint64
}

func openStore(path string) (*store, error) {
	image, err := os.OpenFile(path, os.O_RDWR|os.O_SYNC, 0)
	if err != nil {
		return nil, err
	}
	size, err := image.Seek(0, io.SeekEnd) // unlike Stat, it knows a block device's
	if err != nil {
		image.Close()
		return nil, err
	}
	return &store{image: image, blocks: uint64(size) / blockpb.BlockSize}, nil
}

func (s *store) offsetOf(first, count uint64) (int64, error) {
	switch {
	case count < 1 || count > blockpb.MaxBlocks:
		return 0, rpc.Errorf(rpc.InvalidArgument, "a call moves 1 to %d blocks, not %d", blockpb.MaxBlocks, count)
	case first > s.blocks || count > s.blocks-first:
		return 0, rpc.Errorf(rpc.OutOfRange, "%d blocks from block %d on don't fit in the store's %d", count, first, s.blocks)
	}
	return int64(first * blockpb.BlockSize), nil
}

func (s *store) read(_ context.Context, in *blockpb.ReadRequest) (*blockpb.ReadReply, error) {
	offset, err := s.offsetOf(in.GetFirstBlock(), uint64(in.GetBlocks()))
	if err != nil {
		return nil, err
	}
	data := make([]byte, in.GetBlocks()*blockpb.BlockSize)
	if _, err := s.image.ReadAt(data, offset); err != nil {
		return nil, err
	}
	return &blockpb.ReadReply{Data: data, Crc32C: blockpb.Checksum(data)}, nil
}

func (s *store) write(_ context.Context, in *blockpb.WriteRequest) (*blockpb.WriteReply, error) {
	data := in.GetData()
	if len(data)%blockpb.BlockSize != 0 {
		return nil, rpc.Errorf(rpc.InvalidArgument, "%d bytes are not whole blocks of %d", len(data), blockpb.BlockSize)
	}
	offset, err := s.offsetOf(in.GetFirstBlock(), uint64(len(data)/blockpb.BlockSize))
	if err != nil {
		return nil, err
	}
	if blockpb.Checksum(data) != in.GetCrc32C() {
		return nil, rpc.Errorf(rpc.DataLoss, "the data doesn't match its checksum")
	}
	if _, err := s.image.WriteAt(data, offset); err != nil {
		return nil, err
	}
	return &blockpb.WriteReply{}, nil
}
