package uverbs

import (
	"cmp"
	"math/bits"
	"strings"

	"github.com/goverbs/goverbs/internal/kernel/abi"
)

// QPState is the state of a queue pair.
type QPState uint8

// The queue pair states.
const (
	StateReset QPState = iota
	StateInit          // receives may be posted
	StateRTR           // ready to receive
	StateRTS           // ready to send
	StateSQD           // the send queue is drained and held
	StateSQE           // a send failed, on a type other than RC
	StateError         // all requests are flushed
)

func (s QPState) String() string {
	return nameOf([]string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}, "state", int(s))
}

// QPAttr holds the attributes of a queue pair, in the units of the InfiniBand
// specification.
type QPAttr struct {
	State QPState
	// CurrentState is the state to assume, on devices that allow it.
	CurrentState QPState
	// NotifyDrained asks for EventSQDrained after a move to SQD.
	NotifyDrained bool
	// Access holds the remote operations that the queue pair serves.
	Access    Access
	PKeyIndex uint16
	Port      int
	QKey      uint32
	Path      Path
	MTU       MTU
	// Timeout is the wait for an acknowledgement: 4.096 µs × 2^Timeout, or
	// for ever if 0.
	Timeout uint8
	// Retries is 0 to 7. Soft-RoCE takes 7 for endless.
	Retries uint8
	// RNRRetries is 0 to 7, and 7 is endless.
	RNRRetries uint8
	RecvPSN    uint32
	// InitiatorDepth is the number of reads and atomics in flight from here.
	InitiatorDepth uint8
	// RNRTimer is how long a peer waits when no receive is posted: 1 is 10 µs,
	// 12 is 640 µs, 31 is 492 ms, and 0 is 655 ms.
	RNRTimer uint8
	SendPSN  uint32
	// ResponderResources is the number of reads and atomics in flight to here.
	ResponderResources uint8
	DestQPN            uint32

	// The alternate path, and the state of migration to it: 0 for migrated,
	// 1 for rearm, 2 for armed.
	AltPath        Path
	AltPKeyIndex   uint16
	AltTimeout     uint8
	MigrationState uint8
}

// AttrMask says which fields of a QPAttr count.
type AttrMask uint32

// The fields, with the bits that libibverbs and the kernel give them.
const (
	AttrState AttrMask = 1 << iota
	AttrCurrentState
	AttrNotifyDrained
	AttrAccess
	AttrPKeyIndex
	AttrPort
	AttrQKey
	AttrPath
	AttrMTU
	AttrTimeout
	AttrRetries
	AttrRNRRetries
	AttrRecvPSN
	AttrInitiatorDepth
	AttrAltPath // with AltPKeyIndex and AltTimeout
	AttrRNRTimer
	AttrSendPSN
	AttrResponderResources
	AttrMigrationState
	_
	AttrDestQPN
)

var attrNames = []string{
	"State", "CurrentState", "NotifyDrained", "Access", "PKeyIndex", "Port", "QKey", "Path", "MTU", "Timeout", "Retries",
	"RNRRetries", "RecvPSN", "InitiatorDepth", "AltPath", "RNRTimer", "SendPSN", "ResponderResources", "MigrationState",
	"", "DestQPN",
}

func (m AttrMask) String() string {
	var names []string
	for ; m != 0; m &= m - 1 {
		names = append(names, nameOf(attrNames, "bit", bits.TrailingZeros32(uint32(m))))
	}
	return strings.Join(names, ", ")
}

const max24Bits = 1<<24 - 1

