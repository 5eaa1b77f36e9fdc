package rdmacm_test

import (
	"bytes"
	"errors"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func sendTo(c *rdmacm.Conn, dest rdmacm.Dest, text string) {
	ah, outbox := check.Must(c.PD().CreateAH(dest.Path)), check.Must(c.PD().Alloc(len(text), 0))
	copy(outbox.Bytes(), text)
	post(c.QP(), work.Send{Op: work.OpSend, Local: whole(outbox), Dest: ah.Dest(dest.QPN, dest.QKey)})
	check.Must(0, errors.Join(ah.Close(), outbox.Close()))
}

func TestUDPPortSpace(t *testing.T) {
	testenv.CheckLeaks(t)
	var inbox *uverbs.MR
	request, answer := strings.Repeat("q", 180), strings.Repeat("a", 136)
	l, config := listenAcross(t, rdmacm.Config{PortSpace: rdmacm.UDP, Data: []byte(answer), Prepare: func(c *rdmacm.Conn) error {
		inbox = receive(c.QP(), 100)
		return nil
	}})
	config.Data = []byte(request)
	client, server := connect(t, l, l.Addr().String(), config)
	if string(server.PeerData()) != request || string(client.PeerData()) != answer || client.Dest().QPN != server.QP().Number() {
		t.Errorf("got %q, %q and %+v", server.PeerData(), client.PeerData(), client.Dest())
	}
	sendTo(client, client.Dest(), "datagram")
	if done := succeed(server.CQ()); string(inbox.Bytes()[work.GRHSize:done.Length]) != "datagram" {
		t.Errorf("got %q", inbox.Bytes())
	}

	dialed := dialing(limited(t), l.Addr().String(), config)
	check.OK(t, check.Must(l.Request(limited(t))).Reject([]byte("no")))
	if _, err := dialed(); !bytes.Equal(wantRejection(t, err, rdmacm.RejectApplication), padded("no", 136)) {
		t.Errorf("the data of %v is wrong", err)
	}
	_, err := rdmacm.Dial(limited(t), at(l.Addr().Addr(), 1), config)
	wantRejection(t, err, rdmacm.RejectNoListener)
}
