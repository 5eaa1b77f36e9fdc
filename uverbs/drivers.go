package uverbs

import (
	"strconv"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/mlx5"
	"github.com/goverbs/goverbs/internal/provider/rxe"
)

// drivers has the providers, by the kernel's driver id.
var drivers = map[uint32]struct {
	open provider.Open
	// spin is the default budget of CQ.Wait: a few of the device's round trips.
	spin time.Duration
}{
	abi.DriverMLX5: {mlx5.Open, 50 * time.Microsecond},
	abi.DriverRXE:  {rxe.Open, 400 * time.Microsecond},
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
