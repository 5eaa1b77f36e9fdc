package suite

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/rpc"
)

// A Ledger records what became of each call of a fault test. It is a mapped
// file, so it outlives the clients and servers that are killed.
type Ledger struct {
	mapping []byte
	header  *ledgerHeader
	entries []ledgerEntry
}

type ledgerHeader struct {
	begun, succeeded, damaged atomic.Uint64
	outlasted                 atomic.Uint64 // calls whose long deadline passed in or just after a fault
	calmSince                 atomic.Int64  // the end of the last fault, in Unix nanoseconds
}

type ledgerEntry struct{ runs, outcome atomic.Uint32 }

// What a client saw of a call.
const (
	outcomeUnknown = iota // the client was killed
	outcomeSucceeded
	outcomeNotSent
	outcomeMayHaveRun
	outcomeWrong
	outcomeHung
	outcomes
)

var outcomeNames = [outcomes]string{"died with its client", "succeeded", "was not sent", "may have run", "was wrong", "hung"}

const ledgerEntries = 4 << 20

// OpenLedger maps the ledger at path, and makes it if need be.
func OpenLedger(path string) (*Ledger, error) {
	const headerSize = int(unsafe.Sizeof(ledgerHeader{}))
	const size = headerSize + ledgerEntries*int(unsafe.Sizeof(ledgerEntry{}))
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if err := f.Truncate(int64(size)); err != nil {
		return nil, err
	}
	mapping, err := unix.Mmap(int(f.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	// Atomics between processes need typed views of the mapping.
	return &Ledger{
		mapping: mapping,
		header:  (*ledgerHeader)(unsafe.Pointer(&mapping[0])),
		entries: unsafe.Slice((*ledgerEntry)(unsafe.Pointer(&mapping[headerSize])), ledgerEntries),
	}, nil
}

// Close unmaps the ledger.
func (l *Ledger) Close() error { return unix.Munmap(l.mapping) }

// Succeeded counts the calls that have their right reply.
func (l *Ledger) Succeeded() int { return int(l.header.succeeded.Load()) }

// Disturb runs a fault. On a slow machine one may outlast a call's deadline,
// and such a call has not hung.
func (l *Ledger) Disturb(fault func()) {
	l.header.calmSince.Store(math.MaxInt64)
	fault()
	l.header.calmSince.Store(time.Now().UnixNano())
}

// WatchStalls counts it as a fault, until ctx ends, whenever the machine keeps
// this goroutine from running for longer than limit.
func (l *Ledger) WatchStalls(ctx context.Context, limit time.Duration) {
	for ctx.Err() == nil {
		before := time.Now()
		time.Sleep(limit / 4)
		if since := l.header.calmSince.Load(); time.Since(before) > limit && since != math.MaxInt64 {
			l.header.calmSince.CompareAndSwap(since, time.Now().UnixNano())
		}
	}
}

// Calm tells whether a client has had time to recover, backing off as it does.
func (l *Ledger) Calm() bool {
	return time.Now().Add(-Patience/3).UnixNano() > l.header.calmSince.Load()
}

// A request is the call's number, a checksum and a pattern. The reply is
// another pattern, of a size that also follows from the number.
const requestHeader = 12

func sizes(id uint64) (request, reply int) {
	random := rand.New(rand.NewPCG(id, 1))
	size := func() int {
		switch n := random.IntN(100); {
		case n < 88:
			return random.IntN(200)
		case n < 99:
			return random.IntN(12_000)
		}
		return random.IntN(300_000)
	}
	return size(), size()
}

// Handle is the method "ledger".
func (l *Ledger) Handle(_ context.Context, req *rpc.Request) ([]byte, error) {
	b := req.Payload
	if len(b) < requestHeader || binary.LittleEndian.Uint32(b) != crc32.ChecksumIEEE(b[4:]) {
		l.header.damaged.Add(1)
		return nil, rpc.Errorf(rpc.DataLoss, "a wrong checksum")
	}
	id := binary.LittleEndian.Uint64(b[4:])
	l.entries[id].runs.Add(1)
	if id%64 == 0 {
		time.Sleep(time.Millisecond)
	}
	_, size := sizes(id)
	return Pattern(size, ^id), nil
}

// HandleStream is the stream "ledger": the request comes in two messages, and
// the reply goes in three.
func (l *Ledger) HandleStream(ctx context.Context, req *rpc.Request, stream rpc.ServerStream) error {
	for message, err := range rpc.Messages(stream.Recv) {
		if err != nil {
			return err
		}
		req.Payload = append(req.Payload, message...)
	}
	reply, err := l.Handle(ctx, req)
	if err != nil {
		return err
	}
	return sendIn(3, reply, stream.Send)
}

func sendIn(parts int, data []byte, send func([]byte) error) error {
	for i := range parts {
		if err := send(data[i*len(data)/parts : (i+1)*len(data)/parts]); err != nil {
			return err
		}
	}
	return nil
}

// exchange is a call of "ledger", or a stream in its place.
func exchange(ctx context.Context, c *rpc.Client, asStream bool, request, room []byte) ([]byte, error) {
	if !asStream {
		return c.Call(ctx, "ledger", request, room)
	}
	stream, err := c.OpenStream(ctx, "ledger")
	if err != nil {
		return nil, err
	}
	if sendIn(2, request, stream.Send) == nil {
		_ = stream.CloseSend()
	}
	var reply []byte
	for message, err := range rpc.Messages(stream.Recv) {
		if err != nil {
			return nil, err
		}
		reply = append(reply, message...)
	}
	return reply, nil
}

// Load makes calls from several goroutines until ctx ends. Half of them use a
// Buffer, some calls have deadlines that they may well miss, and some are streams.
func (l *Ledger) Load(ctx context.Context, c *rpc.Client, goroutines int) error {
	const room = 300_000 + requestHeader
	errs := make([]error, goroutines)
	var all sync.WaitGroup
	for g := range goroutines {
		all.Go(func() {
			memory, settle := make([]byte, 2*room), func(context.Context) error { return nil }
			if g%2 == 1 {
				var buffer *rpc.Buffer
				buffer, errs[g] = c.NewBuffer(2 * room)
				if errs[g] != nil {
					return
				}
				defer buffer.Close()
				memory, settle = buffer.Bytes(), buffer.Wait
			}
			for ctx.Err() == nil && settle(ctx) == nil {
				id := l.header.begun.Add(1)
				if id >= ledgerEntries {
					return
				}
				l.entries[id].outcome.Store(l.call(c, id, memory[:room:room], memory[room:]))
			}
		})
	}
	all.Wait()
	return errors.Join(errs...)
}

func (l *Ledger) call(c *rpc.Client, id uint64, request, room []byte) (outcome uint32) {
	requestSize, replySize := sizes(id)
	request = append(binary.LittleEndian.AppendUint64(request[:4], id), Pattern(requestSize, id)...)
	binary.LittleEndian.PutUint32(request, crc32.ChecksumIEEE(request[4:]))
	timeout := Patience / 2
	if id%16 == 5 {
		timeout = 20 * time.Microsecond << (id / 16 % 12)
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	reply, err := exchange(ctx, c, id%7 == 3, request, room)
	switch code := rpc.CodeOf(err); {
	case err == nil && bytes.Equal(reply, Pattern(replySize, ^id)):
		l.header.succeeded.Add(1)
		return outcomeSucceeded
	case code != rpc.Unavailable && code != rpc.DeadlineExceeded:
		fmt.Fprintf(os.Stderr, "call %d was wrong: %d bytes of %d, %v\n", id, len(reply), replySize, err)
		return outcomeWrong
	case code == rpc.DeadlineExceeded && timeout == Patience/2 && l.Calm():
		fmt.Fprintf(os.Stderr, "call %d hung: %v\n", id, err)
		return outcomeHung
	case code == rpc.DeadlineExceeded && timeout == Patience/2:
		l.header.outlasted.Add(1)
	}
	if errors.Is(err, rpc.ErrNotSent) {
		return outcomeNotSent
	}
	return outcomeMayHaveRun
}

// Audit checks the ledger, once all clients and servers have ended.
func (l *Ledger) Audit(tb testing.TB) {
	tb.Helper()
	var counts [outcomes]int
	begun := min(l.header.begun.Load(), ledgerEntries-1)
	for id := uint64(1); id <= begun; id++ {
		runs, outcome := l.entries[id].runs.Load(), l.entries[id].outcome.Load()
		counts[outcome]++
		if runs > 1 || outcome == outcomeSucceeded && runs != 1 || outcome == outcomeNotSent && runs != 0 || outcome >= outcomeWrong {
			tb.Errorf("call %d ran %d times, and %s", id, runs, outcomeNames[outcome])
		}
	}
	if n := l.header.damaged.Load(); n > 0 {
		tb.Errorf("%d requests arrived damaged", n)
	}
	if counts[outcomeMayHaveRun] == 0 {
		tb.Error("no fault hit a call")
	}
	tb.Logf("%d calls: %d succeeded, %d were not sent, %d may have run, %d died with their client; a fault outlasted %d",
		begun, counts[outcomeSucceeded], counts[outcomeNotSent], counts[outcomeMayHaveRun], counts[outcomeUnknown], l.header.outlasted.Load())
}
