package rpc

import "math/bits"

// DataBlocksTaken counts the data blocks that a client's transfers hold.
func DataBlocksTaken(c *Client) (n int) {
	for _, l := range c.lanes.all {
		l.mu.Lock()
		for _, conn := range l.conns {
			for _, w := range []*window{&conn.sources, &conn.targets} {
				for _, s := range w.slabs {
					n += bits.OnesCount64(s.taken)
				}
			}
		}
		l.mu.Unlock()
	}
	return n
}
