package connectx

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// A refusal is the failure of a command.
type refusal struct {
	status uint8
	reason string
}

func (r *refusal) Error() string { return r.reason }

func refuse(status uint8, format string, args ...any) error {
	return &refusal{status, fmt.Sprintf(format, args...)}
}

// A command's input and output each start in its slot, and go on in a chain of mailboxes.
const (
	slotBytes      = 16
	mailboxBytes   = 512
	mailboxSize    = 576
	maxCommandSize = 16 << 20
)

// runCommands runs the slots whose bits the driver has set in the doorbell.
func (c *Card) runCommands() {
	segment := c.segment[:]
	rung := ifc.InitialSegCommandDoorbellVector.Get(segment)
	ifc.InitialSegCommandDoorbellVector.Set(segment, 0)
	base := ifc.InitialSegCmdqPhyAddr6332.Get(segment)<<32 | ifc.InitialSegCmdqPhyAddr3112.Get(segment)<<12
	for i := range uint64(1 << logCommandSlots) {
		if rung>>i&1 == 0 {
			continue
		}
		slot := c.Bus.DMA(base+i<<logSlotSize, 1<<logSlotSize)
		if slot == nil {
			c.logf("the command queue at %#x is not in memory", base)
			return
		}
		// The driver polls for the commands that make and destroy the commands' EQ.
		hadEQ := c.eqFor(ifc.EventCmd) != nil
		result := [entrySize]byte(slot)
		ifc.CmdLayoutStatusOwn.Set(result[:], c.runSlot(result[:])<<1)
		(&buffer{pages: [][]byte{slot}, logPage: logSlotSize}).publish(0, &result)
		if hadEQ {
			c.event(ifc.EventCmd, 0, func(data []byte) { ifc.EQECmdVector.Set(data, 1<<i) })
		}
	}
}

// runSlot returns the status of the delivery, which is not that of the command.
func (c *Card) runSlot(slot []byte) uint64 {
	inSize, outSize := ifc.CmdLayoutInLen.Get(slot), ifc.CmdLayoutOutLen.Get(slot)
	switch {
	case inSize < 8 || inSize > maxCommandSize:
		return deliveryBadInputLength
	case outSize < 8 || outSize > maxCommandSize:
		return deliveryBadOutputLength
	}
	inParts := c.mailboxes(ifc.CmdLayoutIn.From(slot), ifc.CmdLayoutInPtr.Get(slot), inSize)
	outParts := c.mailboxes(ifc.CmdLayoutOut.From(slot), ifc.CmdLayoutOutPtr.Get(slot), outSize)
	switch {
	case inParts == nil:
		return deliveryBadInputPointer
	case outParts == nil:
		return deliveryBadOutputPointer
	}
	in := make([]byte, 0, inSize)
	for _, part := range inParts {
		in = append(in, part...)
	}
	out := make([]byte, outSize)
	c.execute(in, out)
	for _, part := range outParts {
		out = out[copy(part, out):]
	}
	return 0
}

// The failures of a delivery.
const (
	deliveryBadOutputPointer = 4
	deliveryBadInputPointer  = 5
	deliveryBadInputLength   = 7
	deliveryBadOutputLength  = 8
)

// mailboxes returns the parts of a message, or nil if one is not in memory.
func (c *Card) mailboxes(first []byte, next, size uint64) [][]byte {
	parts := [][]byte{first[:min(size, slotBytes)]}
	for done := uint64(slotBytes); done < size; done += mailboxBytes {
		mailbox := c.Bus.DMA(next, mailboxSize)
		if mailbox == nil {
			return nil
		}
		parts = append(parts, mailbox[:min(size-done, mailboxBytes)])
		next = ifc.CmdProtBlockNext.Get(mailbox)
	}
	return parts
}

// All commands have these in the same place.
var (
	opcodeIn   = ifc.QueryHCACapInOpcode
	modifierIn = ifc.QueryHCACapInOpMod
	statusOut  = ifc.QueryHCACapOutStatus
)

func (c *Card) execute(in, out []byte) {
	opcode := opcodeIn.Get(in)
	var err error
	if handler, ok := commands[opcode]; ok {
		err = handler(c, in, out)
	} else {
		err = refuse(ifc.StatusBadOpErr, "the card has no such command")
	}
	if r, ok := errors.AsType[*refusal](err); ok {
		c.logf("command %#x is refused: %v", opcode, err)
		clear(out)
		statusOut.Set(out, uint64(r.status))
	}
}

// succeed is a command that has no effect here, or whose answer is all zeros.
func succeed(*Card, []byte, []byte) error { return nil }

