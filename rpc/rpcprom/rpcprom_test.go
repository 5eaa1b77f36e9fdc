package rpcprom

import (
	"context"
	"reflect"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/goverbs/goverbs/rpc"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestEveryStatisticHasOneMetric(t *testing.T) {
	for field := range reflect.TypeFor[rpc.Stats]().Fields() {
		var stats rpc.Stats
		reflect.ValueOf(&stats).Elem().FieldByIndex(field.Index).Set(reflect.ValueOf(1).Convert(field.Type))
		var names []string
		for _, m := range metrics(stats) {
			if m.value != 0 {
				names = append(names, m.name)
			}
		}
		if len(names) != 1 {
			t.Errorf("%s is exported as %v", field.Name, names)
		}
	}
}

func TestScrape(t *testing.T) {
	server := must(rpc.NewServer(rpc.Config{}))
	defer server.Close()
	server.Handle("half", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		return req.Payload[:len(req.Payload)/2], nil
	})
	url := must(server.Listen(t.Context(), "tcp://127.0.0.1:0")).URL()
	busy, idle := must(rpc.Dial(t.Context(), url, rpc.Config{})), must(rpc.Dial(t.Context(), url, rpc.Config{}))
	defer busy.Close()
	defer idle.Close()

	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(
		NewServerCollector(server, nil),
		NewClientCollector(busy, prometheus.Labels{"peer": "\"busy\"\n"}),
		NewClientCollector(idle, prometheus.Labels{"peer": "idle"}),
	)
	must(busy.Call(t.Context(), "half", make([]byte, 10), nil))
	if _, err := busy.Call(t.Context(), "absent", nil, nil); err == nil {
		t.Fatal("an absent method was served")
	}

	const want = `
# HELP goverbs_rpc_client_errors_total Calls that failed.
# TYPE goverbs_rpc_client_errors_total counter
goverbs_rpc_client_errors_total{peer="\"busy\"\n"} 1
goverbs_rpc_client_errors_total{peer="idle"} 0
# HELP goverbs_rpc_client_received_bytes_total Bytes of payload received.
# TYPE goverbs_rpc_client_received_bytes_total counter
goverbs_rpc_client_received_bytes_total{peer="\"busy\"\n"} 5
goverbs_rpc_client_received_bytes_total{peer="idle"} 0
# HELP goverbs_rpc_server_received_bytes_total Bytes of payload received.
# TYPE goverbs_rpc_server_received_bytes_total counter
goverbs_rpc_server_received_bytes_total 10
`
	if err := testutil.GatherAndCompare(registry, strings.NewReader(want),
		"goverbs_rpc_client_errors_total", "goverbs_rpc_client_received_bytes_total", "goverbs_rpc_server_received_bytes_total"); err != nil {
		t.Error(err)
	}
	if problems := must(testutil.GatherAndLint(registry)); len(problems) > 0 {
		t.Errorf("the names break Prometheus's conventions: %v", problems)
	}
}
