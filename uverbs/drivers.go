package uverbs

import (
	"strconv"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/mlx5"
	"github.com/goverbs/goverbs/internal/provider/rxe"
)

// drivers has the providers, by the kernel's driver id.
var drivers = map[uint32]struct {
	open provider.Open
	note string // for Device.Note
}{
	abi.DriverMLX5: {mlx5.Open, "the mlx5 provider is checked against libmlx5 and has not run on a card: check yours with `rpctool selftest`"},
	abi.DriverRXE:  {open: rxe.Open},
}

var driverNames = [...]string{
	"unknown", "mlx5", "mlx4", "cxgb3", "cxgb4", "mthca", "bnxt_re", "ocrdma", "nes", "irdma", "vmw_pvrdma",
	"qedr", "hns", "usnic", "rxe", "hfi1", "qib", "efa", "siw", "erdma", "mana",
}

func driverName(id uint32) string {
	if int(id) < len(driverNames) {
		return driverNames[id]
	}
	return "driver " + strconv.Itoa(int(id))
}
