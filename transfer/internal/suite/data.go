package suite

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/transfer"
)

// Run runs every test, each with the ends that prepare returns.
func Run(t *testing.T, prepare func(*testing.T) Ends) {
	for _, test := range []struct {
		name string
		run  func(*testing.T, Ends)
	}{
		{"ScatteredItems", testScatteredItems},
		{"Notifications", testNotifications},
		{"InvalidItems", testInvalidItems},
		{"ReadOnlyMapping", testReadOnlyMapping},
		{"SmallBatchPassesLarge", testSmallBatchPassesLarge},
		{"Cancel", testCancel},
		{"CloseUnderBatches", testCloseUnderBatches},
		{"Revoke", testRevoke},
		{"EarlierRun", testEarlierRun},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(t, prepare(t)) })
	}
}

// Items of all sizes move between several regions and parts, and no other byte
// changes.
func testScatteredItems(t *testing.T, ends Ends) {
	const size, margin = 700_000, 1001
	ends.Holder.QueuePairs = 2
	owner, holder := Open(t, ends.Owner), Open(t, ends.Holder)
	owned := Random(t, owner, 2*size+3*margin, ReadWrite)
	starts := []int{2*margin + size, margin}
	parts := []transfer.Part{owned.Part(starts[0], size), owned.Part(starts[1], size)}
	remote := Connect(t, holder, Export(t, owner, ReadWrite, parts...).String())
	if got := remote.Sizes(); !slices.Equal(got, []int{size, size}) || remote.Access() != ReadWrite {
		t.Fatalf("the ticket has the parts %v, and %v", got, remote.Access())
	}
	// The first is on the Go heap, and the second is registered by its first batch.
	heap := make([]byte, size)
	Scramble(heap)
	locals := []*transfer.Region{check.Must(holder.Register(heap, transfer.Local)), Random(t, holder, size, transfer.RemoteRead)}

	random := rand.New(rand.NewPCG(1, 2))
	var items []transfer.Item
	for part, local := range locals {
		for at := 0; at < size; {
			length := min(size-at, []int{0, 1, 63, 700, 4096}[random.IntN(5)])
			if at == 0 {
				length = 530_000 // more than a chain
			}
			items = append(items, transfer.Item{Local: local, LocalOffset: size - at - length, Part: part, RemoteOffset: at, Length: length})
			at += length + random.IntN(3)
		}
	}
	random.Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })

	for _, op := range []transfer.Op{transfer.Write, transfer.Read} {
		Scramble(owned.Bytes())
		wantOwned := slices.Clone(owned.Bytes())
		wantLocal := [][]byte{slices.Clone(locals[0].Bytes()), slices.Clone(locals[1].Bytes())}
		for _, item := range items {
			here := wantLocal[item.Part][item.LocalOffset:][:item.Length]
			there := wantOwned[starts[item.Part]+item.RemoteOffset:][:item.Length]
			if op == transfer.Write {
				copy(there, here)
			} else {
				copy(here, there)
			}
		}
		check.OK(t, remote.Do(t.Context(), &transfer.Batch{Op: op, Items: items}))
		Same(t, "in the owner's memory", owned.Bytes(), wantOwned)
		Same(t, "in the first local region", locals[0].Bytes(), wantLocal[0])
		Same(t, "in the second local region", locals[1].Bytes(), wantLocal[1])
	}
	check.OK(t, remote.Read(t.Context()))
	check.OK(t, remote.Write(t.Context(), transfer.Item{Local: locals[0], LocalOffset: size, RemoteOffset: size}))
}

