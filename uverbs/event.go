package uverbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/wait/park"
)

// EventType is the kind of an asynchronous event.
type EventType uint8

// The event types, with the numbers that libibverbs gives them.
const (
	EventCQError EventType = iota
	EventQPFatal
	EventQPInvalidRequest
	EventQPAccessError
	EventCommEstablished
	EventSQDrained
	EventPathMigrated
	EventPathMigrationError
	EventDeviceFatal
	EventPortActive
	EventPortDown
	EventLIDChange
	EventPKeyChange
	EventManagerChange
	EventSRQError
	EventSRQLimit
	EventLastWQEReached
	EventReregister
	EventGIDChange
)

func (t EventType) String() string {
	return nameOf([]string{
		"CQ error", "QP fatal error", "invalid request to QP", "QP access error", "communication established",
		"send queue drained", "path migrated", "path migration error", "device fatal error", "port active", "port down",
		"LID change", "P_Key change", "subnet manager change", "SRQ error", "SRQ limit reached", "last WQE reached",
		"client reregister", "GID table change",
	}, "event", int(t))
}

// Event is something that happened outside any request. At most one of its
// subjects is set: none for an event of the whole device.
type Event struct {
	Type EventType
	Port int
	CQ   *CQ
	QP   *QP
	SRQ  *SRQ
}

func (e Event) String() string {
	switch {
	case e.Port != 0:
		return fmt.Sprintf("%s (port %d)", e.Type, e.Port)
	case e.QP != nil:
		return fmt.Sprintf("%s (QP %d)", e.Type, e.QP.Number())
	}
	return e.Type.String()
}

// maxQueuedEvents bounds what a program that never reads events keeps.
const maxQueuedEvents = 1024

// NextEvent waits for the next asynchronous event. The latest 1024 are kept,
// and none needs acknowledging. Once the device is gone, or after
// EventDeviceFatal, it fails with [ErrDeviceRemoved].
func (c *Context) NextEvent(ctx context.Context) (Event, error) {
	select {
	case event, ok := <-c.events.queue:
		if !ok {
			return Event{}, c.failure("wait for an event", c.events.cause)
		}
		return event, nil
	case <-ctx.Done():
		return Event{}, ctx.Err()
	}
}

// eventPump reads the async event file, and knows the objects that events name.
type eventPump struct {
	file  *park.File
	queue chan Event
	done  chan struct{}
	cause error // set before queue is closed
	// finish says that the device is gone. The events that came before are still read.
	finish context.CancelFunc

	mu       sync.Mutex
	lastID   uint64
	subjects map[uint64]Event // by user handle; those are never reused
}

func startEventPump(fd int, hasFatalEvent bool, removed func()) (*eventPump, error) {
	file, err := park.New(fd, "uverbs-events")
	if err != nil {
		return nil, err
	}
	p := &eventPump{file: file, queue: make(chan Event, maxQueuedEvents), done: make(chan struct{}), subjects: map[uint64]Event{}}
	present, finish := context.WithCancel(context.Background())
	p.finish = finish
	go func() {
		err := p.run(present)
		gone := !errors.Is(err, net.ErrClosed) // finish, a fatal event, or EIO from a driver that disassociates
		if gone && hasFatalEvent && !errors.Is(err, errDeviceFatal) {
			// The kernel may take the device node away before it sends the event.
			p.push(Event{Type: EventDeviceFatal})
		}
		close(p.done)
		if gone {
			removed()
		}
	}()
	return p, nil
}

// read waits for an event only while the device is present.
func (p *eventPump) read(present context.Context, event []byte) (n int, err error) {
	n, err = p.file.Read(present, event)
	if !errors.Is(err, context.Canceled) {
		return n, err
	}
	closed := p.file.Control(func(fd uintptr) { n, err = unix.Read(int(fd), event) })
	return n, cmp.Or(closed, err)
}

func (p *eventPump) run(present context.Context) error {
	var raw abi.AsyncEventDesc
	for {
		if n, err := p.read(present, abi.Bytes(&raw)); err != nil {
			return err
		} else if n == 0 {
			return ErrDeviceRemoved
		}
		event, ok := p.decode(raw)
		if !ok {
			continue
		}
		if event.Type == EventCQError {
			event.CQ.fail(errors.New("the device reported a CQ error, and completions may be lost"))
		}
		p.push(event)
		// A card that has failed completes nothing more, not even with a flush.
		if event.Type == EventDeviceFatal {
			return errDeviceFatal
		}
	}
}

// push queues an event, in place of the oldest if need be.
func (p *eventPump) push(event Event) {
	if len(p.queue) == maxQueuedEvents {
		select {
		case <-p.queue:
		default:
		}
	}
	p.queue <- event // can't block: this is the only sender
}

// decode returns false for an event of an object that has been closed.
func (p *eventPump) decode(raw abi.AsyncEventDesc) (Event, bool) {
	switch kind := EventType(raw.EventType); kind {
	case EventDeviceFatal:
		return Event{Type: kind}, true
	case EventPortActive, EventPortDown, EventLIDChange, EventPKeyChange, EventManagerChange, EventReregister, EventGIDChange:
		return Event{Type: kind, Port: int(raw.Element)}, true
	default:
		event, ok := p.subject(raw.Element)
		event.Type = kind
		return event, ok && (kind != EventCQError || event.CQ != nil)
	}
}

// newID returns a user handle for an object that is about to be made.
func (p *eventPump) newID() uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lastID++
	return p.lastID
}

func (p *eventPump) register(id uint64, subject Event) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.subjects[id] = subject
}

func (p *eventPump) forget(id uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.subjects, id)
}

func (p *eventPump) subject(id uint64) (Event, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	event, ok := p.subjects[id]
	return event, ok
}

func (p *eventPump) stop(cause error) error {
	err := p.file.Close()
	<-p.done
	p.cause = cause
	close(p.queue)
	return err
}
