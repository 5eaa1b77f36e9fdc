package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/ringtool"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

func newRingToDiskCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "todisk",
		Short: "Write a ring's observations to .dada files, as dada_dbdisk does",
		Long: `Write a ring's observations to .dada files, as dada_dbdisk does, and print each
file's name once it is complete. Where data is missing, NAME.gaps lists the filler.
No file is overwritten, but for the block that a killed todisk left torn.

After SIGINT, SIGTERM or a full disk, all that was taken from the ring is in the
files, and the next todisk goes on with the rest.`,
		Example: "  rpctool ring todisk -k dada -D /data",
		Args:    cobra.NoArgs,
	}
	var cfg dada.DiskConfig
	key, flags := keyFlag(cmd), cmd.Flags()
	flags.StringVarP(&cfg.Dir, "dir", "D", ".", "the `directory` for the files")
	flags.BoolVarP(&cfg.Single, "single", "s", false, "exit after one observation")
	flags.BoolVarP(&cfg.Direct, "direct", "o", false, "write with O_DIRECT")
	asJSON := cmd.Flags().Bool("json", false, "print a JSON object for each file")
	metrics := ringMetricsFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cfg.OnFile = func(name string, size int64) { printFile(fileReport{name, size}, *asJSON) }
		return withRing(*key, func(ring *ringbuf.Ring) error { return ringToDisk(cmd.Context(), ring, cfg, *metrics) })
	}
	return cmd
}

type fileReport struct {
	File  string `json:"file"`
	Bytes int64  `json:"bytes"`
}

func printFile(report fileReport, asJSON bool) {
	if cli.IsTerminal(os.Stdout) {
		fmt.Print("\r\x1b[K") // over the progress bar
		report.File = cli.Safe(report.File)
	}
	if asJSON {
		_ = cli.JSON(os.Stdout, report) // The data is safe, whoever listens.
	} else {
		fmt.Println(report.File)
	}
}

func ringToDisk(ctx context.Context, ring *ringbuf.Ring, cfg dada.DiskConfig, metrics string) error {
	noteWaitForLock(ring, false)
	writer, err := dada.StartDiskWriter(ctx, ring, cfg)
	if errors.Is(err, context.Canceled) {
		return nil
	} else if err != nil {
		return err
	}
	if metrics != "" {
		web, err := serveMetrics(metrics, ringtool.RingMetrics(ring), ringtool.DiskMetrics(ring, writer))
		if err != nil {
			return errors.Join(err, writer.Close())
		}
		defer web.Close()
	}
	cli.Listening(os.Stderr, "ring "+ring.Key().String())
	bar := cli.ByteProgress(os.Stderr, "writing", 0)
	defer bar.Done()
	for ctx.Err() == nil {
		moment, cancel := context.WithTimeout(ctx, 250*time.Millisecond)
		err := writer.Wait(moment)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			break
		}
		bar.Set(writer.Stats().Bytes)
	}
	return writer.Close()
}
