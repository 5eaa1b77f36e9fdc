package nldev

import (
	"fmt"

	"github.com/mdlayher/netlink"

	"github.com/goverbs/goverbs/internal/kernel/abi"
)

// A Listener is a connection manager id that listens on a device.
type Listener struct {
	PID  int // as in Object
	Addr abi.SockaddrStorage
}

// Listeners lists a device's listeners, as far as this PID namespace shows them.
func (c *Conn) Listeners(index uint32) ([]Listener, error) {
	var listeners []Listener
	err := c.dumpTable(index, abi.NLDevCmdResCMIDGet, abi.NLDevAttrResCMID, func(attrs *netlink.AttributeDecoder) {
		var listener Listener
		var state uint8
		var thread uint32
		for attrs.Next() {
			switch attrs.Type() {
			case abi.NLDevAttrResState:
				state = attrs.Uint8()
			case abi.NLDevAttrResPID:
				thread = attrs.Uint32()
			case abi.NLDevAttrResSrcAddr:
				copy(listener.Addr[:], attrs.Bytes())
			}
		}
		if state == abi.CMStateListen {
			listener.PID = processOf(thread)
			listeners = append(listeners, listener)
		}
	})
	if err != nil {
		return nil, fmt.Errorf("list the listeners: %w", err)
	}
	return listeners, nil
}
