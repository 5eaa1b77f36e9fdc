package main

import (
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/perf"
	"github.com/goverbs/goverbs/internal/tool/timing"
)

func newPerfCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "perf send|write|read|atomic [HOST]",
		Short: "Measure a verb's bandwidth or latency between two rpctools",
		Long: `Measure an RC operation towards HOST or, with none, wait for one client and follow
its settings. Latency is the time from a post to its completion, a round trip.
The data of the last operation is checked.`,
		Example: `  rpctool perf write                      # on one host
  rpctool perf write 192.0.2.2 --qps 4    # on another
  rpctool perf read 192.0.2.2 --lat`,
		Args:      cobra.RangeArgs(1, 2),
		ValidArgs: []string{string(perf.Send), string(perf.Write), string(perf.Read), string(perf.Atomic)},
		GroupID:   groupVerbs,
	}
	var plan perf.Plan
	size := cli.Size(64 << 10)
	selector, asJSON := selectorFlags(cmd), jsonFlag(cmd)
	tosFlag(cmd, &plan.TOS)
	flags := cmd.Flags()
	port := flags.Uint16P("port", "p", defaultTCPPort, "the TCP port on which the ends meet")
	flags.BoolVar(&plan.Latency, "lat", false, "measure latency, one operation at a time")
	flags.VarP(&size, "size", "s", "bytes in each operation; 8 by default for atomic and with --lat")
	flags.IntVarP(&plan.QPs, "qps", "q", 1, "queue pairs")
	flags.IntVar(&plan.Depth, "depth", 128, "operations in flight on each queue pair; by default fewer with over 128 QPs")
	flags.IntVarP(&plan.Iters, "iters", "n", 0, "operations in all, instead of a duration")
	flags.DurationVar(&plan.Duration, "duration", 2*time.Second, "how long to post operations for")
	cmd.MarkFlagsMutuallyExclusive("iters", "duration")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		plan.Verb, plan.Size = perf.Verb(strings.ToLower(args[0])), int(size)
		if !flags.Changed("size") && (plan.Latency || plan.Verb == perf.Atomic) {
			plan.Size = perf.AtomicSize
		}
		if !flags.Changed("depth") && plan.QPs > 128 {
			plan.Depth = 16
		}
		if err := plan.Check(); err != nil {
			return cli.Usagef("%w", err)
		}
		return meetPeer(cmd.Context(), args[1:], *port, *selector, func(conn *net.TCPConn) (err error) {
			var summary perf.Summary
			var latencies timing.Histogram
			var lasts time.Duration
			if len(args) > 1 && plan.Iters == 0 {
				lasts = plan.Duration
			}
			progress := cli.TimeProgress(os.Stderr, "measuring", lasts)
			if len(args) > 1 {
				summary, err = perf.Measure(cmd.Context(), conn, *selector, plan, &latencies)
			} else {
				summary, err = perf.Serve(cmd.Context(), conn, *selector, plan.Verb, plan.TOS)
			}
			progress.Done()
			switch {
			case err != nil:
				return err
			case *asJSON:
				return cli.JSON(os.Stdout, summary)
			}
			return printPerf(summary, &latencies)
		})
	}
	return cmd
}

func printPerf(s perf.Summary, latencies *timing.Histogram) error {
	micros := func(us float64) string { return cli.Latency(time.Duration(us * 1e3)) }
	table := cli.NewTable()
	table.Row("load", fmt.Sprintf("%s of %s, depth %d, QPs %d", s.Verb, cli.Bytes(s.Size), s.Depth, s.QPs))
	table.Row("operations", fmt.Sprintf("%d in %s", s.Iters, micros(s.Seconds*1e6)))
	table.Row("throughput", fmt.Sprintf("%.0f operations/s, %s", s.OpsPerS, cli.Rate(s.MBPerS*1e6)))
	if s.MeanUs > 0 {
		table.Row("latency", fmt.Sprintf("mean %s, p50 %s, p99 %s, p99.9 %s, max %s",
			micros(s.MeanUs), micros(s.P50Us), micros(s.P99Us), micros(s.P999Us), micros(s.MaxUs)))
	}
	return printWithHistogram(table, latencies)
}

func printWithHistogram(table *cli.Table, latencies *timing.Histogram) error {
	if err := table.Print(os.Stdout); err != nil || latencies.Count() == 0 {
		return err
	}
	fmt.Println()
	return cli.PrintHistogram(os.Stdout, latencies)
}
