package wire

// Credits bound the RDMA Sends that a connection has in the peer's receive
// queue. Each Send costs one, and returns those that this end owes.
type Credits struct {
	available int // for this end's Sends
	granted   int // by the peer: the most that can be available
	held      int // for Sends whose receives are not yet posted again
	owed      int // for Sends whose receives are
	receives  int // the peer's first credits
}

// NewCredits takes the receives of this end's hello.
func NewCredits(receives int) Credits { return Credits{receives: receives} }

// Grant takes the receives of the peer's hello.
func (c *Credits) Grant(peerReceives int) { c.available, c.granted = peerReceives, peerReceives }

// Due tells whether enough is owed for a Send of its own. That takes at least
// two, so such Sends don't answer each other for ever.
func (c *Credits) Due() bool { return c.owed >= c.receives/2 }

// CanSend tells whether a Send may go now. The last credit is spent only when
// credits are due, or both ends could run out together.
func (c *Credits) CanSend() bool { return c.available > 1 || c.available == 1 && c.Due() }

// Send spends a credit, and returns the number to put in the Send.
func (c *Credits) Send() (returned int) {
	c.available--
	returned, c.owed = c.owed, 0
	return returned
}

// Receive records a Send of the peer. Its credit is held back until Repost.
func (c *Credits) Receive(returned int) error {
	c.available += returned
	c.held++
	switch {
	case c.available > c.granted:
		return Violation("more credits were returned than spent")
	case c.held+c.owed > c.receives:
		return Violation("packets were sent without credits")
	}
	return nil
}

// Repost records that the receives of all Sends so far are posted again.
func (c *Credits) Repost() {
	c.owed += c.held
	c.held = 0
}
