package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/transferload"
	"github.com/goverbs/goverbs/transfer"
	"github.com/goverbs/goverbs/uverbs"
)

func newTransferCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "transfer", Short: "Serve memory by ticket, and measure batches of reads and writes", GroupID: groupVerbs}
	cmd.AddCommand(newTransferServeCommand(), newTransferBenchCommand())
	return cmd
}

// transferFlags gives cmd the flags that both ends have.
func transferFlags(cmd *cobra.Command) *transfer.Config {
	config, flags := new(transfer.Config), cmd.Flags()
	flags.StringSliceVarP(&config.Devices, "device", "d", nil, "the RDMA devices, by `NAME` or IP address, with commas between")
	flags.BoolVar(&config.TCP, "tcp", false, "move the data over TCP, without RDMA; both ends need this")
	flags.Uint8Var(&config.ServiceLevel, "sl", 0, "the service level on InfiniBand")
	tosFlag(cmd, &config.TOS)
	return config
}

func openEngine(config *transfer.Config) (*transfer.Engine, error) {
	config.Logger = rpcLogger(false)
	engine, err := transfer.Open(*config)
	if errors.Is(err, transfer.ErrInvalid) {
		err = cli.Usagef("%w", err)
	}
	return engine, err
}

func newTransferServeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve ADDR:PORT",
		Short: "Export a region of memory, and print its ticket",
		Long: `Export a region for reading and writing, and print its ticket, alone, to standard
output. Whoever has the ticket can use the region until this command ends.

Holders connect to ADDR:PORT over TCP. If ADDR belongs to an RDMA device, the data
goes through that one, and otherwise through all. Port 0 picks a free one.`,
		Example: "  rpctool transfer serve 0.0.0.0:7480 --size 64M > ticket",
		Args:    cobra.ExactArgs(1),
	}
	size, config := cli.Size(64<<20), transferFlags(cmd)
	cmd.Flags().Var(&size, "size", "bytes in the region")
	cmd.Flags().StringSliceVar(&config.Advertise, "advertise", nil, "put this `HOST[:PORT]` in the ticket, in place of ADDR")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if size == 0 {
			return cli.Usagef("--size must be at least 1")
		}
		if err := setTransferAddress(config, args[0]); err != nil {
			return err
		}
		engine, err := openEngine(config)
		if err != nil {
			return err
		}
		defer engine.Close()
		ticket, err := transferload.Export(engine, int(size))
		if err != nil {
			return err
		}
		if _, err := fmt.Println(ticket); err != nil {
			return err
		}
		cli.Listening(os.Stderr, strings.Join(engine.Addrs(), ", "))
		return transferload.Serve(cmd.Context(), ticket)
	}
	return cmd
}

// setTransferAddress has the engine listen at an address, and use its device.
func setTransferAddress(config *transfer.Config, address string) error {
	if _, port, err := net.SplitHostPort(address); err != nil || port == "" || strings.Contains(address, "/") {
		return cli.Usagef("%q is not ADDR:PORT, such as 0.0.0.0:7480", address)
	}
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return err
	}
	config.Listen = resolved.String()
	ip := resolved.AddrPort().Addr().Unmap()
	if config.TCP || len(config.Devices) > 0 || !ip.IsGlobalUnicast() && !ip.IsLinkLocalUnicast() {
		return nil
	}
	if _, err := uverbs.Choose(uverbs.Selector{Source: ip}); err == nil {
		config.Devices = []string{ip.String()}
	}
	return nil
}
