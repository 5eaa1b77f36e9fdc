package mlx5

import (
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

// CreateFlow makes the driver a provider.Steerer.
func (d *driver) CreateFlow(request abi.CreateFlow, specs [][]byte) (uint32, error) {
	const lastPriority = 15 // past it, the kernel says that it is out of memory
	if priority := request.FlowAttr.Priority; priority > lastPriority {
		return 0, fmt.Errorf("priority %d is past mlx5's last, which is %d: %w", priority, lastPriority, unix.EINVAL)
	}
	return d.device.CreateFlow(request, specs, ioctl.Private{In: abi.Bytes(&mlx5abi.CreateFlow{})})
}

// inlinesHeaders reports whether the card must find the start of each frame in
// the WQE itself, as ConnectX-4 must.
func (d *driver) inlinesHeaders() bool { return d.limits.EthMinInline != mlx5abi.InlineModeNone }

var (
	errShortFrame = fmt.Errorf("%w: this card needs at least %d bytes in a frame", work.ErrInvalid, mlx5abi.EthInlineHeader)
	errHeader     = fmt.Errorf("%w: this card needs the first %d bytes of a frame in registered host memory", work.ErrInvalid, mlx5abi.EthInlineHeader)
)

// encodeFrame writes all but the control segment of a raw packet's WQE, and
// returns the WQE's size.
func (q *qp) encodeFrame(first *block, request *work.Send) (uint32, error) {
	first[1] = segment{}
	ethernet := abi.At[mlx5abi.EthSeg](abi.SliceBytes(first[1:]), 0)
	if request.Flags&work.Checksum != 0 {
		ethernet.CSFlags = mlx5abi.EthChecksums
	}
	if !q.driver.inlinesHeaders() {
		return q.send.appendData(2, request.Inline, request.Local), nil
	}

	var header [mlx5abi.EthInlineHeader]byte
	got := copy(header[:], request.Inline)
	inline, locals := request.Inline[got:], request.Local
	var split [1]work.Local // what the header leaves of its last slice
	for ; got < len(header) && len(locals) > 0; locals = locals[1:] {
		take := min(int(locals[0].Length), len(header)-got)
		if take > 0 && !q.driver.regions.read(header[got:got+take], locals[0]) {
			return 0, errHeader
		}
		got += take
		split[0] = locals[0].Slice(take, int(locals[0].Length)-take)
	}
	if got < len(header) {
		return 0, errShortFrame
	}
	ethernet.InlineHdrSz.Set(mlx5abi.EthInlineHeader)
	copy(ethernet.InlineHdr[:], header[copy(ethernet.InlineHdrStart[:], header[:]):])
	return q.send.appendData(q.send.appendData(3, nil, split[:]), inline, locals), nil
}

// regions lets the provider read registered memory. A work.Local alone won't
// do: its address is the card's, and may be made up.
type regions struct {
	mu    sync.RWMutex
	byKey map[uint32]region
}

type region struct {
	address uint64
	mem     []byte
}

// WatchRegion and ForgetRegion make the driver a provider.RegionWatcher.
func (d *driver) WatchRegion(key uint32, address uint64, mem []byte) {
	if !d.inlinesHeaders() {
		return
	}
	r := &d.regions
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byKey == nil {
		r.byKey = map[uint32]region{}
	}
	r.byKey[key] = region{address, mem}
}

func (d *driver) ForgetRegion(key uint32) {
	d.regions.mu.Lock()
	defer d.regions.mu.Unlock()
	delete(d.regions.byKey, key)
}

// read fills into from the start of local, if that much is registered.
func (r *regions) read(into []byte, local work.Local) bool {
	r.mu.RLock()
	defer r.mu.RUnlock()
	found := r.byKey[local.Key]
	offset := local.Addr - found.address
	return offset <= uint64(len(found.mem)) && copy(into, found.mem[offset:]) == len(into)
}
