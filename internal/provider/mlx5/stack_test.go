package mlx5_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/tool/conformance"
	"github.com/goverbs/goverbs/internal/tool/inventory"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/multiqp"
	"github.com/goverbs/goverbs/uverbs/work"
)

// cards covers each way in which a card or its kernel can differ.
var cards = map[string]mlx5test.Config{
	"6.12":       {FirstUAR: 1 << 16},
	"6.1":        {Linux61: true},
	"infiniband": {InfiniBand: true},
	"static":     {StaticUARs: true, InlineHeaders: true},
	"no-wc":      {NoWriteCombining: true},
	"cqe-v0":     {CQEVersion0: true, StaticUARs: true, NoWriteCombining: true},
}

func onEachCard(t *testing.T, test func(*testing.T, mlx5test.Config)) {
	for name, config := range cards {
		t.Run(name, func(t *testing.T) { test(t, config) })
	}
}

func TestConformance(t *testing.T) {
	onEachCard(t, func(t *testing.T, config mlx5test.Config) {
		t.Parallel()
		address := check.Must(uverbs.Choose(uverbs.Selector{Device: mlx5test.Attach(t, config).Name}))
		suite := keep(conformance.Open(address, address))(t)
		for _, c := range conformance.Cases() {
			want := conformance.Passed
			if strings.HasPrefix(c.Name, "xrc/") && config.CQEVersion0 {
				want = conformance.NotOffered
			}
			if result := suite.Run(t.Context(), c); result.Outcome != want {
				t.Errorf("%s: %s: %s", c.Name, result.Outcome, result.Detail)
			}
		}
	})
}

func TestMultiQPTransfer(t *testing.T) {
	data := make([]byte, 3<<20+17)
	check.Must(rand.NewChaCha8([32]byte{}).Read(data))
	onEachCard(t, func(t *testing.T, card mlx5test.Config) {
		t.Parallel()
		// Both ends together have more queue pairs than there are BlueFlame registers.
		config := multiqp.Config{Device: uverbs.Selector{Device: mlx5test.Attach(t, card).Name}, QPs: multiqp.MaxQPs, ChunkSize: 4000}
		listener := keep(multiqp.Listen(t.Context(), "127.0.0.1:0", config))(t)
		var echo sync.WaitGroup
		defer echo.Wait()
		echo.Go(func() {
			conn, err := listener.Accept(t.Context())
			if err != nil {
				t.Error(err)
				return
			}
			var got bytes.Buffer
			_, receiveErr := conn.Receive(t.Context(), &got)
			_, sendErr := conn.Send(t.Context(), &got)
			if err := errors.Join(receiveErr, sendErr, conn.Close()); err != nil {
				t.Error(err)
			}
		})
		conn := keep(multiqp.Dial(t.Context(), listener.Addr().String(), config))(t)
		var got bytes.Buffer
		check.Must(conn.Send(t.Context(), bytes.NewReader(data)))
		check.Must(conn.Receive(t.Context(), &got))
		if !bytes.Equal(got.Bytes(), data) {
			t.Errorf("the %d bytes that came back differ from the %d sent", got.Len(), len(data))
		}
		for _, qp := range conn.Stats().QPs {
			if qp.Err != nil || qp.BytesSent == 0 {
				t.Errorf("a queue pair took no part: %+v", qp)
			}
		}
	})
}

