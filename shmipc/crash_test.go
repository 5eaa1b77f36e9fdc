//go:build linux

package shmipc

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

// A server of the load has these ids above its base.
const (
	idChecked = iota // answers with its input inverted, if that is whole
	idStuck          // returns when its context ends
)

func checked(_ context.Context, in, out []byte) (int, error) {
	body := in[4:]
	whole := func() bool { return binary.LittleEndian.Uint32(in) == crc32.ChecksumIEEE(body) }
	before := whole()
	if body[0] == 0 {
		time.Sleep(time.Millisecond) // long enough for its client to die meanwhile
	}
	invert(out, in)
	// The client may be gone, and then only an exit reports this.
	if !before || !whole() {
		panic(errors.Join(errors.New("an input changed under its handler"), syscall.Kill(os.Getpid(), syscall.SIGABRT)))
	}
	return len(in), nil
}

func invert(dst, src []byte) {
	for i, b := range src {
		dst[i] = ^b
	}
}

func stuckUntilCanceled(ctx context.Context, _, _ []byte) (int, error) {
	<-ctx.Done()
	return 0, ctx.Err()
}

func serveLoad(s *Segment, base uint32) error {
	return errors.Join(s.Register(base+idChecked, checked), s.Register(base+idStuck, stuckUntilCanceled))
}

type tally struct{ answered, died atomic.Int64 }

// load makes random batches until ctx ends, and fails on a wrong reply or a hang.
func (t *tally) load(ctx context.Context, s *Segment, bases []uint32, seed uint64) error {
	source := rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)})
	random := rand.New(source)
	for ctx.Err() == nil {
		calls := make([]Call, 1+random.IntN(2)*random.IntN(4))
		for i := range calls {
			in := make([]byte, 5+random.IntN([]int{100, 100, 3000, 12000}[random.IntN(4)]))
			_, _ = source.Read(in) // never fails
			binary.LittleEndian.PutUint32(in, crc32.ChecksumIEEE(in[4:]))
			calls[i] = Call{ID: bases[random.IntN(len(bases))] + idChecked, Input: in, Output: make([]byte, len(in))}
		}
		callCtx, cancel := context.WithCancel(ctx)
		if random.IntN(8) == 0 {
			time.AfterFunc(time.Duration(random.IntN(300))*time.Microsecond, cancel)
		}
		if c := &calls[0]; len(calls) == 1 {
			c.N, c.Err = s.Call(callCtx, c.ID, c.Input, c.Output)
		} else {
			_ = s.CallBatch(callCtx, calls) // each call has its own
		}
		cancel()
		for _, c := range calls {
			invert(c.Output, c.Output)
			switch {
			case c.Err == nil && c.N == len(c.Input) && bytes.Equal(c.Input, c.Output):
				t.answered.Add(1)
			case errors.Is(c.Err, ErrPeerDied):
				t.died.Add(1)
			case errors.Is(c.Err, ErrUnknownID):
				time.Sleep(time.Millisecond)
			case !errors.Is(c.Err, context.Canceled):
				return errors.Join(fmt.Errorf("a wrong reply to %d bytes", len(c.Input)), c.Err)
			}
		}
	}
	return nil
}

// startLoad runs load in three goroutines until stop.
func (t *tally) startLoad(s *Segment, bases []uint32, seed uint64, failed func(error)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	for i := range uint64(3) {
		wg.Go(func() {
			if err := t.load(ctx, s, bases, 4*seed+i); err != nil {
				failed(err)
			}
		})
	}
	return func() { cancel(); wg.Wait() }
}

func withSegment(f func(*Segment, role) error) func(role) error {
	return func(r role) error {
		s, err := Open(context.Background(), testName, r.Config)
		if err != nil {
			return err
		}
		return errors.Join(f(s, r), s.Close())
	}
}

func init() {
	roles["server"] = withSegment(func(s *Segment, r role) error {
		if err := serveLoad(s, r.Base); err != nil {
			return err
		}
		readyUntilEOF()
		return nil
	})
	roles["client"] = withSegment(func(s *Segment, r role) error {
		defer new(tally).startLoad(s, r.Bases, r.Seed, func(err error) { panic(err) })()
		readyUntilEOF()
		return nil
	})
	roles["stuck-client"] = withSegment(func(s *Segment, r role) error {
		callAsync(context.Background(), s, r.Base, 5000)
		readyUntilEOF()
		return nil
	})
	roles["every-step"] = withSegment(everyStep)
}

