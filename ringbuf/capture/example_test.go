package capture_test

import (
	"context"
	"log"
	"os"
	"os/signal"

	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

// This fills a ring made by dada_db from a multicast stream whose packets have
// a 64-byte header that starts with a counter.
func ExampleListen() {
	run := func(ctx context.Context) error {
		header, err := dada.ReadHeader("obs.hdr")
		if err != nil {
			return err
		}
		ring, err := ringbuf.Attach(ringbuf.DefaultKey)
		if err != nil {
			return err
		}
		defer ring.Close()
		receiver, err := capture.Listen(ctx, "239.2.1.150:7148", ring, capture.Config{
			Mode: capture.ModeUDP, Header: header,
			PacketSize: 8256, Strip: 64, Sequence: capture.Sequence{Width: 8},
		})
		if err != nil {
			return err
		}
		defer receiver.Close()
		err = receiver.Run(ctx)
		log.Printf("%+v", receiver.Stats())
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := run(ctx); err != nil {
		log.Print(err)
	}
}
