package shm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

type host struct {
	link.NoPools
	settings link.Settings
	counters *link.Counters
	group    group
}

// NewHost implements [link.Network].
func (Network) NewHost(settings link.Settings, counters *link.Counters) link.Host {
	return &host{settings: settings, counters: counters, group: group{spin: settings.Spin}}
}

func (*host) Close() error { return nil }

var socketModes = map[string]os.FileMode{link.AccessUser: 0o600, link.AccessGroup: 0o660, link.AccessAll: 0o666}

type listener struct {
	host       *host
	name, path string
	lock       *os.File // whoever has it locked owns the path
	unix       *net.UnixListener
	file       os.FileInfo
}

func (h *host) Listen(ctx context.Context, name string) (link.Listener, error) {
	path, err := socketPath(name)
	if err != nil {
		return nil, err
	}
	l := &listener{host: h, name: name, path: path}
	if l.lock, err = lockFile(path + ".lock"); err != nil {
		return nil, err
	}
	if err := l.listen(ctx); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

// lockFile creates and locks a file that its last holder may just be removing.
func lockFile(path string) (*os.File, error) {
	for {
		file, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0o600)
		if errors.Is(err, os.ErrPermission) {
			return nil, fmt.Errorf("the name belongs to another user: %w (%w)", unix.EADDRINUSE, err)
		}
		if err != nil {
			return nil, err
		}
		if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
			file.Close()
			return nil, fmt.Errorf("another server listens there: %w", unix.EADDRINUSE)
		}
		if locked, err := file.Stat(); err == nil && isAt(locked, path) {
			return file, nil
		}
		file.Close()
	}
}

func isAt(file os.FileInfo, path string) bool {
	found, err := os.Lstat(path)
	return err == nil && os.SameFile(file, found)
}

func (l *listener) listen(ctx context.Context) error {
	os.Remove(l.path) // a server that was killed left it
	// The socket has this mode from its first moment. The umask may narrow it.
	ownerOnly := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		closed := raw.Control(func(fd uintptr) { err = unix.Fchmod(int(fd), 0o600) })
		return errors.Join(closed, err)
	}}
	socket, err := ownerOnly.Listen(ctx, "unix", l.path)
	if err != nil {
		return err
	}
	l.unix, _ = socket.(*net.UnixListener)
	l.unix.SetUnlinkOnClose(false) // by then the path may be another server's
	if l.file, err = os.Lstat(l.path); err != nil {
		return err
	}
	return os.Chmod(l.path, socketModes[l.host.settings.ShmAccess])
}

// checkInterval is how soon a listener notices that its socket was removed.
const checkInterval = time.Second

func (l *listener) Accept(ctx context.Context) (link.Request, error) {
	defer context.AfterFunc(ctx, func() { _ = l.unix.SetDeadline(link.LongAgo) })()
	for {
		_ = l.unix.SetDeadline(time.Now().Add(checkInterval))
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		socket, err := l.unix.AcceptUnix()
		switch {
		case err == nil:
			return newRequest(l, socket), nil
		case !errors.Is(err, os.ErrDeadlineExceeded):
			return nil, err
		case !isAt(l.file, l.path):
			return nil, link.Permanent(fmt.Errorf("%s was removed, so no client can connect (systemd's RemoveIPC does that at logout): %w",
				l.path, os.ErrNotExist))
		}
	}
}

func (l *listener) Address() string { return l.name }

func (l *listener) Close() (err error) {
	if l.file != nil && isAt(l.file, l.path) {
		err = os.Remove(l.path)
	}
	if l.unix != nil {
		err = errors.Join(err, l.unix.Close())
	}
	if locked, statErr := l.lock.Stat(); statErr == nil && isAt(locked, l.lock.Name()) {
		err = errors.Join(err, os.Remove(l.lock.Name()))
	}
	return errors.Join(err, l.lock.Close())
}

type request struct {
	host   *host
	socket *net.UnixConn
	info   link.Info
}

func newRequest(l *listener, socket *net.UnixConn) *request {
	r := &request{host: l.host, socket: socket, info: link.Info{Local: l.name, Remote: processName(0)}}
	if peer, err := credentials(socket); err == nil {
		r.info.Remote = processName(int(peer.Pid))
	}
	return r
}

func (r *request) Peer() string { return r.info.Remote }

func (r *request) Hello(ctx context.Context) (hello wire.Hello, err error) {
	err = link.Handshake(ctx, r.socket, r.host.settings.EventTimeout, func() error {
		hello, err = link.ReadHello(r.socket)
		return err
	})
	return hello, err
}

func (r *request) Accept(_ context.Context, hello wire.Hello) (link.Link, error) {
	memory, err := offerMemory(r.socket, hello, ringSize(r.host.settings.Sharing))
	if err != nil {
		return nil, err
	}
	return newConn(r.socket, memory, &r.host.group, r.info, r.host.counters), nil
}

func (r *request) Refuse(reason string) { link.Refuse(r.socket, reason) }
