package stream_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/nettest"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/names"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/stream"
	"github.com/goverbs/goverbs/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func listen(t testing.TB, config stream.Config) *stream.Listener {
	t.Helper()
	_, b := testenv.Devices()
	config.Logger = slog.New(slog.NewTextHandler(t.Output(), nil))
	l := check.Must(stream.Listen(t.Context(), netip.AddrPortFrom(b.IPv4, 0).String(), config))
	t.Cleanup(func() { l.Close() })
	return l
}

// across makes a dial cross the wire.
func across(config stream.Config) stream.Config {
	a, _ := testenv.Devices()
	config.CM.Source = a.IPv4
	return config
}

func connect(t testing.TB, l *stream.Listener, config stream.Config) (client, server *stream.Conn) {
	t.Helper()
	client = check.Must(stream.Dial(t.Context(), l.Addr().String(), across(config)))
	server = check.Must(l.Accept()).(*stream.Conn)
	t.Cleanup(func() { client.Close(); server.Close() })
	return client, server
}

func pair(t testing.TB, config stream.Config) (client, server *stream.Conn) {
	t.Helper()
	return connect(t, listen(t, config), config)
}

func random(size int) []byte {
	data := make([]byte, size)
	check.Must(rand.Read(data))
	return data
}

// exchange sends size bytes each way at once, in writes of every size up to
// twice the default buffer, and ends each direction with CloseWrite.
func exchange(t *testing.T, a, b *stream.Conn, size int) {
	t.Helper()
	var running sync.WaitGroup
	for from, to := range map[*stream.Conn]*stream.Conn{a: b, b: a} {
		data := random(size)
		running.Go(func() {
			for rest, n := data, 1; len(rest) > 0; n = n*3%(512<<10) + 1 {
				written, err := from.Write(rest[:min(n, len(rest))])
				rest = rest[written:]
				if err != nil {
					t.Error(err)
					break
				}
			}
			if err := from.CloseWrite(); err != nil {
				t.Error(err)
			}
		})
		running.Go(func() {
			if got, err := io.ReadAll(to); err != nil || !bytes.Equal(got, data) {
				t.Errorf("%d of %d bytes arrived, or they differ: %v", len(got), size, err)
			}
		})
	}
	running.Wait()
}

func TestConn(t *testing.T) {
	testenv.CheckLeaks(t)
	l := listen(t, stream.Config{})
	nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
		client, server := connect(t, l, stream.Config{})
		return client, server, func() { client.Close(); server.Close() }, nil
	})
}

func TestBothWaysWithUnequalBuffers(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	rnr := a.Counter(t, "rcvd_rnr_err") + b.Counter(t, "rcvd_rnr_err")
	for _, sizes := range [][2]int{{0, 0}, {4097, 1 << 20}, {1 << 20, 10_000}} {
		client, server := connect(t, listen(t, stream.Config{BufferSize: sizes[0]}), stream.Config{BufferSize: sizes[1]})
		exchange(t, client, server, 600_000)
		check.OK(t, errors.Join(client.Close(), server.Close()))
		if testing.Short() {
			break
		}
	}
	if now := a.Counter(t, "rcvd_rnr_err") + b.Counter(t, "rcvd_rnr_err"); now != rnr {
		t.Errorf("%d messages found no receive", now-rnr)
	}
}

func TestLoss(t *testing.T) {
	client, server := pair(t, stream.Config{CM: rdmacm.Config{ACKTimeout: 30 * time.Millisecond, Retries: 7}})
	loss := testenv.Impair(t, testenv.Faults{LossPercent: 2})
	exchange(t, client, server, 1<<20)
	loss.Clear()
	if loss.Dropped() == 0 {
		t.Error("no packet was dropped")
	}
}

func TestUnequalMTUs(t *testing.T) {
	_, b := testenv.Devices()
	b.SetMTU(t, 1500)
	client, server := pair(t, stream.Config{})
	exchange(t, client, server, 100_000)
}

