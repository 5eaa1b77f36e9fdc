package shm

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

var validName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}$`)

// socketPath returns where the server of a name listens.
func socketPath(name string) (string, error) {
	if !validName.MatchString(name) {
		return "", fmt.Errorf("%w: a name is 1 to 200 letters, digits and _.-, and begins with neither . nor -", link.ErrBadURL)
	}
	if len(name) > 64 { // a socket's path has at most 107 bytes
		name = fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
	}
	return "/dev/shm/goverbs-rpc." + name + ".sock", nil
}

// credentials returns the process at the other end of a socket.
func credentials(socket *net.UnixConn) (peer *unix.Ucred, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return peer, errors.Join(closed, err)
}

func processName(pid int) string { return fmt.Sprintf("pid %d", pid) }

// clientGroups has the pollers of the process's clients, by how long they spin.
var clientGroups link.Shared[time.Duration, *group]

type dialer struct {
	link.NoPools
	name, path string
	settings   link.Settings
	counters   *link.Counters
	group      *group
}

// NewDialer implements [link.Network].
func (Network) NewDialer(name string, settings link.Settings, counters *link.Counters) (link.Dialer, error) {
	path, err := socketPath(name)
	if err != nil {
		return nil, err
	}
	g, err := clientGroups.Get(settings.Spin, func() (*group, error) { return &group{spin: settings.Spin, client: true}, nil })
	return &dialer{name: name, path: path, settings: settings, counters: counters, group: g}, err
}

func (d *dialer) Dial(ctx context.Context, hello wire.Hello) (link.Link, wire.Hello, error) {
	var peer wire.Hello
	socket, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: d.path}) // it never waits
	switch {
	case errors.Is(err, unix.ENOENT):
		return nil, peer, fmt.Errorf("no server listens at %s: %w", d.path, unix.ECONNREFUSED)
	case errors.Is(err, unix.EACCES):
		return nil, peer, link.Permanent(fmt.Errorf("the server does not admit this user (its shm_access): %w", err))
	case err != nil:
		return nil, peer, err
	}
	var memory []byte
	err = link.Handshake(ctx, socket, d.settings.EventTimeout, func() error {
		if err := d.checkServer(socket); err != nil {
			return err
		}
		if _, err := socket.Write(hello.Append(nil)); err != nil {
			return err
		}
		peer, memory, err = receiveMemory(socket)
		return err
	})
	if err != nil {
		if memory != nil {
			err = errors.Join(err, unix.Munmap(memory))
		}
		socket.Close()
		return nil, peer, err
	}
	return newConn(socket, memory, d.group, link.Info{Local: processName(os.Getpid()), Remote: d.name}, d.counters), peer, nil
}

// checkServer refuses another user's server, since anybody can take a name
// that is free.
func (d *dialer) checkServer(socket *net.UnixConn) error {
	server, err := credentials(socket)
	if err != nil {
		return err
	}
	groups, _ := os.Getgroups()
	sameUser := server.Uid == 0 || int(server.Uid) == os.Geteuid()
	sameGroup := slices.Contains(append(groups, os.Getegid()), int(server.Gid))
	if sameUser || d.settings.ShmAccess == link.AccessAll || sameGroup && d.settings.ShmAccess == link.AccessGroup {
		return nil
	}
	return link.Permanent(fmt.Errorf("the server runs as user %d and group %d, and this client's shm_access is %q: %w",
		server.Uid, server.Gid, d.settings.ShmAccess, os.ErrPermission))
}

func (d *dialer) Close() error {
	clientGroups.Put(d.settings.Spin)
	return nil
}
