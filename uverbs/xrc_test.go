package uverbs_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/peertools"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// hasXRC is false if the device lacks XRC, once it has said so.
func (e *end) hasXRC(t *testing.T) bool {
	t.Helper()
	if e.context.Attr().XRC {
		return true
	}
	_, err := e.context.OpenXRCDomain(nil)
	check.Is(t, err, errors.ErrUnsupported, "no XRC")
	return false
}

func (e *end) openDomain(path string) *uverbs.XRCDomain {
	file := check.Must(os.OpenFile(path, os.O_CREATE|os.O_RDONLY, 0o600))
	defer file.Close()
	return check.Must(e.context.OpenXRCDomain(file))
}

func (e *end) newXRCSRQ(domain *uverbs.XRCDomain) *uverbs.SRQ {
	srq := check.Must(e.pd.CreateSRQ(uverbs.SRQConfig{XRCDomain: domain, CQ: e.cq}))
	for i := range 16 {
		check.Must(srq.PostRecv([]work.Recv{{ID: uint64(i), Local: []work.Local{e.mr.Local(0, 4096)}}}))
	}
	return srq
}

// xrcReceiver joins a domain and its target, and prints one message.
var xrcReceiver = testenv.NewRole("xrc-receiver", func(args []string) error {
	e := openEnd(uverbs.Selector{Device: args[0]})
	domain := e.openDomain(args[1])
	check.Must(domain.OpenQP(uint32(check.Must(strconv.Atoi(args[2])))))
	fmt.Println("srq", e.newXRCSRQ(domain).Number())
	received := e.next()
	fmt.Printf("got %s\n", e.mr.Bytes()[:received.Length])
	return errors.Join(received.Err(), e.context.Close())
})

func TestXRCDomainIsSharedThroughAFile(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := newEnds(t)
	if !b.hasXRC(t) {
		return
	}
	path := filepath.Join(t.TempDir(), "domain")
	domain := b.openDomain(path)
	b.qp = check.Must(domain.CreateQP())
	check.OK(t, connect(a.makeQP(uverbs.QPConfig{Type: uverbs.XRC, InlineSize: 16}), b))
	_, err := b.openDomain(path + "2").OpenQP(b.qp.Number())
	check.Is(t, err, errInvalid)

	child := testenv.Start(t, testenv.Command{Role: xrcReceiver, Args: []string{b.address.Device, path, fmt.Sprint(b.qp.Number())}})
	dest := &work.Dest{SRQ: uint32(check.Must(strconv.Atoi(child.WaitFor("srq "))))}
	check.OK(t, domain.Close()) // the child holds the domain and the target now
	check.Must(a.qp.PostSend([]work.Send{{Flags: work.Signaled, Inline: []byte("shared"), Dest: dest}}))
	wantCompletion(t, a.next(), 0, work.OpSend, work.Success)
	if got := child.WaitFor("got "); got != "shared" || child.Wait().Status != 0 {
		t.Errorf("the child got %q", got)
	}
}

func TestXRCMisuseIsRefused(t *testing.T) {
	e, _ := newEnds(t)
	if !e.hasXRC(t) {
		return
	}
	domain := check.Must(e.context.OpenXRCDomain(nil))
	srq, target := e.newXRCSRQ(domain), check.Must(domain.CreateQP())
	e.makeQP(uverbs.QPConfig{Type: uverbs.XRC})
	check.OK(t, e.qp.Connect(e.endpoint(), target.Endpoint(e.address), uverbs.ConnectConfig{}))

	_, err := e.qp.PostSend([]work.Send{{}})
	check.Is(t, err, work.ErrInvalid, "needs a Dest")
	_, err = e.qp.PostRecv([]work.Recv{{}})
	check.Is(t, err, errInvalid, "only sends")
	_, err = target.PostSend([]work.Send{{}})
	check.Is(t, err, errInvalid, "doesn't send")
	_, err = target.PostRecv([]work.Recv{{}})
	check.Is(t, err, errInvalid, "SRQs")
	_, err = e.pd.CreateQP(uverbs.QPConfig{SendCQ: e.cq, SRQ: srq})
	check.Is(t, err, errInvalid, "XRC SRQ")
	_, err = e.pd.CreateSRQ(uverbs.SRQConfig{XRCDomain: domain})
	check.Is(t, err, errInvalid, "go together")

	check.OK(t, domain.Close())
	_, err = srq.PostRecv([]work.Recv{{}})
	check.Is(t, err, net.ErrClosed)
	check.OK(t, e.cq.Resize(1)) // refused if the SRQ had kept its room
}

// TestXRCWithTheCTool is the client of ibv_xsrq_pingpong.
func TestXRCWithTheCTool(t *testing.T) {
	const (
		rounds = 8
		size   = 2000
	)
	e, _ := newEnds(t)
	if !e.hasXRC(t) {
		return
	}
	_, device := testenv.Devices()
	server := peertools.StartServer(t, "ibv_xsrq_pingpong", "-d", device.Name, "-g", strconv.Itoa(device.GIDIndex(t, device.IPv4)),
		"-n", strconv.Itoa(rounds), "-s", strconv.Itoa(size), "-e")
	socket := check.Must(new(net.Dialer).DialContext(t.Context(), "tcp", netip.AddrPortFrom(device.IPv4, peertools.Port).String()))
	defer socket.Close()

	domain := check.Must(e.context.OpenXRCDomain(nil))
	srq, target := e.newXRCSRQ(domain), check.Must(domain.CreateQP())
	sender := e.makeQP(uverbs.QPConfig{Type: uverbs.XRC}).endpoint()
	sender.MTU = 1024 // the tool's
	receiver := sender
	receiver.QPN = target.Number()

	// Each end sends its LID, target, sender, PSN, SRQ and GID.
	check.Must(fmt.Fprintf(socket, "%04x:%06x:%06x:%06x:%06x:%x\x00", 0, receiver.QPN, sender.QPN, sender.PSN, srq.Number(), sender.GID[:]))
	reply := make([]byte, 66)
	check.Must(io.ReadFull(socket, reply))
	peerTarget := uverbs.Endpoint{GID: uverbs.GIDOf(device.IPv4)}
	var peerSender uverbs.Endpoint
	var dest work.Dest
	check.Must(fmt.Sscanf(string(reply), "%x:%x:%x:%x:%x", &peerTarget.LID, &peerTarget.QPN, &peerSender.QPN, &peerTarget.PSN, &dest.SRQ))
	peerSender.GID, peerSender.PSN = peerTarget.GID, peerTarget.PSN
	check.OK(t, e.qp.Connect(sender, peerTarget, uverbs.ConnectConfig{Timeout: time.Second}))
	check.OK(t, target.Connect(receiver, peerSender, uverbs.ConnectConfig{}))

	for id := range uint64(rounds) {
		check.Must(e.qp.PostSend([]work.Send{{Local: []work.Local{e.mr.Local(8192, size)}, Dest: &dest}}))
		received := e.next()
		wantCompletion(t, received, id, work.OpRecv, work.Success)
		if received.Length != size || received.QPN != target.Number() {
			t.Fatalf("got %+v", received)
		}
	}
	check.Must(socket.Write([]byte("END\x00")))
	peertools.Output(t, server)
}
