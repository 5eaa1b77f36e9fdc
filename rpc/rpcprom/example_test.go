package rpcprom_test

import (
	"fmt"
	"log"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/rpcprom"
)

func ExampleNewServerCollector() {
	server, err := rpc.NewServer(rpc.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	registry := prometheus.NewRegistry() // serve it with promhttp.HandlerFor
	registry.MustRegister(rpcprom.NewServerCollector(server, prometheus.Labels{"service": "blocks"}))

	families, err := registry.Gather()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(families[0].GetName(), families[0].GetMetric()[0].GetGauge().GetValue())
	// Output: goverbs_rpc_server_calls_in_flight 0
}
