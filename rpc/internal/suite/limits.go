package suite

import (
	"bytes"
	"context"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
)

var limitTests = []test{
	{"TinyPools", testTinyPools},
	{"UnequalEnds", testUnequalEnds},
	{"SharedSends", testSharedSends},
	{"Connections", testConnections},
	{"MaxConnections", testMaxConnections},
	{"MaxCallsPerConnection", testMaxCallsPerConnection},
	{"MaxBufferedBytes", testMaxBufferedBytes},
	{"Keepalive", testKeepalive},
	{"ConnectRetries", testConnectRetries},
}

var bulkTests = []test{
	{"BlockSizes", testBlockSizes},
}

var rdmaTests = []test{
	{"Grants", testGrants},
	{"PollBatchSize", testPollBatchSize},
	{"DataPool", testDataPool},
	{"SignalAll", testSignalAll},
}

func testTinyPools(t *testing.T, tr Transport) {
	cfg := Both(rpc.EndpointConfig{
		MetadataPoolCapacity: 14, MetadataBlockSize: 1024, Receives: 4, DataPoolCapacity: 1, DataBlockSize: 4096,
	})
	cfg.RDMA.MaxSendWR = 3
	s := tr.Serve(t, cfg)
	var clients sync.WaitGroup
	for range 2 {
		c := tr.Dial(t, s.URL, cfg)
		clients.Go(func() { hammer(t, c, 4, 3, tr.load(400_000), 10, 5000) })
	}
	clients.Wait()
	stats := s.Stats()
	if stats.DataPoolBytes > 4096 || stats.MetadataPoolBytes > 14*1024 {
		t.Errorf("the pools were exceeded: %+v", stats)
	}
}

func testUnequalEnds(t *testing.T, tr Transport) {
	small := rpc.EndpointConfig{MetadataBlockSize: 64, Receives: 4, DataBlockSize: 1000, DataPoolCapacity: 100}
	large := rpc.EndpointConfig{MetadataBlockSize: 16 << 10, Receives: 100, DataBlockSize: 1 << 20}
	for _, ends := range [][2]rpc.EndpointConfig{{small, large}, {large, small}} {
		var cfg rpc.Config
		cfg.Client.EndpointConfig, cfg.Server.EndpointConfig = ends[0], ends[1]
		_, c := tr.Pair(t, cfg)
		hammer(t, c, 3, 4, 0, 33, 3000, tr.load(80_000))
		info := c.Connections()[0]
		if info.PacketSize != 64 || tr.RDMA && (info.Receives != ends[0].Receives || info.PeerReceives != ends[1].Receives) {
			t.Errorf("granted: %+v", info)
		}
	}
}

func testSharedSends(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, Both(rpc.EndpointConfig{Receives: 4}))
	calls := make([]rpc.Call, 256)
	check.Eventually(t, "calls share Sends", func() bool {
		before := c.Stats().Sends + s.Stats().Sends
		for i := range calls {
			calls[i].Method = "echo"
			c.Go(context.Background(), &calls[i])
		}
		for i := range calls {
			check.OK(t, calls[i].Wait())
		}
		return c.Stats().Sends+s.Stats().Sends-before < uint64(len(calls))
	})
}

func testConnections(t *testing.T, tr Transport) {
	// Each connection takes two calls, so eight at once need all four.
	s, c := tr.Pair(t, rpc.Config{Client: rpc.ClientConfig{Connections: 4}, Server: rpc.ServerConfig{MaxCallsPerConnection: 2}})
	letGo(t, s, holdExactly(t, s, c, 8, 0))
	buffer, err := c.NewBuffer(20_000)
	check.OK(t, err)
	copy(buffer.Bytes(), Pattern(20_000, 0))
	for range 4 {
		if reply, err := c.Call(Context(t), "echo", buffer.Bytes(), nil); err != nil || !bytes.Equal(reply, buffer.Bytes()) {
			t.Errorf("a Buffer does not serve on every connection: %v", err)
		}
	}
	if n := len(s.Connections()); n != 4 {
		t.Errorf("%d connections, want 4", n)
	}
}

var noRetries = rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(0)}}

func testGrants(t *testing.T, tr Transport) {
	var cfg rpc.Config
	cfg.Server.EndpointConfig = rpc.EndpointConfig{MetadataPoolCapacity: 64, MetadataBlockSize: 512, Receives: 8}
	s := tr.Serve(t, cfg)
	var grants []int
	var first *rpc.Client
	for {
		c, err := tr.TryDial(t, s.URL, noRetries)
		if err != nil {
			check.Says(t, err, "refused", "metadata_memory_pool_capacity")
			break
		}
		if first == nil {
			first = c
		}
		Echo(t, c, 2000)
		grants = append(grants, c.Connections()[0].PeerReceives)
	}
	if len(grants) < 12 || grants[0] != 8 || s.Stats().MetadataPoolBytes > 64*512 {
		t.Errorf("receives granted: %v, with %d bytes", grants, s.Stats().MetadataPoolBytes)
	}
	check.OK(t, first.Close())
	Echo(t, tr.Dial(t, s.URL, rpc.Config{}), 10)
}

