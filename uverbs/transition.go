package uverbs

import (
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

// TransitionError is a change of a queue pair that was refused.
type TransitionError struct {
	Type     QPType
	From, To QPState
	// Missing and Surplus are the attributes that the mask lacks, and those
	// that it must not have.
	Missing, Surplus AttrMask
	// Source and Destination are set if no route was found between them.
	Source, Destination GID
	Err                 error
}

func (e *TransitionError) Error() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%s cannot go from %s to %s", e.Type, e.From, e.To)
	if e.Missing != 0 {
		fmt.Fprintf(&text, " without %s", e.Missing)
	}
	if e.Surplus != 0 {
		fmt.Fprintf(&text, " with %s", e.Surplus)
	}
	if e.Destination != (GID{}) {
		fmt.Fprintf(&text, ": %s", noRoute(e.Source, e.Destination))
	}
	fmt.Fprintf(&text, ": %v", e.Err)
	return text.String()
}

func (e *TransitionError) Unwrap() error { return e.Err }

// attrRule is what one transition of one type of queue pair takes.
type attrRule struct{ required, optional AttrMask }

const (
	connectedInit = AttrPKeyIndex | AttrPort | AttrAccess
	datagramInit  = AttrPKeyIndex | AttrPort | AttrQKey
	connectedRTR  = AttrPath | AttrMTU | AttrDestQPN | AttrRecvPSN
	optionalRTR   = AttrAltPath | AttrAccess | AttrPKeyIndex
	reliableRTS   = AttrTimeout | AttrRetries | AttrRNRRetries | AttrInitiatorDepth
	optionalRTS   = AttrCurrentState | AttrAltPath | AttrAccess | AttrMigrationState
	optionalSQD   = AttrPath | optionalRTR | AttrMigrationState
)

var stayInRTS = [XRCTarget + 1]attrRule{
	RC: {0, optionalRTS | AttrRNRTimer}, UC: {0, optionalRTS}, UD: {0, AttrCurrentState | AttrQKey},
	XRC: {0, optionalRTS}, XRCTarget: {0, optionalRTS | AttrRNRTimer},
}

// transitions is the specification's table, less the moves to RESET and ERR.
var transitions = map[[2]QPState][XRCTarget + 1]attrRule{
	{StateReset, StateInit}: {
		RC: {connectedInit, 0}, UC: {connectedInit, 0}, UD: {datagramInit, 0}, RawPacket: {AttrPort, 0},
		XRC: {connectedInit, 0}, XRCTarget: {connectedInit, 0},
	},
	{StateInit, StateInit}: {
		RC: {0, connectedInit}, UC: {0, connectedInit}, UD: {0, datagramInit}, XRC: {0, connectedInit}, XRCTarget: {0, connectedInit},
	},
	{StateInit, StateRTR}: {
		RC:        {connectedRTR | AttrResponderResources | AttrRNRTimer, optionalRTR},
		UC:        {connectedRTR, optionalRTR},
		XRC:       {connectedRTR, optionalRTR},
		XRCTarget: {connectedRTR | AttrResponderResources | AttrRNRTimer, optionalRTR},
		UD:        {0, AttrPKeyIndex | AttrQKey},
	},
	{StateRTR, StateRTS}: {
		RC:        {AttrSendPSN | reliableRTS, stayInRTS[RC].optional},
		UC:        {AttrSendPSN, stayInRTS[UC].optional},
		UD:        {AttrSendPSN, stayInRTS[UD].optional},
		XRC:       {AttrSendPSN | reliableRTS, stayInRTS[XRC].optional},
		XRCTarget: {AttrSendPSN | AttrTimeout, stayInRTS[XRCTarget].optional},
	},
	{StateRTS, StateRTS}: stayInRTS,
	{StateRTS, StateSQD}: {
		RC: {0, AttrNotifyDrained}, UC: {0, AttrNotifyDrained}, UD: {0, AttrNotifyDrained},
		XRC: {0, AttrNotifyDrained}, XRCTarget: {0, AttrNotifyDrained},
	},
	{StateSQD, StateRTS}: stayInRTS,
	{StateSQD, StateSQD}: {
		RC: {0, optionalSQD | reliableRTS | AttrPort | AttrResponderResources | AttrRNRTimer},
		UC: {0, optionalSQD},
		UD: {0, AttrPKeyIndex | AttrQKey},
	},
	{StateSQE, StateRTS}: {UC: {0, AttrCurrentState | AttrAccess}, UD: {0, AttrCurrentState | AttrQKey}},
}

// checkTransition returns nil for a legal change.
func checkTransition(kind QPType, from, to QPState, mask AttrMask) *TransitionError {
	rules, legal := transitions[[2]QPState{from, to}]
	if !legal && to != StateReset && (to != StateError || from == StateReset) {
		return &TransitionError{Type: kind, From: from, To: to, Err: invalid("the order is RESET, INIT, RTR, RTS, and only RESET follows ERR")}
	}
	rule := rules[kind]
	missing, surplus := rule.required&^mask, mask&^(rule.required|rule.optional|AttrState)
	if missing == 0 && surplus == 0 {
		return nil
	}
	return &TransitionError{Type: kind, From: from, To: to, Missing: missing, Surplus: surplus, Err: unix.EINVAL}
}
