package main

import (
	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/ringbuf"
)

func newRingDestroyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "destroy",
		Short:   "Remove a ring and its header ring, with whatever they hold",
		Example: "  rpctool ring destroy -k dada",
		Args:    cobra.NoArgs,
	}
	key := keyFlag(cmd)
	cmd.RunE = func(*cobra.Command, []string) error { return ringbuf.Destroy(*key) }
	return cmd
}
