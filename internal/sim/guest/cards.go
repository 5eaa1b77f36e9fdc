//go:build linux

package guest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/goverbs/goverbs/internal/sim/connectx"
	"github.com/goverbs/goverbs/internal/sim/pci"
)

// The values of Config.Card.
const (
	CardMLX5            = "mlx5"
	CardMLX5NoCombining = "mlx5-nowc" // the kernel finds no write combining, so nothing uses BlueFlame
)

const (
	cardCount = 2
	cardsFD   = cableFD // no guest has both
)

// CardMAC returns the address of the card with an index.
func CardMAC(index int) net.HardwareAddr { return net.HardwareAddr{2, 0, 0, 0, 0, byte(index + 1)} }

// CableMAC returns the address of the virtio interface at the far end of a card's cable.
func CableMAC(index int) net.HardwareAddr { return net.HardwareAddr{2, 0, 0, 0, 1, byte(index + 1)} }

// cards are the emulated cards of one run of QEMU.
type cards struct {
	args   []string   // for QEMU
	theirs []*os.File // for QEMU, from cardsFD on

	servers   sync.WaitGroup
	stop      context.CancelFunc
	ours      []io.Closer
	functions []*pci.Function
	dir       string
}

// startCards makes the cards, if the guest is to have any. If one fails, it calls fail.
func startCards(cfg *Config, fail context.CancelCauseFunc) (*cards, error) {
	ctx, stop := context.WithCancel(context.Background())
	c := &cards{stop: stop}
	if cfg.Card == "" {
		return c, nil
	}
	// The cards reach the guest's memory through its file.
	c.args = []string{"-machine", "memory-backend=ram", "-object", fmt.Sprintf("memory-backend-memfd,id=ram,share=on,size=%dM", cfg.memoryMiB())}
	rack := connectx.NewRack()
	c.serve(fail, func() error {
		rack.Run(ctx)
		return nil
	})
	attach := c.attachByVFIO
	if cfg.route == viaProxy {
		attach = c.proxyAttacher(fail)
	}
	for i := range cardCount {
		function := pci.NewFunction(pci.Identity{Vendor: connectx.Vendor, Device: connectx.Device, Subsystem: connectx.Subsystem, Class: connectx.Class})
		c.functions = append(c.functions, function)
		conn, fd, err := c.connect()
		if err != nil {
			return nil, errors.Join(err, c.close())
		}
		c.args = append(c.args,
			"-netdev", fmt.Sprintf("socket,id=cable%d,fd=%d", i, fd),
			"-device", fmt.Sprintf("virtio-net-pci,netdev=cable%d,romfile=,mac=%v", i, CableMAC(i)))
		cable := newCable(conn)
		card := rack.AddCard(connectx.Config{
			Bus: function, MAC: [6]byte(CardMAC(i)), Cable: cable.send, WriteCombining: cfg.Card == CardMLX5, Log: cfg.Console,
		})
		c.serve(fail, func() error { return cable.transmit(ctx) })
		c.serve(fail, func() error { return cable.receive(card.Receive) })
		server, err := attach(i, function, card)
		if err != nil {
			return nil, errors.Join(err, c.close())
		}
		c.serve(fail, server)
	}
	return c, nil
}

func (c *cards) serve(fail context.CancelCauseFunc, server func() error) {
	c.servers.Go(func() {
		if err := server(); err != nil && !errors.Is(err, net.ErrClosed) {
			fail(fmt.Errorf("an emulated card failed: %w", err))
		}
	})
}

// connect returns a socket, and the descriptor that QEMU will have its other end at.
func (c *cards) connect() (*net.UnixConn, int, error) {
	ours, theirs, err := SocketPair()
	if err != nil {
		return nil, 0, err
	}
	defer ours.Close()
	c.theirs = append(c.theirs, theirs)
	conn, err := net.FileConn(ours)
	if err != nil {
		return nil, 0, err
	}
	c.ours = append(c.ours, conn)
	socket, _ := conn.(*net.UnixConn)
	return socket, cardsFD + len(c.theirs) - 1, nil
}

// An attacher adds a card to QEMU's arguments, and returns its server.
type attacher func(index int, function *pci.Function, card pci.Device) (func() error, error)

func (c *cards) proxyAttacher(fail context.CancelCauseFunc) attacher {
	// QEMU has one qtest server, which raises the interrupts of all cards.
	connectQtest := sync.OnceValues(func() (*net.UnixConn, error) {
		qtest, fd, err := c.connect()
		if err == nil {
			c.args = append(c.args, "-chardev", fmt.Sprint("socket,id=qtest,fd=", fd), "-object", "qtest,id=qtest,chardev=qtest,log=none")
			c.serve(fail, func() error {
				_, _ = io.Copy(io.Discard, qtest) // It ends when QEMU does.
				return nil
			})
		}
		return qtest, err
	})
	return func(index int, function *pci.Function, card pci.Device) (func() error, error) {
		qtest, qtestErr := connectQtest()
		conn, fd, err := c.connect()
		c.args = append(c.args, "-device", fmt.Sprintf("%s,id=card%d,fd=%d", proxyDevice, index, fd))
		return func() error { return function.ServeProxy(conn, qtest, card) }, cmp.Or(qtestErr, err)
	}
}

func (c *cards) attachByVFIO(index int, function *pci.Function, card pci.Device) (server func() error, err error) {
	if c.dir == "" {
		if c.dir, err = os.MkdirTemp("", "card"); err != nil {
			return nil, err
		}
	}
	path := filepath.Join(c.dir, strconv.Itoa(index))
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return nil, err
	}
	c.ours = append(c.ours, listener)
	c.args = append(c.args, "-device", fmt.Sprintf(`{"driver": %q, "socket": {"type": "unix", "path": %q}}`, vfioDevice, path))
	return func() error {
		conn, err := listener.AcceptUnix()
		if err != nil {
			return err
		}
		defer conn.Close()
		return function.ServeVFIO(conn, card)
	}, nil
}

// close ends the cards, once QEMU has ended.
func (c *cards) close() error {
	c.stop()
	for _, f := range c.theirs {
		f.Close()
	}
	for _, socket := range c.ours {
		socket.Close()
	}
	c.servers.Wait()
	errs := []error{os.RemoveAll(c.dir)}
	for _, function := range c.functions {
		errs = append(errs, function.Close())
	}
	return errors.Join(errs...)
}
