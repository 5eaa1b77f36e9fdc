package main

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/inventory"
)

func newRxeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "rxe",
		Short:   "Make or remove a Soft-RoCE device",
		Long:    "Soft-RoCE (rxe) is the kernel's RDMA in software, on any Ethernet interface.\nThese commands need root.",
		GroupID: groupHost,
	}
	cmd.AddCommand(&cobra.Command{
		Use:     "add NAME NETDEV",
		Short:   "Make a Soft-RoCE device on a network interface",
		Example: "  rpctool rxe add rxe0 eth0",
		Args:    cobra.ExactArgs(2),
		RunE:    func(_ *cobra.Command, args []string) error { return inventory.AddRxe(args[0], args[1]) },
	}, &cobra.Command{
		Use:               "del NAME",
		Short:             "Remove a Soft-RoCE device, once no process uses it",
		Example:           "  rpctool rxe del rxe0",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: offerDevices,
		RunE:              func(cmd *cobra.Command, args []string) error { return deleteRxe(cmd.Context(), args[0]) },
	})
	return cmd
}

func deleteRxe(ctx context.Context, name string) error {
	done := make(chan error, 1)
	go func() { done <- inventory.DeleteRxe(name) }()
	slow := time.After(2 * time.Second)
	for {
		select {
		case err := <-done:
			return err
		case <-slow:
			fmt.Fprintf(os.Stderr, "waiting for every process to close %s\n", cli.Safe(name))
		case <-ctx.Done():
			return fmt.Errorf("interrupted, but the kernel goes on removing %s", name)
		}
	}
}
