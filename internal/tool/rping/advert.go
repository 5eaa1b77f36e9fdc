package rping

import (
	"encoding/binary"
	"fmt"

	"github.com/goverbs/goverbs/uverbs/work"
)

// advertSize is the size of every message: an address, a key and a length.
const advertSize = 16

func putAdvert(message []byte, remote work.Remote) {
	binary.BigEndian.PutUint64(message, remote.Addr)
	binary.BigEndian.PutUint32(message[8:], remote.Key)
	binary.BigEndian.PutUint32(message[12:], remote.Length)
}

func parseAdvert(message []byte) (work.Remote, error) {
	if len(message) != advertSize {
		return work.Remote{}, fmt.Errorf("the peer is no rping: it sent %d bytes, not %d", len(message), advertSize)
	}
	return work.Remote{
		Addr: binary.BigEndian.Uint64(message), Key: binary.BigEndian.Uint32(message[8:]), Length: binary.BigEndian.Uint32(message[12:]),
	}, nil
}
