package rdmatest

import (
	"strings"
	"testing"

	"github.com/goverbs/goverbs/testenv"
)

func TestGRPCInterop(t *testing.T) {
	client, server := testenv.Devices()
	program := testenv.Build(t, "../../grpcbridge/internal/interoptest")
	report := testenv.Run(t, testenv.Command{Path: program, Args: []string{urlAt(server.IPv4), client.IPv4.String()}}).Stdout
	if strings.Count(report, "passed") != 14 {
		t.Errorf("it printed:\n%s", report)
	}
}