// everyStep passes each step of the protocol: as a client, as a server of the
// parent's load, and by reclaiming a member that holds a node and blocks.
func everyStep(s *Segment, r role) error {
	var served atomic.Int32
	err := s.Register(r.Base+idChecked, func(ctx context.Context, in, out []byte) (int, error) {
		served.Add(1)
		return checked(ctx, in, out)
	})
	if err != nil {
		return err
	}
	var t tally
	stop := t.startLoad(s, r.Bases, r.Seed, func(err error) { panic(err) })
	for served.Load() < 10 || t.answered.Load() < 30 {
		time.Sleep(time.Millisecond)
	}
	stop()
	for wait := time.Millisecond; (r.Step == stepAbandoned || r.Step == stepAsleep) && !stepPassed.Load(); wait *= 2 {
		ctx, cancel := context.WithCancel(context.Background())
		time.AfterFunc(wait, cancel)
		_, _ = s.Call(ctx, r.Bases[0]+idStuck, make([]byte, 5000), nil) // it is cancelled
	}
	// A member that took something and lost its lock is a dead one.
	for i := range s.members {
		if ghost := newMemberID(s.joins().Add(1), i); r.Step >= stepMarkedGone && s.holdAsGhost(ghost) {
			s.retire(ghost)
			break
		}
	}
	return s.Withdraw(r.Base + idChecked)
}

func (s *Segment) holdAsGhost(ghost memberID) bool {
	if locked, _ := s.file.lock(syscall.F_WRLCK, int64(ghost)); !locked || !s.members[ghost.index()].entry.CompareAndSwap(0, uint64(ghost)) {
		return false
	}
	s.nodeMap.takeOne(ghost, 0)
	s.dataMap.take(ghost, 3, 0, 0)
	return s.file.unlock(int64(ghost), 1) == nil
}

func (c *child) stopped() bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", c.cmd.Process.Pid))
	return err == nil && strings.Contains(string(stat), ") T ")
}

func (c *child) stop() {
	check.OK(c.tb, c.cmd.Process.Signal(syscall.SIGSTOP))
	check.Eventually(c.tb, "the child stops", c.stopped)
}

func (t *tally) wantProgress(tb testing.TB) {
	tb.Helper()
	start := t.answered.Load()
	check.Eventually(tb, "calls are answered", func() bool { return t.answered.Load() > start+20 })
}

// atEachStep has a process send itself a signal at each step of the protocol,
// while the parent calls it and serves it.
func atEachStep(t *testing.T, signal syscall.Signal, then func(*testing.T, *child, *Segment)) {
	for at := stepLocked; at < stepCount; at++ {
		t.Run(fmt.Sprint("step", at), func(t *testing.T) {
			t.Parallel()
			cfg := testConfig(t, small)
			s := mustOpen(t, cfg)
			check.OK(t, serveLoad(s, 100))
			stop := sync.OnceFunc(new(tally).startLoad(s, []uint32{200}, uint64(at), func(err error) { t.Error(err) }))
			defer stop()
			victim := spawn(t, role{Name: "every-step", Config: cfg, Base: 200, Bases: []uint32{100}, Signal: signal, Step: at})
			then(t, victim, s)
			stop()
			wantAllFree(t, s, 1)
			check.OK(t, s.Register(200, echo))
			mustEcho(t, s, 200)
		})
	}
}

func TestKillAtEachStep(t *testing.T) {
	atEachStep(t, syscall.SIGKILL, func(t *testing.T, victim *child, _ *Segment) {
		receive(t, victim.ended)
		if !victim.killed() {
			t.Fatalf("the step was never reached: %v", victim.cmd.ProcessState)
		}
	})
}

func TestStopAtEachStep(t *testing.T) {
	atEachStep(t, syscall.SIGSTOP, func(t *testing.T, victim *child, s *Segment) {
		check.Eventually(t, "the child stops", victim.stopped)
		// Others join, register, call and leave, and none takes it for dead.
		other := mustOpen(t, s.cfg)
		check.OK(t, serveLoad(other, 300))
		var bystanders tally
		stop := bystanders.startLoad(other, []uint32{100, 300}, 1, func(err error) { t.Error(err) })
		defer other.Close()
		defer stop()
		bystanders.wantProgress(t)
		s.reap()
		check.OK(t, victim.cmd.Process.Signal(syscall.SIGCONT))
		victim.finish()
	})
}