var commands = map[uint64]func(c *Card, in, out []byte) error{
	ifc.CmdEnableHCA:            succeed,
	ifc.CmdQueryISSI:            queryISSI,
	ifc.CmdSetISSI:              succeed,
	ifc.CmdQueryPages:           succeed,
	ifc.CmdManagePages:          succeed,
	ifc.CmdQueryHCACap:          queryCapabilities,
	ifc.CmdSetHCACap:            succeed,
	ifc.CmdInitHCA:              succeed,
	ifc.CmdQueryAdapter:         queryAdapter,
	ifc.CmdQuerySpecialContexts: querySpecialKeys,
	ifc.CmdNOP:                  succeed,
	ifc.CmdMADIfc:               succeed,
	ifc.CmdTeardownHCA:          succeed,
	ifc.CmdDisableHCA:           (*Card).disable,

	ifc.CmdAccessReg:             (*Card).accessRegister,
	ifc.CmdQueryNICVportContext:  (*Card).queryVport,
	ifc.CmdModifyNICVportContext: succeed,
	ifc.CmdQueryVportState:       (*Card).queryLink,
	ifc.CmdModifyVportState:      succeed,
	ifc.CmdQueryHCAVportPKey:     queryPKey,
	ifc.CmdSetRoCEAddress:        (*Card).setGID,
	ifc.CmdQueryVportCounter:     succeed,
	ifc.CmdQueryQCounter:         (*Card).queryCounters,

	ifc.CmdAllocPD:                func(c *Card, _, out []byte) error { return allocate(&c.pds, out) },
	ifc.CmdDeallocPD:              func(c *Card, in, _ []byte) error { return c.pds.remove(in) },
	ifc.CmdAllocXRCD:              func(c *Card, _, out []byte) error { return allocate(&c.xrcds, out) },
	ifc.CmdDeallocXRCD:            func(c *Card, in, _ []byte) error { return c.xrcds.remove(in) },
	ifc.CmdAllocUAR:               func(c *Card, _, out []byte) error { return allocate(&c.uars, out) },
	ifc.CmdDeallocUAR:             func(c *Card, in, _ []byte) error { return c.uars.remove(in) },
	ifc.CmdAllocQCounter:          func(c *Card, _, out []byte) error { return allocate(&c.counterSets, out) },
	ifc.CmdDeallocQCounter:        func(c *Card, in, _ []byte) error { return c.counterSets.remove(in) },
	ifc.CmdAllocTransportDomain:   func(c *Card, _, out []byte) error { return allocate(&c.transportDomains, out) },
	ifc.CmdDeallocTransportDomain: func(c *Card, in, _ []byte) error { return c.transportDomains.remove(in) },
	ifc.CmdCreateTIS:              func(c *Card, _, out []byte) error { return allocate(&c.tises, out) },
	ifc.CmdModifyTIS:              succeed,
	ifc.CmdDestroyTIS:             func(c *Card, in, _ []byte) error { return c.tises.remove(in) },

	ifc.CmdCreateEQ:    (*Card).createEQ,
	ifc.CmdDestroyEQ:   func(c *Card, in, _ []byte) error { return c.eqs.remove(in) },
	ifc.CmdCreateCQ:    (*Card).createCQ,
	ifc.CmdModifyCQ:    (*Card).modifyCQ,
	ifc.CmdDestroyCQ:   (*Card).destroyCQ,
	ifc.CmdCreateMKey:  (*Card).createKey,
	ifc.CmdDestroyMKey: func(c *Card, in, _ []byte) error { return c.mkeys.remove(in) },

	ifc.CmdCreateRMP:     (*Card).createSRQ,
	ifc.CmdModifyRMP:     (*Card).modifySRQ,
	ifc.CmdQueryRMP:      (*Card).querySRQ,
	ifc.CmdDestroyRMP:    (*Card).destroySRQ,
	ifc.CmdCreateXRCSRQ:  (*Card).createXRCSRQ,
	ifc.CmdArmXRCSRQ:     (*Card).armXRCSRQ,
	ifc.CmdQueryXRCSRQ:   (*Card).queryXRCSRQ,
	ifc.CmdDestroyXRCSRQ: (*Card).destroySRQ,

	ifc.CmdCreateQP:      (*Card).createQP,
	ifc.CmdRst2InitQP:    (*Card).modifyQP,
	ifc.CmdInit2InitQP:   (*Card).modifyQP,
	ifc.CmdInit2RTRQP:    (*Card).modifyQP,
	ifc.CmdRTR2RTSQP:     (*Card).modifyQP,
	ifc.CmdRTS2RTSQP:     (*Card).modifyQP,
	ifc.CmdSQErr2RTSQP:   (*Card).modifyQP,
	ifc.Cmd2ErrQP:        (*Card).modifyQP,
	ifc.Cmd2RstQP:        (*Card).modifyQP,
	ifc.CmdQueryQP:       (*Card).queryQP,
	ifc.CmdDestroyQP:     destroyQueue[*qp],
	ifc.CmdAttachToMCG:   (*Card).attach,
	ifc.CmdDetachFromMCG: (*Card).detach,

	ifc.CmdCreateSQ:  (*Card).createSQ,
	ifc.CmdModifySQ:  (*Card).modifySQ,
	ifc.CmdQuerySQ:   (*Card).querySQ,
	ifc.CmdDestroySQ: destroyQueue[*ethernetSQ],
	ifc.CmdCreateRQ:  (*Card).createRQ,
	ifc.CmdModifyRQ:  (*Card).modifyRQ,
	ifc.CmdQueryRQ:   (*Card).queryRQ,
	ifc.CmdDestroyRQ: destroyQueue[*ethernetRQ],

	ifc.CmdCreateTIR:            (*Card).createTIR,
	ifc.CmdModifyTIR:            succeed,
	ifc.CmdDestroyTIR:           func(c *Card, in, _ []byte) error { return c.tirs.remove(in) },
	ifc.CmdCreateRQT:            (*Card).createRQT,
	ifc.CmdModifyRQT:            (*Card).modifyRQT,
	ifc.CmdDestroyRQT:           func(c *Card, in, _ []byte) error { return c.rqts.remove(in) },
	ifc.CmdCreateFlowTable:      (*Card).createFlowTable,
	ifc.CmdModifyFlowTable:      (*Card).modifyFlowTable,
	ifc.CmdDestroyFlowTable:     (*Card).destroyFlowTable,
	ifc.CmdSetFlowTableRoot:     (*Card).setRootTable,
	ifc.CmdCreateFlowGroup:      (*Card).createFlowGroup,
	ifc.CmdDestroyFlowGroup:     (*Card).destroyFlowGroup,
	ifc.CmdSetFlowTableEntry:    (*Card).setFlow,
	ifc.CmdDeleteFlowTableEntry: (*Card).deleteFlow,
}

func (c *Card) disable(_, _ []byte) error {
	c.reset()
	return nil
}
