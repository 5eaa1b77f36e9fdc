package suite

import (
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

// A Proxy stands on loopback between holders and an owner, and holds their bytes
// back on request.
type Proxy struct {
	listener net.Listener
	workers  sync.WaitGroup
	// Held counts the bytes that have had to wait.
	Held atomic.Int64

	mu      sync.Mutex
	changed sync.Cond
	target  string
	pipes   []*pipe
	deaf    bool // new connections are held too
}

// A pipe is one direction of a connection.
type pipe struct {
	from, to net.Conn
	toOwner  bool
	held     bool
}

// NewProxy listens until the test ends.
func NewProxy(tb testing.TB) *Proxy {
	tb.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check.OK(tb, err)
	p := &Proxy{listener: listener}
	p.changed.L = &p.mu
	var accepting sync.WaitGroup
	accepting.Go(p.accept)
	tb.Cleanup(func() {
		listener.Close()
		accepting.Wait()
		for _, pipe := range p.pipes {
			pipe.from.Close()
		}
		p.Release()
		p.workers.Wait()
	})
	return p
}

// Addr returns the address to advertise.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// To says where the owner listens.
func (p *Proxy) To(address string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.target = address
}

func (p *Proxy) accept() {
	for {
		holder, err := p.listener.Accept()
		if err != nil {
			return
		}
		p.mu.Lock()
		if owner, err := net.Dial("tcp", p.target); err != nil {
			holder.Close()
		} else {
			for _, pipe := range []*pipe{{holder, owner, true, p.deaf}, {owner, holder, false, p.deaf}} {
				p.pipes = append(p.pipes, pipe)
				p.workers.Go(func() { p.copy(pipe) })
			}
		}
		p.mu.Unlock()
	}
}

// copy passes on the end of the stream too, but only behind the bytes before it.
func (p *Proxy) copy(pipe *pipe) {
	buffer := make([]byte, 64<<10)
	for {
		n, err := pipe.from.Read(buffer)
		p.mu.Lock()
		if pipe.held {
			p.Held.Add(int64(n))
		}
		for pipe.held {
			p.changed.Wait()
		}
		p.mu.Unlock()
		_, _ = pipe.to.Write(buffer[:n]) // the other direction sees a closed peer
		if err != nil {
			if conn, ok := pipe.to.(*net.TCPConn); ok {
				_ = conn.CloseWrite()
			}
			return
		}
	}
}

// Hold holds one direction of the connections that are open now.
func (p *Proxy) Hold(toOwner bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, pipe := range p.pipes {
		pipe.held = pipe.held || pipe.toOwner == toOwner
	}
}

// Cut holds everything, on new connections too.
func (p *Proxy) Cut() {
	p.mu.Lock()
	p.deaf = true
	p.mu.Unlock()
	p.Hold(true)
	p.Hold(false)
}

// Release delivers what was held.
func (p *Proxy) Release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.deaf = false
	for _, pipe := range p.pipes {
		pipe.held = false
	}
	p.changed.Broadcast()
}

// FreeAddr returns an address on loopback at which nothing listens now.
func FreeAddr(tb testing.TB) string {
	tb.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check.OK(tb, err)
	defer listener.Close()
	return listener.Addr().String()
}

// Behind returns an owner's settings, changed so that holders come through the proxies.
func Behind(tb testing.TB, ends Ends, proxies ...*Proxy) Ends {
	tb.Helper()
	ends.Owner.Listen = FreeAddr(tb)
	for _, proxy := range proxies {
		proxy.To(ends.Owner.Listen)
		ends.Owner.Advertise = append(ends.Owner.Advertise, proxy.Addr())
	}
	return ends
}
