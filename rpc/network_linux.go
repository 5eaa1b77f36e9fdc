package rpc

import (
	"github.com/goverbs/goverbs/rpc/internal/link/rdma"
	"github.com/goverbs/goverbs/rpc/internal/link/shm"
)

var (
	rdmaNetwork = rdma.Network{}
	shmNetwork  = shm.Network{}
)
