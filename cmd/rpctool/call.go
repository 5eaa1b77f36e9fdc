package main

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"os"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/rpc"
)

func newCallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "call URL METHOD",
		Short: "Make one call, from standard input to standard output",
		Example: `  rpctool call rdma://192.0.2.2:7471 echo < file > copy
  echo 2s | rpctool call rdma://192.0.2.2:7471 sleep --timeout 1s`,
		Args:    cobra.ExactArgs(2),
		GroupID: groupRPC,
	}
	config := clientFlags(cmd)
	timeout := cmd.Flags().Duration("timeout", 0, "the deadline for connecting and calling (by default the call gets rpc_timeout_us, 30s)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if *timeout < 0 {
			return cli.Usagef("--timeout is %v; it can't be negative", *timeout)
		}
		cfg, err := config()
		if err != nil {
			return err
		}
		ctx := cmd.Context()
		request, err := readRequest(ctx, cfg.WithDefaults().Client.MaxMessageSize)
		if err != nil {
			return err
		}
		if *timeout > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, *timeout)
			defer cancel()
		}
		client, err := rpc.Dial(ctx, args[0], cfg)
		if err != nil {
			return urlUsage(err)
		}
		defer client.Close()
		reply, err := client.Call(ctx, args[1], request, request)
		if err == nil {
			_, err = os.Stdout.Write(reply)
		}
		return err
	}
	return cmd
}

// readRequest reads standard input, which a signal does not interrupt by itself.
func readRequest(ctx context.Context, limit int) ([]byte, error) {
	if cli.IsTerminal(os.Stdin) {
		fmt.Fprintln(os.Stderr, "reading the request from the terminal; end it with Ctrl-D")
	}
	var request []byte
	done := make(chan error, 1)
	go func() {
		var err error
		request, err = io.ReadAll(io.LimitReader(os.Stdin, int64(limit)+1))
		done <- err
	}()
	select {
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case err := <-done:
		if len(request) > limit {
			err = fmt.Errorf("the request is larger than the maximum of %d bytes (max_message_size_byte)", limit)
		}
		return request, err
	}
}

// clientFlags is rpcFlags with the flags that only clients have.
func clientFlags(cmd *cobra.Command) func() (rpc.Config, error) {
	config := rpcFlags(cmd)
	source := cmd.Flags().String("source", "", "the local `IP` address to connect from")
	return func() (rpc.Config, error) {
		cfg, err := config()
		if err == nil && *source != "" {
			if _, err := netip.ParseAddr(*source); err != nil {
				return cfg, cli.Usagef("--source is %q; it must be an IP address", *source)
			}
			cfg.Client.Source = *source
		}
		return cfg, err
	}
}
