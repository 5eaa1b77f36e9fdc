package multiqp

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func padded(text string, qp int) []byte {
	message := make([]byte, 4096)
	copy(message, fmt.Sprint(text, qp))
	return message
}

// playPeer is one end of the C programs' exchange, written from its
// description and sharing no code with the package.
func playPeer(t *testing.T, conn net.Conn, count int, client bool) {
	a, _ := testenv.Devices()
	address, err := uverbs.Choose(uverbs.Selector{Source: a.IPv4})
	check.OK(t, err)
	device, err := uverbs.Open(address.Device)
	check.OK(t, err)
	defer device.Close()
	defer conn.Close()
	pd, err := device.AllocPD()
	check.OK(t, err)
	cq, err := device.CreateCQ(uverbs.CQConfig{})
	check.OK(t, err)
	mr, err := pd.Alloc(2*count*4096, uverbs.LocalWrite)
	check.OK(t, err)

	qps, ours := make([]*uverbs.QP, count), binary.NativeEndian.AppendUint32(nil, uint32(count))
	for i := range qps {
		qps[i], err = pd.CreateQP(uverbs.QPConfig{SendCQ: cq, SendDepth: 1, RecvDepth: 1, SignalAll: true})
		check.OK(t, err)
		ours = append(binary.NativeEndian.AppendUint16(binary.NativeEndian.AppendUint32(ours, qps[i].Number()), 0), address.GID[:]...)
	}
	_, err = conn.Write(ours)
	check.OK(t, err)
	theirs := make([]byte, 4+22*count)
	_, err = io.ReadFull(conn, theirs)
	check.OK(t, err)
	if !bytes.Equal(theirs[:4], ours[:4]) {
		t.Fatalf("the count is %x", theirs[:4])
	}
	for i, qp := range qps {
		local, entry := qp.Endpoint(address), theirs[4+22*i:][:22]
		local.PSN = 0
		peer := uverbs.Endpoint{QPN: binary.NativeEndian.Uint32(entry), GID: uverbs.GID(entry[6:])}
		check.OK(t, qp.Connect(local, peer, uverbs.ConnectConfig{RNRRetries: -1, Timeout: time.Second}))
		_, err = qp.PostRecv([]work.Recv{{Local: []work.Local{mr.Local(i*4096, 4096)}}})
		check.OK(t, err)
	}

	send := func(text string) {
		for i, qp := range qps {
			copy(mr.Bytes()[(count+i)*4096:], padded(text, i))
			_, err := qp.PostSend([]work.Send{{Local: []work.Local{mr.Local((count+i)*4096, 4096)}}})
			check.OK(t, err)
		}
	}
	await := func(n int) {
		for range n {
			var c [1]work.Completion
			_, err := cq.Wait(t.Context(), c[:])
			check.OK(t, errors.Join(err, c[0].Err()))
			if c[0].Op == work.OpRecv && c[0].Length != 4096 {
				t.Errorf("a message has %d bytes", c[0].Length)
			}
		}
	}
	ready, want := []byte("R"), "request"
	if client {
		if _, err = io.ReadFull(conn, ready); err != nil || ready[0] != 'R' {
			t.Fatalf("got %q, %v", ready, err)
		}
		send("request")
		await(2 * count)
		want = "answer"
	} else {
		_, err = conn.Write(ready)
		check.OK(t, err)
		await(count)
		send("answer")
		await(count)
	}
	for i := range qps {
		if got := mr.Bytes()[i*4096:][:4096]; !bytes.Equal(got, padded(want, i)) {
			t.Errorf("QP %d got %.20q", i, got)
		}
	}
}

