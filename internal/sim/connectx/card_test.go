package connectx

import (
	"bytes"
	"encoding/binary"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

func TestWrongCommandsAreRefused(t *testing.T) {
	d, _ := newPair(t)
	for name, c := range map[string]struct {
		in   []byte
		want uint64
	}{
		"unknown":         {command(0x7777, nil), ifc.StatusBadOpErr},
		"wrong state":     {command(ifc.CmdInit2RTRQP, fields{numberIn: uint64(d.qp)}), ifc.StatusBadQPStateErr},
		"no such QP":      {command(ifc.CmdDestroyQP, fields{numberIn: 7}), ifc.StatusBadResErr},
		"QP as an SQ":     {command(ifc.CmdDestroySQ, fields{numberIn: uint64(d.qp)}), ifc.StatusBadResErr},
		"CQ in use":       {command(ifc.CmdDestroyCQ, fields{numberIn: uint64(d.cq)}), ifc.StatusBadResStateErr},
		"no such PD":      {d.createQP(fields{qpc(ifc.QPCPD): 99}), ifc.StatusBadResErr},
		"no such UAR":     {d.createQP(fields{qpc(ifc.QPCUARPage): 99}), ifc.StatusBadResErr},
		"record nowhere":  {d.createQP(fields{qpc(ifc.QPCDbrAddr): 1 << 40}), ifc.StatusBadParamErr},
		"too few pages":   {d.createQP(fields{qpc(ifc.QPCLogSQSize): 15}), ifc.StatusBadInpLenErr},
		"receive too big": {d.createQP(fields{qpc(ifc.QPCLogRQStride): 7}), ifc.StatusBadParamErr},
	} {
		if got, _ := d.try(c.in); got != c.want {
			t.Errorf("%s: the status is %#x, want %#x", name, got, c.want)
		}
	}
}

func TestWrongWQEsFail(t *testing.T) {
	const flush = ifc.SyndromeWRFlushErr
	for name, c := range map[string]struct {
		spoil func(wqe []byte)
		want  uint64
	}{
		"nothing":      {func([]byte) {}, 0},
		"opcode":       {func(w []byte) { w[3] = 0x77 }, ifc.SyndromeLocalQPOpErr},
		"index":        {func(w []byte) { w[2]++ }, ifc.SyndromeLocalQPOpErr},
		"size":         {func(w []byte) { w[7] = 1 }, ifc.SyndromeLocalQPOpErr},
		"local key":    {func(w []byte) { w[39]++ }, ifc.SyndromeLocalProtErr},
		"local bound":  {func(w []byte) { w[35]++ }, ifc.SyndromeLocalProtErr},
		"remote key":   {func(w []byte) { w[27]++ }, ifc.SyndromeRemoteAccessErr},
		"remote bound": {func(w []byte) { w[23]++ }, ifc.SyndromeRemoteAccessErr},
	} {
		a, b := newPair(t)
		a.data()[0] = 1
		c.spoil(a.write(ifc.OpcodeRDMAWrite, b.remote(0), a.local(0, dataSize)))
		a.post(ifc.OpcodeNOP)
		want, written := []uint64{c.want, flush}, byte(0)
		if c.want == 0 {
			want[1], written = 0, 1
		}
		if got := a.poll(); !slices.Equal(got, want) || b.data()[0] != written {
			t.Errorf("%s: the syndromes are %#x, want %#x, and the peer has %d", name, got, want, b.data()[0])
		}
	}
}

func TestDoorbellOfAnotherPageIsIgnored(t *testing.T) {
	d, _ := newPair(t)
	w := d.write(ifc.OpcodeNOP)
	d.ring(d.uar+1, 0, w[:8])
	if got := d.poll(); got != nil {
		t.Errorf("there are completions: %#x", got)
	}
	d.ring(d.uar, 0, w[:8])
	if got := d.poll(); len(got) != 1 {
		t.Errorf("with the right page, the completions are %#x", got)
	}
}

func TestBlueFlameMustMatchTheRing(t *testing.T) {
	a, b := newPair(t)
	w := a.write(ifc.OpcodeRDMAWrite, b.remote(0), a.local(0, 8))
	a.ring(a.uar, 0, w[:8])
	a.ring(a.uar, 8, w[8:16])
	if got := a.events(); got != nil {
		t.Fatalf("a true copy gives the events %#x", got)
	}
	a.ring(a.uar, 16, w[8:16])
	if got := a.events(); !slices.Equal(got, []uint64{ifc.EventWQCatasError}) {
		t.Errorf("a false copy gives the events %#x", got)
	}
}

func TestWriteCombiningIsWhatTheKernelTestsFor(t *testing.T) {
	for combining, want := range map[bool]int{false: 0, true: 1} {
		d, _ := newPair(t)
		d.card.WriteCombining = combining
		w := d.write(ifc.OpcodeNOP)
		signaled := slices.Clone(w)
		ifc.WQECtrlSegFmCeSe.Set(w, 0)
		d.ring(d.uar, 0, signaled[:8])
		d.ring(d.uar, 8, signaled[8:])
		if got := len(d.poll()); got != want {
			t.Errorf("with write combining %v there are %d completions", combining, got)
		}
	}
}

func TestOverrunEndsTheCQAndItsQP(t *testing.T) {
	d, _ := newPair(t)
	for range entries {
		d.post(ifc.OpcodeNOP)
	}
	if got := d.events(); got != nil {
		t.Fatalf("a full CQ gives the events %#x", got)
	}
	d.post(ifc.OpcodeNOP)
	if got := d.events(); !slices.Equal(got, []uint64{ifc.EventCQError, ifc.EventWQCatasError}) {
		t.Errorf("the events are %#x", got)
	}
}

func TestTimersCountTheirRetries(t *testing.T) {
	for name, c := range map[string]struct {
		switches Switches
		expiries int
		want     uint64
	}{
		"no receive": {Switches{}, 2, ifc.SyndromeRNRRetryExcErr},
		"no link":    {Switches{Unplugged: true}, 8, ifc.SyndromeTransportRetryExcErr},
		"black hole": {Switches{CableMTU: 200}, 8, ifc.SyndromeTransportRetryExcErr},
		"dead peer":  {Switches{Failed: true}, 8, ifc.SyndromeTransportRetryExcErr},
	} {
		a, b := newPair(t)
		b.set(c.switches)
		a.post(ifc.OpcodeSend, a.local(0, 256))
		expiries := 0
		got := a.poll()
		for ; got == nil && expiries < 20; expiries++ {
			a.settle(pastAnyTimeout)
			got = a.poll()
		}
		if expiries != c.expiries || !slices.Equal(got, []uint64{c.want}) {
			t.Errorf("%s: after %d expiries the syndromes are %#x", name, expiries, got)
		}
	}
}

func (d *driver) set(s Switches) {
	var config [16]byte
	copy(config[:], s.Bytes())
	d.card.Configure(config)
}

// spoil carries some of what a card has sent to another, with faults.
func spoil(random *rand.Rand, from, to *driver) {
	frames := from.sent
	from.sent = nil
	for i := range frames {
		switch n := random.IntN(100); {
		case n < 2:
			continue
		case n < 4:
			to.card.Receive(frames[i])
		case n < 6 && i+1 < len(frames):
			frames[i], frames[i+1] = frames[i+1], frames[i]
		}
		to.card.Receive(frames[i])
	}
	to.settle(0)
}

func TestEachRequestRunsOnceOverABadWire(t *testing.T) {
	const (
		part                           = 20000
		written, read, counter, result = 0, part, 2 * part, 2*part + 8
	)
	var resent uint32
	for seed := range uint64(30) {
		random := rand.New(rand.NewPCG(seed, 0))
		a, b := newPair(t)
		a.set(Switches{UseCable: true})
		b.set(Switches{UseCable: true})
		for round := range uint64(5) {
			size := 1 + random.IntN(part)
			for i := range size {
				a.data()[written+i] = byte(random.Uint32())
			}
			a.post(ifc.OpcodeRDMAWrite, b.remote(written), a.local(written, size))
			a.post(ifc.OpcodeRDMARead, b.remote(written), a.local(read, size))
			a.post(ifc.OpcodeAtomicFA, b.remote(counter), be.AppendUint64(be.AppendUint64(nil, 1), 0), a.local(result, 8))
			a.post(ifc.OpcodeRDMAWrite, b.remote(result), a.local(written, 1))
			var syndromes []uint64
			for len(syndromes) < 4 {
				if len(a.sent) == 0 {
					a.settle(pastAnyTimeout)
				}
				spoil(random, a, b)
				spoil(random, b, a)
				syndromes = append(syndromes, a.poll()...)
			}
			before, after := binary.LittleEndian.Uint64(a.data()[result:]), binary.LittleEndian.Uint64(b.data()[counter:])
			if slices.Max(syndromes) != 0 || before != round || after != round+1 || !bytes.Equal(a.data()[read:][:size], a.data()[written:][:size]) {
				t.Fatalf("seed %d, round %d: the syndromes are %#x, the counter went from %d to %d, or the data differs", seed, round, syndromes, before, after)
			}
		}
		resent += b.card.counters[ifc.CounterDuplicateRequest]
	}
	if resent == 0 {
		t.Error("no request arrived twice")
	}
}

// stillWorks checks that the first card of a pair has survived its guest.
func stillWorks(t *testing.T, a *driver) {
	t.Helper()
	a.settle(pastAnyTimeout)
	a.card.Reset()
	if pd := a.run(command(ifc.CmdAllocPD, nil)); pd != 1 {
		t.Errorf("after a reset, the first PD is %d", pd)
	}
}

func FuzzCommand(f *testing.F) {
	d, _ := newPair(f)
	for _, opcode := range slices.Sorted(maps.Keys(commands)) {
		for _, in := range [][]byte{d.createQP(nil), command(0, fields{numberIn: uint64(d.qp)}), bytes.Repeat([]byte{0xff}, 0x400), make([]byte, 8)} {
			opcodeIn.Set(in, opcode)
			f.Add(in, uint16(len(in)))
		}
	}
	f.Fuzz(func(t *testing.T, in []byte, outSize uint16) {
		a, b := newPair(t)
		a.card.rack.do(func() { a.card.execute(in, make([]byte, outSize)) })
		a.post(ifc.OpcodeRDMAWrite, b.remote(0), a.local(0, 1000))
		b.post(ifc.OpcodeRDMARead, a.remote(0), b.local(0, 1000))
		stillWorks(t, a)
	})
}

// FuzzQueues fills the guest's queues and records with anything, and writes to any register.
func FuzzQueues(f *testing.F) {
	a, b := newPair(f)
	for _, opcode := range append(slices.Sorted(maps.Keys(requestTraits)), ifc.OpcodeUMR, ifc.OpcodeLSO) {
		a.posted = 0
		w := slices.Clone(a.write(opcode, b.remote(0), a.local(0, 8), a.local(0, 8)))
		f.Add(w, a.local(0, 100), uint32(1), uint32(0x18), []byte{0xff, 0xff, 0xff, 0xff})
		w[7] = 12
		f.Add(w, []byte{}, uint32(3), a.uar*uarSize+cqDoorbell, be.AppendUint64(nil, uint64(a.cq)))
	}
	f.Fuzz(func(t *testing.T, sends, receives []byte, posted, register uint32, value []byte) {
		a, b := newPair(t)
		copy(a.memory[sqAddress:cqRecord], sends)
		copy(b.memory[rqAddress:sqAddress], receives)
		be.PutUint32(a.memory[qpRecord+4*sendsPosted:], posted)
		be.PutUint32(b.memory[qpRecord+4*receivesPosted:], posted)
		a.ring(a.uar, 0, be.AppendUint64(nil, uint64(a.qp)<<8))
		a.card.WriteBAR(uint64(register), value)
		a.card.ReadBAR(uint64(register), slices.Clone(value))
		stillWorks(t, a)
	})
}

func TestAbsentPageIsNotAddressZero(t *testing.T) {
	a, b := newPair(t)
	m := b.card.mkeys.items[b.key>>8]
	ifc.MKCAccessMode10.Set(m.context, ifc.AccessModeMTT)
	ifc.MKCLogPageSize.Set(m.context, logAdapterPage)
	m.translation = be.AppendUint64(be.AppendUint64(nil, dataAddress), 0)
	a.post(ifc.OpcodeRDMAWrite, b.remote(0), a.local(0, 8))
	a.post(ifc.OpcodeRDMAWrite, b.remote(1<<logAdapterPage), a.local(0, 8))
	if got := a.poll(); !slices.Equal(got, []uint64{0, ifc.SyndromeRemoteAccessErr}) {
		t.Errorf("the syndromes are %#x", got)
	}
}
