package rxeabi

import (
	"reflect"
	"testing"

	"github.com/goverbs/goverbs/internal/kernel/abi/abitest"
)

func TestLayoutsMatchHeaders(t *testing.T) {
	const arguments = "__typeof__(((struct rxe_send_wr *)0)->wr."
	abitest.Structs(t, []string{"netinet/in.h", "rdma/rdma_user_rxe.h"}, map[string]reflect.Type{
		"struct mminfo":              reflect.TypeFor[MapInfo](),
		"struct rxe_create_qp_resp":  reflect.TypeFor[CreateQPResp](),
		"struct rxe_create_srq_resp": reflect.TypeFor[CreateSRQResp](),
		"struct rxe_modify_srq_cmd":  reflect.TypeFor[ModifySRQ](),
		"struct rxe_create_ah_resp":  reflect.TypeFor[CreateAHResp](),
		"struct rxe_queue_buf":       reflect.TypeFor[Queue](),
		"struct rxe_dma_info":        reflect.TypeFor[DMA](),
		"struct rxe_sge":             reflect.TypeFor[SGE](),
		"struct rxe_send_wr":         reflect.TypeFor[SendWR](),
		"struct rxe_send_wqe":        reflect.TypeFor[SendWQE](),
		"struct rxe_recv_wqe":        reflect.TypeFor[RecvWQE](),
		arguments + "rdma)":          reflect.TypeFor[RDMA](),
		arguments + "atomic)":        reflect.TypeFor[Atomic](),
		arguments + "ud)":            reflect.TypeFor[UD](),
		arguments + "mw)":            reflect.TypeFor[Bind](),
	})
}
