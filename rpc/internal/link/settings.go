package link

import (
	"net/netip"
	"sync/atomic"
	"time"
)

// Settings are those of rpc.Config that concern links, with defaults applied.
// Clients whose Sharing is equal share pollers and pools.
type Settings struct {
	Sharing

	Source                       netip.Addr
	Device                       string
	DevicePort                   int
	GIDIndex                     *int
	TOS, ServiceLevel            uint8
	ResolveTimeout, EventTimeout time.Duration
	ACKTimeout                   time.Duration
	Backlog                      int
	ShmAccess                    string
}

// Sharing holds the settings of pollers, queues and pools.
type Sharing struct {
	PollBatch int
	Spin      time.Duration // zero leaves it to the link

	MetadataBlocks, MetadataBlockSize int
	DataBlocks, DataBlockSize         int
	Receives                          int

	MaxSendWR, MaxSendSGE int
	MaxRecvWR, MaxRecvSGE int
	MaxInline             int
	CQEntries             int
	SignalAll             bool
}

// Who may be at the other end of shm://.
const (
	AccessUser  = "user"
	AccessGroup = "group"
	AccessAll   = "all"
)

// Counters are the links' part of rpc.Stats.
type Counters struct {
	Sends, SendCompletions, Polls, CreditStalls atomic.Uint64
}
