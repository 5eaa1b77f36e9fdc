// Package ucma sends commands to the kernel's connection manager and hands out
// its events.
//
// All ids of a process share one file, one thread and two goroutines, which
// exist only while an id does. The thread is there because the kernel accepts
// a write only under the very credentials that opened the file, and after a
// Setuid each thread has credentials of its own. When the thread's change, it
// opens the file again and moves the ids over.
package ucma

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/nldev"
	"github.com/goverbs/goverbs/internal/kernel/trace"
	"github.com/goverbs/goverbs/internal/wait/park"
)

// thread runs every command. Only its own goroutine touches the fields after
// the channels.
type thread struct {
	jobs     chan func()
	readable chan struct{}
	running  sync.WaitGroup

	file *park.File
	fd   int
	// ids is keyed by the number that the kernel puts in events. Unlike its
	// own handles, those are never reused. A membership has a key of its own.
	ids     map[uint64]*ID
	lastUID uint64
	// The kernel gets the address of scratch, so it lives on the heap.
	frame   []byte
	scratch [512]byte
}

var shared struct {
	sync.Mutex
	thread *thread
	users  int
}

// acquire returns the process's thread, which it starts for the first user.
func acquire() (*thread, error) {
	shared.Lock()
	defer shared.Unlock()
	if shared.users == 0 {
		t := &thread{jobs: make(chan func()), readable: make(chan struct{}, 1), ids: map[uint64]*ID{}}
		t.running.Go(t.serve)
		if err := t.run(t.open); err != nil {
			t.stop()
			return nil, err
		}
		shared.thread = t
	}
	shared.users++
	return shared.thread, nil
}

func release() {
	shared.Lock()
	defer shared.Unlock()
	shared.users--
	if shared.users == 0 {
		// With no id left there is no event, so the thread won't want the lock.
		shared.thread.stop()
		shared.thread = nil
	}
}

func (t *thread) stop() {
	close(t.jobs)
	t.running.Wait()
}

func (t *thread) serve() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for {
		select {
		case job, ok := <-t.jobs:
			if !ok {
				if t.file != nil {
					_ = t.file.Close() // nothing is buffered, and no id is left
				}
				return
			}
			job()
		case <-t.readable:
			if err := t.retrying(func() error { return t.drain(-1) }); err != nil {
				for uid, id := range t.ids {
					if uid == id.uid {
						id.handler(Event{Err: fmt.Errorf("read connection manager events: %w", err)})
					}
				}
			}
		}
	}
}

// run calls job on the thread.
func (t *thread) run(job func() error) error {
	result := make(chan error, 1)
	t.jobs <- func() { result <- job() }
	return <-result
}

// retrying calls job, and again on a new file if the old one refuses it.
func (t *thread) retrying(job func() error) error {
	if err := job(); !errors.Is(err, unix.EACCES) || !t.refused() {
		return err
	}
	if err := t.reopen(); err != nil {
		return fmt.Errorf("the process's credentials changed: %w", err)
	}
	return job()
}

// refused tells a change of credentials from a command's own EACCES, such as
// that for a privileged port: the kernel checks them before it reads a command.
func (t *thread) refused() bool {
	_, err := unix.Write(t.fd, []byte{0})
	return errors.Is(err, unix.EACCES)
}

func (t *thread) open() error {
	netlink, err := nldev.Dial()
	if err != nil {
		return err
	}
	node, err := netlink.CM()
	if err := errors.Join(err, netlink.Close()); err != nil {
		return err
	}
	if node.ABI != abi.CMABIVersion {
		return fmt.Errorf("the kernel's connection manager has ABI %d, not %d: %w", node.ABI, abi.CMABIVersion, errors.ErrUnsupported)
	}
	fd, err := unix.Open(node.Path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open %s (this user must be able to read and write it, and a container needs it passed in): %w", node.Path, err)
	}
	file, err := park.New(fd, node.Path)
	if err != nil {
		return err
	}
	t.file, t.fd = file, fd
	t.running.Go(func() {
		_ = file.Until(context.Background(), func(uintptr) bool { // ends when the file is closed
			select {
			case t.readable <- struct{}{}:
			default:
			}
			return false
		})
	})
	return nil
}

