// Uverbs joins two queue pairs of one device, and writes a greeting from one
// into the other's memory. Between hosts, the two endpoints and the remote
// slice would travel over any other connection.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() (err error) {
	address, err := uverbs.Choose(uverbs.Selector{})
	if err != nil {
		return err
	}
	device, err := uverbs.Open(address.Device)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, device.Close()) }() // and all that is made from it

	writer, err := newSide(device)
	if err != nil {
		return err
	}
	target, err := newSide(device)
	if err != nil {
		return err
	}
	here, there := writer.qp.Endpoint(address), target.qp.Endpoint(address)
	if err := errors.Join(
		writer.qp.Connect(here, there, uverbs.ConnectConfig{}),
		target.qp.Connect(there, here, uverbs.ConnectConfig{}),
	); err != nil {
		return err
	}

	// A write with immediate data uses up a receive, which tells the target.
	if _, err := target.qp.PostRecv([]work.Recv{{}}); err != nil {
		return err
	}
	length := copy(writer.mr.Bytes(), "hello over RDMA")
	if _, err := writer.qp.PostSend([]work.Send{{
		Op:     work.OpWriteImm,
		Flags:  work.Signaled,
		Local:  []work.Local{writer.mr.Local(0, length)},
		Remote: target.mr.Remote(0, length),
	}}); err != nil {
		return err
	}
	if _, err := writer.wait(); err != nil {
		return err
	}
	arrived, err := target.wait()
	if err != nil {
		return err
	}
	fmt.Printf("%s\n", target.mr.Bytes()[:arrived.Length])
	return nil
}

type side struct {
	mr *uverbs.MR
	cq *uverbs.CQ
	qp *uverbs.QP
}

func newSide(device *uverbs.Context) (s side, err error) {
	pd, err := device.AllocPD()
	if err != nil {
		return s, err
	}
	if s.mr, err = pd.Alloc(4096, uverbs.LocalWrite|uverbs.RemoteWrite); err != nil {
		return s, err
	}
	if s.cq, err = device.CreateCQ(uverbs.CQConfig{}); err != nil {
		return s, err
	}
	s.qp, err = pd.CreateQP(uverbs.QPConfig{Type: uverbs.RC, SendCQ: s.cq})
	return s, err
}

func (s side) wait() (work.Completion, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	var done [1]work.Completion
	if _, err := s.cq.Wait(ctx, done[:]); err != nil {
		return done[0], err
	}
	return done[0], done[0].Err()
}
