package multiqp

import (
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// quick makes a queue pair give up after half a second.
var quick = Config{ChunkSize: small.ChunkSize, Window: small.Window, ACKTimeout: 67 * time.Millisecond}

// moveTo changes the state of a lane's queue pair, if it has one.
func moveTo(c *Conn, lane int, state uverbs.QPState) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.worksLocked(lane) {
		return nil
	}
	return c.group.qps[lane].Modify(uverbs.QPAttr{State: state}, uverbs.AttrState)
}

// awaitAll waits until holds is true of every queue pair of c.
func awaitAll(t *testing.T, c *Conn, what string, holds func(QPStats) bool) {
	t.Helper()
	check.Eventually(t, what, func() bool {
		return !slices.ContainsFunc(c.Stats().QPs, func(qp QPStats) bool { return !holds(qp) })
	})
}

func works(qp QPStats) bool { return qp.Err == nil }

func TestFailedQPsAreTakenOverAndRebuilt(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := connect(t, quick, quick)
	before := client.Stats()
	// QP 0 goes silent, QP 1 fails at the sender, and QP 2 at the receiver.
	check.OK(t, moveTo(server, 0, uverbs.StateReset))
	first := once(200_000, func() error { return moveTo(client, 1, uverbs.StateError) })
	second := once(400_000, func() error { return moveTo(server, 2, uverbs.StateError) })
	mustMove(t, client, server, &stream{size: 600_000, hook: func(offset int) error { return errors.Join(first(offset), second(offset)) }})
	awaitAll(t, client, "the client's QPs work again", works)
	awaitAll(t, server, "the server's QPs work again", works)
	rebuilt := client.Stats()
	if rebuilt.Resent == 0 {
		t.Error("no chunk was sent again")
	}
	mustMove(t, client, server, &stream{size: 100_000})
	mustMove(t, server, client, &stream{size: 100_000})
	for i, qp := range client.Stats().QPs[:3] {
		if qp.Failures == 0 || qp.LastErr == nil || qp.FlowLabel == before.QPs[i].FlowLabel {
			t.Errorf("QP %d was not replaced: %+v", i, qp)
		}
		if qp.BytesSent == rebuilt.QPs[i].BytesSent || qp.BytesReceived == 0 {
			t.Errorf("the new QP %d carried nothing: %+v", i, qp)
		}
	}
}

func TestStreamsOutliveRandomFailures(t *testing.T) {
	client, server := connect(t, quick, quick)
	ends := []*Conn{client, server}
	var both sync.WaitGroup
	for i, from := range ends {
		random := rand.New(rand.NewPCG(uint64(i), 7))
		both.Go(func() {
			mustMove(t, from, ends[1-i], &stream{size: 1 << 20, hook: func(int) error {
				if random.IntN(16) != 0 {
					return nil
				}
				return moveTo(ends[random.IntN(2)], random.IntN(4), uverbs.StateError)
			}})
		})
	}
	both.Wait()
	failures := 0
	for _, qp := range client.Stats().QPs {
		failures += qp.Failures
	}
	if failures < 5 {
		t.Errorf("only %d QPs failed", failures)
	}
}

// acrossTheWire returns an address that leads to l by way of another host, so
// that a cut of the wire cuts TCP too.
func acrossTheWire(t *testing.T, l *Listener) string {
	var far net.Conn
	check.OK(t, testenv.NewNamespace(t).Do(func() (err error) {
		far, err = net.Dial("tcp", l.Addr().String())
		return err
	}))
	front := listenTCP(t)
	var relay sync.WaitGroup
	relay.Go(func() {
		near, err := front.Accept()
		if err != nil {
			return
		}
		defer near.Close()
		relay.Go(func() { _, _ = io.Copy(far, near) })
		_, _ = io.Copy(near, far)
	})
	t.Cleanup(func() {
		front.Close()
		far.Close()
		relay.Wait()
	})
	return front.Addr().String()
}

