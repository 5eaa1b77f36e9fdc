package pingpong

import (
	"encoding/hex"
	"fmt"
	"regexp"
	"strconv"

	"github.com/goverbs/goverbs/uverbs"
)

const (
	endpointSize = 52
	clientDone   = "done\x00"
)

var endpointSyntax = regexp.MustCompile(`^([[:xdigit:]]{4}):([[:xdigit:]]{6}):([[:xdigit:]]{6}):([[:xdigit:]]{32})\x00$`)

func formatEndpoint(e uverbs.Endpoint) []byte {
	return fmt.Appendf(nil, "%04x:%06x:%06x:%x\x00", e.LID, e.QPN, e.PSN, e.GID[:])
}

func parseEndpoint(text []byte) (uverbs.Endpoint, error) {
	fields := endpointSyntax.FindSubmatch(text)
	if fields == nil {
		return uverbs.Endpoint{}, fmt.Errorf("the peer is no pingpong program: it sent %q, not LID:QPN:PSN:GID", text)
	}
	number := func(digits []byte) uint32 {
		n, _ := strconv.ParseUint(string(digits), 16, 32) // the syntax has been checked
		return uint32(n)
	}
	e := uverbs.Endpoint{LID: uint16(number(fields[1])), QPN: number(fields[2]), PSN: number(fields[3])}
	_, err := hex.Decode(e.GID[:], fields[4])
	return e, err
}