func TestWriteWaitsForTheReader(t *testing.T) {
	const size = 8 << 10
	client, server := pair(t, stream.Config{BufferSize: size})
	data := random(2 * size)
	// Far more writes than there are receives, and nobody reads.
	for i := 0; i < size; i += 16 {
		check.Must(client.Write(data[i : i+16]))
	}
	check.OK(t, client.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
	if n, err := client.Write(data[size:]); n != 0 || !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Fatalf("a write to a full buffer gave %d, %v", n, err)
	}
	check.OK(t, client.Close())
	if got, err := io.ReadAll(server); err != nil || !bytes.Equal(got, data[:size]) {
		t.Errorf("%d bytes were readable after Close: %v", len(got), err)
	}
}

func TestEndings(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := pair(t, stream.Config{})
	write := func(c *stream.Conn) error { _, err := c.Write([]byte("x")); return err }
	read := func(c *stream.Conn) error { _, err := c.Read(make([]byte, 1)); return err }

	check.OK(t, client.CloseWrite())
	check.Is(t, write(client), syscall.EPIPE)
	check.Is(t, read(server), io.EOF)
	check.OK(t, errors.Join(write(server), read(client)))

	check.OK(t, client.Close())
	check.OK(t, client.Close())
	check.Is(t, read(client), net.ErrClosed)
	check.Is(t, write(client), net.ErrClosed)
	check.Is(t, client.CloseWrite(), net.ErrClosed)
	check.Is(t, client.SetDeadline(time.Now()), net.ErrClosed)
	check.Eventually(t, "a write to a closed peer to fail", func() bool { return errors.Is(write(server), syscall.EPIPE) })
	check.OK(t, server.Close())
}

func TestListenerCloseResetsUnclaimedConnections(t *testing.T) {
	testenv.CheckLeaks(t)
	l := listen(t, stream.Config{})
	client := check.Must(stream.Dial(t.Context(), l.Addr().String(), across(stream.Config{})))
	defer client.Close()
	check.OK(t, l.Close())
	_, err := l.Accept()
	check.Is(t, err, net.ErrClosed)
	_, err = client.Read(make([]byte, 1))
	check.Is(t, err, syscall.ECONNRESET)
}

var greeter = testenv.NewRole("greeter", func(args []string) error {
	c, err := stream.Dial(context.Background(), args[0], across(stream.Config{}))
	if err != nil {
		return err
	}
	check.Must(c.Write([]byte("hello")))
	_, err = c.Read(make([]byte, 1))
	return err
})

func TestKilledPeerIsNoCleanEnd(t *testing.T) {
	l := listen(t, stream.Config{})
	peer := testenv.Start(t, testenv.Command{Role: greeter, Args: []string{l.Addr().String()}, NonRoot: true})
	c := check.Must(l.Accept())
	defer c.Close()
	check.Must(io.ReadFull(c, make([]byte, 1)))
	peer.Signal(syscall.SIGKILL)
	got, err := io.ReadAll(c)
	check.Is(t, err, syscall.ECONNRESET)
	if string(got) != "ello" {
		t.Errorf("got %q before the error", got)
	}
}

// printer greets, and prints what it then reads.
var printer = testenv.NewRole("printer", func(args []string) error {
	c := check.Must(stream.Dial(context.Background(), args[0], across(stream.Config{})))
	check.Must(c.Write([]byte("h")))
	data, err := io.ReadAll(c)
	fmt.Printf("%x", data)
	return errors.Join(err, c.Close())
})

func TestSmallWritesToAStoppedProcessAllArrive(t *testing.T) {
	l := listen(t, stream.Config{})
	peer := testenv.Start(t, testenv.Command{Role: printer, Args: []string{l.Addr().String()}})
	c := check.Must(l.Accept())
	defer c.Close()
	check.Must(io.ReadFull(c, make([]byte, 1)))
	peer.Signal(syscall.SIGSTOP)
	check.Eventually(t, "the peer to stop", func() bool {
		return bytes.Contains(check.Must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", peer.Pid()))), []byte(") T "))
	})
	data := random(16_000)
	for chunk := range slices.Chunk(data, 100) {
		check.Must(c.Write(chunk))
	}
	check.OK(t, c.(*stream.Conn).CloseWrite())
	check.OK(t, c.Close())
	peer.Signal(syscall.SIGCONT)
	if result := peer.Wait(); result.Status != 0 || result.Stdout != fmt.Sprintf("%x", data) {
		t.Errorf("%d of %d bytes arrived, or they differ: %s", len(result.Stdout)/2, len(data), result.Stderr)
	}
}

