// Tutorial is the program of docs/tutorials/uverbs-tutorial.md. The owner offers some
// memory, and a visitor reads and writes it.
//
//	tutorial own 192.0.2.2:18700
//	tutorial visit 192.0.2.2:18700
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func main() {
	if len(os.Args) != 3 || os.Args[1] != "own" && os.Args[1] != "visit" {
		log.Fatal("usage: tutorial own|visit ADDRESS:PORT")
	}
	owner := must(netip.ParseAddrPort(os.Args[2]))
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	if os.Args[1] == "own" {
		own(ctx, owner)
	} else {
		visit(ctx, owner)
	}
}

type end struct {
	address uverbs.Address
	device  *uverbs.Context
	mr      *uverbs.MR
	cq      *uverbs.CQ
	qp      *uverbs.QP
}

func open(selector uverbs.Selector, access uverbs.Access) *end {
	e := &end{address: must(uverbs.Choose(selector))}
	e.device = must(uverbs.Open(e.address.Device))
	pd := must(e.device.AllocPD())
	e.mr = must(pd.Alloc(4096, access))
	e.cq = must(e.device.CreateCQ(uverbs.CQConfig{}))
	e.qp = must(pd.CreateQP(uverbs.QPConfig{Type: uverbs.RC, SendCQ: e.cq}))
	return e
}

type offer struct {
	Endpoint uverbs.Endpoint
	Memory   work.Remote
}

func (e *end) wait(ctx context.Context) work.Completion {
	var done [1]work.Completion
	must(e.cq.Wait(ctx, done[:]))
	check(done[0].Err())
	return done[0]
}

func own(ctx context.Context, self netip.AddrPort) {
	e := open(uverbs.Selector{Source: self.Addr()}, uverbs.LocalWrite|uverbs.RemoteRead|uverbs.RemoteWrite)
	defer func() { check(e.device.Close()) }()
	copy(e.mr.Bytes(), "welcome")

	listener := must(new(net.ListenConfig).Listen(ctx, "tcp", self.String()))
	fmt.Println("listening on", listener.Addr())
	socket := must(listener.Accept())
	var visitor uverbs.Endpoint
	check(json.NewDecoder(socket).Decode(&visitor))

	local := e.qp.Endpoint(e.address)
	check(e.qp.Connect(local, visitor, uverbs.ConnectConfig{}))
	must(e.qp.PostRecv([]work.Recv{{}}))
	check(json.NewEncoder(socket).Encode(offer{local, e.mr.Remote(0, 4096)}))

	arrived := e.wait(ctx)
	fmt.Printf("the visitor wrote %q\n", e.mr.Bytes()[:arrived.Length])
	_, _ = socket.Read(make([]byte, 1)) // stay until the visitor has gone
}

func visit(ctx context.Context, owner netip.AddrPort) {
	e := open(uverbs.Selector{Peer: owner.Addr()}, uverbs.LocalWrite)
	defer func() { check(e.device.Close()) }()

	socket := must(new(net.Dialer).DialContext(ctx, "tcp", owner.String()))
	defer func() { check(socket.Close()) }()
	local := e.qp.Endpoint(e.address)
	check(json.NewEncoder(socket).Encode(local))
	var offered offer
	check(json.NewDecoder(socket).Decode(&offered))
	check(e.qp.Connect(local, offered.Endpoint, uverbs.ConnectConfig{}))

	must(e.qp.PostSend([]work.Send{{
		Op: work.OpRead, Flags: work.Signaled,
		Local: []work.Local{e.mr.Local(0, 7)}, Remote: offered.Memory,
	}}))
	e.wait(ctx)
	fmt.Printf("the owner's memory says %q\n", e.mr.Bytes()[:7])

	length := copy(e.mr.Bytes(), "thank you")
	must(e.qp.PostSend([]work.Send{{
		Op: work.OpWriteImm, Flags: work.Signaled,
		Local: []work.Local{e.mr.Local(0, length)}, Remote: offered.Memory,
	}}))
	e.wait(ctx)
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
