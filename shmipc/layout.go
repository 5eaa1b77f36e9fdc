//go:build linux

package shmipc

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/bits"
	"sync/atomic"
	"unsafe"
)

// This file is the layout, and the only one that casts the mapping. The header
// is read once, checked, and kept privately, so nothing that is later written
// to the segment can move a region.

const (
	layoutVersion  = 2
	dimensionCount = 8

	// line is the distance between words that different processes write: a
	// cache line on some arm64 cores, and a prefetched pair on amd64.
	line = 128

	headerSize    = 128
	joinsOffset   = headerSize
	membersOffset = joinsOffset + line

	nodeSize = 512
	// inlineSize is the room in a node for a small call's input and output,
	// or for the text of an error.
	inlineSize = nodeSize - line
)

var magic = [8]byte{'G', 'V', 'B', 'I', 'N', 'D', '\r', '\n'}

// header opens the superblock. It never changes.
type header struct {
	Magic    [8]byte
	Version  uint32
	Checksum uint32 // CRC-32 (IEEE) of the bytes that follow it
	Geometry [dimensionCount]uint32
	Offsets  offsets
	_        [8]byte
}

// offsets are where the tables and regions start, in bytes.
type offsets struct {
	Members, Services       uint64 // both within the superblock
	Slots, NodeMap, DataMap uint64
	DataHistory             uint64
	Nodes, Data, End        uint64
}

type layout struct {
	size                 Geometry // not embedded, or Segment would export its fields
	at                   offsets
	memberSize, slotSize int
}

func roundUp(n, powerOfTwo int) int { return (n + powerOfTwo - 1) &^ (powerOfTwo - 1) }

func pendingWords(nodes int) int { return (nodes + 63) / 64 }

func newLayout(g Geometry) layout {
	l := layout{
		size:       g,
		memberSize: int(unsafe.Sizeof(member{})) + roundUp(8*pendingWords(g.Nodes), line),
		slotSize:   roundUp(int(unsafe.Sizeof(slot{}))+4*g.MaxBatch, line),
	}
	end := membersOffset
	place := func(size, align int) uint64 {
		start := roundUp(end, align)
		end = start + size
		return uint64(start)
	}
	l.at.Members = place(g.Members*l.memberSize, line)
	l.at.Services = place(g.Services*8, line)
	l.at.Slots = place(g.Slots*l.slotSize, line)
	l.at.NodeMap = place(g.Nodes*8, line)
	l.at.DataMap = place(bitmapWords(g.Blocks)*8, line)
	l.at.DataHistory = place(bitmapWords(g.Blocks)*8, line)
	l.at.Nodes = place(g.Nodes*nodeSize, nodeSize)
	l.at.Data = place(g.Blocks*g.BlockSize, 4096)
	l.at.End = uint64(end)
	return l
}

func (l layout) header() []byte {
	h := header{Magic: magic, Version: layoutVersion, Offsets: l.at}
	for i, d := range l.size.dimensions() {
		h.Geometry[i] = uint32(*d.value)
	}
	raw, _ := binary.Append(nil, binary.LittleEndian, h) // fails only for types of no fixed size
	binary.LittleEndian.PutUint32(raw[12:], crc32.ChecksumIEEE(raw[16:]))
	return raw
}

func parseHeader(raw []byte, fileSize int64) (layout, error) {
	var h header
	if _, err := binary.Decode(raw, binary.LittleEndian, &h); err != nil || h.Magic != magic {
		return layout{}, corruptf("it doesn't start with a Bind header")
	}
	if h.Version != layoutVersion {
		return layout{}, fmt.Errorf("it has layout version %d, and this program knows version %d: %w",
			h.Version, layoutVersion, errors.ErrUnsupported)
	}
	var g Geometry
	for i, d := range g.dimensions() {
		*d.value = int(h.Geometry[i])
	}
	if err := g.validate(); err != nil {
		return layout{}, corruptf("%v", err)
	}
	l := newLayout(g)
	if !bytes.Equal(raw[:headerSize], l.header()) {
		return layout{}, corruptf("the header's checksum or offsets are wrong")
	}
	if fileSize < int64(l.at.End) {
		return layout{}, corruptf("the file has %d of its %d bytes", fileSize, l.at.End)
	}
	return l, nil
}

// A member is one opening of the segment. Its pending list follows it.
type member struct {
	entry atomic.Uint64 // a memberEntry
	pid   atomic.Uint32 // for people only; it may be of another namespace
	_     [line - 12]byte

	requests futex         // the member's server sleeps here
	watched  atomic.Uint32 // 1 + the node that the server polls directly, or 0
	_        [line - 8]byte

	replies futex // the member's callers sleep here
	_       [line - 4]byte
}

// A slot is leased by a caller for a batch of several calls. The list of the batch's
// nodes follows it, filled in when the caller goes to sleep.
type slot struct {
	owner atomic.Uint32 // a memberID, or 0
	calls atomic.Uint32
}

