package capture

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/uverbs/work"
)

// Every number on the wire is big-endian.
const (
	helloMagic  = "DADA"
	wireVersion = 1
	helloSize   = 20
	indexedFlag = 1

	// lastFlag, in the immediate data of a block, ends the stream.
	lastFlag = 1 << 31

	grantSize = 16
	grhSize   = work.GRHSize

	endMagic    = "DADAEND1"
	endMarkSize = 24
)

// A hello is the private data of a connection request, and of its acceptance.
type hello struct {
	mode      Mode
	size      uint32 // of a packet, or in ModeWrite of a block; 0 leaves it to the receiver
	qpn, qkey uint32 // the receiver's, in ModeUD
	indexed   bool   // the sender's datagrams count themselves in their immediate data
}

func (h hello) encode() []byte {
	b := append([]byte(helloMagic), wireVersion, byte(h.mode), 0, 0)
	if h.indexed {
		b[6] = indexedFlag
	}
	for _, n := range []uint32{h.size, h.qpn, h.qkey} {
		b = binary.BigEndian.AppendUint32(b, n)
	}
	return b
}

func parseHello(b []byte) (hello, error) {
	if len(b) < helloSize || !bytes.HasPrefix(b, []byte(helloMagic)) {
		return hello{}, errors.New("the peer does not speak the ring capture protocol")
	}
	if b[4] != wireVersion {
		return hello{}, fmt.Errorf("the peer speaks version %d of the ring capture protocol, not %d", b[4], wireVersion)
	}
	return hello{
		mode: Mode(b[5]), indexed: b[6]&indexedFlag != 0,
		size: binary.BigEndian.Uint32(b[8:]), qpn: binary.BigEndian.Uint32(b[12:]), qkey: binary.BigEndian.Uint32(b[16:]),
	}, nil
}

// A grant lends the sender one block, in ModeWrite.
func appendGrant(b []byte, block work.Remote) []byte {
	b = binary.BigEndian.AppendUint64(b, block.Addr)
	b = binary.BigEndian.AppendUint32(b, block.Key)
	return binary.BigEndian.AppendUint32(b, block.Length)
}

func parseGrant(b []byte) work.Remote {
	return work.Remote{Addr: binary.BigEndian.Uint64(b), Key: binary.BigEndian.Uint32(b[8:]), Length: binary.BigEndian.Uint32(b[12:])}
}

// An endMark is the packet that ends a stream.
type endMark struct {
	numbered bool
	next     uint64 // the sequence number that would have followed
	count    int64  // of the stream's packets, below 2^56; 0 if unknown
}

func (m endMark) encode() []byte {
	b := binary.BigEndian.AppendUint64([]byte(endMagic), uint64(m.count)<<8)
	if m.numbered {
		b[15] = 1
	}
	return binary.BigEndian.AppendUint64(b, m.next)
}

func parseEndMark(b []byte) (endMark, bool) {
	if len(b) != endMarkSize || !bytes.HasPrefix(b, []byte(endMagic)) {
		return endMark{}, false
	}
	return endMark{b[15]&1 != 0, binary.BigEndian.Uint64(b[16:]), int64(binary.BigEndian.Uint64(b[8:]) >> 8)}, true
}
