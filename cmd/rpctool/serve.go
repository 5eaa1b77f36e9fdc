package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/rpcload"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/rpcprom"
)

func newServeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve URL",
		Short: "Serve the methods echo, sink and sleep",
		Long: `Serve three methods: echo returns the request, sink returns nothing, and sleep
waits for as long as the request says, such as 2s.

URL is rdma://HOST:PORT, tcp://HOST:PORT or shm://NAME. Port 0 picks a free one.`,
		Example: "  rpctool serve rdma://0.0.0.0:7471",
		Args:    cobra.ExactArgs(1),
		GroupID: groupRPC,
	}
	config := rpcFlags(cmd)
	grace := cmd.Flags().Duration("grace", 5*time.Second, "how long calls in flight may take to finish after SIGINT or SIGTERM")
	metrics := cmd.Flags().String("metrics", "", "serve Prometheus metrics at http://`ADDR`/metrics, such as 127.0.0.1:9471")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		cfg, err := config()
		if err != nil {
			return err
		}
		server, err := rpc.NewServer(cfg)
		if err != nil {
			return err
		}
		defer server.Close()
		rpcload.Register(server)
		if *metrics != "" {
			web, err := serveMetrics(*metrics, rpcprom.NewServerCollector(server, nil))
			if err != nil {
				return err
			}
			defer web.Close()
		}
		return serve(cmd.Context(), server, args[0], *grace)
	}
	return cmd
}

func serve(ctx context.Context, server *rpc.Server, url string, grace time.Duration) error {
	listener, err := server.Listen(ctx, url)
	if err != nil {
		return urlUsage(err)
	}
	cli.Listening(os.Stderr, listener.URL())
	failed := make(chan error, 1)
	go func() { failed <- listener.Wait() }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), grace)
	defer cancel()
	if err := server.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	rpcLogger(false).Warn("the grace period is over; the remaining calls were cancelled")
	return nil
}

// rpcFlags gives cmd the flags that serve, call and bench share, and returns
// the function that yields their settings.
func rpcFlags(cmd *cobra.Command) func() (rpc.Config, error) {
	verbose := cmd.Flags().BoolP("verbose", "v", false, "log each connection, and what it was granted")
	device := cmd.Flags().StringP("device", "d", "", "the RDMA device (by default the address chooses)")
	file := cmd.Flags().String("config", "", "take settings from the msg block of this JSON `FILE`; flags override them")
	var tos uint8
	tosFlag(cmd, &tos)
	return func() (cfg rpc.Config, err error) {
		if cmd.Flags().Changed("config") {
			if cfg, err = rpc.LoadConfig(*file); err != nil {
				return cfg, err
			}
		}
		cfg.Logger = rpcLogger(*verbose)
		if *device != "" {
			cfg.RDMA.Device = *device
		}
		if cmd.Flags().Changed("tos") {
			cfg.RDMA.TOS = tos
		}
		return cfg, nil
	}
}

func rpcLogger(verbose bool) *slog.Logger {
	var options slog.HandlerOptions
	if verbose {
		options.Level = slog.LevelDebug
	}
	return slog.New(slog.NewTextHandler(os.Stderr, &options))
}

// urlUsage makes a malformed URL an error of usage.
func urlUsage(err error) error {
	if errors.Is(err, rpc.ErrBadURL) {
		return cli.Usagef("%w", err)
	}
	return err
}
