// Package ucx runs UCX's own test program as a benchmark, to stand beside rpc
// over shm://.
package ucx
