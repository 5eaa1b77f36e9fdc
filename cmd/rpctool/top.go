package main

import (
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/monitor"
)

func newTopCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "top",
		Short: "Show rates, error counters and resources by process",
		Long: `Show each port's rates and error counters, and each process's queue pairs,
completion queues and memory regions. It works with any driver. On a terminal the
view is live; elsewhere, and with --json, it is one sample.`,
		Example: "  rpctool top\n  rpctool top --json --interval 5s",
		Args:    cobra.NoArgs,
		GroupID: groupHost,
	}
	asJSON := jsonFlag(cmd)
	interval := cmd.Flags().Duration("interval", time.Second, "the time over which rates are measured")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *interval <= 0 {
			return cli.Usagef("--interval must be positive")
		}
		out := cmd.OutOrStdout()
		sample, err := monitor.Take(nil)
		if err != nil {
			return err
		}
		if len(sample.Ports) == 0 {
			return errNoDevices
		}
		next := func() (string, error) {
			if sample, err = monitor.Take(sample); err != nil {
				return "", err
			}
			return renderTop(out, sample), nil
		}
		if cli.IsTerminal(out) && !*asJSON {
			return cli.Watch(cmd.Context(), out, *interval, next)
		}
		select {
		case <-time.After(*interval):
		case <-cmd.Context().Done():
		}
		text, err := next()
		if err != nil {
			return err
		}
		if *asJSON {
			return cli.JSON(out, sample)
		}
		_, err = io.WriteString(out, text)
		return err
	}
	return cmd
}

func renderTop(out io.Writer, s *monitor.Sample) string {
	whole := func(rate float64) string { return strconv.FormatFloat(rate, 'f', 0, 64) }
	rates := cli.NewTable("PORT", ">SENT", ">RECEIVED", ">PKT/S OUT", ">PKT/S IN", "")
	faults := cli.NewTable("PORT", "ERROR COUNTER", ">TOTAL", ">PER SECOND")
	anyFault := false
	for _, p := range s.Ports {
		name, note := fmt.Sprintf("%s/%d", p.Device, p.Port), ""
		if p.Interface != "" {
			note = "bytes: all of " + p.Interface
		}
		rates.Row(name, cli.Rate(p.TxBytes), cli.Rate(p.RxBytes), whole(p.TxPackets), whole(p.RxPackets), cli.Styled{Style: cli.Faint, Text: note})
		for _, e := range p.Errors {
			rate := cli.Styled{Text: strconv.FormatFloat(e.Rate, 'f', 1, 64)}
			if e.Rate > 0 {
				rate.Style = cli.Bad
			}
			faults.Row(name, e.Name, e.Total, rate)
			anyFault = true
		}
	}
	errorText := "All error counters are zero.\n"
	if anyFault {
		errorText = faults.Render(out)
	}
	owners := cli.NewTable("DEVICE", ">PID", "COMMAND", ">QPS", ">CQS", ">SRQS", ">MRS", ">REGISTERED", ">CM IDS")
	for _, o := range s.Owners {
		pid := "-"
		if o.PID != 0 {
			pid = strconv.Itoa(o.PID)
		}
		owners.Row(o.Device, pid, o.Command, o.QPs, o.CQs, o.SRQs, o.MRs, cli.Bytes(o.MRBytes), o.CMIDs)
	}
	return rates.Render(out) + "\n" + errorText + "\n" + owners.Render(out)
}
