package main

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/examples/blockstore/blockpb"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
)

// TestMain lets the test binary be the program, so that a replica can be killed.
func TestMain(m *testing.M) {
	if os.Getenv("BLOCKSTORE_AS_PROGRAM") != "" {
		main()
		return
	}
	m.Run()
}

// A cluster is three replicas over shm://. The tests of rpc run one over RDMA.
type cluster struct {
	group
	t            *testing.T
	urls, images []string
	processes    [3]*exec.Cmd
}

func startCluster(t *testing.T) *cluster {
	c := &cluster{t: t}
	for i := range c.processes {
		c.urls = append(c.urls, fmt.Sprintf("shm://blockstore-%d-%d", os.Getpid(), i))
		c.images = append(c.images, emptyImage(t))
	}
	var cfg rpc.Config
	cfg.RDMA.ConnectRetryInterval = rpc.Duration(time.Millisecond)
	c.group = check.Must(newGroup(c.urls, cfg))
	t.Cleanup(c.close)
	for i := range c.processes {
		c.start(i)
	}
	for i := range c.processes {
		c.awaitCaughtUp(i)
	}
	return c
}

func (c *cluster) start(i int) {
	// The context kills it when the test ends.
	cmd := exec.CommandContext(c.t.Context(), os.Args[0], slices.Concat([]string{"serve", c.urls[i], c.images[i]}, c.urls[:i], c.urls[i+1:])...)
	cmd.Env = append(os.Environ(), "BLOCKSTORE_AS_PROGRAM=1", "GORACE=halt_on_error=1")
	cmd.Stderr = c.t.Output()
	check.OK(c.t, cmd.Start())
	c.t.Cleanup(func() { _ = cmd.Wait() })
	c.processes[i] = cmd
}

func (c *cluster) kill(i int) {
	check.OK(c.t, c.processes[i].Process.Signal(syscall.SIGKILL))
	check.Says(c.t, c.processes[i].Wait(), "killed")
}

// only returns the group of replica i alone, to read from.
func (c *cluster) only(i int) group { return c.group[i : i+1] }

func (c *cluster) awaitCaughtUp(i int) {
	check.Eventually(c.t, "a replica serves reads", func() bool {
		_, err := c.only(i).read(c.t.Context(), 0, 1)
		return err == nil
	})
}

// load writes random runs of its own blocks, and reads others back, until stop ends.
func (c *cluster) load(stop context.Context, first uint64, want []byte, writes *atomic.Int64) {
	source := rand.NewChaCha8([32]byte{byte(first >> 8)})
	random := rand.New(source)
	pick := func() (uint64, []byte) {
		count := 1 + random.IntN(16)
		offset := random.IntN(len(want)/blockpb.BlockSize - count + 1)
		return first + uint64(offset), want[offset*blockpb.BlockSize:][:count*blockpb.BlockSize]
	}
	for stop.Err() == nil {
		block, data := pick()
		check.Must(source.Read(data))
		if err := c.write(context.Background(), block, data); err != nil {
			c.t.Errorf("the write at block %d: %v", block, err)
			return
		}
		writes.Add(1)
		block, data = pick()
		if got, err := c.read(context.Background(), block, uint64(len(data)/blockpb.BlockSize)); !bytes.Equal(got, data) {
			c.t.Errorf("the read at block %d is wrong: %v", block, err)
			return
		}
	}
}

func TestEachReplicaIsKilledUnderLoad(t *testing.T) {
	c := startCluster(t)
	want := make([]byte, storeBlocks*blockpb.BlockSize)
	ctx, stop := context.WithCancel(t.Context())
	var writers sync.WaitGroup
	var writes atomic.Int64
	defer writers.Wait()
	defer stop()
	const share = storeBlocks / 4
	for first := uint64(0); first < storeBlocks; first += share {
		writers.Go(func() { c.load(ctx, first, want[first*blockpb.BlockSize:][:share*blockpb.BlockSize], &writes) })
	}
	awaitWrites := func() {
		enough := writes.Load() + 20
		check.Eventually(t, "writes go on", func() bool { return writes.Load() >= enough || t.Failed() })
	}
	for i := range c.processes {
		awaitWrites()
		c.kill(i)
		awaitWrites()
		c.start(i)
		c.awaitCaughtUp(i)
	}
	awaitWrites()
	stop()
	writers.Wait()

	for i, image := range c.images {
		var got bytes.Buffer
		check.OK(t, c.only(i).copyOut(t.Context(), 0, storeBlocks, &got))
		if !bytes.Equal(got.Bytes(), want) || !bytes.Equal(check.Must(os.ReadFile(image)), want) {
			t.Errorf("replica %d differs from what was written", i)
		}
	}
}

func TestAMinorityNeitherAcknowledgesNorServesOldBlocks(t *testing.T) {
	c := startCluster(t)
	data := bytes.Repeat([]byte{1}, blockpb.BlockSize)
	c.kill(0)
	check.OK(t, c.write(t.Context(), 0, data))
	c.kill(1)
	check.Says(t, c.write(t.Context(), 1, data), "2 of 3 replicas are down")
	c.kill(2)

	c.start(0)
	check.Eventually(t, "the replica that missed the write is up", func() bool { return c.group[0].Connect(t.Context()) == nil })
	_, err := c.only(0).read(t.Context(), 0, 1)
	check.Says(t, err, "not caught up")
	c.start(1)
	c.awaitCaughtUp(0)
	if !bytes.Equal(check.Must(c.only(0).read(t.Context(), 0, 1)), data) {
		t.Error("the write was lost")
	}
}
