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

// The methods.
var (
	Read  = protocodec.Method[ReadRequest, ReadReply]("blockstore.Read")
	Write = protocodec.Method[WriteRequest, WriteReply]("blockstore.Write")
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Checksum returns the value of a crc32c field.
func Checksum(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }
