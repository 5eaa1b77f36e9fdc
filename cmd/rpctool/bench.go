package main

import (
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/rpcload"
	"github.com/goverbs/goverbs/internal/tool/timing"
)

type benchReport struct {
	Calls     uint64  `json:"calls"`
	Errors    uint64  `json:"errors"`
	Corrupt   uint64  `json:"corrupt"`
	CallsPerS float64 `json:"calls_per_s"`
	MeanUs    float64 `json:"mean_us"`
	P50Us     float64 `json:"p50_us"`
	P99Us     float64 `json:"p99_us"`
	P999Us    float64 `json:"p999_us"`
	MBPerS    float64 `json:"mb_per_s"`
}

func newBenchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bench URL",
		Short: "Measure a server's latency and throughput",
		Long: `Keep calls in flight for a while, and report on those that succeeded. Throughput
counts the bytes of requests. The exit status is 1 if a call failed or was corrupt.`,
		Example: `  rpctool bench rdma://192.0.2.2:7471 --depth 32
  rpctool bench rdma://192.0.2.2:7471 --method sink --size 1M --depth 4`,
		Args:    cobra.ExactArgs(1),
		GroupID: groupRPC,
	}
	var load rpcload.Load
	size := cli.Size(64)
	config, asJSON := clientFlags(cmd), jsonFlag(cmd)
	flags := cmd.Flags()
	flags.Var(&size, "size", "bytes in each request")
	flags.IntVar(&load.Depth, "depth", 1, "calls in flight on each connection")
	flags.IntVar(&load.Conns, "conns", 1, "connections, each with a client of its own")
	flags.DurationVar(&load.Duration, "duration", 5*time.Second, "how long to start calls for")
	flags.StringVar(&load.Method, "method", "echo", "the method to call")
	flags.BoolVar(&load.Verify, "verify", false, "vary the requests, and check that each reply equals its request")
	flags.BoolVar(&load.Registered, "registered", false, "keep requests and replies in registered buffers, so that the client copies nothing")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		cfg, err := config()
		if err != nil {
			return err
		}
		load.Size = int(size)
		if err := checkLoad(load, cfg.WithDefaults().Client.MaxMessageSize); err != nil {
			return err
		}
		progress := cli.TimeProgress(os.Stderr, "calling", load.Duration)
		result, err := rpcload.Run(cmd.Context(), args[0], cfg, load)
		progress.Done()
		if err != nil {
			return urlUsage(err)
		}
		switch err := printBench(result, load, *asJSON); {
		case err != nil:
			return err
		case result.Corrupt > 0:
			return fmt.Errorf("%d replies differed from their requests", result.Corrupt)
		case result.Errors > 0:
			return fmt.Errorf("%d calls failed, the first with: %w", result.Errors, result.FirstError)
		}
		return nil
	}
	return cmd
}

func checkLoad(load rpcload.Load, maxSize int) error {
	const maxDepth, maxConns, maxCalls, maxBytes = 65535, 4096, 1 << 20, 16 << 30
	switch calls := load.Depth * load.Conns; {
	case load.Depth < 1 || load.Depth > maxDepth:
		return cli.Usagef("--depth is %d; it must be from 1 to %d", load.Depth, maxDepth)
	case load.Conns < 1 || load.Conns > maxConns:
		return cli.Usagef("--conns is %d; it must be from 1 to %d", load.Conns, maxConns)
	case load.Duration <= 0:
		return cli.Usagef("--duration is %v; it must be positive", load.Duration)
	case load.Size > maxSize:
		return cli.Usagef("--size is %d; max_message_size_byte allows %d", load.Size, maxSize)
	case calls > maxCalls || calls*load.Size > maxBytes:
		return cli.Usagef("%d calls of %s would be in flight; the limits are %d calls and %s", calls, cli.Bytes(load.Size), maxCalls, cli.Bytes(maxBytes))
	case load.Verify && load.Method == "sink":
		return cli.Usagef("--verify needs a method that returns its request, and sink returns nothing")
	}
	return nil
}

func printBench(r *rpcload.Result, load rpcload.Load, asJSON bool) error {
	rate := float64(r.Calls) / r.Elapsed.Seconds()
	mean, p50 := r.Latency.Mean(), r.Latency.Quantile(0.5)
	p99, p999 := r.Latency.Quantile(0.99), r.Latency.Quantile(0.999)
	if asJSON {
		return cli.JSON(os.Stdout, benchReport{
			Calls: r.Calls, Errors: r.Errors, Corrupt: r.Corrupt, CallsPerS: rate, MBPerS: rate * float64(load.Size) / 1e6,
			MeanUs: timing.Micros(mean), P50Us: timing.Micros(p50), P99Us: timing.Micros(p99), P999Us: timing.Micros(p999),
		})
	}
	calls := fmt.Sprintf("%d in %v, %d errors", r.Calls, r.Elapsed.Round(time.Millisecond), r.Errors)
	if load.Verify {
		calls += fmt.Sprintf(", %d corrupt", r.Corrupt)
	}
	table := cli.NewTable()
	table.Row("load", fmt.Sprintf("%s of %s, depth %d, connections %d", load.Method, cli.Bytes(load.Size), load.Depth, load.Conns))
	table.Row("calls", calls)
	table.Row("throughput", fmt.Sprintf("%.0f calls/s, %s", rate, cli.Rate(rate*float64(load.Size))))
	table.Row("latency", fmt.Sprintf("mean %s, p50 %s, p99 %s, p99.9 %s", cli.Latency(mean), cli.Latency(p50), cli.Latency(p99), cli.Latency(p999)))
	return printWithHistogram(table, &r.Latency)
}
