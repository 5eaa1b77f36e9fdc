//go:build !linux

package rpc

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
)

type rdmaNetwork struct{}

var errNoRDMA = fmt.Errorf("rdma:// needs Linux: %w", errors.ErrUnsupported)

func (rdmaNetwork) newDialer(string, netip.Addr, RDMAConfig) (dialer, error) { return nil, errNoRDMA }

func (rdmaNetwork) listen(context.Context, string, *Server) (linkListener, error) {
	return nil, errNoRDMA
}
