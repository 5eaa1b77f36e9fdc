package main

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/goverbs/goverbs/internal/tool/cli"
)

// serveMetrics serves metrics over HTTP, until the result is closed.
func serveMetrics(address string, metrics ...prometheus.Collector) (*http.Server, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, cli.Usagef("--metrics is %q; it must be HOST:PORT or :PORT", address)
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--metrics: %w", err)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics...)
	registry.MustRegister(
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
	)
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	web := &http.Server{Handler: mux, ReadTimeout: time.Minute, WriteTimeout: time.Minute, IdleTimeout: 5 * time.Minute}
	go func() {
		if err := web.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			rpcLogger(false).Error("metrics are no longer served", "error", err)
		}
	}()
	fmt.Fprintf(os.Stderr, "metrics at http://%s/metrics\n", listener.Addr())
	return web, nil
}
