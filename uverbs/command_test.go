package uverbs_test

// Soft-RoCE has neither InfiniBand ports nor dma-bufs, so these tests check the
// bytes of the commands, on their way to a kernel that would refuse them.

import (
	"encoding/binary"
	"encoding/hex"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	fakeHandle = 0xbeef
	localLID   = 0x0102
)

// infiniBandMask shows a real device as an InfiniBand one, and keeps the
// commands that only such a device would take.
type infiniBandMask struct {
	ioctl.Kernel
	kept []*ioctl.Command
}

func (k *infiniBandMask) Ioctl(cmd *ioctl.Command) error {
	var legacy uint64
	if cmd.Object == abi.ObjectDevice && cmd.Method == abi.MethodInvokeWrite {
		legacy = binary.LittleEndian.Uint64(cmd.Attr(abi.AttrWriteCmd).Data)
	}
	switch {
	case legacy == abi.CmdModifyQP, legacy == abi.CmdCreateAH:
		k.kept = append(k.kept, cmd)
		if reply := cmd.Attr(abi.AttrUHWOut); reply != nil {
			reply.Data[0] = 1 // the address handle's number
		}
		return nil
	case cmd.Object == abi.ObjectMR && cmd.Method == abi.MethodRegDMABufMR:
		k.kept = append(k.kept, cmd)
		cmd.Attr(abi.AttrRegDMABufMRHandle).Value = fakeHandle
		copy(cmd.Attr(abi.AttrRegDMABufMRRespLKey).Data, []byte{0x11})
		copy(cmd.Attr(abi.AttrRegDMABufMRRespRKey).Data, []byte{0x22})
		return nil
	case cmd.Object == abi.ObjectAH, cmd.Object == abi.ObjectMR && cmd.Attrs[0].Value == fakeHandle:
		return nil
	}
	err := k.Kernel.Ioctl(cmd)
	if cmd.Object == abi.ObjectDevice && cmd.Method == abi.MethodQueryPort {
		port := abi.At[abi.QueryPortResp](cmd.Attr(abi.AttrQueryPortResp).Data, 0)
		port.LinkLayer = 1
		port.LID = localLID
		port.Flags = 0
	}
	return err
}

func newMaskedEnd(t *testing.T) (*end, *infiniBandMask) {
	t.Helper()
	device, _ := testenv.Devices()
	under := newEnd(t, device).context.Device()
	if under.Driver != "rxe" {
		t.Skip("the mask fits only Soft-RoCE")
	}
	var mask *infiniBandMask
	t.Cleanup(ioctl.Attach(ioctl.StandIn{Name: "masked", Driver: abi.DriverRXE, Open: func() (ioctl.Kernel, error) {
		kernel, err := ioctl.OpenFile(under.Node)
		mask = &infiniBandMask{Kernel: kernel}
		return mask, err
	}}))
	e := newEnd(t, testenv.Device{Name: "masked"})
	return e, mask
}

func wantBytes(t *testing.T, what string, got []byte, want string) {
	t.Helper()
	want = strings.ReplaceAll(want, " ", "")
	if hex.EncodeToString(got) != want {
		t.Errorf("%s is %x, want %s", what, got, want)
	}
}

func TestAddressingByLIDAndPKey(t *testing.T) {
	e, mask := newMaskedEnd(t)
	local := e.makeQP(uverbs.QPConfig{}).endpoint()
	if local.LID != localLID {
		t.Errorf("the endpoint is %+v", local)
	}
	peer := uverbs.Endpoint{QPN: 0x123456, LID: 0x0a0b}
	check.OK(t, e.qp.Connect(local, peer, uverbs.ConnectConfig{SL: 5, PKeyIndex: 3}))
	check.Must(e.pd.CreateAH(check.Must(e.context.PathTo(local, peer))))
	request := func(i int) []byte { return mask.kept[i].Attr(abi.AttrCoreIn).Data }

	const noRoute = "00000000000000000000000000000000 00000000" // GID and flow label
	wantBytes(t, "INIT's mask", request(0)[68:72], "39000000")
	wantBytes(t, "INIT's P_Key index", request(0)[92:94], "0300")
	wantBytes(t, "RTR's path", request(1)[:32], noRoute+"0b0a 0000 00 00 00 05 00 00 00 01")
	wantBytes(t, "RTR's QP number", request(1)[84:88], "56341200")
	wantBytes(t, "the address handle's path", request(3)[24:], noRoute+"00 00 00 00 0b0a 00 00 00 00 01 00")

	peer.GID = uverbs.GID{0xfe, 0xc0, 15: 1}
	if path := check.Must(e.context.PathTo(local, peer)); !path.Global || path.GID != peer.GID || path.LID != peer.LID {
		t.Errorf("the path to another subnet is %+v", path)
	}
}

func TestDMABufCommand(t *testing.T) {
	e, mask := newMaskedEnd(t)
	mr := check.Must(e.pd.RegisterDMABuf(42, 0x3010, 0x20000, 0x7000010, uverbs.LocalWrite|uverbs.RemoteRead))
	cmd := mask.kept[0]
	for id, want := range map[uint16]string{2: "1030000000000000", 3: "0000020000000000", 4: "1000000700000000", 5: "2a000000", 6: "05000000"} {
		wantBytes(t, "an attribute", cmd.Attr(id).Data, want)
	}
	var kinds []ioctl.Kind
	for id := range uint16(len(cmd.Attrs)) {
		kinds = append(kinds, cmd.Attr(id).Kind)
	}
	in, out := ioctl.KindIn, ioctl.KindOut
	if !slices.Equal(kinds, []ioctl.Kind{ioctl.KindNew, ioctl.KindRef, in, in, in, in, in, out, out}) {
		t.Errorf("the attributes are of the kinds %v", kinds)
	}
	if local, remote := mr.Local(1, 2), mr.Remote(0, 1); local.Addr != 0x7000011 || local.Key != 0x11 || remote.Key != 0x22 || mr.Bytes() != nil {
		t.Errorf("the slices are %+v and %+v", local, remote)
	}
}
