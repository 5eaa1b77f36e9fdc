package mlx5abi

import (
	"reflect"
	"testing"

	"github.com/goverbs/goverbs/internal/kernel/abi/abitest"
)

var (
	mlx5KernelHeaders = []string{"rdma/mlx5-abi.h", "rdma/mlx5_user_ioctl_cmds.h", "rdma/mlx5_user_ioctl_verbs.h"}
	mlx5CardHeaders   = []string{"stddef.h", "infiniband/mlx5dv.h"}
)

func TestLayoutsMatchHeaders(t *testing.T) {
	abitest.Structs(t, mlx5KernelHeaders, map[string]reflect.Type{
		"struct mlx5_ib_alloc_ucontext_req_v2": reflect.TypeFor[AllocContext](),
		"struct mlx5_ib_alloc_ucontext_resp":   reflect.TypeFor[AllocContextResp](),
		"struct mlx5_ib_create_cq":             reflect.TypeFor[CreateCQ](),
		"struct mlx5_ib_create_cq_resp":        reflect.TypeFor[CreateCQResp](),
		"struct mlx5_ib_resize_cq":             reflect.TypeFor[ResizeCQ](),
		"struct mlx5_ib_create_srq":            reflect.TypeFor[CreateSRQ](),
		"struct mlx5_ib_create_srq_resp":       reflect.TypeFor[CreateSRQResp](),
		"struct mlx5_ib_create_qp":             reflect.TypeFor[CreateQP](),
		"struct mlx5_ib_create_qp_resp":        reflect.TypeFor[CreateQPResp](),
		"struct mlx5_ib_create_flow":           reflect.TypeFor[CreateFlow](),
		"struct mlx5_ib_create_ah_resp":        reflect.TypeFor[CreateAHResp](),
	})
	abitest.Structs(t, mlx5CardHeaders, map[string]reflect.Type{
		"struct mlx5_wqe_ctrl_seg":         reflect.TypeFor[CtrlSeg](),
		"struct mlx5_wqe_raddr_seg":        reflect.TypeFor[RaddrSeg](),
		"struct mlx5_wqe_atomic_seg":       reflect.TypeFor[AtomicSeg](),
		"struct mlx5_wqe_data_seg":         reflect.TypeFor[DataSeg](),
		"struct mlx5_wqe_av":               reflect.TypeFor[AV](),
		"struct mlx5_wqe_eth_seg":          reflect.TypeFor[EthSeg](),
		"struct mlx5_wqe_srq_next_seg":     reflect.TypeFor[SRQNextSeg](),
		"struct mlx5_wqe_umr_ctrl_seg":     reflect.TypeFor[UMRCtrlSeg](),
		"struct mlx5_wqe_mkey_context_seg": reflect.TypeFor[MkeySeg](),
		"struct mlx5_wqe_umr_klm_seg":      reflect.TypeFor[KLMSeg](),
		"struct mlx5_cqe64":                reflect.TypeFor[CQE](),
		"struct mlx5_err_cqe":              reflect.TypeFor[ErrCQE](),
	})
}

