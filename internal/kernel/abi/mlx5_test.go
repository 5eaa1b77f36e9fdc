package abi

import (
	"reflect"
	"testing"

	"github.com/goverbs/goverbs/internal/kernel/abi/abitest"
)

var (
	mlx5KernelHeaders = []string{"rdma/mlx5-abi.h", "rdma/mlx5_user_ioctl_cmds.h", "rdma/mlx5_user_ioctl_verbs.h"}
	mlx5CardHeaders   = []string{"stddef.h", "infiniband/mlx5dv.h"}
)

func TestMLX5LayoutsMatchHeaders(t *testing.T) {
	abitest.Structs(t, mlx5KernelHeaders, map[string]reflect.Type{
		"struct mlx5_ib_alloc_ucontext_req_v2": reflect.TypeFor[MLX5AllocContext](),
		"struct mlx5_ib_alloc_ucontext_resp":   reflect.TypeFor[MLX5AllocContextResp](),
		"struct mlx5_ib_create_cq":             reflect.TypeFor[MLX5CreateCQ](),
		"struct mlx5_ib_create_cq_resp":        reflect.TypeFor[MLX5CreateCQResp](),
		"struct mlx5_ib_resize_cq":             reflect.TypeFor[MLX5ResizeCQ](),
		"struct mlx5_ib_create_srq":            reflect.TypeFor[MLX5CreateSRQ](),
		"struct mlx5_ib_create_srq_resp":       reflect.TypeFor[MLX5CreateSRQResp](),
		"struct mlx5_ib_create_qp":             reflect.TypeFor[MLX5CreateQP](),
		"struct mlx5_ib_create_qp_resp":        reflect.TypeFor[MLX5CreateQPResp](),
		"struct mlx5_ib_create_flow":           reflect.TypeFor[MLX5CreateFlow](),
		"struct mlx5_ib_create_ah_resp":        reflect.TypeFor[MLX5CreateAHResp](),
	})
	abitest.Structs(t, mlx5CardHeaders, map[string]reflect.Type{
		"struct mlx5_wqe_ctrl_seg":     reflect.TypeFor[MLX5CtrlSeg](),
		"struct mlx5_wqe_raddr_seg":    reflect.TypeFor[MLX5RaddrSeg](),
		"struct mlx5_wqe_atomic_seg":   reflect.TypeFor[MLX5AtomicSeg](),
		"struct mlx5_wqe_data_seg":     reflect.TypeFor[MLX5DataSeg](),
		"struct mlx5_wqe_av":           reflect.TypeFor[MLX5AV](),
		"struct mlx5_wqe_eth_seg":      reflect.TypeFor[MLX5EthSeg](),
		"struct mlx5_wqe_srq_next_seg": reflect.TypeFor[MLX5SRQNextSeg](),
		"struct mlx5_cqe64":            reflect.TypeFor[MLX5CQE](),
		"struct mlx5_err_cqe":          reflect.TypeFor[MLX5ErrCQE](),
	})
}

