//go:build linux

package pci

import (
	"errors"
	"fmt"
	"io"
	"net"

	"golang.org/x/sys/unix"
)

const (
	headerSize  = 16 // in both protocols
	maxBodySize = 4096
	maxFiles    = 16
)

// A message is one request from QEMU.
type message struct {
	header [headerSize]byte
	body   []byte
	files  []int // closed after the handler, unless it takes them
}

// serve handles QEMU's messages until it hangs up.
func serve(conn *net.UnixConn, bodySize func(header []byte) uint64, handle func(*message) error) error {
	var m message
	buffer := make([]byte, maxBodySize)
	control := make([]byte, unix.CmsgSpace(4*maxFiles))
	for {
		err := m.read(conn, bodySize, buffer, control)
		if err == nil {
			err = handle(&m)
		}
		for _, fd := range m.files {
			_ = unix.Close(fd) // Nothing was written through it.
		}
		switch {
		case errors.Is(err, io.EOF), errors.Is(err, unix.EPIPE), errors.Is(err, unix.ECONNRESET):
			return nil
		case err != nil:
			return err
		}
	}
}

func (m *message) read(conn *net.UnixConn, bodySize func([]byte) uint64, buffer, control []byte) error {
	m.files = nil
	n, controlSize, _, _, err := conn.ReadMsgUnix(m.header[:], control)
	if err != nil {
		return err
	}
	controls, err := unix.ParseSocketControlMessage(control[:controlSize])
	if err == nil && len(controls) > 0 {
		m.files, err = unix.ParseUnixRights(&controls[0])
	}
	if err != nil {
		return err
	}
	if _, err := io.ReadFull(conn, m.header[n:]); err != nil {
		return err
	}
	size := bodySize(m.header[:])
	if size > maxBodySize {
		return fmt.Errorf("QEMU sent a message of %d bytes", size)
	}
	m.body = buffer[:size]
	_, err = io.ReadFull(conn, m.body)
	return err
}

func errShort(command uint32, m *message) error {
	return fmt.Errorf("QEMU sent command %d with only %d bytes", command, len(m.body))
}
