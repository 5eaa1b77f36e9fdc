// Package blockpb is what the block store's client and server share.
package blockpb

import (
	"hash/crc32"

	"github.com/goverbs/goverbs/rpc/protocodec"
)

//go:generate protoc --go_out=. --go_opt=paths=source_relative blocks.proto

// One call moves from one block to MaxBlocks: 4 KiB to 1 MiB.
const (
	BlockSize = 4 << 10
	MaxBlocks = 256
)

// Read is the name of the method that takes a [ReadRequest].
const Read = "blockstore.Read"

// The typed methods.
var (
	Write   = protocodec.Method[Blocks, WriteReply]("blockstore.Write")
	CatchUp = protocodec.Stream[CatchUpRequest, Blocks]("blockstore.CatchUp")
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Checksum returns the value of a crc32c field.
func Checksum(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }
