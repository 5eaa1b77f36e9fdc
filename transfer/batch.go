package transfer

import (
	"context"
	"fmt"
)

// Op is the direction of a batch.
type Op uint8

// The directions. A batch with neither is refused.
const (
	// Read moves the owner's bytes into local memory.
	Read Op = 1 + iota
	// Write moves local bytes into the owner's memory.
	Write
)

func (o Op) String() string {
	switch o {
	case Read:
		return "read"
	case Write:
		return "write"
	}
	return fmt.Sprintf("op %d", uint8(o))
}

// An Item is Length bytes to move between local memory and a part of a ticket.
type Item struct {
	Local       *Region
	LocalOffset int
	// Part is the index of one of the ticket's parts. RemoteOffset counts from
	// the start of that part.
	Part         int
	RemoteOffset int
	Length       int
}

// A Batch is a list of reads, or of writes. Its items move in no fixed order, so
// their targets should not overlap. From its start to its end, neither the batch
// nor its items may be changed. After that it may be used again.
type Batch struct {
	Op    Op
	Items []Item
	// Notification, unless it is nil, goes to the owner's [Ticket.Receive] once
	// every item has succeeded. It needs no items, and then either Op will do.
	Notification []byte

	remote *Remote
	work   batchWork

	err     error         // the result
	refused bool          // nothing was sent
	done    chan struct{} // of Go
}

// Read moves the items from the owner's memory into local memory.
func (r *Remote) Read(ctx context.Context, items ...Item) error {
	return r.Do(ctx, &Batch{Op: Read, Items: items})
}

// Write moves the items from local memory into the owner's memory.
func (r *Remote) Write(ctx context.Context, items ...Item) error {
	return r.Do(ctx, &Batch{Op: Write, Items: items})
}

// Do runs a batch, and returns nil if every item succeeded and the notification
// was delivered. [Batch.Err] has each item's result.
//
// When Do returns, for any reason, no device touches the batch's local memory
// and no write of it is on its way. So if ctx ends, Do first waits for what was
// already posted: a moment on a working path, and at most twice
// [Config.Timeout] for a silent owner. The one exception is a write whose error
// matches [ErrUnreachable]: see "No late writes" in docs/guides/transfer.md.
func (r *Remote) Do(ctx context.Context, b *Batch) error {
	b.done = nil
	if r.start(ctx, b) {
		r.finish(ctx, b)
	}
	return b.err
}

// Go starts a batch and returns at once; [Batch.Wait] gives the result. The
// context covers the whole batch.
func (r *Remote) Go(ctx context.Context, b *Batch) {
	done := make(chan struct{})
	b.done = done
	if !r.start(ctx, b) {
		close(done)
		return
	}
	go func() {
		r.finish(ctx, b)
		close(done)
	}()
}

// Done returns a channel that is closed when a batch started by [Remote.Go] has
// ended. For any other batch it returns nil.
func (b *Batch) Done() <-chan struct{} { return b.done }

// Wait waits for the end of the batch, and returns what [Remote.Do] would.
func (b *Batch) Wait() error {
	if b.done != nil {
		<-b.done
	}
	return b.err
}

// Err returns the result of item i of a batch that has ended. After a failure,
// any of the item's bytes may or may not have moved.
func (b *Batch) Err(i int) error {
	switch {
	case b.refused:
		return b.refusalOf(i)
	case b.work.unfinished != nil && b.work.unfinished[i]:
		return b.err
	}
	return nil
}

func (b *Batch) refusalOf(i int) error {
	if !b.work.badItem {
		return b.err
	}
	if err := b.remote.checkItem(b.Op, i, &b.Items[i]); err != nil {
		return failure(b.Op.String(), err)
	}
	return failure(b.Op.String(), ErrSkipped)
}

// start checks a batch and queues it. If it returns false, the batch has ended.
func (r *Remote) start(ctx context.Context, b *Batch) bool {
	if b.work.active {
		panic("transfer: a Batch was started again before it had ended")
	}
	b.remote = r
	b.work.reset()
	err := r.check(ctx, b)
	if err == nil {
		err = r.enqueue(b)
	}
	b.refused = err != nil
	b.err = failure(b.Op.String(), err)
	return err == nil
}

func (r *Remote) finish(ctx context.Context, b *Batch) {
	select {
	case <-b.work.ended:
	case <-ctx.Done():
		r.abort(b, context.Cause(ctx))
		<-b.work.ended
	}
	if b.work.unfinished != nil {
		b.err = failure(b.Op.String(), b.work.cause)
	} else if b.Notification != nil {
		b.err = failure("the data is in place, but the notification may not have arrived", r.notify(ctx, b.Notification))
	}
}

func (r *Remote) check(ctx context.Context, b *Batch) error {
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case b.Op != Read && b.Op != Write:
		return invalidf("Op must be Read or Write")
	case len(b.Items) > MaxItems:
		return limitf("a batch has at most %d items, not %d", MaxItems, len(b.Items))
	case len(b.Notification) > MaxNotification:
		return limitf("a notification has at most %d bytes, not %d", MaxNotification, len(b.Notification))
	case b.Op == Read && r.access&RemoteRead == 0, b.Op == Write && r.access&RemoteWrite == 0:
		if len(b.Items) > 0 {
			return invalidf("the ticket allows only %v", r.access)
		}
	}
	if err := r.checkItems(b); err != nil {
		b.work.badItem = true
		return err
	}
	for _, region := range b.work.regions {
		if !region.local.ready.Load() {
			if err := region.registerLocally(); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkItems also lists the batch's regions. Most items have the region and the
// part of the one before, and need only their bounds checked.
func (r *Remote) checkItems(b *Batch) error {
	var region *Region
	var part, localSize, remoteSize int
	for i := range b.Items {
		item := &b.Items[i]
		if item.Local == region && region != nil && item.Part == part &&
			within(item.LocalOffset, item.Length, localSize) && within(item.RemoteOffset, item.Length, remoteSize) {
			continue
		}
		if err := r.checkItem(b.Op, i, item); err != nil {
			return err
		}
		if item.Local != region {
			b.work.regions = append(b.work.regions, item.Local)
		}
		region, localSize = item.Local, item.Local.size
		part, remoteSize = item.Part, r.sizes[item.Part]
	}
	return nil
}

func (r *Remote) checkItem(op Op, i int, item *Item) error {
	switch local := item.Local; {
	case local == nil || local.engine != r.engine:
		return invalidf("item %d has no local region of this engine", i)
	case local.closed.Load():
		return fmt.Errorf("item %d: %w", i, errRegionClosed)
	case op == Read && local.access&ReadOnly != 0:
		return invalidf("item %d would read into a ReadOnly region", i)
	case item.Part < 0 || item.Part >= len(r.sizes):
		return invalidf("item %d names part %d, and the ticket has the parts 0 to %d", i, item.Part, len(r.sizes)-1)
	case !within(item.LocalOffset, item.Length, local.size):
		return invalidf("item %d is out of bounds: %d bytes at %d, in a local region of %d", i, item.Length, item.LocalOffset, local.size)
	case !within(item.RemoteOffset, item.Length, r.sizes[item.Part]):
		return invalidf("item %d is out of bounds: %d bytes at %d, in a remote part of %d", i, item.Length, item.RemoteOffset, r.sizes[item.Part])
	}
	return nil
}
