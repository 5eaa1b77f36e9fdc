package ioctl

import (
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
)

// OpenXRCD returns a handle of the XRC domain of a file's inode, which it makes
// if there is none. A descriptor of -1 makes a private domain.
func (d *Device) OpenXRCD(fd int) (uint32, error) {
	return write[uint32](d, "OPEN_XRCD", abi.CmdOpenXRCD, abi.OpenXRCD{FD: uint32(fd), OFlags: unix.O_CREAT}, Private{})
}

// OpenQP returns another handle of a domain's target queue pair.
func (d *Device) OpenQP(userHandle uint64, domain, qpn uint32) (uint32, error) {
	request := abi.OpenQP{UserHandle: userHandle, PDHandle: domain, QPN: qpn, QPType: abi.QPTXRCTgt}
	reply, err := write[abi.CreateQPResp](d, "OPEN_QP", abi.CmdOpenQP, request, Private{})
	return reply.QPHandle, err
}
