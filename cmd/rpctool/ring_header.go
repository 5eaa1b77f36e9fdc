package main

import (
	"maps"
	"os"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

func newRingHeaderCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "header FILE",
		Short:   "Show the keys and values of a header or a .dada file",
		Example: "  rpctool ring header obs.dada --json",
		Args:    cobra.ExactArgs(1),
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		header, err := dada.ReadHeader(args[0])
		if err != nil {
			return err
		}
		if *asJSON {
			return cli.JSON(os.Stdout, maps.Collect(header.All()))
		}
		table := cli.NewTable()
		for key, value := range header.All() {
			table.Row(key, value)
		}
		return table.Print(os.Stdout)
	}
	return cmd
}