func testNotifications(t *testing.T, ends Ends) {
	const batches, share = 12, 150_000
	ends.Holder.QueuePairs = 2
	r := NewRig(t, ends, batches*share)
	all := make([]transfer.Batch, batches)
	for i := range all {
		item := transfer.Item{Local: r.Local, LocalOffset: i * share, RemoteOffset: i * share, Length: share}
		all[i] = transfer.Batch{Op: transfer.Write, Items: []transfer.Item{item}, Notification: binary.BigEndian.AppendUint16(nil, uint16(i))}
		r.Remote.Go(t.Context(), &all[i])
	}
	seen := map[int]bool{}
	for range batches {
		message, err := r.Ticket.Receive(t.Context())
		check.OK(t, err)
		i := int(binary.BigEndian.Uint16(message))
		Same(t, "when the notification came", r.Owned.Bytes()[i*share:][:share], r.Local.Bytes()[i*share:][:share])
		seen[i] = true
	}
	for i := range all {
		<-all[i].Done()
		check.OK(t, all[i].Wait())
	}

	// A notification needs no items, and outlives its ticket.
	longest := bytes.Repeat([]byte{0xff}, transfer.MaxNotification)
	check.OK(t, r.Remote.Do(t.Context(), &transfer.Batch{Op: transfer.Read, Notification: longest}))
	check.OK(t, r.Ticket.Revoke())
	message, err := r.Ticket.Receive(t.Context())
	if err != nil || len(seen) != batches || !bytes.Equal(message, longest) {
		t.Fatalf("after %d different notifications came one of %d bytes, and %v", len(seen), len(message), err)
	}
	_, err = r.Ticket.Receive(t.Context())
	check.Is(t, err, transfer.ErrRevoked)
}

func testInvalidItems(t *testing.T, ends Ends) {
	const size = 8192
	r := NewRig(t, ends, size)
	before := slices.Clone(r.Owned.Bytes())
	for says, bad := range map[string]transfer.Item{
		"in a remote part of 8192":  {Local: r.Local, RemoteOffset: size, Length: 1},
		"in a local region of 8192": {Local: r.Local, LocalOffset: 1, Length: size},
		"1 bytes at -1":             {Local: r.Local, RemoteOffset: -1, Length: 1},
		"-1 bytes":                  {Local: r.Local, Length: -1},
		"at 9223372036854775807":    {Local: r.Local, RemoteOffset: math.MaxInt, Length: 2},
		"4294967297 bytes":          {Local: r.Local, Length: 1<<32 + 1},
		"names part 1":              {Local: r.Local, Part: 1, Length: 1},
		"names part -1":             {Local: r.Local, Part: -1, Length: 1},
		"no local region":           {Length: 1},
		"of this engine":            {Local: r.Owned, Length: 1},
	} {
		batch := transfer.Batch{Op: transfer.Write, Items: []transfer.Item{r.Whole(), bad}, Notification: []byte("never")}
		check.Is(t, r.Remote.Do(t.Context(), &batch), transfer.ErrInvalid, "item 1", says)
		check.Is(t, batch.Err(0), transfer.ErrSkipped)
		check.Is(t, batch.Err(1), transfer.ErrInvalid, says)
	}
	check.Is(t, r.Remote.Do(t.Context(), &transfer.Batch{Items: []transfer.Item{r.Whole()}}), transfer.ErrInvalid, "Read or Write")

	for op, access := range map[transfer.Op]transfer.Access{transfer.Write: transfer.RemoteRead, transfer.Read: transfer.RemoteWrite} {
		narrow := Connect(t, r.Holder, Export(t, r.Owner, access, r.Owned.All()).String())
		err := narrow.Do(t.Context(), &transfer.Batch{Op: op, Items: []transfer.Item{r.Whole()}})
		check.Is(t, err, transfer.ErrInvalid, "allows only "+access.String())
	}
	if moved, _ := Totals(r.Remote); moved != 0 {
		t.Errorf("%d bytes were sent", moved)
	}
	Same(t, "after the refusals", r.Owned.Bytes(), before)
	r.RoundTrip(t)
}

