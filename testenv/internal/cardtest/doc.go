// Package cardtest tests the emulated card under the kernel's drivers, with
// Debian's C programs and libmlx5. None of our own RDMA code takes part.
package cardtest
