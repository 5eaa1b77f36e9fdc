package main

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/uverbs"
)

// selectorFlags gives cmd the flags by which the C tools choose a device.
func selectorFlags(cmd *cobra.Command) *uverbs.Selector {
	selector, flags := new(uverbs.Selector), cmd.Flags()
	flags.StringVarP(&selector.Device, "device", "d", "", "the RDMA device (default: chosen by address)")
	flags.IntVarP(&selector.Port, "ib-port", "i", 0, "the device's port (default: chosen by address)")
	flags.FuncP("gid-index", "g", "the `index` in the port's GID table (default: chosen by address)", func(text string) (err error) {
		selector.GIDIndex, err = parseGIDIndex(text)
		return err
	})
	return selector
}

func parseGIDIndex(text string) (*int, error) {
	index, err := strconv.ParseUint(text, 10, 8)
	if err != nil {
		return nil, errors.New("a GID index is a number from 0 to 255")
	}
	return new(int(index)), nil
}

func describeAddress(address uverbs.Address) string {
	return fmt.Sprintf("%s (%s)", cli.Safe(address.Device), address.GID)
}
