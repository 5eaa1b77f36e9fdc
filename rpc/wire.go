package rpc

// The wire format, which docs/rpc-protocol.md specifies.

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"strings"
	"time"
)

var le = binary.LittleEndian

const (
	protocolMagic   = "GVRP"
	protocolVersion = 1

	helloSize        = 28
	maxRefusalText   = 120 // what fits the private data of a CM reject
	packetHeaderSize = 4
	frameSize        = 24

	minBlockSize   = 64
	maxBlockSize   = 1 << 20
	minReceives    = 4
	maxReceives    = 1<<16 - 1
	maxSlots       = 1<<16 - 1
	maxMessageSize = 1 << 30
	maxMethodSize  = 1024
	maxOffers      = 256 // unreleased chunks in one direction
	maxTimeout     = 10 * 365 * 24 * time.Hour
)

type frameKind uint8

const (
	frameMessage frameKind = iota + 1 // a whole request or reply
	frameBegin                        // announces a large one
	frameData                         // its next bytes, in the packet
	frameOffer                        // its next bytes, to be fetched by RDMA Read
	frameRelease                      // the oldest offers are done with
	frameProceed                      // a request that asked may be sent
	frameCancel                       // the client gave a call up
	frameAbort                        // the server gave a cancelled reply up
	framePing
	framePong
	frameGoAway // the server is shutting down
)

const (
	flagAsk            = 1 << iota // request: its bytes wait for frameProceed
	flagDefaultTimeout             // request: the caller chose no deadline
	flagNotRun                     // reply: no handler saw the request
	flagSum                        // offer: the chunk's checksum follows
)

// A frame is the fixed header of each item in a packet. What the fields with
// general names hold depends on the kind.
type frame struct {
	kind  frameKind
	flags uint8
	short uint16 // request: length of the method; reply, cancel: code
	id    uint32 // the call: its slot below, and above how often that was used
	word  uint32 // message, begin: length of method and metadata; offer: key
	size  uint32 // bytes of payload; release: number of offers
	wide  uint64 // request: timeout in microseconds; offer: address
}

func (f *frame) put(b []byte) {
	_ = b[frameSize-1]
	b[0], b[1] = byte(f.kind), f.flags
	le.PutUint16(b[2:], f.short)
	le.PutUint32(b[4:], f.id)
	le.PutUint32(b[8:], f.word)
	le.PutUint32(b[12:], f.size)
	le.PutUint64(b[16:], f.wide)
}

// parse decodes the frame at the start of b, and returns the bytes that belong
// to it and those that follow.
func (f *frame) parse(b []byte) (body, rest []byte, err error) {
	if len(b) < frameSize {
		return nil, nil, violation("a frame of %d bytes", len(b))
	}
	f.kind, f.flags = frameKind(b[0]), b[1]
	f.short = le.Uint16(b[2:])
	f.id = le.Uint32(b[4:])
	f.word = le.Uint32(b[8:])
	f.size = le.Uint32(b[12:])
	f.wide = le.Uint64(b[16:])
	b = b[frameSize:]
	n := 0
	if f.kind == frameMessage {
		n = int(f.word) + int(f.size)
	} else if f.kind == frameData {
		n = int(f.size)
	} else if f.kind == frameOffer && f.flags&flagSum != 0 {
		n = sumSize
	}
	if n > len(b) {
		return nil, nil, violation("a frame claims %d bytes where %d remain", n, len(b))
	}
	return b[:n], b[n:], nil
}

func slotOf(id uint32) int { return int(id & 0xffff) }

// A hello opens a connection: the client's travels with the connection
// request, and the server's with its acceptance.
type hello struct {
	blockSize  int // of each posted receive
	receives   int // how many are posted: the peer's first credits
	calls      int // how many may be in flight
	maxMessage int
	allowance  int // server: bytes of large requests that need not ask
	flags      uint32
}

// helloWantsSums asks for a checksum with every offer.
const helloWantsSums = 1

