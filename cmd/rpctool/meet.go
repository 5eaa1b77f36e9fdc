package main

import (
	"context"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/goverbs/goverbs/internal/fabric/sideband"
	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/uverbs"
)

// defaultTCPPort is where the C verbs tools meet.
const defaultTCPPort = 18515

func tcpAddress(host string, port uint16) string {
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(int(port)))
}

// meetPeer runs a command on a connection to the host in args or, with none, on
// the first that comes in. A server that a signal stops has not failed.
func meetPeer(ctx context.Context, args []string, port uint16, selector uverbs.Selector, run func(*net.TCPConn) error) error {
	if len(args) > 0 {
		conn, err := sideband.Dial(ctx, tcpAddress(args[0], port), selector, 10*time.Second)
		if err != nil {
			return err
		}
		defer conn.Close()
		return run(conn)
	}
	listener, err := sideband.Listen(ctx, tcpAddress("", port), selector)
	if err != nil {
		return err
	}
	cli.Listening(os.Stderr, listener.Addr().String())
	conn, err := sideband.Accept(ctx, listener)
	listener.Close()
	if err == nil {
		defer conn.Close()
		err = run(conn)
	}
	return unlessStopped(ctx, err)
}

func unlessStopped(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return nil
	}
	return err
}
