// Package rdmatest holds the tests of package rpc that need RDMA devices.
package rdmatest
