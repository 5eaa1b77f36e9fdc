package main

import (
	"bytes"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/goverbs/goverbs/examples/blockstore/blockpb"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
)

const storeBlocks = 1024

func emptyImage(t *testing.T) string {
	image := filepath.Join(t.TempDir(), "disk.img")
	check.OK(t, os.WriteFile(image, make([]byte, storeBlocks*blockpb.BlockSize), 0o600))
	return image
}

// startAlone serves an empty image over TCP, with no peers.
func startAlone(t *testing.T) (g group, image string) {
	image = emptyImage(t)
	r, server := &replica{disk: check.Must(openDisk(image))}, check.Must(rpc.NewServer(rpc.Config{}))
	check.OK(t, r.register(server))
	g = check.Must(newGroup([]string{check.Must(server.Listen(t.Context(), "tcp://127.0.0.1:0")).URL()}, rpc.Config{}))
	t.Cleanup(func() { g.close(); server.Close(); r.disk.close() })
	return g, image
}

func TestWhatIsWrittenIsRead(t *testing.T) {
	g, image := startAlone(t)
	random := rand.NewChaCha8([32]byte{})
	want := make([]byte, storeBlocks*blockpb.BlockSize)
	for _, blocks := range []uint64{storeBlocks, 257, 256, 255, 16, 2, 1} {
		first := random.Uint64() % (storeBlocks - blocks + 1)
		data := want[first*blockpb.BlockSize:][:blocks*blockpb.BlockSize]
		check.Must(random.Read(data))
		var got bytes.Buffer
		check.OK(t, g.copyIn(t.Context(), first, bytes.NewReader(data)))
		check.OK(t, g.copyOut(t.Context(), first, blocks, &got))
		if !bytes.Equal(got.Bytes(), data) {
			t.Errorf("%d blocks came back changed", blocks)
		}
	}
	if !bytes.Equal(check.Must(os.ReadFile(image)), want) {
		t.Error("the image differs from what was written")
	}
}

func TestAWriteFollowsOneWhoseClockWasAhead(t *testing.T) {
	g, _ := startAlone(t)
	early, late := bytes.Repeat([]byte{1}, blockpb.BlockSize), bytes.Repeat([]byte{2}, 2*blockpb.BlockSize)
	check.Must(blockpb.Write.Call(t.Context(), g[0], &blockpb.Blocks{Data: early, Crc32C: blockpb.Checksum(early), Version: 2 * clock(), Replicas: 1}))
	check.OK(t, g.write(t.Context(), 0, late))
	if !bytes.Equal(check.Must(g.read(t.Context(), 0, 2)), late) {
		t.Error("the later write was lost")
	}
}

func TestRefusals(t *testing.T) {
	g, image := startAlone(t)
	write := func(first uint64, size int, damage, replicas uint32) error {
		data := bytes.Repeat([]byte{1}, size)
		_, err := blockpb.Write.Call(t.Context(), g[0], &blockpb.Blocks{
			FirstBlock: first, Data: data, Crc32C: blockpb.Checksum(data) ^ damage, Version: 1, Replicas: replicas,
		})
		return err
	}
	read := func(first, count uint64) error {
		_, err := g.read(t.Context(), first, count)
		return err
	}
	for want, errs := range map[rpc.Code][]error{
		rpc.InvalidArgument:    {write(0, 0, 0, 1), write(0, 4097, 0, 1), write(0, 1<<20+4096, 0, 1), read(0, 0), read(0, math.MaxUint32)},
		rpc.OutOfRange:         {write(storeBlocks-1, 8192, 0, 1), read(storeBlocks, 1), read(math.MaxUint64, 2)},
		rpc.DataLoss:           {write(0, 4096, 1, 1)},
		rpc.FailedPrecondition: {write(0, 4096, 0, 3)},
	} {
		for i, err := range errs {
			if rpc.CodeOf(err) != want {
				t.Errorf("case %d of %v gave %v", i, want, err)
			}
		}
	}
	if bytes.Contains(check.Must(os.ReadFile(image)), []byte{1}) {
		t.Error("a refused write changed the image")
	}
	_, err := newGroup([]string{"tcp://127.0.0.1:1", "tcp://127.0.0.1:1"}, rpc.Config{})
	check.Says(t, err, "twice")
}
