package grpcbridge

import (
	"context"
	"fmt"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"

	"github.com/goverbs/goverbs/rpc"
)

// A serverCall is what unary calls and streams share. It is the
// [grpc.ServerTransportStream] behind [grpc.SetHeader] and its kin.
type serverCall struct {
	req      *rpc.Request
	stream   rpc.ServerStream // nil for a unary call
	ctx      handlerContext
	codec    codec
	observer *observer // nil without stats handlers

	mu              sync.Mutex
	header, trailer rpc.Metadata
	headerSent      bool
	finished        bool
}

// A handlerContext adds gRPC's values to rpc's context. It makes them only when
// asked, since they cost more than all the rest of a small call.
type handlerContext struct {
	context.Context
	call     *serverCall
	connTags context.Context // nil without stats handlers
	once     sync.Once
	values   context.Context
}

func (c *handlerContext) Value(key any) any {
	c.once.Do(func() {
		c.values = metadata.NewIncomingContext(c.Context, headerOf(c.call.req.Metadata))
		c.values = peer.NewContext(c.values, peerOf(c.call.req))
		c.values = grpc.NewContextWithServerTransportStream(c.values, c.call)
	})
	value := c.values.Value(key)
	if value == nil && c.connTags != nil {
		return c.connTags.Value(key)
	}
	return value
}

var errPanicked = status.Error(codes.Internal, "grpcbridge: the handler panicked")

// serve runs handle with gRPC's context, and returns its error in rpc's terms.
func (c *serverCall) serve(ctx context.Context, r *Registrar, req *rpc.Request, desc *grpc.StreamDesc, handle func(context.Context) error) (failure error) {
	c.req = req
	c.ctx.Context, c.ctx.call = ctx, c
	ctx = &c.ctx
	if len(r.handlers) > 0 {
		c.ctx.connTags = r.tagsOf(req)
		c.observer = r.handlers.tagRPC(ctx, req.Method, false, false)
		c.observer.handle(&stats.InHeader{FullMethod: req.Method, Header: headerOf(req.Metadata), RemoteAddr: addrOf(req.Peer)})
		c.observer.begin(desc, false)
		ctx = c.observer.ctx
	}
	err := errPanicked // unless handle returns
	defer func() { failure = c.finish(err) }()
	if refusal := c.chooseCodec(); refusal != nil {
		err = refusal
	} else {
		err = handle(ctx)
	}
	return nil
}

func (c *serverCall) chooseCodec() (err error) {
	if version := c.req.Metadata.Get(versionKey); version != "" && version != "1" {
		return status.Errorf(codes.Unimplemented, "grpcbridge: the client uses version %q of the bridge, and this server knows only 1", version)
	}
	c.codec, err = codecNamed(c.req.Metadata.Get(codecKey))
	return err
}

func (c *serverCall) decodePayload(message any) error { return c.decode(c.req.Payload, message) }

func (c *serverCall) decode(data []byte, message any) error {
	if err := decode(c.codec, "request", data, message); err != nil {
		return err
	}
	c.observer.received(message, len(data))
	return nil
}

func (c *serverCall) Method() string { return c.req.Method }

var (
	errFinished   = status.Error(codes.Internal, "grpcbridge: metadata was set after the handler had returned")
	errHeaderSent = status.Error(codes.Internal, "grpcbridge: a header was set after SendHeader or the first message")
)

func (c *serverCall) SetHeader(md metadata.MD) error {
	if len(md) == 0 {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.setHeaderLocked(md)
}

func (c *serverCall) setHeaderLocked(md metadata.MD) (err error) {
	switch {
	case c.finished:
		return errFinished
	case c.headerSent:
		return errHeaderSent
	}
	c.header, err = addMetadata(c.header, "", md)
	return err
}

// SendHeader sends a stream's header at once. A unary call's travels with the reply.
func (c *serverCall) SendHeader(md metadata.MD) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.setHeaderLocked(md); err != nil {
		return err
	}
	return c.sendHeaderLocked(true)
}

// ensureHeader comes before each message.
func (c *serverCall) ensureHeader() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.sendHeaderLocked(false)
}

func (c *serverCall) sendHeaderLocked(evenIfEmpty bool) error {
	if c.headerSent {
		return nil
	}
	if err := checkSize(c.header); err != nil {
		return err
	}
	if c.stream != nil && (evenIfEmpty || len(c.header) > 0) {
		if err := c.stream.SendHeader(c.header); err != nil {
			return decodeStatus(nil, err)
		}
	}
	c.headerSent = true
	c.observer.sentHeader(c.header)
	return nil
}

func (c *serverCall) SetTrailer(md metadata.MD) (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.finished {
		return errFinished
	}
	c.trailer, err = addMetadata(c.trailer, trailerPrefix, md)
	return err
}

// finish sets the reply's metadata, and returns the handler's error in rpc's terms.
func (c *serverCall) finish(err error) error {
	wire, headerErr := c.closeMetadata()
	if err == nil {
		err = headerErr
	}
	if err == nil {
		err = checkSize(wire)
	}
	c.observer.sentTrailer(wire)
	if err == nil {
		c.observer.end(wire, nil)
		c.req.ReplyMetadata = wire
		return nil
	}
	st := statusOf(err)
	c.observer.end(wire, st.Err())
	wire, failure := encodeStatus(wire, st)
	if size := metadataSize(wire); size > maxMetadataSize {
		failure.Message += fmt.Sprintf(" (grpcbridge: details and metadata were left out: they take %d bytes, and the limit is %d)", size, maxMetadataSize)
		wire = nil
	}
	c.req.ReplyMetadata = wire
	return failure
}

// closeMetadata sends a header that is still due, and returns the metadata that
// goes with the status.
func (c *serverCall) closeMetadata() (wire rpc.Metadata, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.finished = true
	if len(c.header) > 0 {
		err = c.sendHeaderLocked(false)
	}
	wire = c.trailer
	if c.stream == nil {
		wire = merge(wire, c.header)
	}
	return merge(wire, c.req.ReplyMetadata), err // that is from rpc's own interceptors
}
