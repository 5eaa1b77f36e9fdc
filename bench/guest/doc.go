// Package guest holds the benchmarks that need a peer which the main module
// should not build. They run in a guest, on Soft-RoCE.
package guest
