package uverbs

// Requests are checked before the device sees them, because a device answers a
// bad one by failing the whole queue pair, and may not say why.

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/provider/route"
	"github.com/goverbs/goverbs/uverbs/work"
)

// opSet has a bit for each work.Op.
type opSet uint32

func (s opSet) has(op work.Op) bool { return s>>op&1 != 0 }

const (
	plainSends opSet = 1<<work.OpSend | 1<<work.OpSendImm
	writes     opSet = 1<<work.OpWrite | 1<<work.OpWriteImm
	atomics    opSet = 1<<work.OpCompareSwap | 1<<work.OpFetchAdd
	windowOps  opSet = 1<<work.OpSendInvalidate | 1<<work.OpInvalidate
	remoteOps        = writes | atomics | 1<<work.OpRead
	inlineOps        = plainSends | writes | 1<<work.OpSendInvalidate

	sendFlags = work.Fence | work.Signaled | work.Solicited
)

var opsOfType = [...]opSet{
	RC:        plainSends | remoteOps | windowOps,
	UC:        plainSends | writes | 1<<work.OpInvalidate,
	UD:        plainSends,
	RawPacket: 1 << work.OpSend,
	XRC:       plainSends | remoteOps | 1<<work.OpSendInvalidate,
}

// sendRules is what a queue pair accepts.
type sendRules struct {
	ops                           opSet
	kind                          QPType
	flags                         work.Flags
	maxSGE, maxReadSGE, maxInline int
	maxLength                     uint64 // on UD, the port's MTU
}

func newSendRules(c *Context, config *QPConfig) sendRules {
	rules := sendRules{
		ops: opsOfType[config.Type], kind: config.Type, maxLength: c.maxMessage(),
		maxSGE: config.SendSGE, maxReadSGE: min(config.SendSGE, c.attr.MaxReadSGE), maxInline: config.InlineSize,
	}
	rules.flags = sendFlags
	if config.Type == RawPacket {
		rules.flags |= work.Checksum
	}
	if !c.attr.Atomics {
		rules.ops &^= atomics
	}
	if c.attr.MaxMW == 0 {
		rules.ops &^= 1 << work.OpInvalidate
	}
	return rules
}

// check counts the requests before the first bad one, and explains that.
func (r *sendRules) check(requests []work.Send) (int, error) {
	for i := range requests {
		request := &requests[i]
		// The commonest requests take a short cut, which only ever accepts.
		if len(request.Local) == 1 && len(request.Inline) == 0 && request.Dest == nil && request.Flags&^sendFlags == 0 &&
			r.kind == RC && r.maxReadSGE > 0 && uint64(request.Local[0].Length) <= r.maxLength {
			if plainSends.has(request.Op) || (remoteOps&^atomics).has(request.Op) &&
				request.Remote.Valid() && request.Local[0].Length <= request.Remote.Length {
				continue
			}
		}
		if err := r.checkOne(request); err != nil {
			return i, fmt.Errorf("request %d (%s): %w", i, request.Op.String(), err)
		}
	}
	return len(requests), nil
}

func badRequest(format string, args ...any) error {
	return fmt.Errorf("%w: %s", work.ErrInvalid, fmt.Sprintf(format, args...))
}

func (r *sendRules) checkOne(request *work.Send) error {
	op, maxSGE := request.Op, r.maxSGE
	if op == work.OpRead {
		maxSGE = r.maxReadSGE
	}
	length, err := listLength(request.Local, maxSGE)
	if err != nil {
		return err
	}
	inline := len(request.Inline)
	length += uint64(inline)
	switch {
	case !opsOfType[r.kind].has(op):
		return badRequest("a %s queue pair has no such operation", r.kind)
	case !r.ops.has(op):
		return fmt.Errorf("the device lacks it: %w", errors.ErrUnsupported)
	case request.Flags&^r.flags != 0:
		return badRequest("unknown flags %#x for a %s queue pair", uint8(request.Flags&^r.flags), r.kind)
	case inline > 0 && len(request.Local) > 0:
		return badRequest("it has both Local and Inline")
	case inline > 0 && !inlineOps.has(op):
		return badRequest("only sends and writes can be inline")
	case inline > r.maxInline:
		return badRequest("Inline has %d bytes, but InlineSize is %d", inline, r.maxInline)
	case length > r.maxLength:
		return badRequest("it has %d bytes, and the port's longest %s message has %d", length, r.kind, r.maxLength)
	case (request.Dest != nil) != (r.kind == UD || r.kind == XRC):
		return badRequest("a UD or XRC queue pair needs a Dest, and no other takes one")
	case r.kind == UD:
		return checkDatagram(request.Dest, length)
	case r.kind == XRC && request.Dest.SRQ > max24Bits:
		return badRequest("Dest.SRQ is %d, and an SRQ's number has 24 bits", request.Dest.SRQ)
	case op == work.OpInvalidate && length > 0:
		return badRequest("it carries no data")
	case remoteOps.has(op):
		return checkRemote(request, length)
	}
	return nil
}

// checkDatagram refuses what the interface or its network may drop without an
// error.
func checkDatagram(dest *work.Dest, length uint64) error {
	switch mtu := route.MTU(&dest.Route); {
	case mtu == 0:
		return badRequest("a UD queue pair's Dest must come from an address handle")
	case length > uint64(mtu):
		return badRequest("it has %d bytes, and the MTU of its source GID's interface allows %d", length, mtu)
	}
	return nil
}

func checkRemote(request *work.Send, length uint64) error {
	switch remote := request.Remote; {
	case !remote.Valid():
		return badRequest("Remote was cut outside its region")
	case length > uint64(remote.Length):
		return badRequest("it has %d bytes, but Remote only %d", length, remote.Length)
	case !atomics.has(request.Op):
	case len(request.Local) != 1 || length != 8:
		return badRequest("an atomic needs one Local of 8 bytes")
	case remote.Addr%8 != 0:
		return badRequest("an atomic's remote address must be a multiple of 8")
	}
	return nil
}

func listLength(list []work.Local, maxSGE int) (uint64, error) {
	if len(list) > maxSGE {
		return 0, badRequest("Local has %d slices, and the queue takes %d", len(list), maxSGE)
	}
	var length uint64
	for i := range list {
		if !list[i].Valid() {
			return 0, badRequest("Local[%d] was cut outside its region", i)
		}
		length += uint64(list[i].Length)
	}
	if length > work.MaxLength {
		return 0, badRequest("it has %d bytes, and a message at most %d", length, work.MaxLength)
	}
	return length, nil
}

// checkRecvs is like sendRules.check.
func checkRecvs(requests []work.Recv, maxSGE int) (int, error) {
	for i := range requests {
		if _, err := listLength(requests[i].Local, maxSGE); err != nil {
			return i, fmt.Errorf("receive %d: %w", i, err)
		}
	}
	return len(requests), nil
}
