package abi

// CMABIVersion is the version of the connection manager's interface.
const CMABIVersion = 4

// The connection manager's commands.
const (
	CMCmdCreateID     = 0
	CMCmdDestroyID    = 1
	CMCmdResolveRoute = 4
	CMCmdConnect      = 6
	CMCmdListen       = 7
	CMCmdAccept       = 8
	CMCmdReject       = 9
	CMCmdDisconnect   = 10
	CMCmdInitQPAttr   = 11
	CMCmdGetEvent     = 12
	CMCmdSetOption    = 14
	CMCmdNotify       = 15
	CMCmdLeaveMcast   = 17
	CMCmdMigrateID    = 18
	CMCmdQuery        = 19
	CMCmdBind         = 20
	CMCmdResolveAddr  = 21
	CMCmdJoinMcast    = 22
)

// The connection manager's events.
const (
	CMEventAddrResolved = iota
	CMEventAddrError
	CMEventRouteResolved
	CMEventRouteError
	CMEventConnectRequest
	CMEventConnectResponse
	CMEventConnectError
	CMEventUnreachable
	CMEventRejected
	CMEventEstablished
	CMEventDisconnected
	CMEventDeviceRemoval
	CMEventMulticastJoin
	CMEventMulticastError
	CMEventAddrChange
	CMEventTimewaitExit
)

// Port spaces.
const (
	CMPortSpaceTCP = 0x106
	CMPortSpaceUDP = 0x111
)

// Options of an id, all at level 0.
const (
	CMOptionTOS        = 0 // one byte
	CMOptionReuseAddr  = 1 // an int
	CMOptionAFOnly     = 2 // an int
	CMOptionACKTimeout = 3 // one byte
)

// Arguments of single commands.
const (
	CMQueryAddr      = 0 // CMCmdQuery
	CMJoinSendOnly   = 1 // CMCmdJoinMcast
	CMNotifyCommEst  = 4 // CMCmdNotify
	CMMaxPrivateData = 256
)

// SockaddrStorage holds a socket address of any family.
type SockaddrStorage [128]byte

// CMHeader starts every command.
type CMHeader struct {
	Cmd     uint32
	In, Out uint16
}

// CMCreateID is the request of CMCmdCreateID.
type CMCreateID struct {
	UID      uint64
	Response uint64
	PS       uint16
	QPType   uint8
	_        [5]byte
}

// CMHandle names an id or a multicast membership. It answers CMCmdCreateID and
// CMCmdJoinMcast, and is the request of CMCmdDisconnect.
type CMHandle struct{ ID uint32 }

// CMCount answers CMCmdDestroyID, CMCmdLeaveMcast and CMCmdMigrateID.
type CMCount struct{ EventsReported uint32 }

// CMDestroyID is the request of CMCmdDestroyID and CMCmdLeaveMcast.
type CMDestroyID struct {
	Response uint64
	ID       uint32
	_        uint32
}

// CMBind is the request of CMCmdBind.
type CMBind struct {
	ID       uint32
	AddrSize uint16
	_        uint16
	Addr     SockaddrStorage
}

// CMResolveAddr is the request of CMCmdResolveAddr.
type CMResolveAddr struct {
	ID               uint32
	TimeoutMS        uint32
	SrcSize, DstSize uint16
	_                uint32
	SrcAddr, DstAddr SockaddrStorage
}

// CMResolveRoute is the request of CMCmdResolveRoute.
type CMResolveRoute struct {
	ID        uint32
	TimeoutMS uint32
}

// CMQuery is the request of CMCmdQuery.
type CMQuery struct {
	Response uint64
	ID       uint32
	Option   uint32
}

// CMQueryAddrResp answers CMQueryAddr.
type CMQueryAddrResp struct {
	NodeGUID         uint64
	PortNum          uint8
	_                uint8
	PKey             uint16
	SrcSize, DstSize uint16
	SrcAddr, DstAddr SockaddrStorage
	IBDevIndex       uint32
	_                uint32
}

// CMConnParam is what one end of a connection tells the other.
type CMConnParam struct {
	QPNum              uint32
	QKey               uint32
	PrivateData        [CMMaxPrivateData]byte
	PrivateDataLen     uint8
	SRQ                uint8
	ResponderResources uint8
	InitiatorDepth     uint8
	FlowControl        uint8
	RetryCount         uint8
	RNRRetryCount      uint8
	Valid              uint8
}

// CMUDParam describes a datagram peer or a multicast group.
type CMUDParam struct {
	QPNum          uint32
	QKey           uint32
	AHAttr         AHAttr
	PrivateData    [CMMaxPrivateData]byte
	PrivateDataLen uint8
	_              [7]byte
}

// CMConnect is the request of CMCmdConnect.
type CMConnect struct {
	ConnParam CMConnParam
	ID        uint32
	_         [3]uint32
}

// CMListen is the request of CMCmdListen.
type CMListen struct {
	ID      uint32
	Backlog uint32
}

// CMAccept is the request of CMCmdAccept.
type CMAccept struct {
	UID       uint64
	ConnParam CMConnParam
	ID        uint32
	_         [3]uint32
}

// CMReject is the request of CMCmdReject.
type CMReject struct {
	ID             uint32
	PrivateDataLen uint8
	Reason         uint8
	_              [2]byte
	PrivateData    [CMMaxPrivateData]byte
}

// CMInitQPAttr is the request of CMCmdInitQPAttr, which QPAttr answers.
type CMInitQPAttr struct {
	Response uint64
	ID       uint32
	QPState  uint32
}

// CMNotify is the request of CMCmdNotify.
type CMNotify struct {
	ID    uint32
	Event uint32
}

// CMJoinMcast is the request of CMCmdJoinMcast.
type CMJoinMcast struct {
	Response  uint64
	UID       uint64
	ID        uint32
	AddrSize  uint16
	JoinFlags uint16
	Addr      SockaddrStorage
}

// CMSetOption is the request of CMCmdSetOption.
type CMSetOption struct {
	OptVal  uint64
	ID      uint32
	Level   uint32
	OptName uint32
	OptLen  uint32
}

// CMMigrateID is the request of CMCmdMigrateID. It is written to the new file
// and names the old one.
type CMMigrateID struct {
	Response uint64
	ID       uint32
	FD       uint32
}

// CMEvent answers CMCmdGetEvent, whose request is a ResponseOnly.
type CMEvent struct {
	UID    uint64
	ID     uint32
	Event  uint32
	Status int32
	// UD is the larger arm of a union; Conn gives the other.
	UD CMUDParam `c:"param"`
	_  [3]uint32
}

// Conn returns the parameters of an event in the TCP port space.
func (e *CMEvent) Conn() *CMConnParam { return At[CMConnParam](Bytes(&e.UD), 0) }
