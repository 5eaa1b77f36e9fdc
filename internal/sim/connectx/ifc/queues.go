package ifc

// The fields of what the queues hold: commands, events, completions and WQEs.
var (
	AVKey        = bytes("mlx5_av", "key", 0, 8)
	AVDQPDCT     = bytes("mlx5_av", "dqp_dct", 8, 4)
	AVStatRateSL = bytes("mlx5_av", "stat_rate_sl", 12, 1)
	AVUDPSport   = bytes("mlx5_av", "udp_sport", 14, 2)
	AVRMAC       = bytes("mlx5_av", "rmac", 20, 6)
	AVTClass     = bytes("mlx5_av", "tclass", 26, 1)
	AVHopLimit   = bytes("mlx5_av", "hop_limit", 27, 1)
	AVGRHGIDFl   = bytes("mlx5_av", "grh_gid_fl", 28, 4)
	AVRGID       = bytes("mlx5_av", "rgid", 32, 16)

	CmdLayoutInLen     = bytes("mlx5_cmd_layout", "inlen", 4, 4)
	CmdLayoutInPtr     = bytes("mlx5_cmd_layout", "in_ptr", 8, 8)
	CmdLayoutIn        = bytes("mlx5_cmd_layout", "in", 16, 16)
	CmdLayoutOut       = bytes("mlx5_cmd_layout", "out", 32, 16)
	CmdLayoutOutPtr    = bytes("mlx5_cmd_layout", "out_ptr", 48, 8)
	CmdLayoutOutLen    = bytes("mlx5_cmd_layout", "outlen", 56, 4)
	CmdLayoutStatusOwn = bytes("mlx5_cmd_layout", "status_own", 63, 1)

	CmdProtBlockNext = bytes("mlx5_cmd_prot_block", "next", 560, 8)

	CQE64CheckSum    = bytes("mlx5_cqe64", "check_sum", 20, 2)
	CQE64FlagsRQPN   = bytes("mlx5_cqe64", "flags_rqpn", 24, 4)
	CQE64HdsIPExt    = bytes("mlx5_cqe64", "hds_ip_ext", 28, 1)
	CQE64L4L3HdrType = bytes("mlx5_cqe64", "l4_l3_hdr_type", 29, 1)
	CQE64VLANInfo    = bytes("mlx5_cqe64", "vlan_info", 30, 2)
	CQE64SRQN        = bytes("mlx5_cqe64", "srqn", 32, 4)
	CQE64Immediate   = bytes("mlx5_cqe64", "immediate", 36, 4)
	CQE64PKey        = bytes("mlx5_cqe64", "pkey", 36, 4)
	CQE64ByteCnt     = bytes("mlx5_cqe64", "byte_cnt", 44, 4)
	CQE64TimestampH  = bytes("mlx5_cqe64", "timestamp_h", 48, 4)
	CQE64TimestampL  = bytes("mlx5_cqe64", "timestamp_l", 52, 4)
	CQE64SopDropQPN  = bytes("mlx5_cqe64", "sop_drop_qpn", 56, 4)
	CQE64WQECounter  = bytes("mlx5_cqe64", "wqe_counter", 60, 2)
	CQE64OpOwn       = bytes("mlx5_cqe64", "op_own", 63, 1)

	EQEType    = bytes("mlx5_eqe", "type", 1, 1)
	EQESubType = bytes("mlx5_eqe", "sub_type", 3, 1)
	EQEData    = bytes("mlx5_eqe", "data", 32, 28)

	EQECmdVector = bytes("mlx5_eqe_cmd", "vector", 0, 4)

	EQECompCQN = bytes("mlx5_eqe_comp", "cqn", 24, 4)

	EQECQErrCQN      = bytes("mlx5_eqe_cq_err", "cqn", 0, 4)
	EQECQErrSyndrome = bytes("mlx5_eqe_cq_err", "syndrome", 11, 1)

	EQEPortStatePort = bytes("mlx5_eqe_port_state", "port", 8, 1)

	EQEQPSRQQPSRQN = bytes("mlx5_eqe_qp_srq", "qp_srq_n", 24, 4)

	ErrCQESyndrome = bytes("mlx5_err_cqe", "syndrome", 55, 1)

	InitSegInternalTimerH = bytes("mlx5_init_seg", "internal_timer_h", 4096, 4)
	InitSegInternalTimerL = bytes("mlx5_init_seg", "internal_timer_l", 4100, 4)

	KLMBCount = bytes("mlx5_klm", "bcount", 0, 4)
	KLMKey    = bytes("mlx5_klm", "key", 4, 4)
	KLMVA     = bytes("mlx5_klm", "va", 8, 8)

	WQEAtomicSegSwapAdd = bytes("mlx5_wqe_atomic_seg", "swap_add", 0, 8)
	WQEAtomicSegCompare = bytes("mlx5_wqe_atomic_seg", "compare", 8, 8)

	WQECtrlSegOpmodIdxOpcode = bytes("mlx5_wqe_ctrl_seg", "opmod_idx_opcode", 0, 4)
	WQECtrlSegQPNDS          = bytes("mlx5_wqe_ctrl_seg", "qpn_ds", 4, 4)
	WQECtrlSegFmCeSe         = bytes("mlx5_wqe_ctrl_seg", "fm_ce_se", 11, 1)
	WQECtrlSegImm            = bytes("mlx5_wqe_ctrl_seg", "imm", 12, 4)

	WQEDataSegByteCount = bytes("mlx5_wqe_data_seg", "byte_count", 0, 4)
	WQEDataSegLKey      = bytes("mlx5_wqe_data_seg", "lkey", 4, 4)
	WQEDataSegAddr      = bytes("mlx5_wqe_data_seg", "addr", 8, 8)

	WQEEthSegCSFlags = bytes("mlx5_wqe_eth_seg", "cs_flags", 4, 1)
	WQEEthSegMSS     = bytes("mlx5_wqe_eth_seg", "mss", 6, 2)
	WQEEthSegTrailer = bytes("mlx5_wqe_eth_seg", "trailer", 12, 4)

	WQERAddrSegRAddr = bytes("mlx5_wqe_raddr_seg", "raddr", 0, 8)
	WQERAddrSegRKey  = bytes("mlx5_wqe_raddr_seg", "rkey", 8, 4)

	WQESRQNextSegNextWQEIndex = bytes("mlx5_wqe_srq_next_seg", "next_wqe_index", 2, 2)

	WQEUMRCtrlSegFlags         = bytes("mlx5_wqe_umr_ctrl_seg", "flags", 0, 1)
	WQEUMRCtrlSegXltOctowords  = bytes("mlx5_wqe_umr_ctrl_seg", "xlt_octowords", 4, 2)
	WQEUMRCtrlSegXltOffset     = bytes("mlx5_wqe_umr_ctrl_seg", "xlt_offset", 6, 2)
	WQEUMRCtrlSegMKeyMask      = bytes("mlx5_wqe_umr_ctrl_seg", "mkey_mask", 8, 8)
	WQEUMRCtrlSegXltOffset4716 = bytes("mlx5_wqe_umr_ctrl_seg", "xlt_offset_47_16", 16, 4)

	WQEXRCSegXRCSRQN = bytes("mlx5_wqe_xrc_seg", "xrc_srqn", 0, 4)
)
