package mlx5

import (
	"fmt"
	"math/rand/v2"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
	"github.com/goverbs/goverbs/internal/provider/route"
)

const (
	gidTypeRoCEv2 = 2
	flowLabelMask = 1<<20 - 1
)

// cardRates maps InfiniBand's static rates to the nearest that every card has
// and that is no slower. 0 is the port's own rate.
var cardRates = [...]uint8{
	2: 7, 3: 8, 4: 9, 5: 10, 6: 11, 7: 12, 8: 13, 9: 14, 10: 15,
	11: 11, 12: 13, 13: 15, 15: 9, 16: 15, 19: 9, 20: 13,
}

// CreateAH builds the address vector that each UD send carries. Only RoCE needs
// the kernel, to find the destination's MAC.
func (d *driver) CreateAH(pd uint32, path abi.AHAttr, ethernet bool) (handle uint32, encoded route.Route, err error) {
	address := abi.At[mlx5abi.AV](route.Bytes(&encoded), 0)
	if int(path.StaticRate) < len(cardRates) {
		address.StatRateSL = cardRates[path.StaticRate] << 4
	}
	label := path.GRH.FlowLabel & flowLabelMask
	if path.IsGlobal != 0 {
		address.TClass = path.GRH.TrafficClass
		address.HopLimit = path.GRH.HopLimit
		address.RGID = path.GRH.DGID
		routing := uint32(path.GRH.SGIDIndex)<<20 | label
		if !ethernet { // RoCE always has the header, and reserves the bit
			routing |= mlx5abi.AVHasGRH
		}
		address.GRHGIDFl.Set(routing)
	}
	if !ethernet {
		address.StatRateSL |= path.SL & 0xf
		address.FlMLID = path.SrcPathBits & 0x7f
		address.RLID.Set(path.DLID)
		return provider.NoHandle, encoded, nil
	}

	source, err := d.device.QueryGID(uint32(path.PortNum), uint32(path.GRH.SGIDIndex))
	if err != nil {
		return 0, encoded, fmt.Errorf("read source GID %d: %w", path.GRH.SGIDIndex, err)
	}
	if source.GIDType == gidTypeRoCEv2 {
		address.RLID.Set(udpSourcePort(label))
	}
	address.StatRateSL |= path.SL & 7 << 1
	var reply mlx5abi.CreateAHResp
	handle, err = d.device.CreateAH(pd, path, ioctl.Private{Out: abi.Bytes(&reply)})
	address.RMAC = reply.DMAC
	return handle, encoded, err
}

// udpSourcePort spreads flows over a network's paths. It folds the label as the
// kernel does for a connected queue pair.
func udpSourcePort(flowLabel uint32) uint16 {
	const lowest, bits = 0xc000, 14
	if flowLabel == 0 {
		flowLabel = rand.Uint32N(1 << bits)
	}
	return lowest | uint16(flowLabel&(1<<bits-1)^flowLabel>>bits)
}
