package main

import (
	"fmt"
	"io"
	"math"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/inventory"
	"github.com/goverbs/goverbs/uverbs"
)

func newDevicesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "devices",
		Short: "List RDMA devices with their ports, GIDs and limits",
		Long: `List RDMA devices with their driver, limits, ports and GIDs, and say of each
whether goverbs can use it. It fails if there is no device.`,
		Example: "  rpctool devices\n  rpctool devices --json",
		Args:    cobra.NoArgs,
		GroupID: groupHost,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		devices, err := inventory.List()
		if err != nil {
			return err
		}
		out := cmd.OutOrStdout()
		if *asJSON {
			err = cli.JSON(out, devices)
		} else {
			var blocks []string
			for _, d := range devices {
				blocks = append(blocks, describeDevice(out, d))
			}
			_, err = io.WriteString(out, strings.Join(blocks, "\n"))
		}
		if len(devices) == 0 {
			return errNoDevices
		}
		return err
	}
	return cmd
}

var errNoDevices = fmt.Errorf("%w: load the card's driver, or make a software one with `rpctool rxe add rxe0 NETDEV`", uverbs.ErrNoDevice)

func describeDevice(out io.Writer, d inventory.Device) string {
	facts := cli.NewTable()
	facts.Indent = "  "
	facts.Row("driver", d.Driver+" ("+d.Protocol+")")
	if d.Err != nil {
		facts.Row("usable", cli.Styled{Style: cli.Bad, Text: "no: " + d.Error})
	} else {
		facts.Row("usable", cli.Styled{Style: cli.Good, Text: "yes"})
	}
	if d.Note != "" {
		facts.Row("note", d.Note)
	}
	facts.Row("node", d.Node)
	facts.Row("GUID", d.GUID)
	if d.Firmware != "" {
		facts.Row("firmware", d.Firmware)
	}
	if l := d.Limits; l != nil {
		size := "any size"
		if l.MRBytes < math.MaxInt64 {
			size = cli.Bytes(l.MRBytes)
		}
		facts.Row("queues", fmt.Sprintf("%d QPs of depth %d, %d CQs of %d entries", l.QPs, l.QPDepth, l.CQs, l.CQEntries))
		facts.Row("requests", fmt.Sprintf("%d SGEs, %d reads in flight, atomics %s", l.SGEs, l.ReadsInFlight, map[bool]string{true: "yes", false: "no"}[l.Atomics]))
		facts.Row("memory", fmt.Sprintf("%d MRs of %s, %d windows", l.MRs, size, l.MWs))
	}
	text := cli.Bold.Paint(out, cli.Safe(d.Name)) + "\n" + facts.Render(out)
	for _, p := range d.Ports {
		state, link := cli.Bad, fmt.Sprintf("InfiniBand, LID %d", p.LID)
		if p.Active {
			state = cli.Good
		}
		if p.Ethernet {
			link = "Ethernet"
		}
		if p.Gbps > 0 {
			link += fmt.Sprintf(", %g Gb/s", p.Gbps)
		}
		text += fmt.Sprintf("  port %d    %s, %s, MTU %d, messages up to %s\n", p.Number, state.Paint(out, p.State), link, p.MTU, cli.Bytes(p.MaxMessage))
		gids := cli.NewTable(">INDEX", "GID", "TYPE", "INTERFACE")
		gids.Indent = "    "
		for _, g := range p.GIDs {
			gids.Row(g.Index, g.GID, g.Type, g.Netdev)
		}
		text += gids.Render(out)
	}
	return text
}
