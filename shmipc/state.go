//go:build linux

package shmipc

// The words below each change in one atomic step, and each names the member
// that it belongs to. So there is no instant at which a process holds something
// that the survivors can't trace to it.

// A memberID is an index into the member table under a join number. No two
// live members share one, and one recurs only after 2^18 joins.
type memberID uint32

const (
	memberIndexBits = 10
	memberIDBits    = 28
	memberIDMask    = 1<<memberIDBits - 1
)

func newMemberID(join uint32, index int) memberID {
	const joins = 1<<(memberIDBits-memberIndexBits) - 1
	return memberID((join%joins+1)<<memberIndexBits) | memberID(index)
}

func (id memberID) index() int { return int(id & (1<<memberIndexBits - 1)) }

// A member's entry is 0 when free, its id while it lives, and its id with
// entryGone until all that it held has been reclaimed.
const entryGone = 1 << 32

func (v *view) alive(id memberID) bool {
	return id != 0 && id.index() < len(v.members) && v.members[id.index()].entry.Load() == uint64(id)
}

// A serviceEntry is an rpc id over the member that serves it; 0 when free.
type serviceEntry uint64

func newServiceEntry(id uint32, owner memberID) serviceEntry {
	return serviceEntry(id)<<32 | serviceEntry(owner)
}

func (e serviceEntry) id() uint32      { return uint32(e >> 32) }
func (e serviceEntry) owner() memberID { return memberID(e & memberIDMask) }

// A nodeState is a client, a server, two flags and a phase.
//
//	requested     the client has published the call, and may still withdraw it
//	in service    the server owns the node and its blocks
//	done          the server has published the reply, and touches neither again
//	acknowledged  the client has cleared the node's bit in the node bitmap
//
// The last step leaves the state word alone, which saves a trip of its cache
// line between the processes.
type nodeState uint64

const (
	phaseIdle nodeState = iota // never used, or withdrawn
	phaseRequested
	phaseInService
	phaseDone
	phaseMask nodeState = 3

	flagAsleep    nodeState = 1 << 2 // the client must be woken
	flagAbandoned nodeState = 1 << 3 // nobody will read the reply
	flagMask                = flagAsleep | flagAbandoned

	serverShift = 8
	clientShift = serverShift + memberIDBits
)

func newNodeState(client, server memberID, phase nodeState) nodeState {
	return nodeState(client)<<clientShift | nodeState(server)<<serverShift | phase
}

func (s nodeState) phase() nodeState { return s & phaseMask }
func (s nodeState) client() memberID { return memberID(s >> clientShift) }
func (s nodeState) server() memberID { return memberID(s >> serverShift & memberIDMask) }

func (s nodeState) in(phase nodeState) nodeState { return s&^phaseMask | phase }

func (s nodeState) requestedOf(server memberID) bool {
	return s.phase() == phaseRequested && s.server() == server
}

// open reports whether s is a call of client's that has yet to be answered.
func (s nodeState) open(client memberID) bool {
	return s.client() == client && (s.phase() == phaseRequested || s.phase() == phaseInService)
}

func (n *node) load() nodeState { return nodeState(n.state.Load()) }

func (n *node) move(from, to nodeState) bool {
	return n.state.CompareAndSwap(uint64(from), uint64(to))
}

// maxRetries bounds every compare-and-swap loop. Only a process that scribbles
// on the segment can make one fail so often.
const maxRetries = 1 << 16

// abandon gives up client's call in a node, and reports whether its server is still
// using the node and its blocks.
func (v *view) abandon(node int, client memberID) (inUse bool) {
	n := &v.nodes[node]
	for range maxRetries {
		s := n.load()
		switch {
		case !s.open(client):
			return false
		case s.phase() == phaseRequested:
			if n.move(s, s.in(phaseIdle)) {
				return false
			}
		case !v.alive(s.server()):
			return false
		case s&flagAbandoned != 0:
			return true
		case n.move(s, s|flagAbandoned):
			// Listing the node again has its server cancel the handler's context.
			v.list(s.server(), node)
			v.members[s.server().index()].requests.notify()
			return true
		}
	}
	return true
}
