package mlx5_test

import (
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/conformance"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/uverbs"
)

// cards covers each way in which a card or its kernel can differ.
var cards = map[string]mlx5test.Config{
	"6.12":       {FirstUAR: 1 << 16},
	"6.1":        {Linux61: true},
	"infiniband": {InfiniBand: true},
	"static":     {StaticUARs: true, InlineHeaders: true},
	"no-wc":      {NoWriteCombining: true},
	"cqe-v0":     {CQEVersion0: true, StaticUARs: true, NoWriteCombining: true},
}

func onEachCard(t *testing.T, test func(*testing.T, mlx5test.Config)) {
	for name, config := range cards {
		t.Run(name, func(t *testing.T) { test(t, config) })
	}
}

func TestConformance(t *testing.T) {
	onEachCard(t, func(t *testing.T, config mlx5test.Config) {
		t.Parallel()
		address := must(uverbs.Choose(uverbs.Selector{Device: mlx5test.Attach(t, config).Name}))(t)
		suite := keep(conformance.Open(address, address))(t)
		for _, c := range conformance.Cases() {
			want := conformance.Passed
			if strings.HasPrefix(c.Name, "window/") {
				want = conformance.Unsupported
			}
			if result := suite.Run(t.Context(), c); result.Outcome != want {
				t.Errorf("%s: %s: %s", c.Name, result.Outcome, result.Detail)
			}
		}
	})
}
