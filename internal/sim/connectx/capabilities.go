package connectx

import "github.com/goverbs/goverbs/internal/sim/connectx/ifc"

// Limits that the card states, and holds the driver to.
const (
	logMaxQP        = 18
	logMaxQueueSize = 15
	logMaxCQSize    = 22
	logMaxMessage   = 30
	logMaxReads     = 4
	logRegisterSize = 9 // of a BlueFlame register, with both of its halves
	maxSendWQE      = 1024
	maxReceiveWQE   = 512
	maxIndirection  = 4
	gidTableSize    = 256
)

// The kinds of capability.
const (
	generalCapabilities  = 0
	ethernetCapabilities = 1
	atomicCapabilities   = 3
	roceCapabilities     = 4
	steeringCapabilities = 7
)

func receiveTables(f ifc.Field) ifc.Field {
	return ifc.FlowTableNICCapFlowTablePropertiesNICReceive.Then(f)
}

// capabilities are a ConnectX-5's, less what is not emulated: the eswitch,
// on-demand paging, striding receive queues, DC and DEVX.
var capabilities = map[uint64]map[ifc.Field]uint64{
	generalCapabilities: {
		ifc.CapNumPorts: 1, ifc.CapPortType: 1, ifc.CapMaxTC: 1,
		ifc.CapDeviceFrequencyMHz: clockKHz / 1000, ifc.CapDeviceFrequencyKHz: clockKHz,
		ifc.CapUARSz: 5, ifc.CapLogPgSz: logAdapterPage, ifc.CapBF: 1, ifc.CapLogBFRegSize: logRegisterSize,

		ifc.CapRoCE: 1, ifc.CapRC: 1, ifc.CapUC: 1, ifc.CapUD: 1, ifc.CapXRC: 1, ifc.CapAtomic: 1,
		ifc.CapLogMaxQP: logMaxQP, ifc.CapLogMaxQPSz: logMaxQueueSize, ifc.CapLogMaxMsg: logMaxMessage,
		ifc.CapMaxWQESzSQ: maxSendWQE, ifc.CapMaxWQESzRQ: maxReceiveWQE,
		ifc.CapLogMaxRAReqQP: logMaxReads, ifc.CapLogMaxRAResQP: logMaxReads, ifc.CapLocalCAAckDelay: 16,
		ifc.CapLogMaxSRQ: 23, ifc.CapLogMaxRMP: 23, ifc.CapLogMaxSRQSz: logMaxQueueSize,
		ifc.CapLogMaxPD: 24, ifc.CapLogMaxXRCD: 24,
		ifc.CapLogMaxMCG: 21, ifc.CapMaxQPMCG: maxGroupSize, ifc.CapBlockLBMC: 1,

		ifc.CapLogMaxEQ: 6, ifc.CapMaxNumEQs: 64, ifc.CapLogMaxEQSz: logMaxCQSize,
		ifc.CapLogMaxCQ: 24, ifc.CapLogMaxCQSz: logMaxCQSize,
		ifc.CapCQEVersion: 1, ifc.CapCQResize: 1, ifc.CapCQModeration: 1, ifc.CapSctrDataCQE: 1,

		ifc.CapLogMaxMKey: 24, ifc.CapLogMaxMRWSz: 64, ifc.CapLogMaxKLMListSize: 16, ifc.CapMaxIndirection: maxIndirection,
		ifc.CapUMRExtendedTranslationOffset: 1, ifc.CapImaicl: 1, // memory windows
		// The driver needs this for a dma-buf. The card offers page faults for no operation.
		ifc.CapPG: 1,

		ifc.CapMaxQPCnt: 255, ifc.CapOutOfSeqCnt: 1, ifc.CapRetransmissionQCounters: 1,

		ifc.CapEthNetOffloads: 1, ifc.CapNICFlowTable: 1, ifc.CapLogMaxTransportDomain: 16,
		ifc.CapLogMaxRQ: 23, ifc.CapLogMaxSQ: 23, ifc.CapLogMaxWQSz: logMaxQueueSize,
		ifc.CapLogMaxTIR: 16, ifc.CapLogMaxTIS: 23, ifc.CapLogMaxRQT: 16, ifc.CapLogMaxRQTSize: 11,
		ifc.CapLogMaxVLANList: 12, ifc.CapLogMaxCurrentMCList: 14, ifc.CapLogMaxCurrentUCList: 7,
	},
	ethernetCapabilities: {
		ifc.OffloadCsumCap: 1, ifc.OffloadVLANCap: 1, ifc.OffloadWQEVLANInsert: 1, ifc.OffloadMaxLSOCap: 18,
		ifc.OffloadRSSIndTblCap: 8, ifc.OffloadSelfLBEnModifiable: 1,
		ifc.OffloadWQEInlineMode: 2, // no header has to be inline
	},
	atomicCapabilities: {
		ifc.AtomicCapsAtomicOperations: 0xf, ifc.AtomicCapsAtomicSizeQP: 8,
		// The operands are in the host's byte order.
		ifc.AtomicCapsAtomicReq8BEndiannessMode: 1, ifc.AtomicCapsSupportedAtomicReq8BEndiannessMode1: 1,
	},
	roceCapabilities: {
		ifc.RoCECapRoCEVersion: 1<<roceV1 | 1<<roceV2, ifc.RoCECapL3Type: 7, ifc.RoCECapRoCEAddressTableSize: gidTableSize,
		ifc.RoCECapRRoCEDestUDPPort: 4791, ifc.RoCECapSWRRoCESrcUDPPort: 1,
		ifc.RoCECapRRoCEMinSrcUDPPort: 0xc000, ifc.RoCECapRRoCEMaxSrcUDPPort: 0xffff,
	},
	steeringCapabilities: {
		receiveTables(ifc.TableCapFTSupport): 1, receiveTables(ifc.TableCapFlowModifyEn): 1,
		receiveTables(ifc.TableCapModifyRoot): 1, receiveTables(ifc.TableCapFlowTableModify): 1,
		receiveTables(ifc.TableCapIdentifiedMissTableMode): 1, receiveTables(ifc.TableCapMaxFTLevel): 255,
		receiveTables(ifc.TableCapLogMaxFTSize): 24, receiveTables(ifc.TableCapLogMaxFTNum): 16,
		receiveTables(ifc.TableCapLogMaxFlow): 24, receiveTables(ifc.TableCapLogMaxDestination): 6,
	},
}

func queryCapabilities(_ *Card, in, out []byte) error {
	kind := modifierIn.Get(in) >> 1 // The low bit asks for the current values, which are the largest too.
	for field, value := range capabilities[kind] {
		field.Set(ifc.QueryHCACapOutCapability.From(out), value)
	}
	return nil
}

func queryISSI(_ *Card, _, out []byte) error {
	const version = 1 // of the command interface
	ifc.QueryISSIOutSupportedISSIDw0.Set(out, 1<<version)
	return nil
}

func queryAdapter(_ *Card, _, out []byte) error {
	const mellanox = 0x0002c9
	ifc.QueryAdapterOutQueryAdapterStruct.Then(ifc.QueryAdapterParamBlockIEEEVendorID).Set(out, mellanox)
	return nil
}

func querySpecialKeys(_ *Card, _, out []byte) error {
	ifc.QuerySpecialContextsOutTerminateScatterListMKey.Set(out, endOfList)
	return nil
}
