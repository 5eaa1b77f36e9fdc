package abi

import (
	"reflect"
	"testing"

	"github.com/goverbs/goverbs/internal/kernel/abi/abitest"
)

var cmHeaders = []string{"rdma/rdma_user_cm.h"}

func TestCMLayoutsMatchHeaders(t *testing.T) {
	abitest.Structs(t, cmHeaders, map[string]reflect.Type{
		"struct rdma_ucm_cmd_hdr":         reflect.TypeFor[CMHeader](),
		"struct rdma_ucm_create_id":       reflect.TypeFor[CMCreateID](),
		"struct rdma_ucm_create_id_resp":  reflect.TypeFor[CMHandle](),
		"struct rdma_ucm_disconnect":      reflect.TypeFor[CMHandle](),
		"struct rdma_ucm_destroy_id_resp": reflect.TypeFor[CMCount](),
		"struct rdma_ucm_migrate_resp":    reflect.TypeFor[CMCount](),
		"struct rdma_ucm_destroy_id":      reflect.TypeFor[CMDestroyID](),
		"struct rdma_ucm_bind":            reflect.TypeFor[CMBind](),
		"struct rdma_ucm_resolve_addr":    reflect.TypeFor[CMResolveAddr](),
		"struct rdma_ucm_resolve_route":   reflect.TypeFor[CMResolveRoute](),
		"struct rdma_ucm_query":           reflect.TypeFor[CMQuery](),
		"struct rdma_ucm_query_addr_resp": reflect.TypeFor[CMQueryAddrResp](),
		"struct rdma_ucm_conn_param":      reflect.TypeFor[CMConnParam](),
		"struct rdma_ucm_ud_param":        reflect.TypeFor[CMUDParam](),
		"struct rdma_ucm_connect":         reflect.TypeFor[CMConnect](),
		"struct rdma_ucm_listen":          reflect.TypeFor[CMListen](),
		"struct rdma_ucm_accept":          reflect.TypeFor[CMAccept](),
		"struct rdma_ucm_reject":          reflect.TypeFor[CMReject](),
		"struct rdma_ucm_init_qp_attr":    reflect.TypeFor[CMInitQPAttr](),
		"struct rdma_ucm_notify":          reflect.TypeFor[CMNotify](),
		"struct rdma_ucm_join_mcast":      reflect.TypeFor[CMJoinMcast](),
		"struct rdma_ucm_set_option":      reflect.TypeFor[CMSetOption](),
		"struct rdma_ucm_migrate_id":      reflect.TypeFor[CMMigrateID](),
		"struct rdma_ucm_get_event":       reflect.TypeFor[ResponseOnly](),
		"struct rdma_ucm_event_resp":      reflect.TypeFor[CMEvent](),
	})
}

func TestCMNumbersMatchHeaders(t *testing.T) {
	abitest.Constants(t, cmHeaders, map[string]uint64{
		"RDMA_USER_CM_ABI_VERSION":              CMABIVersion,
		"RDMA_USER_CM_CMD_CREATE_ID":            CMCmdCreateID,
		"RDMA_USER_CM_CMD_DESTROY_ID":           CMCmdDestroyID,
		"RDMA_USER_CM_CMD_RESOLVE_ROUTE":        CMCmdResolveRoute,
		"RDMA_USER_CM_CMD_CONNECT":              CMCmdConnect,
		"RDMA_USER_CM_CMD_LISTEN":               CMCmdListen,
		"RDMA_USER_CM_CMD_ACCEPT":               CMCmdAccept,
		"RDMA_USER_CM_CMD_REJECT":               CMCmdReject,
		"RDMA_USER_CM_CMD_DISCONNECT":           CMCmdDisconnect,
		"RDMA_USER_CM_CMD_INIT_QP_ATTR":         CMCmdInitQPAttr,
		"RDMA_USER_CM_CMD_GET_EVENT":            CMCmdGetEvent,
		"RDMA_USER_CM_CMD_SET_OPTION":           CMCmdSetOption,
		"RDMA_USER_CM_CMD_NOTIFY":               CMCmdNotify,
		"RDMA_USER_CM_CMD_LEAVE_MCAST":          CMCmdLeaveMcast,
		"RDMA_USER_CM_CMD_MIGRATE_ID":           CMCmdMigrateID,
		"RDMA_USER_CM_CMD_QUERY":                CMCmdQuery,
		"RDMA_USER_CM_CMD_BIND":                 CMCmdBind,
		"RDMA_USER_CM_CMD_RESOLVE_ADDR":         CMCmdResolveAddr,
		"RDMA_USER_CM_CMD_JOIN_MCAST":           CMCmdJoinMcast,
		"RDMA_PS_TCP":                           CMPortSpaceTCP,
		"RDMA_PS_UDP":                           CMPortSpaceUDP,
		"RDMA_OPTION_ID":                        0,
		"RDMA_OPTION_ID_TOS":                    CMOptionTOS,
		"RDMA_OPTION_ID_REUSEADDR":              CMOptionReuseAddr,
		"RDMA_OPTION_ID_AFONLY":                 CMOptionAFOnly,
		"RDMA_OPTION_ID_ACK_TIMEOUT":            CMOptionACKTimeout,
		"RDMA_USER_CM_QUERY_ADDR":               CMQueryAddr,
		"RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER": CMJoinSendOnly,
		"RDMA_MAX_PRIVATE_DATA":                 CMMaxPrivateData,
	})
	// The kernel's headers omit the events, and clash with this one.
	abitest.Constants(t, []string{"rdma/rdma_cma.h"}, map[string]uint64{
		"RDMA_CM_EVENT_ADDR_RESOLVED":    CMEventAddrResolved,
		"RDMA_CM_EVENT_ADDR_ERROR":       CMEventAddrError,
		"RDMA_CM_EVENT_ROUTE_RESOLVED":   CMEventRouteResolved,
		"RDMA_CM_EVENT_ROUTE_ERROR":      CMEventRouteError,
		"RDMA_CM_EVENT_CONNECT_REQUEST":  CMEventConnectRequest,
		"RDMA_CM_EVENT_CONNECT_RESPONSE": CMEventConnectResponse,
		"RDMA_CM_EVENT_CONNECT_ERROR":    CMEventConnectError,
		"RDMA_CM_EVENT_UNREACHABLE":      CMEventUnreachable,
		"RDMA_CM_EVENT_REJECTED":         CMEventRejected,
		"RDMA_CM_EVENT_ESTABLISHED":      CMEventEstablished,
		"RDMA_CM_EVENT_DISCONNECTED":     CMEventDisconnected,
		"RDMA_CM_EVENT_DEVICE_REMOVAL":   CMEventDeviceRemoval,
		"RDMA_CM_EVENT_MULTICAST_JOIN":   CMEventMulticastJoin,
		"RDMA_CM_EVENT_MULTICAST_ERROR":  CMEventMulticastError,
		"RDMA_CM_EVENT_ADDR_CHANGE":      CMEventAddrChange,
		"RDMA_CM_EVENT_TIMEWAIT_EXIT":    CMEventTimewaitExit,
		"IBV_EVENT_COMM_EST":             CMNotifyCommEst,
	})
}
