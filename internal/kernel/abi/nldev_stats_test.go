package abi

import (
	"testing"

	"github.com/goverbs/goverbs/internal/kernel/abi/abitest"
)

func TestNetlinkStatsNumbersMatchHeaders(t *testing.T) {
	abitest.Constants(t, []string{"rdma/rdma_netlink.h"}, map[string]uint64{
		"RDMA_NLDEV_CMD_RES_QP_GET":                  NLDevCmdResQPGet,
		"RDMA_NLDEV_CMD_RES_CM_ID_GET":               NLDevCmdResCMIDGet,
		"RDMA_NLDEV_CMD_RES_CQ_GET":                  NLDevCmdResCQGet,
		"RDMA_NLDEV_CMD_RES_MR_GET":                  NLDevCmdResMRGet,
		"RDMA_NLDEV_CMD_RES_PD_GET":                  NLDevCmdResPDGet,
		"RDMA_NLDEV_CMD_STAT_GET":                    NLDevCmdStatGet,
		"RDMA_NLDEV_CMD_RES_CTX_GET":                 NLDevCmdResCtxGet,
		"RDMA_NLDEV_CMD_RES_SRQ_GET":                 NLDevCmdResSRQGet,
		"RDMA_NLDEV_ATTR_RES_QP":                     NLDevAttrResQP,
		"RDMA_NLDEV_ATTR_RES_PID":                    NLDevAttrResPID,
		"RDMA_NLDEV_ATTR_RES_KERN_NAME":              NLDevAttrResKernName,
		"RDMA_NLDEV_ATTR_RES_CM_ID":                  NLDevAttrResCMID,
		"RDMA_NLDEV_ATTR_RES_CQ":                     NLDevAttrResCQ,
		"RDMA_NLDEV_ATTR_RES_MR":                     NLDevAttrResMR,
		"RDMA_NLDEV_ATTR_RES_MRLEN":                  NLDevAttrResMRLen,
		"RDMA_NLDEV_ATTR_RES_PD":                     NLDevAttrResPD,
		"RDMA_NLDEV_ATTR_STAT_HWCOUNTERS":            NLDevAttrStatHWCounters,
		"RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME":  NLDevAttrStatHWCounterEntryName,
		"RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE": NLDevAttrStatHWCounterEntryValue,
		"RDMA_NLDEV_ATTR_RES_CTX":                    NLDevAttrResCtx,
		"RDMA_NLDEV_ATTR_RES_SRQ":                    NLDevAttrResSRQ,
	})
}
