// Package timetest holds the tests that every byte of a UDP capture is at its
// true time. They need no RDMA, and so no guest.
package timetest
