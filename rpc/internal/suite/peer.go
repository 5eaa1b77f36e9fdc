package suite

import (
	"bytes"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// PeerHello is that of a scripted peer.
var PeerHello = wire.Hello{PacketSize: 1024, Calls: 64, Streams: 4, MaxMessage: 1 << 20, Allowance: 1 << 20, StreamWindow: wire.MinStreamWindow}

// A Peer is one end of a link with no engine, so that it can stall or lie.
type Peer struct {
	link link.Link

	mu       sync.Mutex
	out      []byte
	decoder  wire.Decoder
	received []wire.Message // each frame's header, as if it were a message's
	ended    bool
	closed   bool
}

// PeerSettings returns the link's settings for a scripted peer.
func (tr Transport) PeerSettings() link.Settings {
	cfg := tr.config(rpc.Config{}).WithDefaults()
	source, _ := netip.ParseAddr(cfg.Client.Source)
	return link.Settings{
		Sharing: link.Sharing{
			PollBatch: 8, Spin: -1, Receives: 8, MetadataBlocks: 1024, MetadataBlockSize: 1024, DataBlocks: 8, DataBlockSize: 1024,
			MaxSendWR: 8, MaxSendSGE: 1, MaxRecvWR: 64, MaxRecvSGE: 1, CQEntries: 1,
		},
		Source: source, EventTimeout: Patience, ShmAccess: link.AccessUser,
	}
}

// DialPeer connects a scripted client. One that doesn't read is like a stopped
// process, but for what little it can Send at once.
func (tr Transport) DialPeer(tb testing.TB, url string, reads bool) *Peer {
	tb.Helper()
	_, address, _ := strings.Cut(url, "://")
	dialer, err := tr.Network.NewDialer(address, tr.PeerSettings(), new(link.Counters))
	check.OK(tb, err)
	tb.Cleanup(func() { check.OK(tb, dialer.Close()) })
	l, _, err := dialer.Dial(Context(tb), PeerHello)
	check.OK(tb, err)
	return NewPeer(tb, l, reads)
}

// AcceptLink answers the next dial in the background, so that the caller can make it.
func AcceptLink(tb testing.TB, listener link.Listener) <-chan link.Link {
	ctx := tb.Context()
	accepted := make(chan link.Link, 1)
	go func() {
		request := check.Must(listener.Accept(ctx))
		check.Must(request.Hello(ctx))
		accepted <- check.Must(request.Accept(ctx, PeerHello))
	}()
	return accepted
}

// NewPeer takes over a link, which it closes when the test ends.
func NewPeer(tb testing.TB, l link.Link, reads bool) *Peer {
	p := &Peer{link: l, decoder: wire.Decoder{PacketSize: wire.MaxPacketSize}}
	tb.Cleanup(p.Close)
	if reads {
		l.Start(p)
	}
	return p
}

// Close closes the link.
func (p *Peer) Close() {
	p.mu.Lock()
	closed := p.closed
	p.closed, p.ended = true, true
	p.mu.Unlock()
	if !closed {
		p.link.Close()
	}
}

// Send sends any bytes.
func (p *Peer) Send(b []byte) {
	p.mu.Lock()
	p.out = append(p.out, b...)
	p.mu.Unlock()
	p.Resume()
}

// Await waits for a frame of a kind, and returns the first.
func (p *Peer) Await(tb testing.TB, kind wire.Kind) (found wire.Message) {
	tb.Helper()
	check.Eventually(tb, "a frame arrives", func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		for _, found = range p.received {
			if found.Kind == kind {
				return true
			}
		}
		return false
	})
	return found
}

// Count returns how many frames of a kind have arrived.
func (p *Peer) Count(kind wire.Kind) (n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, m := range p.received {
		if m.Kind == kind {
			n++
		}
	}
	return n
}

// AwaitEnd waits until the other end has closed the link.
func (p *Peer) AwaitEnd(tb testing.TB, why string) {
	tb.Helper()
	check.Eventually(tb, "the link is closed after "+why, func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.ended
	})
}

// Receive implements [link.Sink].
func (p *Peer) Receive(b []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(b) > 0 {
		var f *wire.Frame
		f, b, _ = p.decoder.Next(b)
		if f != nil {
			p.received = append(p.received, wire.Message{})
			f.Message(&p.received[len(p.received)-1])
		}
	}
}

// Resume implements [link.Sink].
func (p *Peer) Resume() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.ended {
		n, _ := p.link.Write(p.out, nil)
		p.out = p.out[n:]
	}
}

// Serve implements [link.Sink].
func (p *Peer) Serve() link.Activity {
	p.Resume()
	return link.Quiet
}

// Fail implements [link.Sink].
func (p *Peer) Fail(error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ended = true
}

// Completed implements [link.Sink].
func (*Peer) Completed(int) {}

// Detach implements [link.Sink].
func (*Peer) Detach() bool { return false }

// Request encodes a request's frame, with an hour's timeout.
func Request(id wire.ID, method string, flags wire.Flags, size int, inline string) []byte {
	m := wire.Message{
		Kind: wire.KindRequest, ID: id, Flags: flags, Timeout: time.Hour,
		MethodSize: uint16(len(method)), HeadSize: uint32(len(method)), Size: uint32(size),
	}
	return Frame(m, method+inline)
}

// Frame encodes a message's frame.
func Frame(m wire.Message, inline string) []byte { return m.Append(nil, nil, []byte(inline)) }

// Data encodes a Data frame.
func Data(id wire.ID, data string) []byte {
	return append(wire.Piece{Kind: wire.KindData, ID: id, Size: len(data)}.Append(nil), data...)
}

// Join joins frames.
func Join(frames ...[]byte) []byte { return bytes.Join(frames, nil) }
