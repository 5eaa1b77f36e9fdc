// Package nodewatch tells when a device node is removed. That is the only sign
// that rxe gives of `rdma link del`, which then waits for the process to let go.
package nodewatch

import (
	"context"
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/wait/park"
)

// One inotify instance serves the process, since a user gets only 128.
var shared struct {
	sync.Mutex
	file    *park.File // nil while there are no watches
	stopped chan struct{}
	watches map[*watch]struct{}
}

type watch struct {
	path    string
	inode   uint64
	removed func()
}

// Watch calls removed once, in a goroutine of its own, when path no longer
// names the node that it names now. The watch lasts until stop is called.
func Watch(path string, removed func()) (stop func(), err error) {
	var node unix.Stat_t
	if err := unix.Stat(path, &node); err != nil {
		return nil, err
	}
	w := &watch{path: path, inode: node.Ino, removed: removed}
	if err := w.start(); err != nil {
		w.stop()
		return nil, err
	}
	return w.stop, nil
}

func (w *watch) start() error {
	shared.Lock()
	defer shared.Unlock()
	if shared.file == nil {
		fd, err := unix.InotifyInit1(unix.IN_CLOEXEC)
		if err != nil {
			return err
		}
		if shared.file, err = park.New(fd, "inotify"); err != nil {
			return err
		}
		shared.watches, shared.stopped = map[*watch]struct{}{}, make(chan struct{})
		go listen(shared.file, shared.stopped)
	}
	shared.watches[w] = struct{}{}
	// An open node outlives its name, so what is reported is the change in its
	// link count. The kernel drops the watch with the node or the instance.
	var addErr error
	err := shared.file.Control(func(fd uintptr) { _, addErr = unix.InotifyAddWatch(int(fd), w.path, unix.IN_ATTRIB) })
	return errors.Join(err, addErr)
}

func (w *watch) stop() {
	shared.Lock()
	delete(shared.watches, w)
	file, stopped := shared.file, shared.stopped
	last := file != nil && len(shared.watches) == 0
	if last {
		shared.file = nil
	}
	shared.Unlock()
	if last {
		_ = file.Close() // nothing was written to it
		<-stopped
	}
}

func listen(file *park.File, stopped chan<- struct{}) {
	defer close(stopped)
	events := make([]byte, 4096)
	for {
		if _, err := file.Read(context.Background(), events); err != nil {
			return
		}
		shared.Lock()
		for w := range shared.watches {
			if w.removed != nil && w.gone() {
				go w.removed()
				w.removed = nil
			}
		}
		shared.Unlock()
	}
}

func (w *watch) gone() bool {
	var now unix.Stat_t
	if err := unix.Stat(w.path, &now); err != nil {
		return errors.Is(err, unix.ENOENT)
	}
	// The event can come just before the name goes, and a node that is mounted
	// into a container keeps its name for good.
	return now.Nlink == 0 || now.Ino != w.inode
}
