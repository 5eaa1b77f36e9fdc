package main

import (
	"fmt"
	"net"
	"net/http"
	"os"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/metrics"
)

// serveMetrics serves metrics over HTTP, until the result is closed.
func serveMetrics(address string, collectors ...prometheus.Collector) (*http.Server, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, cli.Usagef("--metrics is %q; it must be HOST:PORT or :PORT", address)
	}
	web, err := metrics.Serve(address, rpcLogger(false), collectors...)
	if err != nil {
		return nil, fmt.Errorf("--metrics: %w", err)
	}
	fmt.Fprintf(os.Stderr, "metrics at http://%s/metrics\n", web.Addr)
	return web, nil
}
