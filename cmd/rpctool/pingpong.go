package main

import (
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/pingpong"
	"github.com/goverbs/goverbs/internal/tool/timing"
	"github.com/goverbs/goverbs/uverbs"
)

type pingpongReport struct {
	Iters  int     `json:"iters"`
	Size   int     `json:"size"`
	MeanUs float64 `json:"mean_us"`
	P50Us  float64 `json:"p50_us"`
	P99Us  float64 `json:"p99_us"`
	P999Us float64 `json:"p999_us"`
	MaxUs  float64 `json:"max_us"`
}

func newPingpongCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pingpong [HOST]",
		Short: "Be either end of ibv_rc_pingpong, ibv_uc_pingpong or ibv_ud_pingpong",
		Long: `Send messages back and forth with HOST or, with none, wait for a client. Times are
those of a round trip. Both ends need the same type, size, count and MTU.`,
		Example: `  rpctool pingpong -s 64             # on one host
  rpctool pingpong -s 64 192.0.2.2   # on another, or: ibv_rc_pingpong -g 1 -s 64 192.0.2.2`,
		Args:    cobra.MaximumNArgs(1),
		GroupID: groupVerbs,
	}
	var config pingpong.Config
	size, mtu := cli.Size(4096), cli.Size(1024)
	selector, asJSON := selectorFlags(cmd), jsonFlag(cmd)
	tosFlag(cmd, &config.TOS)
	flags := cmd.Flags()
	port := flags.Uint16P("port", "p", defaultTCPPort, "the TCP port on which the ends meet")
	kind := flags.String("type", "rc", "the queue pair type: rc, uc or ud")
	flags.VarP(&size, "size", "s", "bytes in each message; 1KiB by default for ud")
	flags.VarP(&mtu, "mtu", "m", "the path MTU of rc and uc")
	flags.IntVarP(&config.Iters, "iters", "n", 1000, "round trips")
	flags.IntVarP(&config.RecvDepth, "rx-depth", "r", 500, "receives to post at a time")
	flags.Uint8VarP(&config.SL, "sl", "l", 0, "the service level")
	flags.BoolVarP(&config.Events, "events", "e", false, "sleep for completions, instead of spinning")
	flags.DurationVar(&config.Timeout, "timeout", 10*time.Second, "how long the peer may be silent")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var known bool
		config.Type, known = map[string]uverbs.QPType{"rc": uverbs.RC, "uc": uverbs.UC, "ud": uverbs.UD}[strings.ToLower(*kind)]
		if config.Type == uverbs.UD && !flags.Changed("size") {
			size = 1024
		}
		config.Device = *selector
		config.Size, config.MTU = int(size), uverbs.MTU(mtu)
		switch {
		case !known:
			return cli.Usagef("--type is %q; it must be rc, uc or ud", *kind)
		case !config.MTU.Valid():
			return cli.Usagef("--mtu is %d; it must be 256, 512, 1024, 2048 or 4096", config.MTU)
		case size > 1<<30:
			return cli.Usagef("--size is %s; the most is 1GiB", size)
		case config.Iters < 1 || config.RecvDepth < 1 || config.Timeout <= 0:
			return cli.Usagef("--iters, --rx-depth and --timeout must be positive")
		}
		return meetPeer(cmd.Context(), args, *port, *selector, func(conn *net.TCPConn) error {
			progress := cli.TimeProgress(os.Stderr, "measuring", 0)
			result, err := pingpong.Run(cmd.Context(), conn, len(args) > 0, config)
			progress.Done()
			if err != nil {
				return err
			}
			return printPingpong(result, config, *asJSON)
		})
	}
	return cmd
}

func printPingpong(r *pingpong.Result, config pingpong.Config, asJSON bool) error {
	mean, h := r.Elapsed/time.Duration(config.Iters), &r.RoundTrips
	p50, p99 := h.Quantile(0.5), h.Quantile(0.99)
	p999, most := h.Quantile(0.999), h.Quantile(1)
	if asJSON {
		return cli.JSON(os.Stdout, pingpongReport{
			Iters: config.Iters, Size: config.Size, MeanUs: timing.Micros(mean),
			P50Us: timing.Micros(p50), P99Us: timing.Micros(p99), P999Us: timing.Micros(p999), MaxUs: timing.Micros(most),
		})
	}
	table := cli.NewTable()
	table.Row("path", fmt.Sprintf("%s from %s to %s", config.Type, describeAddress(r.Local), r.Peer.GID))
	table.Row("round trips", fmt.Sprintf("%d of %s in %s, %s", config.Iters, cli.Bytes(config.Size), cli.Latency(r.Elapsed),
		cli.Rate(2*float64(config.Size)/mean.Seconds())))
	table.Row("latency", fmt.Sprintf("mean %s, p50 %s, p99 %s, p99.9 %s, max %s",
		cli.Latency(mean), cli.Latency(p50), cli.Latency(p99), cli.Latency(p999), cli.Latency(most)))
	return table.Print(os.Stdout)
}