// TestCountersWrap posts sends, posts receives and polls each from a goroutine
// of its own, past the card's 16-bit counters, with CQs that have no room to spare.
func TestCountersWrap(t *testing.T) {
	const messages, depth, batch = 1<<16 + 1<<11, 1023, 16
	for _, shared := range []bool{false, true} {
		h := newHost(t, mlx5test.Config{})
		config := uverbs.QPConfig{SendCQ: h.newCQ(depth), RecvCQ: h.newCQ(depth), SendDepth: depth, RecvDepth: depth}
		if shared {
			config.SRQ = check.Must(h.pd.CreateSRQ(uverbs.SRQConfig{Depth: depth}))
		}
		qp := h.connect(config)
		postRecv := qp.PostRecv
		if shared {
			postRecv = config.SRQ.PostRecv
		}
		var all sync.WaitGroup
		postAll := func(post func(id uint64) (int, error)) {
			for id := uint64(0); id < messages && !t.Failed(); {
				n, err := post(id)
				id += uint64(n)
				if errors.Is(err, work.ErrQueueFull) {
					time.Sleep(100 * time.Microsecond)
				} else if err != nil {
					t.Error(err)
				}
			}
		}
		all.Go(func() {
			postAll(func(id uint64) (int, error) { return postRecv([]work.Recv{{ID: id}}) })
		})
		all.Go(func() {
			postAll(func(id uint64) (int, error) {
				request := work.Send{ID: id, Op: work.OpSendImm, Imm: uint32(id)}
				if id%batch == batch-1 {
					request.Flags = work.Signaled
				}
				return qp.PostSend([]work.Send{request})
			})
		})
		for id := uint64(0); id < messages && !t.Failed(); {
			for _, received := range h.succeed(config.RecvCQ, batch) {
				if received.ID != id || received.Imm != uint32(id) {
					t.Errorf("receive %d is %+v", id, received)
				}
				id++
			}
			if sent := h.succeed(config.SendCQ, 1)[0]; sent.ID != id-1 {
				t.Errorf("send %d is %+v", id-1, sent)
			}
		}
		all.Wait()
	}
}

