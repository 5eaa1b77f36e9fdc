//go:build linux

package testenv_test

import (
	"fmt"
	"log"
	"testing"

	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// The package's TestMain calls testenv.Main, so there are devices.
func ExampleDevices() {
	a, _ := testenv.Devices()
	device, err := uverbs.Open(a.Name)
	if err != nil {
		log.Fatal(err)
	}
	defer device.Close()
	port, err := device.Port(1)
	fmt.Println(port.State == uverbs.PortActive, err)
	// Output: true <nil>
}

func ExampleImpair() {
	_ = func(t *testing.T) {
		loss := testenv.Impair(t, testenv.Faults{LossPercent: 2})
		// Here the test sends its traffic, and checks what arrives.
		if loss.Dropped() == 0 {
			t.Error("no packet was lost, so the test has shown nothing")
		}
	}
}

func ExampleStart() {
	_ = func(t *testing.T) {
		a, b := testenv.Devices()
		rpctool := testenv.Build(t, "github.com/goverbs/goverbs/cmd/rpctool")
		server := testenv.Start(t, testenv.Command{
			Path: rpctool, Args: []string{"serve", "rdma://" + b.IPv4.String() + ":0"},
			NonRoot: true, Memlock: 8 << 20,
		})
		url := server.WaitFor("listening on ")
		testenv.Run(t, testenv.Command{Path: rpctool, Args: []string{"call", url, "echo", "--source", a.IPv4.String()}})
	}
}