// A node carries one call. The client writes request before the state says
// requested, and the server writes reply before it says done. Readers copy
// either once, and check the copy.
type node struct {
	state   atomic.Uint64 // a nodeState
	request request
	reply   reply
	_       [line - 48]byte
	inline  [inlineSize]byte
}

type request struct {
	deadline   hostTime
	id         uint32
	slot       uint16 // 1 + the slot of the batch, or 0 for a lone call
	flags      requestFlags
	inputSize  uint32
	outputRoom uint32
	firstBlock uint32
	blocks     uint32 // 0 if input and output are inline
}

type requestFlags uint16

// skipZeroing says that the output room holds only the client's own old bytes,
// and that the client accepts them.
const skipZeroing requestFlags = 1

type reply struct {
	outcome outcome
	size    uint32 // of the output, the room needed, or the error's text
}

// A view gives typed access to a segment's bytes.
type view struct {
	layout
	mem         []byte
	members     []*member
	services    []atomic.Uint64 // serviceEntry values
	nodeMap     bitmap          // a word for each node, so that holding one keeps no other from anyone
	dataMap     bitmap
	dataHistory []atomic.Uint64 // see zero.go
	nodes       []node
}

// cast views mem at offset as n values of T, which holds no pointers.
func cast[T any](mem []byte, offset, n int) []T {
	var zero T
	part := mem[offset : offset+n*int(unsafe.Sizeof(zero))]
	return unsafe.Slice((*T)(unsafe.Pointer(&part[0])), n)
}

// newView needs mem to reach the data blocks, and to hold them only for payload.
func newView(l layout, mem []byte) view {
	members := make([]*member, l.size.Members)
	for i := range members {
		members[i] = &cast[member](mem, int(l.at.Members)+i*l.memberSize, 1)[0]
	}
	return view{
		members:     members,
		layout:      l,
		mem:         mem,
		services:    cast[atomic.Uint64](mem, int(l.at.Services), l.size.Services),
		nodeMap:     bitmap{words: cast[atomic.Uint64](mem, int(l.at.NodeMap), l.size.Nodes), total: l.size.Nodes},
		dataMap:     newBitmap(cast[atomic.Uint64](mem, int(l.at.DataMap), bitmapWords(l.size.Blocks)), l.size.Blocks),
		dataHistory: cast[atomic.Uint64](mem, int(l.at.DataHistory), bitmapWords(l.size.Blocks)),
		nodes:       cast[node](mem, int(l.at.Nodes), l.size.Nodes),
	}
}

func (v *view) joins() *atomic.Uint32 { return &cast[atomic.Uint32](v.mem, joinsOffset, 1)[0] }

// pending is a member's list of pending nodes, one bit for each.
func (v *view) pending(i int) []atomic.Uint64 {
	return cast[atomic.Uint64](v.mem, int(v.at.Members)+i*v.memberSize+int(unsafe.Sizeof(member{})), pendingWords(v.size.Nodes))
}

func (v *view) slot(i int) *slot { return &cast[slot](v.mem, int(v.at.Slots)+i*v.slotSize, 1)[0] }

func (v *view) slotNodes(i int) []atomic.Uint32 {
	return cast[atomic.Uint32](v.mem, int(v.at.Slots)+i*v.slotSize+int(unsafe.Sizeof(slot{})), v.size.MaxBatch)
}

// blocksFor is the number of data blocks that a call needs; 0 if it fits its node.
func (v *view) blocksFor(inputSize, outputRoom int) int {
	size := roundUp(inputSize, v.size.Align) + outputRoom
	if size <= inlineSize {
		return 0
	}
	return (size + v.size.BlockSize - 1) >> bits.TrailingZeros(uint(v.size.BlockSize))
}

func (r *request) blockRun() run { return run{int(r.firstBlock), int(r.blocks)} }

func (v *view) blockBytes(r run) []byte {
	return v.mem[int(v.at.Data)+r.first*v.size.BlockSize:][:r.count*v.size.BlockSize]
}

// payload finds a call's input and the room for its output, if r is sound.
func (v *view) payload(n *node, r *request) (input, output []byte, ok bool) {
	room := n.inline[:]
	if r.blocks != 0 {
		if int(r.firstBlock)+int(r.blocks) > v.size.Blocks {
			return nil, nil, false
		}
		room = v.blockBytes(r.blockRun())
	}
	start := roundUp(int(r.inputSize), v.size.Align)
	end := start + int(r.outputRoom)
	if end > len(room) {
		return nil, nil, false
	}
	return room[:r.inputSize:r.inputSize], room[start:end:end], true
}

func (v *view) contains(addr uintptr) bool {
	return addr-uintptr(unsafe.Pointer(unsafe.SliceData(v.mem))) < uintptr(len(v.mem))
}