func (h hello) encode() []byte {
	b := appendPreamble(nil, 0)
	b = le.AppendUint32(b, uint32(h.blockSize))
	b = le.AppendUint16(b, uint16(h.receives))
	b = le.AppendUint16(b, uint16(h.calls))
	b = le.AppendUint32(b, uint32(h.maxMessage))
	b = le.AppendUint32(b, uint32(h.allowance))
	return le.AppendUint32(b, h.flags)
}

// encodeRefusal gives the server's answer to a client that it won't accept.
// Its form is the same in every version of the protocol.
func encodeRefusal(reason string) []byte {
	if len(reason) > maxRefusalText {
		reason = strings.ToValidUTF8(reason[:maxRefusalText], "")
	}
	return append(appendPreamble(nil, len(reason)), reason...)
}

const preambleSize = 8

func isRefusal(b []byte) bool {
	return len(b) >= preambleSize && string(b[:4]) == protocolMagic && le.Uint16(b[6:]) > 0
}

func appendPreamble(b []byte, refusalSize int) []byte {
	b = le.AppendUint16(append(b, protocolMagic...), protocolVersion)
	return le.AppendUint16(b, uint16(refusalSize))
}

// parseHello decodes a hello, or turns a refusal into an error. The connection
// manager pads both, so further bytes are ignored.
func parseHello(b []byte) (hello, error) {
	if len(b) < preambleSize || string(b[:4]) != protocolMagic {
		return hello{}, violation("the peer does not speak goverbs RPC")
	}
	if isRefusal(b) {
		text := b[preambleSize:min(len(b), preambleSize+int(le.Uint16(b[6:])))]
		return hello{}, fmt.Errorf("the peer refused the connection: %s", printable(string(text)))
	}
	if version := le.Uint16(b[4:]); version != protocolVersion {
		return hello{}, violation("protocol version %d was offered, and only %d is supported", version, protocolVersion)
	}
	if len(b) < helloSize {
		return hello{}, violation("a hello of %d bytes", len(b))
	}
	h := hello{
		blockSize:  int(le.Uint32(b[8:])),
		receives:   int(le.Uint16(b[12:])),
		calls:      int(le.Uint16(b[14:])),
		maxMessage: int(le.Uint32(b[16:])),
		allowance:  int(le.Uint32(b[20:])),
		flags:      le.Uint32(b[24:]),
	}
	if h.blockSize < minBlockSize || h.blockSize > maxBlockSize || h.receives < minReceives ||
		h.calls == 0 || h.maxMessage == 0 || h.maxMessage > maxMessageSize {
		return hello{}, violation("a hello with senseless limits: %+v", h)
	}
	return h, nil
}

// checkSizes refuses the announcement of a message that breaks the limits.
// An error's text may exceed the maximum message size.
func (f *frame) checkSizes(maxPayload int) error {
	if int(f.size) > maxPayload || f.word > maxMethodSize+maxMetadataSize {
		return violation("a message of %d+%d bytes exceeds the agreed limit", f.word, f.size)
	}
	return nil
}

const sumSize = 8

// checksum is a second guard against Soft-RoCE, whose completer can report a
// broken Read as a success. The rxe provider catches the ways that are known.
//
// It is no CRC because emulators run those instructions a bit at a time.
func checksum(b []byte) uint64 {
	mix := func(sum, word uint64) uint64 { return bits.RotateLeft64(sum^word, 29) * 0x9e3779b97f4a7c15 }
	sum := uint64(len(b))
	for ; len(b) >= 32; b = b[32:] {
		sum = mix(mix(mix(mix(sum, le.Uint64(b)), le.Uint64(b[8:])), le.Uint64(b[16:])), le.Uint64(b[24:]))
	}
	for _, last := range b {
		sum = mix(sum, uint64(last))
	}
	return sum
}

var epoch = time.Now()

// An instant is a reading of the monotonic clock, which is cheaper to take and
// to compare than a time.Time.
type instant int64

func now() instant { return instant(time.Since(epoch)) }

func (i instant) add(d time.Duration) instant { return i + instant(min(d, maxTimeout)) }

func (i instant) sub(j instant) time.Duration { return time.Duration(i - j) }
