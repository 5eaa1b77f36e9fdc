// Command blockstore serves a disk image in blocks of 4 KiB, with typed calls
// and protocol buffers, and is also its client.
//
//	truncate -s 1G disk.img
//	blockstore serve rdma://0.0.0.0:7471 disk.img
//	blockstore write rdma://192.0.2.2:7471 100 < data    # from block 100 on
//	blockstore read rdma://192.0.2.2:7471 100 16 > copy  # 16 blocks
//
// With -config FILE first, either end takes its settings from that file's msg block.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"os"
	"os/signal"
	"strconv"
	"syscall"

	"github.com/goverbs/goverbs/rpc"
)

func main() {
	log.SetFlags(0)
	configFile := flag.String("config", "", "a JSON `FILE` with a msg block")
	flag.Parse()
	if err := run(*configFile, flag.Args()); err != nil {
		log.Fatal(err)
	}
}

func run(configFile string, args []string) (err error) {
	var cfg rpc.Config
	if configFile != "" {
		if cfg, err = rpc.LoadConfig(configFile); err != nil {
			return err
		}
	}
	switch {
	case len(args) == 3 && args[0] == "serve":
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		return serve(ctx, args[1], args[2], cfg)
	case len(args) == 3 && args[0] == "write", len(args) == 4 && args[0] == "read":
		return transfer(context.Background(), args[0], args[1], args[2:], cfg)
	}
	return errors.New("usage: blockstore [-config FILE] serve URL IMAGE | write URL BLOCK | read URL BLOCK COUNT")
}

func transfer(ctx context.Context, command, url string, args []string, cfg rpc.Config) (err error) {
	numbers := make([]uint64, len(args))
	for i, arg := range args {
		if numbers[i], err = strconv.ParseUint(arg, 10, 63); err != nil {
			return err
		}
	}
	client, err := rpc.Dial(ctx, url, cfg)
	if err != nil {
		return err
	}
	defer client.Close()
	if command == "write" {
		return write(ctx, client, numbers[0], os.Stdin)
	}
	return read(ctx, client, numbers[0], numbers[1], os.Stdout)
}
