package sample

import (
	"os"
	"testing"

	"github.com/goverbs/goverbs/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestPasses(t *testing.T) {
	if _, err := os.Stat("/dev/infiniband/uverbs0"); err != nil || double(2) != 4 {
		t.Error(err)
	}
}

func TestFails(t *testing.T) { t.Error("as it should") }

func BenchmarkDouble(b *testing.B) {
	for b.Loop() {
		double(2)
	}
}

func FuzzDouble(f *testing.F) {
	f.Fuzz(func(t *testing.T, n int) {
		if double(n) != n+n {
			t.Error(n)
		}
	})
}
