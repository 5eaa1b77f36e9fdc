package rpc

// The memory of Borrowed methods. It stays with a slot, and so with a connection.

import (
	"math/bits"
	"sync"
)

type borrowed struct {
	payload, reply recycled
	replyLent      bool // a second ReplyBuffer must not be the same memory
}

// borrow returns the slot's own invocation, unless somebody has kept its context.
func (call *serverCall) borrow(size int) *invocation {
	v := call.lent
	if v == nil || !v.ctx.reset() {
		v = &invocation{borrowed: new(borrowed)}
		call.lent = v
	}
	v.Payload = v.borrowed.payload.resize(size)
	return v
}

// takeBack follows the end of a call that borrowed.
func (v *invocation) takeBack() {
	v.borrowed.payload.recycle()
	v.borrowed.reply.recycle()
	v.borrowed.replyLent = false
	v.Payload, v.extra = nil, nil
	v.Metadata, v.ReplyMetadata = nil, nil
}

// poison spoils what the handler borrowed, and never lends it again.
func (call *serverCall) poison() {
	v := call.invocation
	for _, memory := range []*recycled{&v.borrowed.payload, &v.borrowed.reply} {
		for i := range memory.last {
			memory.last[i] = 0xDB
		}
		*memory = recycled{}
	}
	v.Method, v.Peer = "borrowed request used after its handler returned", ""
	v.Metadata = nil
	call.lent = nil
}

// recycled is memory for a payload. A little stays with its slot, and more
// comes from pools by size, which the collector empties when they are idle.
type recycled struct {
	small []byte
	large *[]byte
	class int
	last  []byte // what resize returned
}

const maxSmallPayload = 8 << 10

// Eight classes to each power of two waste at most an eighth.
var payloadPools [8 * 64]sync.Pool

func (r *recycled) resize(size int) []byte {
	if size <= maxSmallPayload {
		if size > cap(r.small) {
			r.small = make([]byte, 1<<bits.Len(uint(size-1)))
		}
		r.last = r.small[:size:size]
		return r.last
	}
	if r.large == nil || len(*r.large) < size {
		shift := bits.Len(uint(size-1)) - 4
		steps := (size-1)>>shift + 1 // 9 to 16
		r.class = 8*shift + steps - 9
		r.large, _ = payloadPools[r.class].Get().(*[]byte)
		if r.large == nil {
			r.large = new(make([]byte, steps<<shift))
		}
	}
	r.last = (*r.large)[:size:size]
	return r.last
}

func (r *recycled) recycle() {
	if r.large != nil {
		payloadPools[r.class].Put(r.large)
		r.large, r.last = nil, nil
	}
}
