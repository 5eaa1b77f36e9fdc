package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"net"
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
	events list[Event]
	ids    list[*ID]
	closed bool
	// ready holds a token while there is an event or the channel is closed, and
	// sometimes after. One token wakes one waiter, who passes it on in poll.
	ready chan struct{}
	// sink, once set, gets the events in place of the queue. It must not block.
	sink func(Event)
}

// NewChannel returns a channel without ids.
func NewChannel() *Channel { return &Channel{ready: make(chan struct{}, 1)} }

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
	ch.addLocked(id)
	queues.Unlock()
	if closed {
		return nil, errors.Join(net.ErrClosed, id.Close())
	}
	return id, nil
}

// Next waits for an event. Events need no acknowledgement.
func (ch *Channel) Next(ctx context.Context) (Event, error) {
	for {
		if event, ok, err := ch.poll(); ok || err != nil {
			return event, err
		}
		select {
		case <-ch.ready:
		case <-ctx.Done():
			return Event{}, ctx.Err()
		}
	}
}

// poll takes an event if one is waiting. Whoever receives from ready must call it.
func (ch *Channel) poll() (event Event, ok bool, err error) {
	queues.Lock()
	defer queues.Unlock()
	defer ch.signalLocked()
	if ch.closed {
		return Event{}, false, net.ErrClosed
	}
	if ch.events.first == nil {
		return Event{}, false, nil
	}
	return ch.popLocked(), true, nil
}

// Close closes the ids that are on ch, and wakes Next.
func (ch *Channel) Close() error {
	queues.Lock()
	ch.closed = true
	ch.signalLocked()
	var ids []*ID
	for entry := ch.ids.first; entry != nil; entry = entry.next {
		ids = append(ids, entry.value)
	}
	queues.Unlock()
	var errs []error
	for _, id := range ids {
		errs = append(errs, id.Close())
	}
	return errors.Join(errs...)
}

// divert hands the waiting events, and all later ones, to sink.
func (ch *Channel) divert(sink func(Event)) {
	queues.Lock()
	defer queues.Unlock()
	for ch.events.first != nil {
		sink(ch.popLocked())
	}
	ch.sink = sink
}

// Migrate moves id, with its waiting events, to another channel.
func (id *ID) Migrate(to *Channel) error {
	queues.Lock()
	defer queues.Unlock()
	if id.channel == nil || to.closed {
		return net.ErrClosed
	}
	events := id.channel.removeLocked(id)
	to.addLocked(id)
	for _, event := range events {
		if event.ID.channel == nil {
			to.addLocked(event.ID)
		}
		to.pushLocked(event)
	}
	return nil
}

func (ch *Channel) addLocked(id *ID) {
	id.channel = ch
	id.entry = ch.ids.push(id)
}

// removeLocked takes id off ch, and returns its waiting events. The ids of a
// listener's waiting requests go with it.
func (ch *Channel) removeLocked(id *ID) (events []Event) {
	ch.ids.remove(id.entry)
	id.channel = nil
	id.entry = nil
	for _, entry := range id.waiting {
		ch.events.remove(entry)
		events = append(events, entry.value)
	}
	id.waiting = nil
	for _, event := range events {
		if event.ID != id {
			events = append(events, ch.removeLocked(event.ID)...)
		}
	}
	return events
}

func (ch *Channel) pushLocked(event Event) {
	if ch.sink != nil {
		ch.sink(event)
		return
	}
	owner := event.owner()
	owner.waiting = append(owner.waiting, ch.events.push(event))
	ch.signalLocked()
}

// popLocked takes the oldest event, which is also the oldest of its owner's.
func (ch *Channel) popLocked() Event {
	event := ch.events.first.value
	ch.events.remove(ch.events.first)
	owner := event.owner()
	owner.waiting[0] = nil
	owner.waiting = owner.waiting[1:]
	if event.Listener != nil {
		event.Listener.room++
	}
	return event
}

// owner returns the id that a waiting event belongs to: for a request, the listener.
func (e *Event) owner() *ID {
	if e.Listener != nil {
		return e.Listener
	}
	return e.ID
}

func (ch *Channel) signalLocked() {
	if ch.events.first == nil && !ch.closed {
		return
	}
	select {
	case ch.ready <- struct{}{}:
	default:
	}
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
			id.channel.pushLocked(event)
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
	id.channel.addLocked(request)
	event.ID, event.Listener = request, id
	id.channel.pushLocked(event)
}

// refuse rejects and closes a request that nobody is there to hear about.
func (id *ID) refuse(data []byte) {
	_ = id.kernel.Reject(data)
	_ = id.Close()
}
