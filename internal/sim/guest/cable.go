//go:build linux

package guest

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
)

// A cable joins an emulated card to a network interface of QEMU, whose socket
// carries each frame behind its length.
type cable struct {
	conn  net.Conn
	queue chan []byte
}

const (
	cableQueue   = 8192 // frames; like a switch, it drops more
	maxFrameSize = 1 << 17
)

func newCable(conn net.Conn) *cable { return &cable{conn, make(chan []byte, cableQueue)} }

func (c *cable) send(frame []byte) {
	select {
	case c.queue <- frame:
	default:
	}
}

// transmit passes on what is sent, until ctx ends.
func (c *cable) transmit(ctx context.Context) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case frame := <-c.queue:
			parts := net.Buffers{binary.BigEndian.AppendUint32(nil, uint32(len(frame))), frame}
			_, _ = parts.WriteTo(c.conn) // It fails only once QEMU has gone.
		}
	}
}

// receive delivers frames until QEMU hangs up.
func (c *cable) receive(deliver func(frame []byte)) error {
	r := bufio.NewReaderSize(c.conn, maxFrameSize)
	var size uint32
	for binary.Read(r, binary.BigEndian, &size) == nil {
		if size > maxFrameSize {
			return fmt.Errorf("QEMU sent a frame of %d bytes", size)
		}
		frame := make([]byte, size)
		if n, _ := io.ReadFull(r, frame); n == len(frame) {
			deliver(frame)
		}
	}
	return nil
}
