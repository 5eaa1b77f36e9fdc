// Package apirecord holds the test that keeps the exported API compatible. The
// folder api has a line for each thing that a public package exports. A line may
// stop being true only if it is deleted by hand, with an upgrade step in the
// changelog. To record additions, run
//
//	go test ./internal/testkit/apirecord -update
package apirecord