func TestTransferOutlivesACut(t *testing.T) {
	a, _ := testenv.Devices()
	for name, cut := range map[string]func(*testing.T) (mend func()){
		"all packets are lost": func(t *testing.T) func() { return testenv.Impair(t, testenv.Faults{LossPercent: 100}).Clear },
		"a cable is pulled":    func(t *testing.T) func() { return a.Unplug(t) },
	} {
		t.Run(name, func(t *testing.T) {
			l := listen(t, quick)
			client, server := connectAt(t, l, acrossTheWire(t, l), quick)
			halfway, isCut := make(chan struct{}), make(chan struct{})
			moved := background(func() error {
				mustMove(t, client, server, &stream{size: 600_000, hook: once(300_000, func() error {
					close(halfway)
					<-isCut
					return nil
				})})
				return nil
			})
			<-halfway
			check.Eventually(t, "all that was sent is reported", func() bool {
				client.mu.Lock()
				defer client.mu.Unlock()
				return client.next-client.delivered < uint64(client.slots/2)
			})
			mend := cut(t)
			close(isCut)
			awaitAll(t, client, "every QP has failed", func(qp QPStats) bool { return qp.Failures > 0 })
			mend()
			check.OK(t, moved())
		})
	}
}

// wantBothEnds checks that an error names the RDMA addresses, and says texts.
func wantBothEnds(t *testing.T, err error, texts ...string) {
	t.Helper()
	a, b := testenv.Devices()
	check.Says(t, err, append(texts, a.IPv4.String(), b.IPv4.String())...)
}

func TestALongOutageEndsTheConn(t *testing.T) {
	testenv.CheckLeaks(t)
	_, b := testenv.Devices()
	config := quick
	config.OutageTimeout = 2 * time.Second
	client, server := connect(t, config, config)
	b.SetWireMTU(t, 1500)
	sendErr, receiveErr := move(t.Context(), client, server, &stream{size: 100_000}, &stream{size: 100_000})
	wantBothEnds(t, sendErr, "no QP has worked for 2s")
	wantBothEnds(t, receiveErr, "no QP has worked for 2s")
}

func TestRebuildingThatCarriesNothingEndsToo(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for a timeout")
	}
	config := quick
	config.OutageTimeout = 2 * time.Second
	client, server := connect(t, config, quick)
	// Every chunk will fail, while probes go on passing.
	client.mu.Lock()
	probeAt := client.peerIn.Addr + uint64(client.peerIn.Length)
	client.peerIn.Length += 1 << 20
	client.peerIn.Addr = probeAt - uint64(client.peerIn.Length)
	client.mu.Unlock()
	sendErr, _ := move(t.Context(), client, server, &stream{size: 100}, &stream{size: 100})
	check.Says(t, sendErr, "no QP has worked for 2s")
}

func TestDialProbesThePath(t *testing.T) {
	a, b := testenv.Devices()
	for want, spoil := range map[string]func(*testing.T){
		"small RDMA packets get through, but none of 4096 bytes": func(t *testing.T) { b.SetWireMTU(t, 1500) },
		"no RDMA packet gets through":                            func(t *testing.T) { testenv.Impair(t, testenv.Faults{LossPercent: 100}, b) },
	} {
		t.Run(want, func(t *testing.T) {
			testenv.CheckLeaks(t)
			l := listen(t, quick)
			connectAt(t, l, l.Addr().String(), quick) // fills the neighbour tables
			spoil(t)
			accepted := background(func() error {
				_, err := l.Accept(t.Context())
				return err
			})
			_, err := Dial(t.Context(), l.Addr().String(), patient(quick, a))
			wantBothEnds(t, err, want)
			wantBothEnds(t, accepted(), want)
		})
	}
}

func TestASlowProbeEndsAtTheTimeout(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for a timeout")
	}
	a, b := testenv.Devices()
	testenv.Impair(t, testenv.Faults{LossPercent: 100}, b)
	config := Config{QPs: 1, ACKTimeout: time.Hour}
	l := listen(t, config)
	accepted := background(func() error {
		_, err := l.Accept(t.Context())
		return err
	})
	config.Timeout = 2 * time.Second
	_, err := Dial(t.Context(), l.Addr().String(), patient(config, a))
	check.Is(t, err, os.ErrDeadlineExceeded)
	check.Says(t, accepted())
}

func TestARemovedDeviceIsNoOutage(t *testing.T) {
	spare := testenv.AddDevice(t)
	config := patient(quick, spare)
	config.OutageTimeout = time.Hour
	l := check.Must(Listen(t.Context(), net.JoinHostPort(spare.IPv4.String(), "0"), config))
	defer l.Close()
	client, server := connectAt(t, l, l.Addr().String(), config)
	removed := spare.Remove(t)
	_, err := server.Receive(t.Context(), io.Discard)
	check.Is(t, err, uverbs.ErrDeviceRemoved)
	_, err = client.Receive(t.Context(), io.Discard)
	check.Says(t, err, "the peer gave up")
	check.OK(t, server.Close())
	check.OK(t, <-removed)
}
