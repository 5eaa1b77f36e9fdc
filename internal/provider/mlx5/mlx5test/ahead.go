package mlx5test

import "github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"

// Sleep makes a card that was awake ignore its doorbells from now on, as
// Config.Asleep does. It suits a benchmark whose set-up needs a working card.
func (c *Card) Sleep() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.config.Asleep = true
}

// CompleteChainsAhead is like CompleteAhead, for chains of length Writes of which
// only the last is signalled.
func (c *Card) CompleteChainsAhead(qpn uint32, chains, length int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	q := c.qps[qpn]
	for range chains {
		q.sendNext += uint16(length)
		q.sendEnd = q.sendNext
		q.sendCQ.push(q.entry(mlx5abi.CQEReq, q.sendNext-1, mlx5abi.OpRDMAWrite), false)
	}
}