func testMaxConnections(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{Server: rpc.ServerConfig{MaxConnections: 1}})
	_, err := tr.TryDial(t, s.URL, noRetries)
	check.Says(t, err, "refused", "max_connections")
	check.OK(t, c.Close())
	Echo(t, tr.Dial(t, s.URL, rpc.Config{}), 10)
}

func testMaxCallsPerConnection(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{Server: rpc.ServerConfig{MaxCallsPerConnection: 4}})
	letGo(t, s, holdExactly(t, s, c, 4, 0))
}

func testMaxBufferedBytes(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{Server: rpc.ServerConfig{MaxBufferedBytes: 130_000}})
	calls := holdExactly(t, s, c, 3, 20_000) // one connection gets half
	Echo(t, c, 100)
	Echo(t, tr.Dial(t, s.URL, rpc.Config{}), 20_000)

	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Millisecond)
	defer cancel()
	_, err := c.Call(ctx, "echo", make([]byte, 20_000), nil)
	WantError(t, err, rpc.DeadlineExceeded, NotSent)
	letGo(t, s, calls)
	Echo(t, c, 200_000)
}

func testPollBatchSize(t *testing.T, tr Transport) {
	for _, batch := range []int{1, 32} {
		s, c := tr.Pair(t, Both(rpc.EndpointConfig{PollBatchSize: batch, MetadataBlockSize: 256}))
		// completions is a lower bound: it leaves out the Sends of the server.
		completions := func() uint64 { return c.Stats().Sends + s.Stats().Reads }
		round := func() { hammer(t, c, 16, 2, 200, 2000) }
		round()
		if batch == 1 {
			want := completions()
			check.Eventually(t, "each completion took a poll", func() bool { return s.Stats().Polls >= want })
			continue
		}
		check.Eventually(t, "polls take several completions", func() bool {
			before, polls := completions(), s.Stats().Polls
			round()
			return s.Stats().Polls-polls < completions()-before
		})
	}
}

func testKeepalive(t *testing.T, tr Transport) {
	var cfg rpc.Config
	cfg.Client.KeepaliveTimeout = ms(800)
	s, c := tr.Pair(t, cfg)
	check.Eventually(t, "an idle connection is pinged", func() bool { return s.Stats().Sends >= 2 })
	if stats := c.Stats(); stats.Connects != 1 || stats.ConnectionFailures != 0 {
		t.Errorf("an idle connection did not last: %+v", stats)
	}
}

func testConnectRetries(t *testing.T, tr Transport) {
	s, _ := tr.Pair(t, rpc.Config{Server: rpc.ServerConfig{MaxConnections: 1}})
	start := time.Now()
	_, err := tr.TryDial(t, s.URL, rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(2), ConnectRetryInterval: ms(70)}})
	check.Says(t, err, "refused")
	if took := time.Since(start); took < (70+140)*time.Millisecond {
		t.Errorf("two pauses, from 70 ms and doubling, took %v", took)
	}
	check.Eventually(t, "three attempts were refused", func() bool { return s.Stats().ConnectFailures == 3 })
}

func testBlockSizes(t *testing.T, tr Transport) {
	for _, block := range []int{1024, 4096} {
		// A pool of eight blocks has slabs of one, so each Read moves one block.
		s, c := tr.Pair(t, Both(rpc.EndpointConfig{MetadataBlockSize: block, DataBlockSize: 2 * block, DataPoolCapacity: 8}))
		Echo(t, c, block-100)
		if n := s.Stats().Reads; n != 0 {
			t.Errorf("%d Reads for a message that fits a block of %d", n, block)
		}
		Echo(t, c, 32<<10)
		if n, want := int(s.Stats().Reads), 32<<10/(2*block); n != want {
			t.Errorf("%d Reads for 32 KiB in blocks of %d, want %d", n, 2*block, want)
		}
	}
}

func testDataPool(t *testing.T, tr Transport) {
	cfg := Both(rpc.EndpointConfig{DataPoolCapacity: 32})
	s, c := tr.Pair(t, cfg)
	if n := s.Stats().DataPoolBytes; n != 0 {
		t.Errorf("the data pool holds %d bytes before it is needed", n)
	}
	Echo(t, c, 400_000)
	if n := c.Stats().DataPoolBytes; n == 0 || n > 32*8192 {
		t.Errorf("the data pool holds %d bytes, with a capacity of %d", n, 32*8192)
	}
	if !testing.Short() {
		check.Eventually(t, "idle slabs are freed", func() bool { return s.Stats().DataPoolBytes == 0 })
	}
}

func testSignalAll(t *testing.T, tr Transport) {
	for _, all := range []bool{false, true} {
		_, c := tr.Pair(t, rpc.Config{RDMA: rpc.RDMAConfig{SignalAll: all}})
		warm(t, c, "echo")
		warm(t, c, "echo")
		if all {
			check.Eventually(t, "every Send has completed", func() bool { return c.Stats().SendCompletions == c.Stats().Sends })
		} else if stats := c.Stats(); stats.SendCompletions > stats.Sends/8 {
			t.Errorf("%d of %d Sends were signalled", stats.SendCompletions, stats.Sends)
		}
	}
}
