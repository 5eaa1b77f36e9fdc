package main

import (
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/timing"
	"github.com/goverbs/goverbs/internal/tool/transferload"
	"github.com/goverbs/goverbs/transfer"
)

type batchReport struct {
	Batches uint64      `json:"batches"`
	Bytes   uint64      `json:"bytes"`
	Errors  uint64      `json:"errors"`
	Corrupt uint64      `json:"corrupt"`
	MBPerS  float64     `json:"mb_per_s"`
	MeanUs  float64     `json:"mean_us"`
	P50Us   float64     `json:"p50_us"`
	P99Us   float64     `json:"p99_us"`
	P999Us  float64     `json:"p999_us"`
	Paths   []batchPath `json:"paths"`
}

type batchPath struct {
	Name     string `json:"name"`
	Bytes    uint64 `json:"bytes"`
	Failures int    `json:"failures"`
}

func newTransferBenchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bench TICKET",
		Short: "Measure batches of reads or writes",
		Long: `Run one batch after another, each of blocks at random places in the ticket's
memory. Writes overwrite what is there. The exit status is 1 if a batch failed or a
block was corrupt.

Other users can see a command line: for a TICKET of -, it is read from standard input.`,
		Example: `  rpctool transfer bench - --op write --block 48K --batch 100 < ticket
  rpctool transfer bench "$(cat ticket)" --verify --duration 3s`,
		Args: cobra.ExactArgs(1),
	}
	var load transferload.Load
	block, flags := cli.Size(64<<10), cmd.Flags()
	config, asJSON := transferFlags(cmd), jsonFlag(cmd)
	op := flags.String("op", "read", "read or write")
	source := flags.String("source", "", "the local `IP` address to connect from, which also chooses the device")
	flags.Var(&block, "block", "bytes in each block")
	flags.IntVar(&load.Batch, "batch", 64, "blocks in each batch")
	flags.IntVar(&config.QueuePairs, "qps", 1, "queue pairs for each pair of devices")
	flags.DurationVar(&load.Duration, "duration", 5*time.Second, "how long to start batches for")
	flags.BoolVar(&load.Verify, "verify", false, "check each block against the pattern of 'transfer serve'; writes are read back")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		load.Block = int(block)
		if err := completeTransferLoad(&load, *op); err != nil {
			return err
		}
		if err := setTransferSource(config, *source); err != nil {
			return err
		}
		ticket, err := ticketArgument(args[0])
		if err != nil {
			return err
		}
		engine, err := openEngine(config)
		if err != nil {
			return err
		}
		defer engine.Close()
		remote, err := engine.Connect(cmd.Context(), ticket)
		if err != nil {
			return err
		}
		progress := cli.TimeProgress(os.Stderr, "moving", load.Duration)
		result, err := transferload.Run(cmd.Context(), engine, remote, load)
		progress.Done()
		if err != nil {
			return err
		}
		switch err := printBatches(result, load, remote.Paths(), *asJSON); {
		case err != nil:
			return err
		case result.Corrupt > 0:
			return fmt.Errorf("%d of the blocks had wrong bytes", result.Corrupt)
		case result.Errors > 0:
			return fmt.Errorf("%d of the batches failed, the first with: %w", result.Errors, result.FirstError)
		}
		return nil
	}
	return cmd
}

func completeTransferLoad(load *transferload.Load, op string) error {
	const maxBytes = 64 << 30
	load.Op = map[string]transfer.Op{"read": transfer.Read, "write": transfer.Write}[strings.ToLower(op)]
	switch {
	case load.Op == 0:
		return cli.Usagef("--op is %q; it must be read or write", op)
	case load.Batch < 1 || load.Batch > transfer.MaxItems:
		return cli.Usagef("--batch is %d; it must be from 1 to %d", load.Batch, transfer.MaxItems)
	case load.Block < 1:
		return cli.Usagef("--block must be at least 1")
	case load.Block > maxBytes/load.Batch:
		return cli.Usagef("%d blocks of %s are more than the limit of %s for a batch", load.Batch, cli.Bytes(load.Block), cli.Bytes(maxBytes))
	case load.Duration <= 0:
		return cli.Usagef("--duration is %v; it must be positive", load.Duration)
	}
	return nil
}

func setTransferSource(config *transfer.Config, source string) (err error) {
	if source == "" {
		return nil
	}
	if config.Source, err = netip.ParseAddr(source); err != nil {
		return cli.Usagef("--source is %q; it must be an IP address", source)
	}
	if !config.TCP && len(config.Devices) == 0 {
		config.Devices = []string{config.Source.String()}
	}
	return nil
}

func ticketArgument(argument string) (string, error) {
	const pastAnyTicket = 1 << 20
	if info, err := os.Stat(argument); argument != "-" && err == nil && !info.IsDir() {
		return "", cli.Usagef("%q is a file; to read the ticket from it, give - as TICKET and the file as standard input", argument)
	}
	if argument != "-" {
		return argument, nil
	}
	text, err := io.ReadAll(io.LimitReader(os.Stdin, pastAnyTicket))
	return string(text), err
}

func printBatches(r *transferload.Result, load transferload.Load, paths []transfer.PathInfo, asJSON bool) error {
	rate := float64(r.Bytes) / r.Elapsed.Seconds()
	report := batchReport{
		Batches: r.Batches, Bytes: r.Bytes, Errors: r.Errors, Corrupt: r.Corrupt, MBPerS: rate / 1e6,
		MeanUs: timing.Micros(r.Latency.Mean()), P50Us: timing.Micros(r.Latency.Quantile(0.5)),
		P99Us: timing.Micros(r.Latency.Quantile(0.99)), P999Us: timing.Micros(r.Latency.Quantile(0.999)),
	}
	for _, path := range paths {
		if !path.Standby || path.Bytes > 0 {
			report.Paths = append(report.Paths, batchPath{path.Name, path.Bytes, path.Failures})
		}
	}
	if asJSON {
		return cli.JSON(os.Stdout, report)
	}

	batches := fmt.Sprintf("%d in %v, %d errors", r.Batches, r.Elapsed.Round(time.Millisecond), r.Errors)
	if load.Verify {
		batches += fmt.Sprintf(", %d corrupt blocks", r.Corrupt)
	}
	table := cli.NewTable()
	table.Row("load", fmt.Sprintf("%v, %d blocks of %s in a batch", load.Op, load.Batch, cli.Bytes(load.Block)))
	table.Row("batches", batches)
	table.Row("throughput", cli.Rate(rate))
	table.Row("latency", fmt.Sprintf("mean %s, p50 %s, p99 %s", cli.Latency(r.Latency.Mean()), cli.Latency(r.Latency.Quantile(0.5)), cli.Latency(r.Latency.Quantile(0.99))))
	for _, path := range report.Paths {
		table.Row("path", fmt.Sprintf("%s: %s, %d failures", path.Name, cli.Bytes(path.Bytes), path.Failures))
	}
	return printWithHistogram(table, &r.Latency)
}
