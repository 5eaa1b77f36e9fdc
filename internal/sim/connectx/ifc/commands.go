package ifc

// The fields of the commands' inputs and outputs.
var (
	AccessRegisterInRegisterID   = bits("access_register_in", "register_id", 0x50, 16)
	AccessRegisterInRegisterData = bits("access_register_in", "register_data", 0x80, 0)

	AccessRegisterOutRegisterData = bits("access_register_out", "register_data", 0x80, 0)

	ArmXRCSRQInLwm = bits("arm_xrc_srq_in", "lwm", 0x70, 16)

	AttachToMCGInMulticastGID = bits("attach_to_mcg_in", "multicast_gid", 0x80, 128)

	CreateCQInCQContext = bits("create_cq_in", "cq_context", 0x80, 512)
	CreateCQInPAS       = bits("create_cq_in", "pas", 0x880, 0)

	CreateEQInEQContextEntry = bits("create_eq_in", "eq_context_entry", 0x80, 512)
	CreateEQInEventBitmask   = bits("create_eq_in", "event_bitmask", 0x2c0, 256)
	CreateEQInPAS            = bits("create_eq_in", "pas", 0x880, 0)

	CreateFlowGroupInStartFlowIndex      = bits("create_flow_group_in", "start_flow_index", 0xe0, 32)
	CreateFlowGroupInEndFlowIndex        = bits("create_flow_group_in", "end_flow_index", 0x120, 32)
	CreateFlowGroupInMatchCriteriaEnable = bits("create_flow_group_in", "match_criteria_enable", 0x1f8, 8)
	CreateFlowGroupInMatchCriteria       = bits("create_flow_group_in", "match_criteria", 0x200, 4096)

	CreateFlowTableInTableType        = bits("create_flow_table_in", "table_type", 0x80, 8)
	CreateFlowTableInFlowTableContext = bits("create_flow_table_in", "flow_table_context", 0xc0, 320)

	CreateMKeyInMemoryKeyMKeyEntry = bits("create_mkey_in", "memory_key_mkey_entry", 0x80, 512)
	CreateMKeyInKLMPASMTT          = bits("create_mkey_in", "klm_pas_mtt", 0x880, 0)

	CreateQPInQPC = bits("create_qp_in", "qpc", 0xc0, 1856)
	CreateQPInPAS = bits("create_qp_in", "pas", 0x880, 0)

	CreateQPOutQPN = bits("create_qp_out", "qpn", 0x48, 24)

	CreateRMPInCtx = bits("create_rmp_in", "ctx", 0x100, 1920)

	CreateRQInCtx = bits("create_rq_in", "ctx", 0x100, 1920)

	CreateRQTInRQTContext = bits("create_rqt_in", "rqt_context", 0x100, 1920)

	CreateSQInCtx = bits("create_sq_in", "ctx", 0x100, 1920)

	CreateTIRInCtx = bits("create_tir_in", "ctx", 0x100, 1920)

	CreateXRCSRQInXRCSRQContextEntry = bits("create_xrc_srq_in", "xrc_srq_context_entry", 0x80, 512)
	CreateXRCSRQInPAS                = bits("create_xrc_srq_in", "pas", 0x880, 0)

	DeleteFTEInFlowIndex = bits("delete_fte_in", "flow_index", 0x100, 32)

	DestroyFlowGroupInGroupID = bits("destroy_flow_group_in", "group_id", 0xc0, 32)

	DestroyQPInQPN = bits("destroy_qp_in", "qpn", 0x48, 24)

	ModifyCQInCQContext = bits("modify_cq_in", "cq_context", 0x80, 512)
	ModifyCQInPAS       = bits("modify_cq_in", "pas", 0x880, 0)

	ModifyFlowTableInFlowTableContext = bits("modify_flow_table_in", "flow_table_context", 0xc0, 320)

	ModifyRMPInCtx = bits("modify_rmp_in", "ctx", 0x100, 1920)

	ModifyRQInModifyBitmask = bits("modify_rq_in", "modify_bitmask", 0x80, 64)
	ModifyRQInCtx           = bits("modify_rq_in", "ctx", 0x100, 1920)

	ModifyRQTInCtx = bits("modify_rqt_in", "ctx", 0x100, 1920)

	ModifySQInCtx = bits("modify_sq_in", "ctx", 0x100, 1920)

	QueryAdapterOutQueryAdapterStruct = bits("query_adapter_out", "query_adapter_struct", 0x80, 2048)

	QueryHCACapInOpcode = bits("query_hca_cap_in", "opcode", 0x0, 16)
	QueryHCACapInOpMod  = bits("query_hca_cap_in", "op_mod", 0x30, 16)

	QueryHCACapOutStatus     = bits("query_hca_cap_out", "status", 0x0, 8)
	QueryHCACapOutCapability = bits("query_hca_cap_out", "capability", 0x80, 32768)

	QueryHCAVportPKeyOutPKey = bits("query_hca_vport_pkey_out", "pkey", 0x80, 0)

	QueryISSIOutSupportedISSIDw0 = bits("query_issi_out", "supported_issi_dw0", 0x360, 32)

	QueryNICVportContextOutNICVportContext = bits("query_nic_vport_context_out", "nic_vport_context", 0x80, 2048)

	QueryQCounterInCounterSetID = bits("query_q_counter_in", "counter_set_id", 0xf8, 8)

	CounterRxWriteRequests    = bits("query_q_counter_out", "rx_write_requests", 0x80, 32)
	CounterRxReadRequests     = bits("query_q_counter_out", "rx_read_requests", 0xc0, 32)
	CounterRxAtomicRequests   = bits("query_q_counter_out", "rx_atomic_requests", 0x100, 32)
	CounterOutOfBuffer        = bits("query_q_counter_out", "out_of_buffer", 0x180, 32)
	CounterOutOfSequence      = bits("query_q_counter_out", "out_of_sequence", 0x1c0, 32)
	CounterDuplicateRequest   = bits("query_q_counter_out", "duplicate_request", 0x200, 32)
	CounterRNRNakRetryErr     = bits("query_q_counter_out", "rnr_nak_retry_err", 0x240, 32)
	CounterPacketSeqErr       = bits("query_q_counter_out", "packet_seq_err", 0x280, 32)
	CounterImpliedNakSeqErr   = bits("query_q_counter_out", "implied_nak_seq_err", 0x2c0, 32)
	CounterLocalAckTimeoutErr = bits("query_q_counter_out", "local_ack_timeout_err", 0x300, 32)

	QueryQPOutQPC = bits("query_qp_out", "qpc", 0xc0, 1856)

	QueryRMPOutRMPContext = bits("query_rmp_out", "rmp_context", 0x100, 1920)

	QueryRQOutRQContext = bits("query_rq_out", "rq_context", 0x100, 1920)

	QuerySpecialContextsOutTerminateScatterListMKey = bits("query_special_contexts_out", "terminate_scatter_list_mkey", 0xa0, 32)

	QuerySQOutSQContext = bits("query_sq_out", "sq_context", 0x100, 1920)

	QueryVportStateOutAdminState = bits("query_vport_state_out", "admin_state", 0x78, 4)
	QueryVportStateOutState      = bits("query_vport_state_out", "state", 0x7c, 4)

	QueryXRCSRQOutXRCSRQContextEntry = bits("query_xrc_srq_out", "xrc_srq_context_entry", 0x80, 512)

	Rst2InitQPInOptParamMask = bits("rst2init_qp_in", "opt_param_mask", 0x80, 32)
	Rst2InitQPInQPC          = bits("rst2init_qp_in", "qpc", 0xc0, 1856)

	SetFTEInTableID     = bits("set_fte_in", "table_id", 0xa8, 24)
	SetFTEInFlowIndex   = bits("set_fte_in", "flow_index", 0x100, 32)
	SetFTEInFlowContext = bits("set_fte_in", "flow_context", 0x200, 6144)

	SetRoCEAddressInRoCEAddressIndex = bits("set_roce_address_in", "roce_address_index", 0x40, 16)
	SetRoCEAddressInRoCEAddress      = bits("set_roce_address_in", "roce_address", 0x80, 256)
)
