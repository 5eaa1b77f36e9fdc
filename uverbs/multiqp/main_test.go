package multiqp

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// patient gives config a device, and time limits for an overloaded machine.
func patient(config Config, device testenv.Device) Config {
	config.Device.Device = device.Name
	if config.Timeout == 0 {
		config.Timeout = time.Minute
	}
	return config
}

// listen listens on the second device.
func listen(t testing.TB, config Config) *Listener {
	t.Helper()
	_, b := testenv.Devices()
	l, err := Listen(t.Context(), net.JoinHostPort(b.IPv4.String(), "0"), patient(config, b))
	check.OK(t, err)
	t.Cleanup(func() { check.OK(t, l.Close()) })
	return l
}

// background runs f, and returns a function that waits for its error.
func background(f func() error) func() error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return sync.OnceValue(func() error { return <-done })
}

// connect returns the two ends of a Conn across the wire.
func connect(t testing.TB, clientConfig, serverConfig Config) (client, server *Conn) {
	t.Helper()
	l := listen(t, serverConfig)
	return connectAt(t, l, l.Addr().String(), clientConfig)
}

// connectAt is connect for a given Listener, which address leads to.
func connectAt(t testing.TB, l *Listener, address string, clientConfig Config) (client, server *Conn) {
	t.Helper()
	a, _ := testenv.Devices()
	accepted := background(func() (err error) {
		server, err = l.Accept(t.Context())
		return err
	})
	client, err := Dial(t.Context(), address, patient(clientConfig, a))
	check.OK(t, err)
	t.Cleanup(func() { check.OK(t, client.Close()) })
	check.OK(t, accepted())
	t.Cleanup(func() { check.OK(t, server.Close()) })
	return client, server
}

// noise is repeated to make streams. Its length is a prime, so no two chunks
// of a test are alike.
var noise = sync.OnceValue(func() []byte {
	data := make([]byte, 262139)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
})

// stream is a known sequence of bytes. It yields it as a Reader, and as a Writer
// takes nothing else.
type stream struct {
	size, offset int
	// hook is called before each Read and Write.
	hook func(offset int) error
}

func (s *stream) each(p []byte, visit func(part, known []byte) bool) (n int, err error) {
	if s.hook != nil {
		if err := s.hook(s.offset); err != nil {
			return 0, err
		}
	}
	for n < len(p) && s.offset < s.size {
		known := noise()[s.offset%len(noise()):]
		length := min(len(known), len(p)-n, s.size-s.offset)
		if !visit(p[n:n+length], known[:length]) {
			break
		}
		n, s.offset = n+length, s.offset+length
	}
	return n, nil
}

func (s *stream) Read(p []byte) (int, error) {
	if s.offset == s.size {
		return 0, io.EOF
	}
	return s.each(p, func(part, known []byte) bool { return copy(part, known) > 0 })
}

// Write is short at wrong data.
func (s *stream) Write(p []byte) (int, error) { return s.each(p, bytes.Equal) }

// move runs Send and Receive, and returns their errors.
func move(ctx context.Context, from, to *Conn, source, sink *stream) (sendErr, receiveErr error) {
	sent := background(func() error {
		_, err := from.Send(ctx, source)
		return err
	})
	_, receiveErr = to.Receive(ctx, sink)
	return sent(), receiveErr
}

// mustMove is move for a stream that must arrive whole.
func mustMove(t testing.TB, from, to *Conn, source *stream) {
	t.Helper()
	sink := &stream{size: source.size}
	if sendErr, receiveErr := move(t.Context(), from, to, source, sink); sendErr != nil || receiveErr != nil || sink.offset != sink.size {
		t.Errorf("%d of %d bytes arrived; Send: %v; Receive: %v", sink.offset, sink.size, sendErr, receiveErr)
	}
}

func TestExampleProgram(t *testing.T) {
	out := testenv.Run(t, testenv.Command{Path: testenv.Build(t, "../../examples/multiqp"), Args: []string{"main_test.go"}}).Stdout
	if !strings.Contains(out, "the copy has the same SHA-256") {
		t.Errorf("it printed:\n%s", out)
	}
}
