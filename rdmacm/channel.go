package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/kernel/ucma"
)

// queues guards every Channel and which one each ID is on. Events are rare
// enough for one lock, and it is never held across a kernel command.
var queues sync.Mutex

// Channel collects the events of its ids. It is the step-by-step interface,
// as in librdmacm; most programs want [Dial] and [Listen] instead.
//
// A Channel is only a queue: it costs no descriptor and no goroutine.
type Channel struct {
	events  []Event
	ids     map[*ID]struct{}
	changed chan struct{} // closed, and replaced, to wake Next
	closed  bool
	// sink, once set, gets the events in place of the queue. It must not block.
	sink func(Event)
}

// NewChannel returns a channel without ids.
func NewChannel() *Channel {
	return &Channel{ids: map[*ID]struct{}{}, changed: make(chan struct{})}
}

// NewID makes an id whose events come to ch.
func (ch *Channel) NewID(space PortSpace) (*ID, error) {
	number, err := space.number()
	if err != nil {
		return nil, err
	}
	id := &ID{space: space}
	if id.kernel, err = ucma.Create(number, id.deliver); err != nil {
		return nil, fmt.Errorf("create a connection manager id: %w", err)
	}
	queues.Lock()
	closed := ch.closed
	ch.adopt(id)
	queues.Unlock()
	if closed {
		return nil, errors.Join(net.ErrClosed, id.Close())
	}
	return id, nil
}

// Next waits for an event. Events need no acknowledgement.
func (ch *Channel) Next(ctx context.Context) (Event, error) {
	for {
		queues.Lock()
		if ch.closed {
			queues.Unlock()
			return Event{}, net.ErrClosed
		}
		if len(ch.events) > 0 {
			event := ch.events[0]
			ch.events[0], ch.events = Event{}, ch.events[1:]
			if event.Listener != nil {
				event.Listener.room++
			}
			queues.Unlock()
			return event, nil
		}
		changed := ch.changed
		queues.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return Event{}, ctx.Err()
		}
	}
}

// Close closes the ids that are on ch, and wakes Next.
func (ch *Channel) Close() error {
	queues.Lock()
	ch.closed = true
	ch.wake()
	ids := slices.Collect(maps.Keys(ch.ids))
	queues.Unlock()
	var err error
	for _, id := range ids {
		err = errors.Join(err, id.Close())
	}
	return err
}

// divert hands the waiting events, and all later ones, to sink.
func (ch *Channel) divert(sink func(Event)) {
	queues.Lock()
	defer queues.Unlock()
	for _, event := range ch.events {
		sink(event)
	}
	ch.events, ch.sink = nil, sink
}

// unread puts an event back.
func (ch *Channel) unread(event Event) {
	queues.Lock()
	defer queues.Unlock()
	ch.events = slices.Insert(ch.events, 0, event)
}

// Migrate moves id, with its waiting events, to another channel.
func (id *ID) Migrate(to *Channel) error {
	queues.Lock()
	defer queues.Unlock()
	if id.channel == nil || to.closed {
		return net.ErrClosed
	}
	events := id.channel.remove(id)
	to.adopt(id)
	for _, event := range events {
		to.adopt(event.ID)
		to.push(event)
	}
	return nil
}

// The methods below need the queues lock.

func (ch *Channel) adopt(id *ID) { id.channel, ch.ids[id] = ch, struct{}{} }

// remove takes id off ch, with its events and the requests among them.
func (ch *Channel) remove(id *ID) (events []Event) {
	delete(ch.ids, id)
	ch.events = slices.DeleteFunc(ch.events, func(event Event) bool {
		if event.ID != id && event.Listener != id {
			return false
		}
		delete(ch.ids, event.ID)
		events = append(events, event)
		return true
	})
	return events
}

func (ch *Channel) push(event Event) {
	if ch.sink != nil {
		ch.sink(event)
		return
	}
	ch.events = append(ch.events, event)
	ch.wake()
}

func (ch *Channel) wake() {
	close(ch.changed)
	ch.changed = make(chan struct{})
}

// deliver is the id's ucma.Handler.
func (id *ID) deliver(raw ucma.Event) {
	event := decode(id, &raw)
	queues.Lock()
	defer queues.Unlock()
	if event.Type == EventMulticastJoin || event.Type == EventMulticastError {
		for group, membership := range id.groups {
			if membership.UID == raw.UID {
				event.Group = group
			}
		}
	}
	if raw.Request == nil {
		if id.channel != nil {
			id.channel.push(event)
		}
		return
	}
	request := &ID{space: id.space, kernel: raw.Request}
	if id.channel == nil || id.channel.closed {
		go request.refuse(nil)
		return
	}
	if id.room == 0 {
		go request.refuse(withNote(nil, request.space.limits().reject, note{noteBacklogFull, 0}))
		return
	}
	id.room--
	raw.Request.Handle(request.deliver)
	id.channel.adopt(request)
	event.ID, event.Listener = request, id
	id.channel.push(event)
}

// refuse rejects and closes a request that nobody is there to hear about.
func (id *ID) refuse(data []byte) {
	_ = id.kernel.Reject(data)
	_ = id.Close()
}