// The numbers that no installed header has are held by the provider's replay
// of libmlx5.
func TestMLX5ConstantsMatchHeaders(t *testing.T) {
	abitest.Constants(t, mlx5KernelHeaders, map[string]uint64{
		"MLX5_IB_OBJECT_UAR":                     MLX5ObjectUAR,
		"MLX5_IB_METHOD_UAR_OBJ_ALLOC":           MLX5MethodUARAlloc,
		"MLX5_IB_METHOD_UAR_OBJ_DESTROY":         MLX5MethodUARDestroy,
		"MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE":      MLX5AttrUARHandle,
		"MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE":    MLX5AttrUARHandle,
		"MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE":        MLX5AttrUARType,
		"MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET": MLX5AttrUARMmapOffset,
		"MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH": MLX5AttrUARMmapLength,
		"MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID":     MLX5AttrUARPageID,
		"MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF":         MLX5UARBlueFlame,
		"MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC":         MLX5UARNonCached,
		"MLX5_LIB_CAP_4K_UAR":                    MLX5LibCap4KUAR,
		"MLX5_LIB_CAP_DYN_UAR":                   MLX5LibCapDynUAR,
		"MLX5_USER_INLINE_MODE_NONE":             MLX5InlineModeNone,
		"MLX5_USER_INLINE_MODE_L2":               MLX5InlineModeL2,
		"MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX": MLX5CQFlagUARPageIndex,
		"MLX5_QP_FLAG_SCATTER_CQE":               MLX5QPFlagScatterCQE,
		"MLX5_QP_FLAG_UAR_PAGE_INDEX":            MLX5QPFlagUARPageIndex,
	})
	abitest.Constants(t, mlx5CardHeaders, map[string]uint64{
		"MLX5_CQ_DOORBELL":                            MLX5CQDoorbell,
		"MLX5_RCV_DBR":                                MLX5RecordRecv,
		"MLX5_SND_DBR":                                MLX5RecordSend,
		"MLX5_CQ_DB_REQ_NOT_SOL":                      MLX5ArmSolicited,
		"MLX5_SEND_WQE_BB":                            MLX5BlockSize,
		"sizeof(struct mlx5_wqe_data_seg)":            MLX5SegmentSize,
		"MLX5_WQE_CTRL_SOLICITED":                     MLX5CtrlSolicited,
		"MLX5_WQE_CTRL_CQ_UPDATE":                     MLX5CtrlSignaled,
		"MLX5_WQE_CTRL_FENCE":                         MLX5CtrlFence,
		"MLX5_INLINE_SEG":                             MLX5InlineSeg,
		"MLX5_EXTENDED_UD_AV":                         MLX5ExtendedAV,
		"MLX5_INVALID_LKEY":                           MLX5InvalidLKey,
		"MLX5_ETH_WQE_L3_CSUM | MLX5_ETH_WQE_L4_CSUM": MLX5EthChecksums,
		"MLX5_OPCODE_SEND_INVAL":                      MLX5OpSendInval,
		"MLX5_OPCODE_RDMA_WRITE":                      MLX5OpRDMAWrite,
		"MLX5_OPCODE_RDMA_WRITE_IMM":                  MLX5OpRDMAWriteImm,
		"MLX5_OPCODE_SEND":                            MLX5OpSend,
		"MLX5_OPCODE_SEND_IMM":                        MLX5OpSendImm,
		"MLX5_OPCODE_RDMA_READ":                       MLX5OpRDMARead,
		"MLX5_OPCODE_ATOMIC_CS":                       MLX5OpAtomicCS,
		"MLX5_OPCODE_ATOMIC_FA":                       MLX5OpAtomicFA,
		"MLX5_CQE_REQ":                                MLX5CQEReq,
		"MLX5_CQE_RESP_WR_IMM":                        MLX5CQERespWrImm,
		"MLX5_CQE_RESP_SEND":                          MLX5CQERespSend,
		"MLX5_CQE_RESP_SEND_IMM":                      MLX5CQERespSendImm,
		"MLX5_CQE_RESP_SEND_INV":                      MLX5CQERespSendInv,
		"MLX5_CQE_RESIZE_CQ":                          MLX5CQEResizeCQ,
		"MLX5_CQE_REQ_ERR":                            MLX5CQEReqErr,
		"MLX5_CQE_RESP_ERR":                           MLX5CQERespErr,
		"MLX5_CQE_INVALID":                            MLX5CQEInvalid,
		"sizeof(struct mlx5_cqe64)":                   MLX5CQESize,
		"MLX5_CQE_OWNER_MASK":                         MLX5CQEOwner,
		"MLX5_INLINE_SCATTER_32":                      MLX5CQEScatter32,
		"MLX5_CQE_L3_OK":                              MLX5CQEL3OK,
		"MLX5_CQE_L4_OK":                              MLX5CQEL4OK,
		"MLX5_CQE_L3_HDR_TYPE_IPV4":                   MLX5CQEL3IPv4,
		"MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR":          MLX5SyndromeLocalLength,
		"MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR":           MLX5SyndromeLocalQPOp,
		"MLX5_CQE_SYNDROME_LOCAL_PROT_ERR":            MLX5SyndromeLocalProt,
		"MLX5_CQE_SYNDROME_WR_FLUSH_ERR":              MLX5SyndromeFlush,
		"MLX5_CQE_SYNDROME_MW_BIND_ERR":               MLX5SyndromeMWBind,
		"MLX5_CQE_SYNDROME_BAD_RESP_ERR":              MLX5SyndromeBadResp,
		"MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR":          MLX5SyndromeLocalAccess,
		"MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR":      MLX5SyndromeRemoteInvalReq,
		"MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR":         MLX5SyndromeRemoteAccess,
		"MLX5_CQE_SYNDROME_REMOTE_OP_ERR":             MLX5SyndromeRemoteOp,
		"MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR":   MLX5SyndromeRetryExc,
		"MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR":         MLX5SyndromeRNRRetryExc,
		"MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR":        MLX5SyndromeRemoteAborted,
		"MLX5_CQE_VENDOR_SYNDROME_ODP_PFAULT":         MLX5VendorSyndromePageFault,
	})
}