// The numbers that no installed header has are held by the provider's replay
// of libmlx5.
func TestConstantsMatchHeaders(t *testing.T) {
	abitest.Constants(t, mlx5KernelHeaders, map[string]uint64{
		"MLX5_IB_OBJECT_UAR":                     ObjectUAR,
		"MLX5_IB_METHOD_UAR_OBJ_ALLOC":           MethodUARAlloc,
		"MLX5_IB_METHOD_UAR_OBJ_DESTROY":         MethodUARDestroy,
		"MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE":      AttrUARHandle,
		"MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE":    AttrUARHandle,
		"MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE":        AttrUARType,
		"MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET": AttrUARMmapOffset,
		"MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH": AttrUARMmapLength,
		"MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID":     AttrUARPageID,
		"MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF":         UARBlueFlame,
		"MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC":         UARNonCached,
		"MLX5_LIB_CAP_4K_UAR":                    LibCap4KUAR,
		"MLX5_LIB_CAP_DYN_UAR":                   LibCapDynUAR,
		"MLX5_USER_INLINE_MODE_NONE":             InlineModeNone,
		"MLX5_USER_INLINE_MODE_L2":               InlineModeL2,
		"MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX": CQFlagUARPageIndex,
		"MLX5_QP_FLAG_SCATTER_CQE":               QPFlagScatterCQE,
		"MLX5_QP_FLAG_UAR_PAGE_INDEX":            QPFlagUARPageIndex,
	})
	abitest.Constants(t, mlx5CardHeaders, map[string]uint64{
		"MLX5_CQ_DOORBELL":                                CQDoorbell,
		"MLX5_RCV_DBR":                                    RecordRecv,
		"MLX5_SND_DBR":                                    RecordSend,
		"MLX5_CQ_DB_REQ_NOT_SOL":                          ArmSolicited,
		"MLX5_SEND_WQE_BB":                                BlockSize,
		"sizeof(struct mlx5_wqe_data_seg)":                SegmentSize,
		"MLX5_WQE_CTRL_SOLICITED":                         CtrlSolicited,
		"MLX5_WQE_CTRL_CQ_UPDATE":                         CtrlSignaled,
		"MLX5_WQE_CTRL_FENCE":                             CtrlFence,
		"MLX5_INLINE_SEG":                                 InlineSeg,
		"MLX5_EXTENDED_UD_AV":                             ExtendedAV,
		"MLX5_INVALID_LKEY":                               InvalidLKey,
		"MLX5_ETH_WQE_L3_CSUM | MLX5_ETH_WQE_L4_CSUM":     EthChecksums,
		"MLX5_OPCODE_SEND_INVAL":                          OpSendInval,
		"MLX5_OPCODE_RDMA_WRITE":                          OpRDMAWrite,
		"MLX5_OPCODE_RDMA_WRITE_IMM":                      OpRDMAWriteImm,
		"MLX5_OPCODE_SEND":                                OpSend,
		"MLX5_OPCODE_SEND_IMM":                            OpSendImm,
		"MLX5_OPCODE_RDMA_READ":                           OpRDMARead,
		"MLX5_OPCODE_ATOMIC_CS":                           OpAtomicCS,
		"MLX5_OPCODE_ATOMIC_FA":                           OpAtomicFA,
		"MLX5_OPCODE_UMR":                                 OpUMR,
		"MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE":             CtrlSmallFence,
		"MLX5_WQE_UMR_CTRL_FLAG_CHECK_QPN":                UMRCheckQPN,
		"MLX5_WQE_UMR_CTRL_FLAG_TRNSLATION_OFFSET":        UMRTranslationOffset,
		"MLX5_WQE_UMR_CTRL_FLAG_CHECK_FREE":               UMRCheckFree,
		"MLX5_WQE_UMR_CTRL_FLAG_INLINE":                   UMRInline,
		"MLX5_WQE_UMR_CTRL_MKEY_MASK_LEN":                 MaskLen,
		"MLX5_WQE_UMR_CTRL_MKEY_MASK_START_ADDR":          MaskStartAddr,
		"MLX5_WQE_UMR_CTRL_MKEY_MASK_MKEY":                MaskKey,
		"MLX5_WQE_UMR_CTRL_MKEY_MASK_QPN":                 MaskQPN,
		"MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_LOCAL_WRITE":  MaskLocalWrite,
		"MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_READ":  MaskRemoteRead,
		"MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_WRITE": MaskRemoteWrite,
		"MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_ATOMIC":       MaskAtomic,
		"MLX5_WQE_UMR_CTRL_MKEY_MASK_FREE":                MaskFree,
		"MLX5_WQE_MKEY_CONTEXT_FREE":                      MkeyFree,
		"MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_READ":  MkeyRemoteRead,
		"MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_WRITE": MkeyRemoteWrite,
		"MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_ATOMIC":       MkeyAtomic,
		"MLX5_CQE_REQ":                                    CQEReq,
		"MLX5_CQE_RESP_WR_IMM":                            CQERespWrImm,
		"MLX5_CQE_RESP_SEND":                              CQERespSend,
		"MLX5_CQE_RESP_SEND_IMM":                          CQERespSendImm,
		"MLX5_CQE_RESP_SEND_INV":                          CQERespSendInv,
		"MLX5_CQE_RESIZE_CQ":                              CQEResizeCQ,
		"MLX5_CQE_REQ_ERR":                                CQEReqErr,
		"MLX5_CQE_RESP_ERR":                               CQERespErr,
		"MLX5_CQE_INVALID":                                CQEInvalid,
		"sizeof(struct mlx5_cqe64)":                       CQESize,
		"MLX5_CQE_OWNER_MASK":                             CQEOwner,
		"MLX5_CQE_L3_OK":                                  CQEL3OK,
		"MLX5_CQE_L4_OK":                                  CQEL4OK,
		"MLX5_CQE_L3_HDR_TYPE_IPV4":                       CQEL3IPv4,
		"MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR":              SyndromeLocalLength,
		"MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR":               SyndromeLocalQPOp,
		"MLX5_CQE_SYNDROME_LOCAL_PROT_ERR":                SyndromeLocalProt,
		"MLX5_CQE_SYNDROME_WR_FLUSH_ERR":                  SyndromeFlush,
		"MLX5_CQE_SYNDROME_MW_BIND_ERR":                   SyndromeMWBind,
		"MLX5_CQE_SYNDROME_BAD_RESP_ERR":                  SyndromeBadResp,
		"MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR":              SyndromeLocalAccess,
		"MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR":          SyndromeRemoteInvalReq,
		"MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR":             SyndromeRemoteAccess,
		"MLX5_CQE_SYNDROME_REMOTE_OP_ERR":                 SyndromeRemoteOp,
		"MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR":       SyndromeRetryExc,
		"MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR":             SyndromeRNRRetryExc,
		"MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR":            SyndromeRemoteAborted,
		"MLX5_CQE_VENDOR_SYNDROME_ODP_PFAULT":             VendorSyndromePageFault,
	})
}