func TestKillWhileCreating(t *testing.T) {
	for _, at := range []protocolStep{stepSized, stepFormatted, stepLocked, stepJoined, stepRegistered} {
		cfg := testConfig(t, small)
		victim := spawn(t, role{Name: "server", Config: cfg, Signal: syscall.SIGKILL, Step: at})
		receive(t, victim.ended)
		if !victim.killed() {
			t.Fatalf("step %d was never reached", at)
		}
		s := mustOpen(t, cfg)
		check.OK(t, s.Register(0, echo))
		mustEcho(t, s, 0)
		wantAllFree(t, s, 1)
	}
}

func TestRandomKills(t *testing.T) {
	if testing.Short() {
		randomKills(t, 20)
	} else {
		randomKills(t, 50)
	}
}

func TestSoakRandomKills(t *testing.T) {
	if os.Getenv("GOVERBS_SOAK") == "" {
		t.Skip("set GOVERBS_SOAK=1")
	}
	randomKills(t, 1000)
}

func randomKills(t *testing.T, kills int) {
	cfg := testConfig(t, Geometry{Members: 64, Slots: 32, Nodes: 256, Blocks: 1024, BlockSize: 1024})
	s := mustOpen(t, cfg)
	check.OK(t, serveLoad(s, 100))
	bases := []uint32{100, 200, 300}
	random := rand.New(rand.NewPCG(1, 2))
	start := func(i int) *child {
		if i < 2 {
			return spawn(t, role{Name: "server", Config: cfg, Base: bases[i+1]}).ready()
		}
		return spawn(t, role{Name: "client", Config: cfg, Bases: bases, Seed: random.Uint64()}).ready()
	}
	children := []*child{start(0), start(1), start(2), start(3)}
	var survivor tally
	stop := sync.OnceFunc(survivor.startLoad(s, bases, 0, func(err error) { t.Error(err) }))
	defer stop()
	for range kills {
		time.Sleep(time.Duration(random.IntN(8000)) * time.Microsecond)
		i := random.IntN(len(children))
		children[i].kill()
		if !children[i].killed() {
			t.Fatalf("a child ended by itself: %v", children[i].cmd.ProcessState)
		}
		children[i] = start(i)
		survivor.wantProgress(t)
	}
	stop()
	for _, c := range children {
		c.kill()
		if !c.killed() {
			t.Errorf("a child ended by itself: %v", c.cmd.ProcessState)
		}
	}
	wantAllFree(t, s, 1)
	if survivor.died.Load() == 0 {
		t.Error("no kill struck a call")
	}
	t.Logf("%d kills; the survivor had %d calls answered, and %d lost their server", kills, survivor.answered.Load(), survivor.died.Load())
}

// inNewPIDNamespace makes the child pid 1, as in a container.
func inNewPIDNamespace(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWPID | syscall.CLONE_NEWNS,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
	}
}

func TestServerDeathIsSeenWhateverThePids(t *testing.T) {
	cfg := testConfig(t, small)
	s := mustOpen(t, cfg)
	victim := spawn(t, role{Name: "server", Config: cfg, Base: 100}, inNewPIDNamespace).ready()
	spawn(t, role{Name: "server", Config: cfg, Base: 200}, inNewPIDNamespace).ready()
	doomed, spared := callAsync(t.Context(), s, 100+idStuck, 5000), callAsync(t.Context(), s, 200+idStuck, 0)
	check.Eventually(t, "both servers, each pid 1, are in a call", func() bool {
		o := statusOf(t, s).Owners
		return o[1].PID == 1 && o[2].PID == 1 && o[1].InService == 1 && o[2].InService == 1
	})
	victim.kill()
	killed := time.Now()
	check.Is(t, receive(t, doomed), ErrPeerDied)
	t.Logf("the death was seen after %v", time.Since(killed))
	spawn(t, role{Name: "server", Config: cfg, Base: 100}, inNewPIDNamespace).ready()
	check.Is(t, s.Register(100, echo), ErrRegistered)
	select {
	case err := <-spared:
		t.Errorf("the call to the live server ended: %v", err)
	default:
	}
}

