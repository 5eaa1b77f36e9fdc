package transfer_test

// These tests need no RDMA: they run over TCP on loopback, and on the mlx5
// stand-in. Those on real devices are in internal/rdmatest.

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/transfer"
	"github.com/goverbs/goverbs/transfer/internal/suite"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const loopback = "127.0.0.1:0"

func overTCP() suite.Ends {
	return suite.Ends{Owner: transfer.Config{TCP: true, Listen: loopback}, Holder: transfer.Config{TCP: true}}
}

// onCards has both ends use all the cards. Each reaches only itself.
func onCards(cards ...*mlx5test.Card) suite.Ends {
	var names []string
	for _, card := range cards {
		names = append(names, card.Name)
	}
	return suite.Ends{Owner: transfer.Config{Devices: names, Listen: loopback}, Holder: transfer.Config{Devices: names}}
}

func onStandIn(tb testing.TB) suite.Ends { return onCards(mlx5test.Attach(tb, mlx5test.Config{})) }

func TestOverTCP(t *testing.T) {
	suite.Run(t, func(*testing.T) suite.Ends { return overTCP() })
}

func TestOnStandIn(t *testing.T) {
	suite.Run(t, func(t *testing.T) suite.Ends { return onStandIn(t) })
}
