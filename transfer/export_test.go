package transfer

import (
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/uverbs"
)

// The shape of a chain on a card.
const (
	ChainSlices  = chainSlices
	WindowChains = windowChains
)

const MaxWaitingNotifications = maxWaitingNotifications

func (t *Ticket) queuePairs() (all []*uverbs.QP) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range t.sessions {
		for _, end := range s.ends {
			end.Lock()
			all = append(all, end.qp)
			end.Unlock()
		}
	}
	return all
}

// ServiceLevels returns that of each of the owner's queue pairs.
func (t *Ticket) ServiceLevels() (levels []uint8) {
	for _, qp := range t.queuePairs() {
		levels = append(levels, check.Must(qp.Query()).Path.SL)
	}
	return levels
}

// HolderQPN returns the number of the queue pair of the ticket's only holder.
func (t *Ticket) HolderQPN() uint32 { return check.Must(t.queuePairs()[0].Query()).DestQPN }
