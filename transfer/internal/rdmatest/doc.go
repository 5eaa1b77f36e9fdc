// Package rdmatest has the tests of package transfer that need RDMA devices.
package rdmatest
