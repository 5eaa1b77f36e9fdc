package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/rping"
	"github.com/goverbs/goverbs/internal/tool/timing"
	"github.com/goverbs/goverbs/rdmacm"
)

type rpingFlags struct {
	server, client, persistent, verbose bool
	host, source                        string
	port                                uint16
	size                                cli.Size
	options                             rping.Options
	config                              rdmacm.Config
	asJSON                              *bool
}

func newRpingCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rping -s|-c -a ADDR",
		Short: "Be either end of rping",
		Long: `Connect through the RDMA connection manager, and pass a text there and back by
RDMA Read and Write. The other end may be rpctool or librdmacm's rping, whose
server needs the client's -S.`,
		Example: "  rpctool rping -s\n  rpctool rping -c -a 192.0.2.2 -C 10 -V -v",
		Args:    cobra.NoArgs,
		GroupID: groupVerbs,
	}
	f := rpingFlags{size: rping.DefaultSize, asJSON: jsonFlag(cmd)}
	flags := cmd.Flags()
	flags.BoolVarP(&f.server, "server", "s", false, "be the server")
	flags.BoolVarP(&f.client, "client", "c", false, "be the client")
	flags.StringVarP(&f.host, "address", "a", "", "the server's address or name (a server's default is every address)")
	flags.Uint16VarP(&f.port, "port", "p", rping.DefaultPort, "the server's port")
	flags.StringVarP(&f.source, "source", "I", "", "the client's IP address")
	flags.IntVarP(&f.options.Count, "count", "C", 0, "the client's rounds (by default until it is interrupted)")
	flags.VarP(&f.size, "size", "S", "the size of the client's text")
	flags.BoolVarP(&f.options.Validate, "validate", "V", false, "have the client check what comes back")
	flags.BoolVarP(&f.verbose, "verbose", "v", false, "print the text of each round")
	flags.BoolVarP(&f.persistent, "persistent", "P", false, "serve any number of clients, not just one")
	tosFlag(cmd, &f.config.TOS)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		switch {
		case f.server == f.client:
			return cli.Usagef("give either -s or -c")
		case f.client && f.host == "":
			return cli.Usagef("a client needs the server's address: -a ADDR")
		case f.size < rping.MinSize || f.size > rping.MaxSize:
			return cli.Usagef("-S %d is outside %d to %d", int64(f.size), rping.MinSize, rping.MaxSize)
		case *f.asJSON && (f.server || f.verbose):
			return cli.Usagef("--json is for a client without -v")
		case f.options.Count < 0:
			return cli.Usagef("-C %d is negative", f.options.Count)
		}
		run := f.ping
		if f.server {
			run = f.serve
		}
		if err := run(cmd.Context(), net.JoinHostPort(f.host, strconv.Itoa(int(f.port)))); !errors.Is(err, context.Canceled) {
			return err
		}
		return nil
	}
	return cmd
}

func (f *rpingFlags) ping(ctx context.Context, address string) (err error) {
	if f.source != "" {
		if f.config.Source, err = netip.ParseAddr(f.source); err != nil {
			return cli.Usagef("-I %q is no IP address", f.source)
		}
	}
	f.options.Size = int(f.size)
	client, err := rping.Dial(ctx, address, f.config, f.options)
	if err != nil {
		return err
	}
	conn := client.Conn()
	defer conn.Close()
	var rounds int
	var first, last time.Time
	err = client.Ping(ctx, func(text []byte) {
		last = time.Now()
		rounds++
		if rounds == 1 {
			first = last
		}
		if f.verbose {
			fmt.Println("ping data:", cli.Safe(string(text)))
		}
	})
	mean := last.Sub(first) / time.Duration(max(rounds-1, 1))
	if *f.asJSON {
		err = cmp.Or(cli.JSON(os.Stdout, map[string]float64{"rounds": float64(rounds), "mean_us": timing.Micros(mean)}), err)
	} else if rounds > 1 {
		fmt.Fprintf(os.Stderr, "%d rounds with %s, %s each\n", rounds, conn.RemoteAddr(), cli.Latency(mean))
	}
	return err
}

func (f *rpingFlags) serve(ctx context.Context, address string) error {
	listener, err := rdmacm.Listen(ctx, address, f.config)
	if err != nil {
		return err
	}
	var clients sync.WaitGroup
	defer clients.Wait()
	defer listener.Close()
	cli.Listening(os.Stderr, listener.Addr().String())
	for {
		conn, err := listener.Request(ctx)
		if err != nil {
			return err
		}
		if !f.persistent {
			return errors.Join(listener.Close(), f.answer(ctx, conn))
		}
		clients.Go(func() {
			if err := f.answer(ctx, conn); err != nil && ctx.Err() == nil {
				fmt.Fprintf(os.Stderr, "%s: %v\n", conn.RemoteAddr(), err)
			}
		})
	}
}

func (f *rpingFlags) answer(ctx context.Context, conn *rdmacm.Conn) error {
	defer conn.Close()
	return rping.Serve(ctx, conn, func(text []byte) {
		if f.verbose {
			fmt.Println("server ping data:", cli.Safe(string(text)))
		}
	})
}