func TestDeadClientsBlocksStayUntilItsHandlerReturns(t *testing.T) {
	cfg := testConfig(t, small)
	s := mustOpen(t, cfg)
	stuck, canceled := newBlocker(t), make(chan struct{})
	check.OK(t, s.Register(1, func(ctx context.Context, in, out []byte) (int, error) {
		context.AfterFunc(ctx, func() { close(canceled) })
		return stuck.handle(ctx, in, out)
	}))
	victim := spawn(t, role{Name: "stuck-client", Config: cfg, Base: 1}).ready()
	receive(t, stuck.entered)
	victim.kill()
	receive(t, canceled)
	s.reap()
	if st := statusOf(t, s); st.BlocksFree != st.BlocksTotal-5 || st.Owners[1].Alive || st.Owners[1].Blocks != 5 {
		t.Errorf("while the handler runs: %+v", st)
	}
	stuck.release()
	wantAllFree(t, s, 1)
}

func TestStoppedServerStallsOnlyItsOwnCalls(t *testing.T) {
	for _, size := range []int{5, 20 * small.BlockSize} {
		cfg := testConfig(t, small)
		spinning := cfg
		spinning.Spin = 100 * time.Millisecond // so that all callers have come before any sleeps
		s := mustOpen(t, spinning)
		check.OK(t, s.Register(1, echo))
		server := spawn(t, role{Name: "server", Config: cfg, Base: 100}).ready()
		server.stop()

		// More callers than the segment has room for.
		in := bytes.Repeat([]byte{1}, size)
		binary.LittleEndian.PutUint32(in, crc32.ChecksumIEEE(in[4:]))
		results := make(chan error, 2*small.Nodes)
		for range cap(results) {
			go func() {
				_, err := s.Call(t.Context(), 100+idChecked, in, make([]byte, size))
				results <- err
			}()
		}
		check.Eventually(t, "callers are held back", s.client.backlogs[1].waiting.Load)
		time.Sleep(livenessPeriod * 3 / 2)
		_, err := s.Call(t.Context(), 1, in, make([]byte, size))
		check.OK(t, err)
		check.Is(t, s.Register(100, echo), ErrRegistered)
		if len(results) != 0 {
			t.Fatalf("a call to the stopped server ended: %v", <-results)
		}
		check.OK(t, server.cmd.Process.Signal(syscall.SIGCONT))
		for range cap(results) {
			check.OK(t, receive(t, results))
		}
	}
}

// Each member has so few calls that it can't tell from its own that the server has stopped.
func TestManyMembersOfAStoppedServerLeaveRoom(t *testing.T) {
	for _, load := range []struct{ members, calls, size int }{{32, 6, 16}, {32, 40, 16}, {126, 1, 1000}} {
		cfg := testConfig(t, Geometry{})
		healthy := mustOpen(t, cfg)
		check.OK(t, healthy.Register(1, echo))
		spawn(t, role{Name: "server", Config: cfg, Base: 100}).ready().stop()
		cfg.Timeout = -1
		var members []*Segment
		for range load.members {
			members = append(members, mustOpen(t, cfg))
		}
		heldBack := false
		for range load.calls {
			for _, m := range members {
				callAsync(t.Context(), m, 100+idStuck, load.size)
			}
		}
		for _, m := range members {
			check.Eventually(t, "each member has sent its calls or is held back", func() bool {
				if m.client.backlogs[1].waiting.Load() {
					heldBack = true
					return true
				}
				m.client.mu.Lock()
				defer m.client.mu.Unlock()
				return len(m.client.sleepers) == load.calls
			})
		}
		const large = 1 << 20
		_, err := healthy.Call(t.Context(), 1, make([]byte, large), make([]byte, large))
		check.OK(t, err)
		if st := statusOf(t, healthy); !heldBack || st.NodesFree < st.NodesTotal/2 {
			t.Errorf("%+v: held back: %v; %d nodes are free", load, heldBack, st.NodesFree)
		}
		for _, m := range members {
			check.OK(t, m.Close())
		}
	}
}
