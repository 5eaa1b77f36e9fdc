package nldev

import (
	"fmt"

	"github.com/mdlayher/netlink"

	"github.com/goverbs/goverbs/internal/kernel/abi"
)

// ManagementQPFailed reports whether the queue pair that carries a device's
// connection messages is in the error state. Only the host's PID namespace sees it.
func (c *Conn) ManagementQPFailed(index uint32) (failed bool, err error) {
	err = c.dumpTable(index, abi.NLDevCmdResQPGet, abi.NLDevAttrResQP, func(attrs *netlink.AttributeDecoder) {
		var kind, state uint8
		for attrs.Next() {
			switch attrs.Type() {
			case abi.NLDevAttrResType:
				kind = attrs.Uint8()
			case abi.NLDevAttrResState:
				state = attrs.Uint8()
			}
		}
		if kind == abi.NLDevQPTypeGSI && state == abi.NLDevQPStateError {
			failed = true
		}
	})
	if err != nil {
		return false, fmt.Errorf("list the queue pairs: %w", err)
	}
	return failed, nil
}
