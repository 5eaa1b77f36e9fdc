package rpc

import "context"

// A Call is one call, for [Client.Do] and [Client.Go]. Once it has ended it
// may be used again, which saves allocating. It must not be copied.
type Call struct {
	Method   string
	Request  []byte
	Metadata Metadata

	// Reply receives the reply, in its own memory if its capacity suffices. So
	// set it to nil before using the Call again, if the last reply is to be
	// kept. After a failure it is empty.
	Reply []byte
	// ReplyMetadata is what the handler set, whether or not it failed.
	ReplyMetadata Metadata

	// Set by Client.prepare.
	ctx            context.Context
	head           []byte // the method, then the encoded metadata
	started        instant
	deadline       instant // zero until the default timeout starts, or if there is none
	defaultTimeout bool
	opens          *clientStream // if the call only opens a stream

	begun      bool        // by Go
	result     result      // of Go
	subchannel *subchannel // where Wait can poll for it

	// The engine's state, guarded by the lock of the call's subchannel.
	conn       *clientConn // nil while it is queued
	slot       int
	prev, next *Call
	attempts   uint64 // to connect, that had begun when it was queued
	watch      *watch
	sync       result  // of Do, which may be running on behalf of Go
	outcome    *result // one of the two; nil unless the engine has the call
	delivered  []byte  // the last Reply that an interceptor got from the engine
}

// Wait blocks until a call begun by [Client.Go] has ended, and returns its
// error. Only one goroutine may wait at a time.
func (c *Call) Wait() error {
	if !c.begun {
		return newError(FailedPrecondition, "Wait is for a Call that Client.Go has begun").unsent()
	}
	if !c.result.Ready() {
		if c.subchannel != nil {
			c.subchannel.pollFor(&c.result)
		}
		c.result.wait(nil)
	}
	return c.result.err
}

// Done returns a channel that is closed when a call begun by [Client.Go] has
// ended. [Call.Wait] then returns at once.
func (c *Call) Done() <-chan struct{} { return c.result.channel() }