func TestDialTriesEachAddressOfAName(t *testing.T) {
	a, b := testenv.Devices()
	l := listen(t, stream.Config{})
	address := fmt.Sprintf("%s:%d", names.Serve(t, a.IPv4, b.IPv4), l.Addr().(stream.Addr).AddrPort.Port())
	c, err := stream.Dial(t.Context(), address, across(stream.Config{}))
	check.OK(t, err)
	check.OK(t, c.Close())
}

func TestAcceptFailsOnceTheAddressIsGone(t *testing.T) {
	_, b := testenv.Devices()
	floating := netip.MustParseAddr("192.0.2.77")
	b.AddAddr(t, floating)
	l := check.Must(stream.Listen(t.Context(), floating.String()+":0", stream.Config{CM: rdmacm.Config{RebindTimeout: time.Millisecond}}))
	defer l.Close()
	b.RemoveAddr(t, floating)
	_, err := l.Accept()
	check.Is(t, err, rdmacm.ErrAddrChanged)
}

func TestSettingTheClockExpiresNoDeadline(t *testing.T) {
	if os.Getenv("GOVERBS_DEVICE") != "" {
		t.Skip("it sets the clock, so it runs only in a guest")
	}
	step := func(by time.Duration) {
		check.OK(t, syscall.Settimeofday(new(syscall.NsecToTimeval(time.Now().Add(by).UnixNano()))))
	}
	client, server := pair(t, stream.Config{})
	check.OK(t, client.SetDeadline(time.Now().Add(time.Hour)))
	check.OK(t, server.SetDeadline(time.Now().Add(time.Hour).Round(0))) // without a monotonic reading
	step(2 * time.Hour)
	defer step(-2 * time.Hour)
	exchange(t, client, server, 100_000)
}

func TestMemlockLimitIsExplained(t *testing.T) {
	l := listen(t, stream.Config{})
	result := testenv.Start(t, testenv.Command{Role: greeter, Args: []string{l.Addr().String()}, NonRoot: true, Memlock: 16 << 10}).Wait()
	if result.Status != 1 || !strings.Contains(result.Stderr, "ulimit") {
		t.Errorf("got %+v", result)
	}
}

func TestCutWire(t *testing.T) {
	config := stream.Config{KeepAlive: 50 * time.Millisecond, CM: rdmacm.Config{ACKTimeout: 60 * time.Millisecond, Retries: 3}}
	client, server := pair(t, config)
	loss := testenv.Impair(t, testenv.Faults{LossPercent: 100})
	check.Must(client.Write([]byte("lost")))
	_, err := server.Read(make([]byte, 1))
	check.Is(t, err, syscall.ECONNRESET)
	if err := client.Close(); err == nil || !strings.Contains(err.Error(), "last 4 bytes") {
		t.Errorf("Close gave %v", err)
	}
	if loss.Dropped() == 0 {
		t.Error("no packet was dropped")
	}
}

func TestLingerBoundsClose(t *testing.T) {
	client, _ := pair(t, stream.Config{Linger: 50 * time.Millisecond, CM: rdmacm.Config{ACKTimeout: time.Hour}})
	testenv.Impair(t, testenv.Faults{LossPercent: 100})
	check.Must(client.Write([]byte("lost")))
	check.Is(t, client.Close(), os.ErrDeadlineExceeded)
}

func TestBadBufferSize(t *testing.T) {
	for _, size := range []int{-1, 4095, 1<<30 + 1} {
		_, dialErr := stream.Dial(t.Context(), "localhost:1", stream.Config{BufferSize: size})
		_, listenErr := stream.Listen(t.Context(), ":0", stream.Config{BufferSize: size})
		for _, err := range []error{dialErr, listenErr} {
			if err == nil || !strings.Contains(err.Error(), "BufferSize") {
				t.Errorf("size %d gave %v", size, err)
			}
		}
	}
}

func TestExample(t *testing.T) {
	if out := testenv.Run(t, testenv.Command{Path: testenv.Build(t, "../../examples/stream")}).Stdout; out != "200 OK: hello over rdma\n" {
		t.Errorf("the example printed %q", out)
	}
}