func testReadOnlyMapping(t *testing.T, ends Ends) {
	const size = 3 * 4096
	r := NewRig(t, ends, size)
	content, name := make([]byte, size), filepath.Join(t.TempDir(), "checkpoint")
	Scramble(content)
	check.OK(t, os.WriteFile(name, content, 0o600))
	file := check.Must(os.Open(name))
	defer file.Close()
	mapped := check.Must(unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ, unix.MAP_PRIVATE))
	defer func() { check.OK(t, unix.Munmap(mapped)) }()

	exported := check.Must(r.Owner.Register(mapped, transfer.ReadOnly|transfer.RemoteRead))
	defer exported.Close()
	remote := Connect(t, r.Holder, Export(t, r.Owner, transfer.RemoteRead, exported.All()).String())
	check.OK(t, remote.Read(t.Context(), r.Whole()))
	Same(t, "after reading the file", r.Local.Bytes(), content)

	source := check.Must(r.Holder.Register(mapped, transfer.ReadOnly))
	defer source.Close()
	check.OK(t, r.Remote.Write(t.Context(), transfer.Item{Local: source, Length: size}))
	Same(t, "after writing the file", r.Owned.Bytes(), content)
	check.Is(t, r.Remote.Read(t.Context(), transfer.Item{Local: source, Length: size}), transfer.ErrInvalid, "ReadOnly")

	if !ends.Holder.TCP {
		_, err := r.Holder.Register(mapped, transfer.Local)
		check.Says(t, err, "needs the flag ReadOnly")
	}
}

func testSmallBatchPassesLarge(t *testing.T, ends Ends) {
	const size = 1 << 20
	r := NewRig(t, ends, size+1)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	large := Endless(t, ctx, r.Remote, transfer.Read, transfer.Item{Local: r.Local, Length: size})
	check.OK(t, r.Remote.Write(t.Context(), transfer.Item{Local: r.Local, LocalOffset: size, RemoteOffset: size, Length: 1}))
	cancel()
	check.Is(t, large.Wait(), context.Canceled)
}

// A cancelled batch says truly which items are done, and moves nothing later.
func testCancel(t *testing.T, ends Ends) {
	const blocks, block, tail = 100, 8192, 1 << 20
	r := NewRig(t, ends, blocks*block+tail)
	for _, op := range []transfer.Op{transfer.Read, transfer.Write} {
		Scramble(r.Owned.Bytes())
		items := make([]transfer.Item, blocks)
		for i := range items {
			items[i] = transfer.Item{Local: r.Local, LocalOffset: tail + i*block, RemoteOffset: tail + i*block, Length: block}
		}
		ctx, cancel := context.WithCancel(t.Context())
		batch := Endless(t, ctx, r.Remote, op, transfer.Item{Local: r.Local, Length: tail}, items...)
		cancel()
		check.Is(t, batch.Wait(), context.Canceled)
		check.Is(t, batch.Err(len(batch.Items)-1), context.Canceled)
		for i, item := range items {
			if err := batch.Err(i); err == nil {
				Same(t, "in an item that succeeded", r.Local.Bytes()[item.LocalOffset:][:block], r.Owned.Bytes()[item.RemoteOffset:][:block])
			} else if !errors.Is(err, context.Canceled) {
				t.Fatal(err)
			}
		}
		r.checkStill(t)
	}
}

// checkStill fails if bytes move that no batch asks for.
func (r *Rig) checkStill(t *testing.T) {
	t.Helper()
	Scramble(r.Local.Bytes())
	Scramble(r.Owned.Bytes())
	local, owned := slices.Clone(r.Local.Bytes()), slices.Clone(r.Owned.Bytes())
	// A new connection takes longer than anything that was on its way.
	other := Random(t, r.Owner, 1, ReadWrite)
	check.OK(t, Connect(t, r.Holder, Export(t, r.Owner, ReadWrite, other.All()).String()).Close())
	Same(t, "later, in local memory", r.Local.Bytes(), local)
	Same(t, "later, in the owner's memory", r.Owned.Bytes(), owned)
}
