package main

import (
	"bytes"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/goverbs/goverbs/examples/blockstore/blockpb"
	"github.com/goverbs/goverbs/rpc"
)

const storeBlocks = 1024

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// start serves an empty image over TCP. The tests of rpc run the program over RDMA.
func start(t *testing.T) (client *rpc.Client, image string) {
	image = filepath.Join(t.TempDir(), "disk.img")
	if err := os.WriteFile(image, make([]byte, storeBlocks*blockpb.BlockSize), 0o600); err != nil {
		t.Fatal(err)
	}
	s, server := must(openStore(image)), must(rpc.NewServer(rpc.Config{}))
	blockpb.Read.Handle(server, s.read)
	blockpb.Write.Handle(server, s.write)
	client = must(rpc.Dial(t.Context(), must(server.Listen(t.Context(), "tcp://127.0.0.1:0")).URL(), rpc.Config{}))
	t.Cleanup(func() { client.Close(); server.Close(); s.image.Close() })
	return client, image
}

func TestWhatIsWrittenIsRead(t *testing.T) {
	client, image := start(t)
	random := rand.NewChaCha8([32]byte{})
	want := make([]byte, storeBlocks*blockpb.BlockSize)
	for _, blocks := range []uint64{storeBlocks, 257, 256, 255, 16, 2, 1} {
		first := random.Uint64() % (storeBlocks - blocks + 1)
		data := want[first*blockpb.BlockSize:][:blocks*blockpb.BlockSize]
		must(random.Read(data))
		var got bytes.Buffer
		if err := write(t.Context(), client, first, bytes.NewReader(data)); err != nil {
			t.Fatal(err)
		}
		if err := read(t.Context(), client, first, blocks, &got); err != nil || !bytes.Equal(got.Bytes(), data) {
			t.Errorf("%d blocks came back changed: %v", blocks, err)
		}
	}
	if !bytes.Equal(must(os.ReadFile(image)), want) {
		t.Error("the image differs from what was written")
	}
}

func TestRefusals(t *testing.T) {
	client, image := start(t)
	write := func(first uint64, size int, damage uint32) error {
		data := bytes.Repeat([]byte{1}, size)
		_, err := blockpb.Write.Call(t.Context(), client, &blockpb.WriteRequest{FirstBlock: first, Data: data, Crc32C: blockpb.Checksum(data) ^ damage})
		return err
	}
	read := func(first uint64, blocks uint32) error {
		_, err := blockpb.Read.Call(t.Context(), client, &blockpb.ReadRequest{FirstBlock: first, Blocks: blocks})
		return err
	}
	for want, errs := range map[rpc.Code][]error{
		rpc.InvalidArgument: {write(0, 0, 0), write(0, 4097, 0), write(0, 1<<20+4096, 0), read(0, 0), read(0, math.MaxUint32)},
		rpc.OutOfRange:      {write(storeBlocks-1, 8192, 0), read(storeBlocks, 1), read(math.MaxUint64, 2)},
		rpc.DataLoss:        {write(0, 4096, 1)},
	} {
		for i, err := range errs {
			if rpc.CodeOf(err) != want {
				t.Errorf("case %d of %v gave %v", i, want, err)
			}
		}
	}
	if bytes.Contains(must(os.ReadFile(image)), []byte{1}) {
		t.Error("a refused write changed the image")
	}
}
