//go:build !linux

package rpc

import "github.com/goverbs/goverbs/rpc/internal/link"

var rdmaNetwork, shmNetwork link.Network