func listenTCP(t *testing.T) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check.OK(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func TestExchangeWithATestPeer(t *testing.T) {
	testenv.CheckLeaks(t)
	_, b := testenv.Devices()
	for _, count := range []int{1, 4, 16} {
		config := Config{QPs: count}
		t.Run(fmt.Sprint("server of ", count), func(t *testing.T) {
			l := listen(t, config)
			answered := background(func() error {
				return l.Answer(t.Context(), func(qp int, request []byte) []byte {
					if !bytes.Equal(request, padded("request", qp)) {
						t.Errorf("QP %d got %.20q", qp, request)
					}
					return fmt.Append(nil, "answer", qp)
				})
			})
			conn, err := net.Dial("tcp", l.Addr().String())
			check.OK(t, err)
			playPeer(t, conn, count, true)
			check.OK(t, answered())
		})
		t.Run(fmt.Sprint("client of ", count), func(t *testing.T) {
			l := listenTCP(t)
			var answers [][]byte
			exchanged := background(func() (err error) {
				answers, err = Exchange(t.Context(), l.Addr().String(), patient(config, b), func(qp int) []byte { return fmt.Append(nil, "request", qp) })
				return err
			})
			conn, err := l.Accept()
			check.OK(t, err)
			playPeer(t, conn, count, false)
			check.OK(t, exchanged())
			for qp := range count {
				if !bytes.Equal(answers[qp], padded("answer", qp)) {
					t.Errorf("QP %d got %.20q", qp, answers[qp])
				}
			}
		})
	}
}

func TestWrongSettings(t *testing.T) {
	for text, config := range map[string]Config{
		"QPs is 17; it must be from 1 to 16": {QPs: 17}, "QPs is -1": {QPs: -1}, "Depth is 5000": {Depth: 5000},
		"ServiceLevel is 16": {ServiceLevel: 16},
		"ChunkSize is 16":    {ChunkSize: 16}, "Window is 4096": {Window: 4096}, "can't be negative": {Timeout: -1},
	} {
		_, err := Listen(t.Context(), "localhost:0", config)
		check.Says(t, err, text)
	}
}

func TestWrongHandshakes(t *testing.T) {
	testenv.CheckLeaks(t)
	l := listen(t, Config{QPs: 1})
	answer := func() error { return l.Answer(t.Context(), nil) }
	accept := func() error {
		_, err := l.Accept(t.Context())
		return err
	}
	zeros := string(make([]byte, 200))
	for _, test := range []struct {
		serve      func() error
		sent, want string
	}{
		{answer, "\x00\x00\x00\x00", "no multi-QP program"},
		{answer, "\x11\x00\x00\x00", "no multi-QP program"},
		{answer, "\x02\x00\x00\x00", "the peer has 2 QPs, and this end 1"},
		{answer, "\x01\x00\x00\x00\x11\x00", "closed the connection early"},
		{answer, "\x01\x00\x00\x00" + zeros, "0 is no QP number"},
		{answer, "\x01\x00\x00\x00\x11" + zeros, "gave no GID"},
		{answer, "GMQP", "the peer wants a striped transfer"},
		{accept, "GET / HTTP/1.1\r\n", `it began with "GET "`},
		{accept, "\x01\x00\x00\x00", "the peer wants the fixed exchange"},
		{accept, "GMQP\x00\x01", "version 1"},
		{accept, "GMQP\x00\x02\x00", "closed the connection early"},
		{accept, "GMQP\x00\x02\x00\x03" + zeros, "the peer has 3 QPs"},
		{accept, "GMQP\x00\x02\x00\x01" + zeros, "garbled"},
	} {
		conn, err := net.Dial("tcp", l.Addr().String())
		check.OK(t, err)
		_, err = io.WriteString(conn, test.sent)
		check.OK(t, errors.Join(err, conn.(*net.TCPConn).CloseWrite()))
		check.Says(t, test.serve(), test.want)
		conn.Close()
	}
}

func TestASilentPeer(t *testing.T) {
	testenv.CheckLeaks(t)
	silent, config := listenTCP(t).Addr().String(), Config{QPs: 1, Timeout: 300 * time.Millisecond}
	if _, err := Dial(t.Context(), silent, config); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("Dial gave %v", err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), config.Timeout)
	defer cancel()
	if _, err := Exchange(ctx, silent, Config{Timeout: time.Hour}, nil); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Exchange gave %v", err)
	}

	l := listen(t, config)
	if _, err := l.Accept(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Accept gave %v", err)
	}
	// This client shakes hands, and then sends nothing.
	a, _ := testenv.Devices()
	conn, err := net.Dial("tcp", l.Addr().String())
	check.OK(t, err)
	defer conn.Close()
	gid := uverbs.GIDOf(a.IPv4)
	_, err = conn.Write(append([]byte("\x01\x00\x00\x00\xff\xff\x00\x00\x00\x00"), gid[:]...))
	check.OK(t, err)
	if err := l.Answer(t.Context(), nil); !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("Answer gave %v", err)
	}
}
