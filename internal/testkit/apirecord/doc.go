// Package apirecord holds the test that keeps the exported API compatible. The
// folder api has a line for each thing that a public package has ever exported,
// and no line may stop being true. To record additions, run
//
//	go test ./internal/testkit/apirecord -update
package apirecord
