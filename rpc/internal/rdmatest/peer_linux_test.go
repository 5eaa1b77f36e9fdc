package rdmatest

// Tests with a client that is written from docs/rpc-protocol.md, and misbehaves.

import (
	"encoding/binary"
	"errors"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

type frame struct {
	Kind, Flags    uint8
	Short          uint16
	ID, Word, Size uint32
	Wide           uint64
}

const (
	kindMessage, kindBegin, kindData, kindOffer = 1, 2, 3, 4

	aMinute   = 60_000_000
	blockSize = 1024
	rawHello  = "GVRP\x01\x00\x00\x00" + "\x00\x04\x00\x00" + "\x04\x00\x08\x00" + "\x00\x00\x10\x00" + "\x00\x00\x00\x00"
)

type rawClient struct {
	*rdmacm.Conn
	memory *uverbs.MR // four receives, a send block, and a target of Reads
}

func dialRaw(t *testing.T, url, hello string) (*rawClient, error) {
	a, _ := testenv.Devices()
	c := new(rawClient)
	var err error
	c.Conn, err = rdmacm.Dial(suite.Context(t), strings.TrimPrefix(url, "rdma://"), rdmacm.Config{
		Source: a.IPv4, Data: []byte(hello),
		Prepare: func(conn *rdmacm.Conn) (err error) {
			c.memory, err = conn.PD().Alloc(64*blockSize, uverbs.LocalWrite)
			for i := 0; i < 4 && err == nil; i++ {
				_, err = conn.QP().PostRecv([]work.Recv{{Local: []work.Local{c.memory.Local(i*blockSize, blockSize)}}})
			}
			return err
		},
	})
	if err == nil {
		t.Cleanup(func() { c.Close() })
	}
	return c, err
}

func connectRaw(t *testing.T, url string) *rawClient {
	c, err := dialRaw(t, url, rawHello)
	suite.Must(t, err)
	return c
}

func encode(f frame, body string) string {
	b, _ := binary.Append(nil, binary.LittleEndian, f)
	return string(b) + body
}

func (c *rawClient) send(t *testing.T, frames string) {
	n := copy(c.memory.Bytes()[4*blockSize:], "\x00\x00\x00\x00"+frames)
	_, err := c.QP().PostSend([]work.Send{{Local: []work.Local{c.memory.Local(4*blockSize, n)}}})
	suite.Must(t, err)
}

func (c *rawClient) complete(t *testing.T) work.Completion {
	var done [1]work.Completion
	_, err := c.CQ().Wait(suite.Context(t), done[:])
	suite.Must(t, err)
	return done[0]
}

// offered calls fetch, and returns the server's offer of the reply.
func (c *rawClient) offered(t *testing.T) work.Remote {
	c.send(t, encode(frame{Kind: kindMessage, Short: 5, Word: 5, Size: 2, Wide: aMinute}, "fetch.."))
	for block := 0; ; block++ {
		done := c.complete(t)
		suite.Must(t, done.Err())
		for b := c.memory.Bytes()[block*blockSize:][4:done.Length]; len(b) > 0; b = b[24:] {
			var f frame
			if _, err := binary.Decode(b, binary.LittleEndian, &f); err == nil && f.Kind == kindOffer {
				return work.Remote{Addr: f.Wide, Length: f.Size, Key: f.Word}
			}
		}
	}
}

func (c *rawClient) access(t *testing.T, op work.Op, remote work.Remote) work.Status {
	local := c.memory.Local(5*blockSize, int(remote.Length))
	_, err := c.QP().PostSend([]work.Send{{Op: op, Flags: work.Signaled, Local: []work.Local{local}, Remote: remote}})
	suite.Must(t, err)
	for {
		if done := c.complete(t); done.Op == op {
			return done.Status
		}
	}
}

func TestClientReachesOnlyItsOwnBuffers(t *testing.T) {
	testenv.CheckLeaks(t)
	s := overWire().Serve(t, rpc.Config{})
	owner, other := connectRaw(t, s.URL), connectRaw(t, s.URL)
	reply := owner.offered(t)
	if status := owner.access(t, work.OpRead, reply); status != work.Success ||
		string(owner.memory.Bytes()[5*blockSize:][:2048]) != string(suite.Pattern(2048, 0)) {
		t.Fatalf("a client can't read its own reply: %v", status)
	}
	if status := other.access(t, work.OpRead, reply); status == work.Success {
		t.Error("a client has read another's reply")
	}
	if status := owner.access(t, work.OpWrite, reply); status == work.Success {
		t.Error("a client has written to the server's memory")
	}
}

func TestLiesCloseThatConnectionAlone(t *testing.T) {
	testenv.CheckLeaks(t)
	s, bystander := overWire().Pair(t, suite.Both(rpc.EndpointConfig{MetadataBlockSize: blockSize}))
	for hello, want := range map[string]string{"GVRP\x02\x00": "version 2", "hello?": "does not speak"} {
		_, err := dialRaw(t, s.URL, hello)
		if refusal, ok := errors.AsType[*rdmacm.RejectError](err); !ok || !strings.Contains(string(refusal.Data), want) {
			t.Errorf("the hello %q gave %v", hello, err)
		}
	}
	begin := encode(frame{Kind: kindBegin, Short: 4, Word: 4, Size: 5000, Wide: aMinute}, "") + encode(frame{Kind: kindData, Size: 4}, "echo")
	lies := []string{
		"garbage",
		encode(frame{Kind: kindMessage, Short: 4, Word: 4, Size: 1 << 30}, "echo"),
		begin + encode(frame{Kind: kindOffer, Size: 5000, Word: 0x1234, Wide: 0x1000}, ""),
		strings.Repeat("longer than a receive", 100),
	}
	for i, lie := range lies {
		connectRaw(t, s.URL).send(t, lie)
		suite.Eventually(t, "the liar is dropped", func() bool { return int(s.Stats().ConnectionFailures) == i+1 })
	}
	if suite.Echo(t, bystander, 20_000); bystander.Stats().Connects != 1 {
		t.Error("another client lost its connection")
	}
}
