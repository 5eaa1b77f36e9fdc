package main

import (
	"context"
	"encoding/binary"
	"log"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/goverbs/goverbs/examples/blockstore/blockpb"
	"github.com/goverbs/goverbs/rpc"
)

type replica struct {
	disk     *disk
	peers    group
	buffers  chan []byte // registered memory that no reply is using
	caughtUp atomic.Bool
}

func serve(ctx context.Context, url, image string, peers []string, cfg rpc.Config) (err error) {
	r := new(replica)
	if r.disk, err = openDisk(image); err != nil {
		return err
	}
	defer r.disk.close()
	if r.peers, err = newGroup(peers, cfg); err != nil {
		return err
	}
	defer r.peers.close()
	server, err := rpc.NewServer(cfg)
	if err != nil {
		return err
	}
	defer server.Close()
	if err := r.register(server); err != nil {
		return err
	}

	// It listens first, so that it misses no write while it catches up.
	listener, err := server.Listen(ctx, url)
	if err != nil {
		return err
	}
	log.Println("listening on", listener.URL())
	r.catchUp(ctx)

	<-ctx.Done()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	return server.Shutdown(ctx)
}

func (r *replica) register(server *rpc.Server) error {
	const buffers, bufferSize = 4, blockpb.MaxBlocks * blockpb.BlockSize
	memory := make([]byte, buffers*bufferSize)
	if _, err := server.Register(memory); err != nil {
		return err
	}
	r.buffers = make(chan []byte, buffers)
	for buffer := range slices.Chunk(memory, bufferSize) {
		r.buffers <- buffer
	}
	r.caughtUp.Store(len(r.peers) == 0)
	server.Handle(blockpb.Read, r.read)
	blockpb.Write.Handle(server, r.write)
	blockpb.CatchUp.Handle(server, r.sendNewer)
	return nil
}

func (r *replica) write(_ context.Context, in *blockpb.Blocks) (*blockpb.WriteReply, error) {
	if all := len(r.peers) + 1; int(in.GetReplicas()) != all {
		return nil, rpc.Errorf(rpc.FailedPrecondition, "the store has %d replicas, and the client lists %d", all, in.GetReplicas())
	}
	newest, err := r.disk.write(in)
	return &blockpb.WriteReply{Newest: newest}, err
}

// read has the disk fill a registered buffer, from which the card then sends.
func (r *replica) read(ctx context.Context, req *rpc.Request) ([]byte, error) {
	var in blockpb.ReadRequest
	if err := proto.Unmarshal(req.Payload, &in); err != nil {
		return nil, rpc.Errorf(rpc.InvalidArgument, "decoding the request: %w", err)
	}
	first, count := in.GetFirstBlock(), uint64(in.GetBlocks())
	if err := r.disk.check(first, count, blockpb.MaxBlocks); err != nil {
		return nil, err
	}
	if !r.caughtUp.Load() {
		return nil, rpc.Errorf(rpc.Unavailable, "the replica has not caught up yet")
	}
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case buffer := <-r.buffers:
		req.AfterReply(func() { r.buffers <- buffer })
		data := buffer[:count*blockpb.BlockSize]
		if _, err := r.disk.read(first, count, data); err != nil {
			return nil, err
		}
		return req.ReplySlices(data, binary.LittleEndian.AppendUint32(nil, blockpb.Checksum(data))), nil
	}
}
