package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/ringbuf"
)

func newRingStatusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "status",
		Short:   "Show a ring's used and free space, its writer and its readers",
		Example: "  rpctool ring status -k dada --watch",
		Args:    cobra.NoArgs,
	}
	key, asJSON := keyFlag(cmd), jsonFlag(cmd)
	watch := cmd.Flags().BoolP("watch", "w", false, "show it again every second, with the rate")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return withRing(*key, func(ring *ringbuf.Ring) error {
			var meter rateMeter
			frame := func() (string, error) {
				status, err := ring.Status()
				if err != nil {
					return "", err
				}
				var text strings.Builder
				if *asJSON {
					err = cli.JSON(&text, status)
					return text.String(), err
				}
				text.WriteString(describeFill(status))
				if *watch {
					text.WriteString("  " + meter.rate(int64(status.Writer.Written)*int64(status.BlockSize)))
				}
				return text.String() + "\n" + ringUsers(status).Render(os.Stdout), nil
			}
			if *watch {
				return cli.Watch(cmd.Context(), os.Stdout, time.Second, frame)
			}
			text, err := frame()
			fmt.Print(text)
			return err
		})
	}
	return cmd
}

func describeFill(s ringbuf.Status) string {
	const width = 24
	used := (s.UsedBlocks*width + s.Blocks - 1) / s.Blocks
	return fmt.Sprintf("ring %v [%s%s] %d of %d blocks of %d bytes: %s used, %s free", s.Key,
		strings.Repeat("#", used), strings.Repeat(".", width-used), s.UsedBlocks, s.Blocks, s.BlockSize, cli.Bytes(s.UsedBytes), cli.Bytes(s.FreeBytes))
}

func ringUsers(s ringbuf.Status) *cli.Table {
	process := func(attached bool, pid int) cli.Styled {
		if !attached {
			return cli.Styled{Style: cli.Warning, Text: "none"}
		}
		return cli.Styled{Text: fmt.Sprint(pid)}
	}
	state := map[bool]string{true: "in a transfer", false: "between transfers"}
	table := cli.NewTable("ROLE", "PROCESS", "STATE", ">TRANSFERS", ">NEXT BLOCK", ">UNREAD")
	w := s.Writer
	table.Row("writer", process(w.Attached, w.PID), state[w.InTransfer], w.Transfers, w.Written, "")
	for i, r := range s.Readers {
		table.Row(fmt.Sprint("reader ", i), process(r.Attached, r.PID), state[r.InTransfer], r.Transfers, r.NextBlock, r.UnreadBlocks)
	}
	return table
}

// A rateMeter turns a growing count of bytes into the rate since it last looked.
type rateMeter struct {
	bytes int64
	at    time.Time
}

func (m *rateMeter) rate(bytes int64) string {
	last := *m
	*m = rateMeter{bytes, time.Now()}
	if last.at.IsZero() || bytes < last.bytes {
		return cli.Rate(0)
	}
	return cli.Rate(float64(bytes-last.bytes) / m.at.Sub(last.at).Seconds())
}