func TestFailureCarriesTheVendorSyndrome(t *testing.T) {
	h := newHost(t, mlx5test.Config{})
	cq := h.newCQ(8)
	qp, remote := h.connect(uverbs.QPConfig{SendCQ: cq}), h.mr.Remote(0, 8)
	check.OK(t, h.mr.SetAccess(uverbs.LocalWrite))
	check.Must(qp.PostSend([]work.Send{{ID: 7, Op: work.OpRead, Local: h.local(8, 8), Remote: remote}}))
	want := work.Completion{ID: 7, Op: work.OpRead, QPN: qp.Number(), Status: work.RemoteAccess, VendorError: mlx5test.VendorError}
	if got := h.wait(cq, 1)[0]; got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestMulticast(t *testing.T) {
	h := newHost(t, mlx5test.Config{})
	cq, group := h.newCQ(8), uverbs.GIDOf(netip.MustParseAddr("239.1.2.3"))
	qp := h.connect(uverbs.QPConfig{Type: uverbs.UD, SendCQ: cq})
	check.OK(t, qp.AttachMulticast(group, 0))
	ah := check.Must(h.pd.CreateAH(uverbs.Path{Port: 1, Global: true, GID: group, HopLimit: 1}))
	check.Must(qp.PostRecv([]work.Recv{{Local: h.local(0, 100)}}))
	check.Must(qp.PostSend([]work.Send{{Op: work.OpSend, Inline: []byte("to all"), Dest: ah.Dest(1<<24-1, 0)}}))
	if got := h.succeed(cq, 1)[0]; string(h.mr.Bytes()[work.GRHSize:got.Length]) != "to all" {
		t.Errorf("got %+v", got)
	}
	check.OK(t, qp.DetachMulticast(group, 0))
}

func TestRemovalAndFailureWakeEveryWaiter(t *testing.T) {
	for name, end := range map[string]func(*mlx5test.Card){"removal": (*mlx5test.Card).Remove, "fatal error": (*mlx5test.Card).Fail} {
		t.Run(name, func(t *testing.T) {
			h := newHost(t, mlx5test.Config{})
			cq, channel := h.newCQ(8), check.Must(h.device.CreateChannel())
			qp := h.connect(uverbs.QPConfig{SendCQ: cq})
			check.Must(qp.PostRecv(make([]work.Recv, 1)))
			woken := make(chan error)
			go func() { _, err := cq.Wait(t.Context(), make([]work.Completion, 1)); woken <- err }()
			go func() { _, err := channel.Next(t.Context()); woken <- err }()
			go func() {
				var err error
				for err == nil {
					_, err = h.device.NextEvent(t.Context())
				}
				woken <- err
			}()
			end(h.card)
			for range 3 {
				check.Is(t, <-woken, uverbs.ErrDeviceRemoved)
			}
			_, err := qp.PostSend(make([]work.Send, 1))
			check.Is(t, err, uverbs.ErrDeviceRemoved)
		})
	}
}

func TestSlowDestructionStallsNoOtherQueuePair(t *testing.T) {
	destroying, finish := make(chan struct{}), make(chan struct{})
	var first sync.Once
	h := newHost(t, mlx5test.Config{Intercept: func(command *ioctl.Command) error {
		if command.Object == abi.ObjectQP && command.Method == abi.MethodQPDestroy {
			first.Do(func() { close(destroying); <-finish })
		}
		return nil
	}})
	config := uverbs.QPConfig{SendCQ: h.newCQ(64), SRQ: check.Must(h.pd.CreateSRQ(uverbs.SRQConfig{Depth: 4}))}
	closing, closed := h.connect(config), make(chan error)
	go func() { closed <- closing.Close() }()
	<-destroying

	other := h.connect(config)
	check.Must(config.SRQ.PostRecv([]work.Recv{{ID: 7}}))
	check.Must(other.PostSend([]work.Send{{Op: work.OpSend}}))
	if got := h.succeed(config.SendCQ, 1)[0]; got.ID != 7 || got.QPN != other.Number() {
		t.Errorf("got %+v", got)
	}
	close(finish)
	check.OK(t, <-closed)
}

func TestBindFitsTheShallowestQueue(t *testing.T) {
	h := newHost(t, mlx5test.Config{})
	cq, window := h.newCQ(8), check.Must(h.pd.AllocMW(uverbs.MWType2))
	qp := h.connect(uverbs.QPConfig{SendCQ: cq, SendDepth: 1, SignalAll: true})
	for range 10 {
		remote := check.Must(qp.PostBind(window, uverbs.Bind{Range: h.mr.Local(0, 8), Access: uverbs.RemoteRead}))
		h.succeed(cq, 1)
		check.Must(qp.PostSend([]work.Send{{Op: work.OpInvalidate, Remote: remote}}))
		h.succeed(cq, 1)
	}
}

func TestProbeNamesWhatTheKernelLacks(t *testing.T) {
	check.OK(t, uverbs.Probe(mlx5test.Attach(t, mlx5test.Config{}).Name))
	for text, lacking := range map[string]method{
		"create a context": {abi.ObjectDevice, abi.MethodGetContext},
		"GID table":        {abi.ObjectDevice, abi.MethodQueryGIDTable},
		"create a QP":      {abi.ObjectQP, abi.MethodQPCreate},
	} {
		card := mlx5test.Attach(t, mlx5test.Config{Intercept: func(command *ioctl.Command) error {
			if (method{command.Object, command.Method}) == lacking {
				return unix.EPROTONOSUPPORT
			}
			return nil
		}})
		check.Is(t, uverbs.Probe(card.Name), errors.ErrUnsupported, text, "Linux 5.10")
	}
}

func TestListingSaysThatNoCardHasRunIt(t *testing.T) {
	card, devices := mlx5test.Attach(t, mlx5test.Config{}), check.Must(inventory.List())
	listed := devices[slices.IndexFunc(devices, func(d inventory.Device) bool { return d.Name == card.Name })]
	if listed.Err != nil || listed.Limits.MWs == 0 || !strings.Contains(listed.Note, "has not run on a card") {
		t.Errorf("got %+v", listed)
	}
}