// check holds the fields in mask against their ranges.
func (a *QPAttr) check(c *Context, mask AttrMask) error {
	var err error
	for _, field := range []struct {
		bit                AttrMask
		value, least, most int
	}{
		{AttrCurrentState, int(a.CurrentState), 0, int(StateError)},
		{AttrPort, a.Port, 1, c.device.Ports},
		{AttrTimeout, int(a.Timeout), 0, 31},
		{AttrRetries, int(a.Retries), 0, 7},
		{AttrRNRRetries, int(a.RNRRetries), 0, 7},
		{AttrRecvPSN, int(a.RecvPSN), 0, max24Bits},
		{AttrInitiatorDepth, int(a.InitiatorDepth), 0, c.attr.MaxInitiatorDepth},
		{AttrRNRTimer, int(a.RNRTimer), 0, 31},
		{AttrSendPSN, int(a.SendPSN), 0, max24Bits},
		{AttrResponderResources, int(a.ResponderResources), 0, c.attr.MaxResponderResources},
		{AttrMigrationState, int(a.MigrationState), 0, 2},
		{AttrDestQPN, int(a.DestQPN), 0, max24Bits},
	} {
		if mask&field.bit != 0 {
			err = cmp.Or(err, inRange(field.bit.String(), field.value, field.least, field.most))
		}
	}
	if mask&AttrMTU != 0 && !a.MTU.Valid() {
		err = cmp.Or(err, invalidf("MTU is %d, not 256, 512, 1024, 2048 or 4096", a.MTU))
	}
	if mask&AttrPath != 0 {
		err = cmp.Or(err, a.Path.check(c))
	}
	if mask&AttrAltPath != 0 {
		err = cmp.Or(err, a.AltPath.check(c))
	}
	return err
}

// masked returns value if mask has the bit, and otherwise zero.
func masked[T any](mask, bit AttrMask, value T) (result T) {
	if mask&bit != 0 {
		return value
	}
	return result
}

func byteOf(b bool) uint8 {
	if b {
		return 1
	}
	return 0
}

func (a *QPAttr) encode(handle uint32, m AttrMask) *abi.ModifyQP {
	return &abi.ModifyQP{
		QPHandle: handle, AttrMask: uint32(m), QPState: uint8(a.State),
		CurQPState:       masked(m, AttrCurrentState, uint8(a.CurrentState)),
		EnSQDAsyncNotify: masked(m, AttrNotifyDrained, byteOf(a.NotifyDrained)),
		QPAccessFlags:    masked(m, AttrAccess, uint32(a.Access)),
		PKeyIndex:        masked(m, AttrPKeyIndex, a.PKeyIndex),
		PortNum:          masked(m, AttrPort, uint8(a.Port)),
		QKey:             masked(m, AttrQKey, a.QKey),
		Dest:             masked(m, AttrPath, a.Path.qpDest()),
		PathMTU:          masked(m, AttrMTU, a.MTU.code()),
		Timeout:          masked(m, AttrTimeout, a.Timeout),
		RetryCnt:         masked(m, AttrRetries, a.Retries),
		RNRRetry:         masked(m, AttrRNRRetries, a.RNRRetries),
		RQPSN:            masked(m, AttrRecvPSN, a.RecvPSN),
		MaxRdAtomic:      masked(m, AttrInitiatorDepth, a.InitiatorDepth),
		AltDest:          masked(m, AttrAltPath, a.AltPath.qpDest()),
		AltPortNum:       masked(m, AttrAltPath, uint8(a.AltPath.Port)),
		AltPKeyIndex:     masked(m, AttrAltPath, a.AltPKeyIndex),
		AltTimeout:       masked(m, AttrAltPath, a.AltTimeout),
		MinRNRTimer:      masked(m, AttrRNRTimer, a.RNRTimer),
		SQPSN:            masked(m, AttrSendPSN, a.SendPSN),
		MaxDestRdAtomic:  masked(m, AttrResponderResources, a.ResponderResources),
		PathMigState:     masked(m, AttrMigrationState, a.MigrationState),
		DestQPNum:        masked(m, AttrDestQPN, a.DestQPN),
	}
}

func decodeQPAttr(raw *abi.QueryQPResp) QPAttr {
	return QPAttr{
		State: QPState(raw.QPState), CurrentState: QPState(raw.QPState), Access: Access(raw.QPAccessFlags),
		PKeyIndex: raw.PKeyIndex, Port: int(raw.PortNum), QKey: raw.QKey, Path: pathOfQPDest(raw.Dest), MTU: mtuOfCode(raw.PathMTU),
		Timeout: raw.Timeout, Retries: raw.RetryCnt, RNRRetries: raw.RNRRetry, RNRTimer: raw.MinRNRTimer,
		RecvPSN: raw.RQPSN, SendPSN: raw.SQPSN, DestQPN: raw.DestQPNum,
		InitiatorDepth: raw.MaxRdAtomic, ResponderResources: raw.MaxDestRdAtomic,
		AltPath: pathOfQPDest(raw.AltDest), AltPKeyIndex: raw.AltPKeyIndex, AltTimeout: raw.AltTimeout, MigrationState: raw.PathMigState,
	}
}
