//go:build linux

package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/shmipc"
)

func newIPCCommand() *cobra.Command {
	status := &cobra.Command{
		Use:   "status NAME",
		Short: "Show a segment's services, owners and free room",
		Long: `Show a shmipc segment's services, the processes that have it open and what each
holds, and its free room. This only reads the segment.

A pid is that of its process's own pid namespace.`,
		Example: "  rpctool ipc status orders --json",
		Args:    cobra.ExactArgs(1),
	}
	asJSON := jsonFlag(status)
	dir := status.Flags().String("dir", "/dev/shm", "the directory that holds the segment")
	status.RunE = func(cmd *cobra.Command, args []string) error {
		st, err := shmipc.Inspect(*dir, args[0])
		switch {
		case errors.Is(err, fs.ErrInvalid):
			return cli.Usagef("%w", err)
		case err != nil:
			return err
		case *asJSON:
			return cli.JSON(cmd.OutOrStdout(), st)
		}
		return printSegment(cmd.OutOrStdout(), st)
	}
	ipc := &cobra.Command{Use: "ipc", Short: "Look at shmipc's shared-memory segments", GroupID: groupData}
	ipc.AddCommand(status)
	return ipc
}

func printSegment(w io.Writer, st shmipc.Status) error {
	fmt.Fprintf(w, "%s: %s, layout version %d, blocks of %s\n",
		cli.Safe(st.Path), cli.Bytes(st.Bytes), st.Version, cli.Bytes(st.Geometry.BlockSize))
	if st.Stale {
		fmt.Fprintln(w, "Stale: no process has it open, and the next to do so makes it anew.")
	}
	room := cli.NewTable("", ">FREE", ">TOTAL")
	room.Row("slots", st.SlotsFree, st.SlotsTotal)
	room.Row("nodes", st.NodesFree, st.NodesTotal)
	room.Row("blocks", st.BlocksFree, st.BlocksTotal)

	owners := cli.NewTable(">OWNER", ">PID", "STATE", ">NODES", ">BLOCKS", ">PENDING", ">IN SERVICE", "SERVICES")
	for _, o := range st.Owners {
		state := "dead"
		if o.Alive {
			state = "alive"
		}
		owners.Row(o.ID, o.PID, state, o.Nodes, o.Blocks, o.Pending, o.InService, serviceRanges(st.Services, o.ID))
	}
	_, err := fmt.Fprintf(w, "\n%s\n%s", room.Render(w), owners.Render(w))
	return err
}

// serviceRanges lists an owner's ids as "1-3,7".
func serviceRanges(services []shmipc.ServiceStatus, owner uint32) string {
	var ranges []string
	var first, last uint32
	for _, s := range services {
		if s.Owner != owner {
			continue
		}
		if len(ranges) > 0 && s.ID == last+1 {
			ranges[len(ranges)-1] = fmt.Sprintf("%d-%d", first, s.ID)
		} else {
			first, ranges = s.ID, append(ranges, fmt.Sprint(s.ID))
		}
		last = s.ID
	}
	return strings.Join(ranges, ",")
}
