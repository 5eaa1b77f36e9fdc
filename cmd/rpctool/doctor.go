package main

import (
	"fmt"
	"io"
	"log/slog"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/doctor"
)

func newDoctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor [PEER]",
		Short: "Find out why RDMA doesn't work here, or towards a peer",
		Long: `Check the kernel, devices, ports and limits of this host and, given the URL of an
RPC server, the path to it. Each finding says what was seen, why it matters and
how to fix it. Nothing is changed. The exit status is 1 if RDMA can't work.

Run it as the user, and in the container, that your program runs in. The peer
gets a few hundred calls of the method echo, which it need not have.`,
		Example: `  rpctool doctor
  rpctool doctor rdma://192.0.2.2:7471 --json
  rpctool doctor rdma://192.0.2.2:7471 --tos 104   # probe the class that your program uses
  rpctool doctor --config app.json   # do the device and the memlock limit suit it?
  rpctool doctor --ring-block 256M --ring-blocks 16`,
		Args:    cobra.MaximumNArgs(1),
		GroupID: groupHost,
	}
	asJSON := jsonFlag(cmd)
	config := clientFlags(cmd)
	var cfg doctor.Config
	segment, block := cli.Size(20<<20), cli.Size(512<<10)
	cmd.Flags().DurationVar(&cfg.Timeout, "timeout", 5*time.Second, "how long each probe of the peer may take")
	cmd.Flags().Var(&segment, "shm-size", "the room that /dev/shm should have")
	cmd.Flags().Var(&block, "ring-block", "the block size of the PSRDADA ring that should fit")
	cmd.Flags().IntVar(&cfg.RingBlocks, "ring-blocks", 4, "its number of blocks")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if cfg.Timeout <= 0 || cfg.RingBlocks <= 0 || block <= 0 {
			return cli.Usagef("--timeout, --ring-block and --ring-blocks must be positive")
		}
		if most := cli.Size(1 << 50); segment > most || block > most/cli.Size(cfg.RingBlocks) {
			return cli.Usagef("neither --shm-size nor the ring may exceed 1 PiB")
		}
		cfg.SharedMemory, cfg.RingBlock = int64(segment), int64(block)
		if len(args) > 0 {
			cfg.Peer = args[0]
			if _, _, err := doctor.ParsePeer(cfg.Peer); err != nil {
				return cli.Usagef("PEER is %q; %v", cfg.Peer, err)
			}
		}
		if cfg.RPC, err = config(); err != nil {
			return err
		}
		if verbose, _ := cmd.Flags().GetBool("verbose"); !verbose {
			cfg.RPC.Logger = slog.New(slog.DiscardHandler) // The report says what became of the probes.
		}
		progress := cli.TimeProgress(os.Stderr, "checking", 0)
		report := doctor.Run(cmd.Context(), cfg)
		progress.Done()
		if err := cmd.Context().Err(); err != nil {
			return fmt.Errorf("interrupted: %w", err)
		}
		if out := cmd.OutOrStdout(); *asJSON {
			err = cli.JSON(out, report)
		} else {
			_, err = io.WriteString(out, renderReport(out, report))
		}
		if err == nil && !report.OK {
			err = cli.ErrReported
		}
		return err
	}
	return cmd
}

func renderReport(out io.Writer, report doctor.Report) string {
	marks := map[doctor.Level]string{
		doctor.OK:      cli.Good.Paint(out, "ok  "),
		doctor.Warning: cli.Warning.Paint(out, "WARN"),
		doctor.Failure: cli.Bad.Paint(out, "FAIL"),
	}
	var text strings.Builder
	for _, f := range report.Findings {
		fmt.Fprintf(&text, "%s  %s\n", marks[f.Level], strings.ReplaceAll(cli.SafeLines(f.Seen), "\n", "\n      "))
		if f.Level != doctor.OK {
			command, remark, _ := strings.Cut(cli.Safe(f.Fix), "   # ")
			fmt.Fprintf(&text, "      why: %s\n      fix: %s\n", cli.Safe(f.Why), cli.Bold.Paint(out, command))
			if remark != "" {
				fmt.Fprintf(&text, "           # %s\n", remark)
			}
		}
	}
	verdict := "Nothing stands in the way."
	if !report.OK {
		verdict = "It can't work until what is marked FAIL is mended."
	} else if slices.ContainsFunc(report.Findings, func(f doctor.Finding) bool { return f.Level == doctor.Warning }) {
		verdict = "It works, but mind what is marked WARN."
	}
	return text.String() + "\n" + verdict + "\n"
}
