//go:build linux

package shmipc

// A protocolStep names a point between two writes to the segment. The tests
// kill and stop a process at each.
type protocolStep int

const (
	stepSized protocolStep = iota
	stepFormatted
	stepLocked
	stepJoined
	stepIDLocked
	stepRegistered
	stepSlotLeased
	stepClaimed
	stepReserved
	stepFilled
	stepRequested
	stepListed
	stepAsleep
	stepUnlisted
	stepInService
	stepHandled
	stepDone
	stepAbandoned
	stepRead
	stepBlocksFreed
	stepAcknowledged
	stepWithdrawn
	stepMarkedGone
	stepReclaimedBlocks
	stepReclaimedNodes
	stepCount
)

// stepHook is set only by tests, before they open a segment.
var stepHook func(protocolStep)

func step(s protocolStep) {
	if stepHook != nil {
		stepHook(s)
	}
}
