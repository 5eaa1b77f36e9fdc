// Command rdmacm connects to itself through the connection manager and sends
// one message.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	var inbox *uverbs.MR
	listener, err := rdmacm.Listen(ctx, "localhost:0", rdmacm.Config{
		// The receive is posted before the peer can send.
		Prepare: func(c *rdmacm.Conn) (err error) {
			if inbox, err = c.PD().Alloc(4096, uverbs.LocalWrite); err != nil {
				return err
			}
			_, err = c.QP().PostRecv([]work.Recv{{Local: []work.Local{inbox.Local(0, inbox.Len())}}})
			return err
		},
	})
	if err != nil {
		return err
	}
	defer listener.Close()

	sent := make(chan error, 1)
	go func() { sent <- send(ctx, listener.Addr().String(), "hello over rdma") }()

	conn, err := listener.Accept(ctx)
	if err != nil {
		return errors.Join(err, <-sent)
	}
	defer conn.Close()
	received, err := wait(ctx, conn)
	if err != nil {
		return err
	}
	fmt.Printf("received %q\n", inbox.Bytes()[:received.Length])
	return <-sent
}

func send(ctx context.Context, address, message string) error {
	conn, err := rdmacm.Dial(ctx, address, rdmacm.Config{QP: uverbs.QPConfig{InlineSize: 64}})
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := conn.QP().PostSend([]work.Send{{Op: work.OpSend, Flags: work.Signaled, Inline: []byte(message)}}); err != nil {
		return err
	}
	_, err = wait(ctx, conn)
	return err
}

func wait(ctx context.Context, conn *rdmacm.Conn) (work.Completion, error) {
	var done [1]work.Completion
	if _, err := conn.CQ().Wait(ctx, done[:]); err != nil {
		return done[0], err
	}
	return done[0], done[0].Err()
}
