package rdma

import (
	"errors"
	"fmt"
	"math"
	"net/netip"

	"github.com/goverbs/goverbs/internal/kernel/memlock"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/uverbs"
)

// maxReceiveSize is the largest MTU. No Send is longer than the path's, so it
// takes a shared receive and completes it at once. A longer one would hold that
// receive if its sender were cut off, and Soft-RoCE would never give it back.
const maxReceiveSize = 4096

type hub struct {
	link.Sharing
	client         bool
	metadata, data pool.Budget

	devices   link.Shared[*uverbs.Context, *link.Group[*poller]]
	domains   link.Shared[domainKey, *domain]
	receivers link.Shared[receiverKey, *receiver]
}

type domainKey struct {
	device *uverbs.Context
	server netip.AddrPort // of a client's domain
}

type receiverKey struct {
	poller *poller
	domain *domain
}

func (h *hub) PoolBytes() (metadata, data int) { return h.metadata.Used(), h.data.Used() }

func (h *hub) receiveSize() int { return min(h.MetadataBlockSize, maxReceiveSize) }

func (h *hub) metadataLimit() int { return h.MetadataBlocks * h.MetadataBlockSize }

// essentialLimit bounds what connections need in order to exist. One client's
// capacity is no reason to refuse another.
func (h *hub) essentialLimit() int {
	if h.client {
		return math.MaxInt
	}
	return h.metadataLimit()
}

var errPoolSpent = errors.New("its metadata pool is used up (metadata_memory_pool_capacity)")

// explainShortage gives a lack of locked memory a wording that fits a refusal.
func explainShortage(err error) error {
	short, ok := errors.AsType[*uverbs.MemlockError](err)
	if !ok {
		return err
	}
	brief := fmt.Sprintf("the server can't lock %d more bytes with a memlock limit of %d; raise it with ulimit -l", short.Need, short.Limit)
	return link.Permanent(link.WithBrief(err, brief))
}

// affordable shrinks a queue whose ring would take more than a small part of
// what the process may lock. A card's entry takes up to 32 bytes for each SGE.
func affordable(depth, sge int) (int, int) {
	const leastDepth = 16
	for depth*(sge+1)*32 > memlock.Limit()/32 {
		switch {
		case sge > 1:
			sge /= 2
		case depth > leastDepth:
			depth = max(depth/2, leastDepth)
		default:
			return depth, sge
		}
	}
	return depth, sge
}
