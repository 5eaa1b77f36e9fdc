// Package rping is either end of librdmacm's rping.
//
// In each round the client advertises a buffer of text, which the server reads,
// and then an empty one, to which the server writes the text back. The server
// answers each advertisement with a message whose contents don't matter.
package rping

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/internal/fabric/flush"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// The port and the sizes of text that rping has.
const (
	DefaultPort = 7174
	DefaultSize = 64
	MinSize     = 23
	MaxSize     = 65535
)

// patience bounds a wait for the peer, who may have gone without disconnecting.
const patience = 30 * time.Second

// endpoint has at most one send and one receive in flight.
type endpoint struct {
	conn          *rdmacm.Conn
	inbox, outbox *uverbs.MR
}

func newEndpoint(conn *rdmacm.Conn) (*endpoint, error) {
	if err := conn.CreateQP(uverbs.QPConfig{SendDepth: 1, RecvDepth: 1, SignalAll: true}); err != nil {
		return nil, err
	}
	inbox, inErr := conn.PD().Alloc(advertSize, uverbs.LocalWrite)
	outbox, outErr := conn.PD().Alloc(advertSize, 0)
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	e := &endpoint{conn, inbox, outbox}
	return e, e.expect()
}

func (e *endpoint) expect() error {
	_, err := e.conn.QP().PostRecv([]work.Recv{{Local: []work.Local{e.inbox.Local(0, advertSize)}}})
	return err
}

// wait takes that many completions, and returns the advertisement if one came.
func (e *endpoint) wait(ctx context.Context, completions int) (remote work.Remote, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("the peer has been silent for %v", patience))
	defer cancel()
	for range completions {
		var done [1]work.Completion
		switch _, err := e.conn.CQ().Wait(ctx, done[:]); {
		case err != nil && ctx.Err() != nil:
			return remote, context.Cause(ctx)
		case err != nil:
			return remote, err
		case done[0].Status != work.Success:
			return remote, flush.Cause(e.conn, &done[0])
		case done[0].Op.IsRecv():
			remote, err = parseAdvert(e.inbox.Bytes()[:min(done[0].Length, advertSize)])
			if err = errors.Join(err, e.expect()); err != nil {
				return remote, err
			}
		}
	}
	return remote, nil
}

func (e *endpoint) do(ctx context.Context, request work.Send, completions int) (work.Remote, error) {
	if _, err := e.conn.QP().PostSend([]work.Send{request}); err != nil {
		return work.Remote{}, err
	}
	return e.wait(ctx, completions)
}

// exchange sends a message and waits for the peer's next.
func (e *endpoint) exchange(ctx context.Context, remote work.Remote) (work.Remote, error) {
	putAdvert(e.outbox.Bytes(), remote)
	return e.do(ctx, work.Send{Op: work.OpSend, Local: []work.Local{e.outbox.Local(0, advertSize)}}, 2)
}

// Options are the client's.
type Options struct {
	Size     int
	Count    int // 0 means until the context ends
	Validate bool
}

// Client is the end that advertises its buffers.
type Client struct {
	*endpoint
	options      Options
	source, sink *uverbs.MR
}

// Dial connects to a server. The caller closes the Client's Conn.
func Dial(ctx context.Context, address string, config rdmacm.Config, options Options) (*Client, error) {
	c := &Client{options: options}
	_, err := rdmacm.DialFunc(ctx, address, config, func(ctx context.Context, conn *rdmacm.Conn) (err error) {
		if c.endpoint, err = newEndpoint(conn); err != nil {
			return err
		}
		if c.source, err = conn.PD().Alloc(options.Size, uverbs.RemoteRead); err != nil {
			return err
		}
		if c.sink, err = conn.PD().Alloc(options.Size, uverbs.LocalWrite|uverbs.RemoteWrite); err != nil {
			return err
		}
		return conn.Connect(ctx, nil)
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Conn returns the connection.
func (c *Client) Conn() *rdmacm.Conn { return c.conn }

// Ping plays all rounds, and calls seen with the text that came back in each.
func (c *Client) Ping(ctx context.Context, seen func(text []byte)) error {
	options := c.options
	source, sink := c.source, c.sink
	for round := 0; round < options.Count || options.Count == 0; round++ {
		fill(source.Bytes(), round)
		for _, buffer := range []*uverbs.MR{source, sink} {
			if _, err := c.exchange(ctx, buffer.Remote(0, options.Size)); err != nil {
				return fmt.Errorf("round %d: %w", round, err)
			}
		}
		if options.Validate && !bytes.Equal(source.Bytes(), sink.Bytes()) {
			return fmt.Errorf("round %d: the data came back changed", round)
		}
		seen(textOf(sink.Bytes()))
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
	return c.conn.Disconnect(ctx)
}

// fill writes the text that rping has in that round.
func fill(buffer []byte, round int) {
	const alphabet = 'z' - 'A' + 1
	letters := buffer[copy(buffer, fmt.Sprintf("rdma-ping-%d: ", round)):]
	for i := range letters {
		letters[i] = byte('A' + (round+i)%alphabet)
	}
	buffer[len(buffer)-1] = 0
}

func textOf(buffer []byte) []byte {
	text, _, _ := bytes.Cut(buffer, []byte{0})
	return text
}

// Serve accepts a request and plays the server until the client disconnects.
// It calls seen with each text that it reads.
func Serve(ctx context.Context, conn *rdmacm.Conn, seen func(text []byte)) error {
	e, err := newEndpoint(conn)
	if err != nil {
		return err
	}
	buffer, err := conn.PD().Alloc(MaxSize, uverbs.LocalWrite)
	if err != nil {
		return err
	}
	if err := conn.Accept(ctx, nil); err != nil {
		return err
	}
	source, err := e.wait(ctx, 1)
	for ; err == nil; source, err = e.exchange(ctx, work.Remote{}) {
		if err := e.echo(ctx, buffer, source, seen); err != nil {
			return fmt.Errorf("in the middle of a round: %w", err)
		}
	}
	if errors.Is(err, rdmacm.ErrDisconnected) {
		return nil // between two rounds, that is the normal end
	}
	return err
}

func (e *endpoint) echo(ctx context.Context, buffer *uverbs.MR, source work.Remote, seen func([]byte)) error {
	if source.Length == 0 || source.Length > MaxSize {
		return fmt.Errorf("the client advertised %d bytes, outside 1 to %d", source.Length, MaxSize)
	}
	size := int(source.Length)
	if _, err := e.do(ctx, work.Send{Op: work.OpRead, Local: []work.Local{buffer.Local(0, size)}, Remote: source}, 1); err != nil {
		return err
	}
	text := textOf(buffer.Bytes()[:size])
	seen(text)
	sink, err := e.exchange(ctx, work.Remote{})
	if err != nil {
		return err
	}
	_, err = e.do(ctx, work.Send{Op: work.OpWrite, Local: []work.Local{buffer.Local(0, min(len(text)+1, size))}, Remote: sink}, 1)
	return err
}