// reopen moves every id to a file that has the thread's present credentials.
func (t *thread) reopen() error {
	old, oldFD := t.file, t.fd
	if err := t.open(); err != nil {
		return err
	}
	for uid, id := range t.ids {
		// The kernel won't move an id whose device is gone. It ends with the
		// old file, and its last event with it.
		if uid == id.uid && t.migrate(id.handle, oldFD) != nil {
			id.forget(unix.ENXIO)
			id.handler(Event{CMEvent: abi.CMEvent{Event: abi.CMEventDeviceRemoval}})
		}
	}
	return errors.Join(t.drain(oldFD), old.Close())
}

func (t *thread) migrate(handle uint32, fromFD int) error {
	request := abi.CMMigrateID{Response: t.response(), ID: handle, FD: uint32(fromFD)}
	return query(t, abi.CMCmdMigrateID, &request, new(abi.CMCount))
}

// drain delivers the waiting events. A listener's unread requests move with
// it, but their ids stay behind: oldFD is where, or negative.
func (t *thread) drain(oldFD int) error {
	for {
		var event Event
		err := query(t, abi.CMCmdGetEvent, &abi.ResponseOnly{Response: t.response()}, &event.CMEvent)
		if errors.Is(err, unix.EAGAIN) {
			return nil
		}
		if err != nil {
			return err
		}
		id := t.ids[event.UID]
		if id == nil {
			continue
		}
		if event.Event == abi.CMEventConnectRequest {
			if oldFD >= 0 {
				_ = t.migrate(event.ID, oldFD) // fails for one that arrived on the new file
			}
			shared.Lock()
			shared.users++
			shared.Unlock()
			event.Request = t.register(t.nextUID(), event.ID, func(Event) {})
		}
		id.handler(event)
	}
}

func (t *thread) nextUID() uint64 {
	t.lastUID++
	return t.lastUID
}

func (t *thread) register(uid uint64, handle uint32, handler Handler) *ID {
	id := &ID{thread: t, uid: uid, handle: handle, handler: handler}
	t.ids[uid] = id
	return id
}

// response returns the address for a request's Response field.
func (t *thread) response() uint64 { return abi.Address(t.scratch[:]) }

// command sends a request that has no response.
func command[Request any](t *thread, cmd uint32, request *Request) error {
	return query(t, cmd, request, &struct{}{})
}

func query[Request, Response any](t *thread, cmd uint32, request *Request, response *Response) error {
	in, out := abi.Bytes(request), abi.Bytes(response)
	header := abi.CMHeader{Cmd: cmd, In: uint16(len(in)), Out: uint16(len(out))}
	t.frame = append(append(t.frame[:0], abi.Bytes(&header)...), in...)
	_, err := unix.Write(t.fd, t.frame)
	if err == nil {
		copy(out, t.scratch[:])
	}
	if cmd != abi.CMCmdGetEvent || !errors.Is(err, unix.EAGAIN) {
		trace.Command("rdma_cm "+commandNames[cmd], err, request, response)
	}
	return err
}

var commandNames = map[uint32]string{
	abi.CMCmdCreateID: "CREATE_ID", abi.CMCmdDestroyID: "DESTROY_ID", abi.CMCmdResolveRoute: "RESOLVE_ROUTE",
	abi.CMCmdConnect: "CONNECT", abi.CMCmdListen: "LISTEN", abi.CMCmdAccept: "ACCEPT", abi.CMCmdReject: "REJECT",
	abi.CMCmdDisconnect: "DISCONNECT", abi.CMCmdInitQPAttr: "INIT_QP_ATTR", abi.CMCmdGetEvent: "GET_EVENT",
	abi.CMCmdSetOption: "SET_OPTION", abi.CMCmdNotify: "NOTIFY", abi.CMCmdLeaveMcast: "LEAVE_MCAST",
	abi.CMCmdMigrateID: "MIGRATE_ID", abi.CMCmdQuery: "QUERY", abi.CMCmdBind: "BIND",
	abi.CMCmdResolveAddr: "RESOLVE_ADDR", abi.CMCmdJoinMcast: "JOIN_MCAST",
}
