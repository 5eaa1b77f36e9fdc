package abi

import (
	"testing"

	"github.com/goverbs/goverbs/internal/kernel/abi/abitest"
)

func TestNetlinkCMNumbersMatchHeaders(t *testing.T) {
	abitest.Constants(t, []string{"rdma/rdma_netlink.h"}, map[string]uint64{
		"RDMA_NLDEV_ATTR_RES_TYPE":     NLDevAttrResType,
		"RDMA_NLDEV_ATTR_RES_STATE":    NLDevAttrResState,
		"RDMA_NLDEV_ATTR_RES_SRC_ADDR": NLDevAttrResSrcAddr,
	})
}
