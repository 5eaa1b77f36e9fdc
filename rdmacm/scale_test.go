package rdmacm_test

import (
	"context"
	"errors"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func TestManyConnections(t *testing.T) {
	if testing.Short() {
		holdMany(t, 1, 16)
	} else {
		holdMany(t, 1, 256)
	}
}

func TestSoakDialStorms(t *testing.T) {
	if os.Getenv("GOVERBS_SOAK") == "" {
		t.Skip("set GOVERBS_SOAK to run it")
	}
	holdMany(t, 5, 1000)
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the first leaves what pools hold
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// holdMany dials in bursts, and holds both ends of every connection. Each may
// cost a little heap, but no goroutine, descriptor or context of its own.
func holdMany(t *testing.T, bursts, dials int) {
	testenv.CheckLeaks(t)
	l, config := listenAcross(t, rdmacm.Config{EventTimeout: time.Hour})
	config.EventTimeout = time.Hour
	client, server := connect(t, l, l.Addr().String(), config)
	goroutines, files := runtime.NumGoroutine(), len(check.Must(os.ReadDir("/proc/self/fd")))

	// With one CQ and PD a side, whatever else grows is the package's.
	var qps []*uverbs.QP
	var mu sync.Mutex
	attach := func(c, first *rdmacm.Conn) error {
		if c.Context() != first.Context() {
			return errors.New("the connection has a context of its own")
		}
		qp := check.Must(first.PD().CreateQP(uverbs.QPConfig{SendCQ: first.CQ(), SendDepth: 1, RecvDepth: 1}))
		mu.Lock()
		qps = append(qps, qp)
		mu.Unlock()
		return c.Attach(qp)
	}
	ctx := within(t, 20*time.Minute)
	clients, servers := make([]*rdmacm.Conn, bursts*dials), make([]*rdmacm.Conn, bursts*dials)
	var ended sync.WaitGroup
	ended.Add(len(servers))
	for burst := range bursts {
		start := time.Now()
		var running sync.WaitGroup
		for i := burst * dials; i < (burst+1)*dials; i++ {
			running.Go(func() {
				clients[i] = check.Must(rdmacm.DialFunc(ctx, l.Addr().String(), config, func(ctx context.Context, c *rdmacm.Conn) error {
					return errors.Join(attach(c, client), c.Connect(ctx, nil))
				}))
			})
			running.Go(func() {
				servers[i] = check.Must(l.Request(ctx))
				check.Must(0, errors.Join(attach(servers[i], server), servers[i].Accept(ctx, nil)))
				servers[i].AfterEnd(ended.Done)
			})
		}
		running.Wait()
		t.Logf("%d dials at once, beside %d connections, took %v", dials, burst*dials, time.Since(start))
	}
	check.Eventually(t, "the goroutines to end", func() bool { return runtime.NumGoroutine() <= goroutines })
	if now := len(check.Must(os.ReadDir("/proc/self/fd"))); now != files {
		t.Errorf("%d descriptors became %d", files, now)
	}

	held, start := liveHeap(), time.Now()
	for _, c := range clients {
		check.OK(t, c.Close())
	}
	ended.Wait()
	for _, c := range servers {
		check.Is(t, c.Err(), rdmacm.ErrDisconnected)
		check.OK(t, c.Close())
	}
	t.Logf("closing took %v", time.Since(start))
	clear(clients)
	clear(servers)
	each := (held - liveHeap()) / len(qps)
	runtime.KeepAlive(qps) // they are the program's
	t.Logf("each Conn took %d bytes of heap", each)
	if each > 2<<10 && !testing.Short() {
		t.Error("that is more than 2 KiB")
	}
}

func TestAfterEndOnAnEndedConnection(t *testing.T) {
	client, _ := pair(t)
	check.OK(t, client.Close())
	cause := make(chan error)
	client.AfterEnd(func() { cause <- client.Err() })
	check.Says(t, <-cause, "closed")
}
