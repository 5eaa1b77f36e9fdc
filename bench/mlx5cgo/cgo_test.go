//go:build cgo

package main

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
)

// BenchmarkCgo is the peer of the mlx5 provider's BenchmarkPostPoll.
func BenchmarkCgo(b *testing.B) {
	libmlx5 := mlx5test.BuildOracle(b, "../../internal/provider/mlx5/testdata/oracle")
	program := filepath.Join(b.TempDir(), "mlx5cgo")
	mlx5test.Output(b, nil, "go", "build", "-o", program, ".")
	for _, batch := range []int{1, 16} {
		b.Run(fmt.Sprintf("batch=%d", batch), func(b *testing.B) { libmlx5.Benchmark(b, program, batch) })
	}
}
