package uverbs

import (
	"context"
	"errors"
	"net"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/wait/park"
)

// Channel is a completion channel, with which one goroutine waits for many
// CQs, or for solicited completions only. [CQ.Wait] needs none.
type Channel struct {
	life    lifetime
	context *Context
	fd      int
	file    *park.File

	spareEvent atomic.Pointer[abi.CompEventDesc] // so that a lone waiter allocates nothing
}

// CreateChannel makes a completion channel.
func (c *Context) CreateChannel() (*Channel, error) {
	ch := &Channel{context: c}
	err := use(func() (err error) {
		if ch.fd, ch.file, err = c.openChannel(); err != nil {
			return err
		}
		ch.life.rank, ch.life.release = rankOther, func(error) error { return ch.file.Close() }
		ch.life.dependOn(&c.life)
		return nil
	}, &c.life)
	if err != nil {
		return nil, c.failure("create a completion channel", err)
	}
	return ch, nil
}

func (c *Context) openChannel() (int, *park.File, error) {
	fd, err := c.kernel.CreateCompChannel()
	if err != nil {
		return 0, nil, err
	}
	file, err := park.New(fd, "uverbs-completions")
	if err == nil && c.driver.Features().RawEventReads {
		file.UseRawReads()
	}
	return fd, file, err
}

// readEvent waits for an event on a completion channel.
func readEvent(ctx context.Context, file *park.File, event *abi.CompEventDesc) error {
	n, err := file.Read(ctx, abi.Bytes(event))
	if errors.Is(err, unix.EIO) || err == nil && n == 0 {
		return errDeviceFatal
	}
	return err
}

// Next waits until a CQ that was armed with [CQ.Arm] has a new completion, and
// returns it, disarmed. Arm it again, and then poll it until it is empty.
func (ch *Channel) Next(ctx context.Context) (*CQ, error) {
	event := ch.spareEvent.Swap(nil)
	if event == nil {
		event = new(abi.CompEventDesc)
	}
	defer ch.spareEvent.Store(event)
	for {
		err := readEvent(ctx, ch.file, event)
		if errors.Is(err, net.ErrClosed) {
			err = enter(&ch.life) // fails, and tells Close from removal
		}
		if err != nil {
			return nil, ch.context.failure("wait on a completion channel", err)
		}
		if subject, ok := ch.context.events.subject(event.CQHandle); ok && subject.CQ != nil {
			subject.CQ.eventRead()
			return subject.CQ, nil
		}
	}
}

// Close closes the channel and the CQs that use it.
func (ch *Channel) Close() error { return ch.life.close() }
