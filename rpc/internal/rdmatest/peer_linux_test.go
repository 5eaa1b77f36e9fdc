package rdmatest

// Tests with a raw verbs client that is written from docs/wire/rpc-protocol.md, and
// misbehaves towards a server of the test's own.

import (
	"bytes"
	"encoding/binary"
	"errors"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/rpc/internal/wire"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

type frame struct {
	Kind, Flags uint8
	Short       uint16
	ID          uint32
	Key, Size   uint32 // the first is also the size of a head
	Long        uint64
}

const (
	kindRequest, kindReply, kindWritten, kindOffer, kindRoom = 1, 2, 6, 7, 8

	aMinute   = 60_000_000_000
	blockSize = 1024
	rawHello  = "GVRP\x02\x00\x00\x00" + "\x00\x04\x00\x00" + "\x04\x00\x00\x04" + "\x08\x00\x01\x00" + "\x00\x00\x10\x00" +
		"\x00\x00\x00\x00" + "\x00\x10\x00\x00" + "\x00\x00\x00\x00"
)

type rawClient struct {
	*rdmacm.Conn
	memory   *uverbs.MR // four receives, four blocks to send from, and room for a reply
	received int
}

func dialRaw(t *testing.T, url, hello string) (*rawClient, error) {
	a, _ := testenv.Devices()
	c := new(rawClient)
	var err error
	c.Conn, err = rdmacm.Dial(suite.Context(t), strings.TrimPrefix(url, "rdma://"), rdmacm.Config{
		Source: a.IPv4, Data: []byte(hello),
		Prepare: func(conn *rdmacm.Conn) (err error) {
			c.memory, err = conn.PD().Alloc(16*blockSize, uverbs.LocalWrite|uverbs.RemoteWrite)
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
	check.OK(t, err)
	return c
}

func encode(f frame, body string) string {
	b, _ := binary.Append(nil, binary.LittleEndian, f)
	return string(b) + body
}

func (c *rawClient) send(t *testing.T, frames string) {
	n := copy(c.memory.Bytes()[4*blockSize:], frames)
	_, err := c.QP().PostSend([]work.Send{{Op: work.OpSendImm, Local: []work.Local{c.memory.Local(4*blockSize, n)}}})
	check.OK(t, err)
}

func (c *rawClient) complete(t *testing.T) work.Completion {
	var done [1]work.Completion
	_, err := c.CQ().Wait(suite.Context(t), done[:])
	check.OK(t, err)
	return done[0]
}

// next returns the frame that begins the next Send.
func (c *rawClient) next(t *testing.T) (f frame) {
	done := c.complete(t)
	check.OK(t, done.Err())
	check.Must(binary.Decode(c.memory.Bytes()[c.received*blockSize:], binary.LittleEndian, &f))
	c.received++
	return f
}

// fetch asks for 2 KiB, and gives the server a Room for them.
func (c *rawClient) fetch(t *testing.T, room work.Remote) {
	c.send(t, encode(frame{Kind: kindRequest, Short: 5, Key: 5, Size: 2, Long: aMinute}, "fetch.."))
	if f := c.next(t); f != (frame{Kind: kindReply, Flags: 1, Size: 2048}) {
		t.Fatalf("the reply begins with %+v", f)
	}
	c.send(t, encode(frame{Kind: kindRoom, Key: room.Key, Size: 2048, Long: room.Addr}, ""))
}

func (c *rawClient) access(t *testing.T, op work.Op, remote work.Remote) work.Status {
	local := c.memory.Local(8*blockSize, int(remote.Length))
	_, err := c.QP().PostSend([]work.Send{{Op: op, Flags: work.Signaled, Local: []work.Local{local}, Remote: remote}})
	check.OK(t, err)
	for {
		if done := c.complete(t); done.Op == op {
			return done.Status
		}
	}
}

// TestNoKeyReachesTheServer gives a client the true keys and addresses, which no
// server ever sends.
func TestNoKeyReachesTheServer(t *testing.T) {
	testenv.CheckLeaks(t)
	tr := overWire()
	host := tr.Network.NewHost(link.Settings{Sharing: tr.PeerSettings().Sharing}, new(link.Counters))
	listener, err := host.Listen(t.Context(), strings.TrimPrefix(tr.URL(t), "rdma://"))
	check.OK(t, err)
	defer listener.Close()
	connect := func() (*rawClient, link.Link) {
		accepted := suite.AcceptLink(t, listener)
		c := connectRaw(t, listener.Address())
		l := <-accepted
		suite.NewPeer(t, l, true)
		return c, l
	}
	_, other := connect()
	block := other.Bulk().Domain().Take(blockSize)
	defer block.Give()
	region, err := other.Bulk().Domain().Register(make([]byte, blockSize))
	check.OK(t, err)
	defer func() { check.OK(t, region.Free()) }()
	for name, span := range map[string]pool.Span{"a data block": block, "a spare block": other.Bulk().Spare(), "a Region": {Region: region}} {
		for _, op := range []work.Op{work.OpRead, work.OpWrite} {
			c, _ := connect()
			if status := c.access(t, op, work.Remote{Addr: span.Address(), Length: 8, Key: span.Region.Key}); status == work.Success {
				t.Errorf("a client could %v %s", op, name)
			}
		}
	}
}

func TestNoKeyReachesAnotherClient(t *testing.T) {
	testenv.CheckLeaks(t)
	s := overWire().Serve(t, rpc.Config{})
	owner := connectRaw(t, s.URL)
	room, reply := owner.memory.Remote(8*blockSize, 2048), owner.memory.Bytes()[8*blockSize:][:2048]

	connectRaw(t, s.URL).fetch(t, room)
	check.Eventually(t, "the other client is dropped", func() bool { return s.Stats().ConnectionFailures == 1 })
	if !bytes.Equal(reply, make([]byte, 2048)) {
		t.Fatal("the server wrote into one client for another")
	}
	owner.fetch(t, room)
	if f := owner.next(t); f != (frame{Kind: kindWritten, Size: 2048}) || !bytes.Equal(reply, suite.Pattern(2048, 0)) {
		t.Errorf("a client did not get its own reply: %+v", f)
	}
}

func TestLiesCloseThatConnectionAlone(t *testing.T) {
	testenv.CheckLeaks(t)
	cfg := suite.Both(rpc.EndpointConfig{MetadataBlockSize: blockSize, KeepaliveTimeout: ms(4000)})
	s, bystander := overWire().Pair(t, cfg)
	for hello, want := range map[string]string{"GVRP\x01\x00": "version 1", "hello?": "does not speak"} {
		_, err := dialRaw(t, s.URL, hello)
		if refusal, ok := errors.AsType[*rdmacm.RejectError](err); !ok || !wire.IsRefusal(refusal.Data) || !strings.Contains(string(refusal.Data), want) {
			t.Errorf("the hello %q gave %v", hello, err)
		}
	}
	lies := []string{
		strings.Repeat("garbage", 10),
		encode(frame{Kind: kindRequest, Flags: 1, Short: 4, Key: 4, Size: 5000, Long: aMinute}, "echo") +
			encode(frame{Kind: kindOffer, Size: 5000, Key: 0x1234, Long: 0x1000}, ""),
		strings.Repeat("longer than a receive", 100),
	}
	for i, lie := range lies {
		connectRaw(t, s.URL).send(t, lie)
		check.Eventually(t, "the liar is dropped", func() bool { return int(s.Stats().ConnectionFailures) == i+1 })
	}
	suite.Echo(t, bystander, 20_000)
	if bystander.Stats().Connects != 1 {
		t.Error("another client lost its connection")
	}
}
