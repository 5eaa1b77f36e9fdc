// Command blockstore keeps a disk image on one or more replicas, in blocks of
// 4 KiB, and is also their client. README.md shows how to run it.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"

	"github.com/goverbs/goverbs/rpc"
)

const usage = `usage: blockstore [-config FILE] serve URL IMAGE [PEER_URL...]
       blockstore [-config FILE] write URL[,URL...] BLOCK
       blockstore [-config FILE] read URL[,URL...] BLOCK COUNT`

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
	case len(args) >= 3 && args[0] == "serve":
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		return serve(ctx, args[1], args[2], args[3:], cfg)
	case len(args) == 3 && args[0] == "write", len(args) == 4 && args[0] == "read":
		return transfer(context.Background(), args[0], strings.Split(args[1], ","), args[2:], cfg)
	}
	return errors.New(usage)
}

func transfer(ctx context.Context, command string, urls, args []string, cfg rpc.Config) (err error) {
	numbers := make([]uint64, len(args))
	for i, arg := range args {
		if numbers[i], err = strconv.ParseUint(arg, 10, 63); err != nil {
			return err
		}
	}
	replicas, err := newGroup(urls, cfg)
	if err != nil {
		return err
	}
	defer replicas.close()
	if command == "write" {
		return replicas.copyIn(ctx, numbers[0], os.Stdin)
	}
	return replicas.copyOut(ctx, numbers[0], numbers[1], os.Stdout)
}
